"""`Selection` and `Latent`, and the checks of a call that has them."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import validation
from ring_attention.ring import Ring
from ring_attention.runtime.expectations import SAME_WEIGHTS
from ring_attention.runtime.options import is_integer
from ring_attention.runtime.ring_state import POOLED
from ring_attention.runtime.sparse.attending import Sparsity
from ring_attention.torch_internals import forward_mode_is_on, version_of
from ring_attention.transport.dtensors import is_dtensor

MAX_BLOCK = 2**16


class Origin(NamedTuple):
    """What the library knows of a selection that it made. Compiled graphs keep none of it."""

    keys: int  # The length of the sequence that the indices count in.
    needs_causal: bool  # Whether a block may reach past its query, where `causal` hid the rest.


class Selection:
    """The keys that each query attends to: `attention(q, k, v, selected=...)`.

    A query sees the keys that its blocks cover and that the call's masks show. A negative index
    names no key, and neither does the part of a block past the sequence's end. A key that is named
    twice counts once.

    Args:
        indices: Integers `(batch, n, 1 or kv_heads, count)` on the queries' device: for this rank's
            queries, the whole-sequence position of each block's first key, in any order.
        block: How many consecutive keys each index stands for.
        distinct: A promise that no query's blocks overlap, which saves sorting them. It lapses when
            `indices` is changed in place, which compiled graphs and inference mode do not show.
    """

    def __init__(self, indices: Tensor, block: int = 1, distinct: bool = False) -> None:
        self._indices, self._block, self._distinct = indices, block, bool(distinct)
        watched = distinct and isinstance(indices, Tensor) and not torch.compiler.is_compiling()
        self._version = version_of(indices) if watched else None
        self._origin: Origin | None = None

    @property
    def indices(self) -> Tensor:
        return self._indices

    @property
    def block(self) -> int:
        return self._block

    @property
    def distinct(self) -> bool:
        if torch.compiler.is_compiling() or self._version is None:
            return self._distinct
        return version_of(self._indices) == self._version

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's indices count their changes anew, so it is told whether the promise holds."""
        return Selection, (self._indices, self._block, self.distinct), {"_origin": self._origin}

    def __repr__(self) -> str:
        return f"Selection({self.indices}, block={self.block}, distinct={self.distinct})"


class Latent(NamedTuple):
    """In the place of `v`, over a selection: the values are the first `size` columns of `k`.

    So they are stored and sent once. With the two up-projections of multi-head latent attention,
    head `h` has the keys `cat(latent @ key_up[h].T, k[..., size:])` and the values
    `latent @ value_up[h].T`, where `latent` is `k[..., :size]`. Neither is ever formed.
    """

    size: int
    key_up: Tensor | None = None  # `(heads, q's head size less k's other columns, size)`.
    value_up: Tensor | None = None  # `(heads, dv, size)`.


def read_sparsity(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    selected: Any,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Sparsity]:
    """q, k and v with checked shapes, and all else that a selection or a latent adds to a call."""
    if selected is None:
        raise ValueError("v is a Latent, which needs selected. Without one, pass k[..., :size].")
    if dropout or alibi_slopes is not None:
        name = "dropout" if dropout else "alibi_slopes"
        raise ValueError(f"{name} does not work with selected. Leave out one of the two.")
    refuse_dtensors("selected", q, k, *(v if isinstance(v, Latent) else [v]))
    size = key_up = value_up = None
    if isinstance(v, Latent):
        validation.check_tensors(q, k, k, absorbs=v.key_up is not None or v.value_up is not None)
        (size, key_up, value_up), v = _read_latent(v, q, k), no_values(k)
    else:
        validation.check_tensors(q, k, v)
    indices, block = (
        _read_indices(selected, q, k),
        read_block("The selection's block", selected.block),
    )
    return q, k, v, Sparsity(indices, key_up, value_up, block, selected.distinct, size)


def made_for(chosen: Selection, ring: Ring | None, origin: Origin) -> Selection:
    """Return `chosen`, which a call with other queries or other keys now refuses."""
    if not torch.compiler.is_compiling():
        chosen._origin = origin
        if ring is not None and ring.size > 1:
            ring.mark_shard(chosen.indices)
    return chosen


def mark_pooled(ring: Ring) -> None:
    """Have calls refuse a causal mask or a window over the groups that `ring` holds."""
    ring.notes[POOLED] = True


def count_keys(k: Tensor, ring: Ring | None, kv_ring: Ring | None) -> int:
    """The keys of a call's whole sequence."""
    return k.shape[1] if ring is None else (ring if kv_ring is None else kv_ring).seq_len


