"""What a call's queries see, from its arguments and its rings, which must fit each other."""

from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Documents, read_documents
from ring_attention.masks.mask import BoundMask, WindowMask, depends_on_order, make_mask
from ring_attention.masks.pattern import call_rule
from ring_attention.masks.rules import Rule, Window, bind
from ring_attention.runtime.call import Call
from ring_attention.runtime.options import Options
from ring_attention.runtime.preparation import Rings
from ring_attention.runtime.ring_state import POOLED
from ring_kernels.cache import Cache

_readings = Cache()


class Given(NamedTuple):
    """A call's `cu_seqlens`, `kv_cu_seqlens` and `mask`, once they are read."""

    documents: Documents | None
    kv_documents: Documents | None
    mask: Rule | None


class Masks(NamedTuple):
    """What a call's queries see."""

    keywords: WindowMask  # What `causal`, `window` and the documents show.
    bound: BoundMask  # What those and `mask` both show.
    rule: Rule | None  # That `mask`, or the ring's.


class _ReadBoundaries(NamedTuple):
    """A private copy of a `cu_seqlens` tensor, and what was read from it."""

    values: Tensor
    documents: Documents


def documents_of(name: str, boundaries: Tensor) -> Documents:
    """`read_documents`, at the cost of one comparison if the last such tensor had these values.

    A tensor's identity and version would be cheaper still, but miss a write through NumPy.
    """
    boundaries = boundaries.cpu()
    key = name, boundaries.shape, boundaries.dtype
    last: _ReadBoundaries | None = _readings.get(key)
    if last is None or not torch.equal(last.values, boundaries):
        values = boundaries.clone()
        last = _ReadBoundaries(values, read_documents(name, values))
        _readings.put(key, last, 16 * values.numel())  # Python's integers make up the rest.
    return last.documents


def ring_masks(call: Call, rings: Rings, given: Given) -> Masks:
    """The masks of a call, which must fit its rings. What it leaves out, the rings supply."""
    _check_rings(call, rings)
    documents, kv_documents = given.documents, given.kv_documents
    if kv_documents is None and rings.keys is not rings.queries:
        kv_documents = rings.keys.documents
    if documents is None:
        documents = rings.queries.documents
        if kv_documents is None and documents == ((0, rings.queries.length),):
            documents = None  # One document has all keys, however many they are.
    mask = call_rule(given.mask, rings.queries.mask)
    if rings.keys is not rings.queries and POOLED in rings.keys.notes:
        _check_no_diagonal(call.options, mask)
    whole = Given(documents, kv_documents, mask)
    masks = masks_of(call, rings.queries.length, rings.keys.length, whole)
    if call.tensors.alibi_slopes is not None or depends_on_order(masks.bound):
        for ring in rings:
            ring.check_layout_is_known()
    return masks


def _check_no_diagonal(options: Options, mask: Rule | None) -> None:
    """Queries and keys would align at their ends, and most tokens would see no group at all."""
    has_window = options.causal or (options.window_left, options.window_right) != (None, None)
    if has_window or (mask is not None and any(isinstance(x, Window) for x in mask.leaves())):
        raise ValueError(
            "kv_ring holds groups, but a causal mask or a window counts tokens. Pass "
            "mask=groups.mask in its place, which shows a token the groups that end by it."
        )


def masks_of(call: Call, n: int, m: int, given: Given) -> Masks:
    """The masks of a call whose whole sequence has `n` queries and `m` keys."""
    batch, options = len(call.tensors.q), call.options
    documents, kv_documents = given.documents, given.kv_documents
    for name, rows in (("cu_seqlens", documents), ("kv_cu_seqlens", kv_documents)):
        if rows is not None and len(rows) not in (1, batch):
            raise ValueError(
                f"{name} has {len(rows)} rows for a batch of {batch}. "
                "Pass one list of boundaries for all rows, or one for each."
            )
    window = options.window_left, options.window_right
    keywords = make_mask(n, m, options.causal, window, documents, kv_documents)
    mask = bind(given.mask, keywords)
    if mask.rows not in (1, batch):
        raise ValueError(
            f"The mask has {mask.rows} rows for a batch of {batch}. "
            "Build one mask for all rows, or one with a row for each."
        )
    return Masks(keywords, mask, given.mask)


def _check_rings(call: Call, rings: Rings) -> None:
    ring, kv_ring = rings
    rank, size = ring.transport.rank, ring.transport.size
    (_, n, heads, _), m = call.tensors.q.shape, call.tensors.k.shape[1]
    if (kv_ring.transport.rank, kv_ring.transport.size) != (rank, size):
        raise ValueError("ring and kv_ring are over different groups. Make both on one group.")
    neutral: dict[str, list[object]] = {
        "strategy": ["auto"],
        "head_split": ["auto", 1],
        "mask": [None],
        "peer_memory": [False],
    }
    for name, values in neutral.items():
        if getattr(kv_ring, name) not in (*values, getattr(ring, name)):
            raise ValueError(
                f"kv_ring has {name}={getattr(kv_ring, name)!r}, but ring, which decides, has "
                f"{getattr(ring, name)!r}. Give it to ring."
            )
    if isinstance(ring.head_split, int) and heads % ring.head_split:
        raise ValueError(
            f"head_split is {ring.head_split}, which does not divide q's {heads} heads. "
            "Make the Ring with a head_split that does, or with 'auto'."
        )
    held, kv_held = ring.positions.counts[rank], kv_ring.positions.counts[rank]
    if n != held:
        raise ValueError(
            f"q has {n} tokens, but rank {rank} holds {held} of the ring's {ring.length}. "
            "Pass this rank's shard: ring.shard(q)."
        )
    if m != kv_held:
        raise ValueError(
            f"k has {m} tokens, but rank {rank} holds {kv_held} of the ring's {kv_ring.length}. "
            "Pass this rank's shard, and kv_ring if keys have their own length."
        )