def check_origin(name: str, chosen: Selection, keys: int, has_mask: bool = True) -> None:
    """Refuse a selection that was made among other keys, or that would now see later ones."""
    if torch.compiler.is_compiling() or (origin := chosen._origin) is None:
        return
    if origin.keys != keys:
        raise ValueError(
            f"{name} was chosen among {origin.keys} keys, but this call has {keys}. Give "
            "select_keys() and attention() the same ring and kv_ring, and turn a selection of "
            "groups into tokens once, by Groups.tokens(). If these positions are meant, pass "
            f"Selection({name}.indices, {name}.block)."
        )
    if origin.needs_causal and not has_mask:
        raise ValueError(
            f"{name} was made for causal attention, and its blocks reach past their queries. Pass "
            f"causal=True. If later keys are meant, pass Selection({name}.indices, {name}.block)."
        )


def check_use(
    selected: Any,
    sparsity: Sparsity,
    k: Tensor,
    ring: Ring | None,
    kv_ring: Ring | None,
    has_mask: bool,
) -> None:
    """Refuse a selection that was made for another call, and have ranks compare its projections."""
    has_mask = has_mask or (ring is not None and ring.mask is not None)
    check_origin("selected", selected, count_keys(k, ring, kv_ring), has_mask)
    if ring is None:
        return
    ring.check_own_shard("selected.indices", selected.indices)
    if sparsity.key_up is not None:
        maps = sparsity.key_up, sparsity.value_up
        ring.expect_same("key_up or value_up", maps, SAME_WEIGHTS, every_layer=True)


def no_values(k: Tensor) -> Tensor:
    """A V without columns, so that only `k` travels."""
    return k.new_empty(*k.shape[:3], 0)


def refuse_dtensors(what: str, *tensors: Any) -> None:
    if any(is_dtensor(x) for x in tensors):
        raise TypeError(f"{what} does not work with DTensors. Pass each one's to_local().")


def read_block(name: str, block: Any) -> int:
    if not is_integer(block) or not 1 <= block <= MAX_BLOCK:
        raise ValueError(f"{name} is {block!r}. Pass a number of keys from 1 to {MAX_BLOCK}.")
    return operator.index(block)


def _read_indices(selected: Any, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(selected, Selection):
        raise TypeError(
            f"selected is a {type(selected).__name__}. Pass what select_keys() returns, or "
            "Selection(indices)."
        )
    indices, (batch, n), kv_heads = selected.indices, q.shape[:2], k.shape[2]
    if not isinstance(indices, Tensor):
        raise TypeError(f"The selection's indices are a {type(indices).__name__}. Pass a tensor.")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"The selection's indices have dtype {indices.dtype}. Pass integers.")
    if indices.dim() != 4 or indices.shape[:3] not in ((batch, n, 1), (batch, n, kv_heads)):
        raise ValueError(
            f"The selection's indices have shape {tuple(indices.shape)}. Pass (batch, this rank's "
            f"queries, 1 or kv_heads, count) = ({batch}, {n}, 1 or {kv_heads}, count)."
        )
    if indices.device != q.device:
        raise ValueError(
            f"The selection's indices are on {indices.device}. Move them to {q.device}, where q is."
        )
    if indices.dtype == torch.int32:
        return indices
    return indices.long().clamp(-1, torch.iinfo(torch.int32).max).int()  # A cast alone would wrap.


def _read_latent(latent: Latent, q: Tensor, k: Tensor) -> tuple[int, Tensor | None, Tensor | None]:
    size, heads, d = latent.size, q.shape[2], k.shape[3]
    if not is_integer(size) or not 1 <= size <= d:
        raise ValueError(f"The latent's size is {size!r}. Pass from 1 to all {d} of k's columns.")
    if latent.key_up is None and latent.value_up is None:
        return operator.index(size), None, None
    own = q.shape[3] - (d - size)
    if own < 1:
        raise ValueError(
            f"q has head size {q.shape[3]}, and k has {d - size} columns after its latent, which "
            "leaves none for key_up. Give q those of key_up, and then as many as follow the latent."
        )
    maps, dtype = [], validation.autocast_dtype(q)
    for name, x in (("key_up", latent.key_up), ("value_up", latent.value_up)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is {x!r}. Pass tensors for key_up and value_up, or neither.")
        rows = own if name == "key_up" or x.dim() != 3 else max(x.shape[1], 1)
        meaning = "(heads, each head's columns, the latent's size)"
        validation.check_beside(name, x, (heads, rows, size), meaning, q.device)
        maps.append(x if dtype is None else validation.autocast(x, dtype))
        if maps[-1].dtype != (q if dtype is None else validation.autocast(q[:0], dtype)).dtype:
            raise TypeError(f"{name} has dtype {x.dtype}. Give it q's, which is {q.dtype}.")
    if forward_mode_is_on():
        validation.check_no_tangents(*maps)
    return operator.index(size), maps[0], maps[1]
