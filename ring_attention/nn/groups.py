"""`Groups`: runs of a few real tokens, which a layer pools into one key each, across ranks."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention import masks
from ring_attention.nn.shards import check_shard, document_rows
from ring_attention.ring import Ring
from ring_attention.selection import (
    Origin,
    Selection,
    check_origin,
    made_for,
    mark_pooled,
    read_block,
)
from ring_attention.torch_helpers import untraced, upload
from ring_kernels.cache import Cache

_KEPT = 8  # A ring's groupings. They are counted, and not weighed, so that all ranks keep the same.
_groupings: WeakKeyDictionary[Ring, Cache] = WeakKeyDictionary()


class Groups:
    """Each document's real tokens in groups of `size`, counted from its start.

    Only finished groups exist. They form a sequence of their own, which `ring` spreads over the
    ranks, mostly to where their tokens are. A batch row with fewer groups than another ends in
    unused slots. To attend to pooled groups, or to select among them, pass `kv_ring=groups.ring`,
    `mask=groups.mask` and `key_mask=groups.key_mask`, and not `causal`.

    Args:
        ring: How the tokens are spread.
        size: The tokens of a group.
        key_mask: This rank's shard, `(batch, n)`, true where a token is real. It costs a collective
            and a synchronisation, so make the groups once for each batch.
    """

    @untraced
    def __init__(self, ring: Ring, size: int, key_mask: Tensor | None = None) -> None:
        if not isinstance(ring, Ring):
            raise TypeError(
                f"ring is a {type(ring).__name__}. Pass a Ring, or Ring.alone(seq_len) for one "
                "device."
            )
        with ring.checked():
            size = read_block("size", size)
            if ring.unbranched_documents() != ring.documents:
                raise ValueError(
                    "The ring's mask keeps documents apart, and so cannot apply to their groups. "
                    "Give the Ring their boundaries as cu_seqlens."
                )
            if key_mask is not None:
                _check_key_mask(key_mask, ring)
        real = None if key_mask is None else ring.unshard(key_mask.bool()).cpu()
        self._token_ring, self._size = ring, size
        self._device = None if key_mask is None else key_mask.device
        self._batch = None if key_mask is None else len(key_mask)
        self._grouping: _Grouping = _grouping(ring, size, real)

    @property
    def ring(self) -> Ring:
        """How the groups are spread, and which documents they belong to."""
        return self._grouping.ring

    @property
    def mask(self) -> masks.Pattern:
        """A token sees the groups of its document that end at it or before it."""
        return self._grouping.mask

    @property
    def numbers(self) -> Tensor:
        """Each own group's number in its document, or -1: `(batch or 1, groups)`, on the CPU."""
        return self._grouping.numbers.clone()

    @property
    def key_mask(self) -> Tensor | None:
        """Which own slots are used, beside the tokens' mask. `None` if no mask left any unused."""
        if self._device is None or not self._grouping.has_unused_slots:
            return None
        return upload(self._grouping.numbers >= 0, self._device).expand(self._batch or 0, -1)

    @untraced
    def gather(self, x: Tensor, overlap: int = 0) -> Tensor:
        """The tokens of this rank's groups: `(batch, groups, overlap + size, ...)`. Differentiable.

        Args:
            x: This rank's shard, `(batch, n, ...)`.
            overlap: Each group begins with so many real tokens from before it. Zeros stand for
                those before its document's start, and fill unused slots.
        """
        ring, size = self._token_ring, self._size
        with ring.checked():
            check_shard("x", x, ring, 2)
            self._check_batch("x", len(x))
            if not isinstance(overlap, int) or overlap < 0:
                raise ValueError(f"overlap is {overlap!r}. Pass a number of tokens, 0 or more.")
        batch, _, *sizes = x.shape
        route = self._grouping.route(ring, batch, overlap)
        sent = x.flatten(0, 1).index_select(0, upload(route.picked, x.device))
        exchange = sent.split(route.sent), [(count, *sizes) for count in route.arriving]
        compared = {"size": size, "overlap": overlap, "the other sizes": (batch, *sizes)}
        compared["whether there is a key_mask"] = self._device is not None
        (arrived,) = ring.all_to_all(exchange, operation="Groups.gather()", compared=compared)
        pool = torch.cat([*arrived, x.new_zeros(1, *sizes)])
        found = pool.index_select(0, upload(route.places.flatten(), x.device))
        return found.view(*route.places.shape, *sizes)

    @untraced
    def tokens(self, chosen: Selection, unfinished: bool = True) -> Selection:
        """A selection of groups as one of their tokens, for `attention(..., causal=True)`.

        With `unfinished`, each query also gets the tokens since its last finished group.
        """
        with self._token_ring.checked():
            if not isinstance(chosen, Selection) or chosen.block != 1:
                raise ValueError("chosen is no Selection of single groups. Select with block=1.")
            check_origin("chosen", chosen, self.ring.seq_len)
            check_shard("chosen.indices", chosen.indices, self._token_ring, 4)
            self._check_batch("chosen.indices", len(chosen.indices))
        grouping, groups, size = self._grouping, chosen.indices, self._size
        batch, _, heads, _ = groups.shape
        members, seen, latest = (upload(x, groups.device) for x in grouping.lookup)
        start, end = seen[..., None, None].unbind(1)
        rows = torch.arange(batch, device=groups.device)[:, None, None, None] % len(members)
        slots = torch.where((groups >= start) & (groups < end), groups, -1)  # The last is empty.
        indices = members[rows, slots].flatten(3)
        if unfinished:
            indices = torch.cat([indices, latest[:, :, None].expand(batch, -1, heads, -1)], dim=3)
        ring = self._token_ring
        tokens = Selection(indices, size // members.shape[2], chosen.distinct)
        return made_for(tokens, ring, Origin(ring.seq_len, needs_causal=unfinished and size > 1))

    def _check_batch(self, name: str, batch: int) -> None:
        document_rows(self._token_ring, batch)
        if self._batch not in (None, batch):
            raise ValueError(
                f"{name} has a batch of {batch}, and the groups' key_mask had {self._batch}. Make "
                "the Groups from this batch's mask."
            )


def _check_key_mask(key_mask: Tensor, ring: Ring) -> None:
    if not isinstance(key_mask, Tensor) or key_mask.is_floating_point() or key_mask.dim() != 2:
        raise TypeError("key_mask is no (batch, n) tensor of bools or integers. Pass one, or None.")
    check_shard("key_mask", key_mask, ring, 2)
    document_rows(ring, len(key_mask))


class _Route(NamedTuple):
    """How the members of groups travel. A token is an index into its rank's flattened batch."""

    picked: Tensor  # The own tokens that the ranks need, rank after rank.
    sent: list[int]
    arriving: list[int]
    places: Tensor  # `(batch, own groups, members)`: in what arrives, which zeros then follow.


class _Lookup(NamedTuple):
    """From groups to tokens, in int32. If no group has a gap, its first token stands for all."""

    members: Tensor  # `(rows, slots + 1, 1 or size)`: positions, or -1.
    seen: Tensor  # `(rows, 2, own tokens)`: the slots that each token sees.
    unfinished: Tensor  # `(rows, own tokens, 1 or size)`.


def _grouping(ring: Ring, size: int, real: Tensor | None) -> "_Grouping":
    """All layers get the same, so that they share its ring's plans."""
    if real is not None and real.all():
        real = None
    key = size, None if real is None else (len(real), *_edges(real).nonzero().flatten().tolist())
    kept = _groupings.setdefault(ring, Cache(budget=0, always_kept=_KEPT))
    if (found := kept.get(key)) is None:
        with torch.inference_mode(False):
            found = _Grouping(ring, size, real)
        kept.put(key, found)
    return found


def _edges(real: Tensor) -> Tensor:
    return real != F.pad(real, (1, 0))[:, :-1]


class _Grouping:
    """The groups of all ranks, on the host. A token's count is of the real ones before it."""

    def __init__(self, ring: Ring, size: int, real: Tensor | None) -> None:
        length, bounds = ring.seq_len, torch.tensor(ring.documents, device="cpu")
        real = torch.ones(1, length, dtype=torch.bool, device="cpu") if real is None else real
        rows = max(len(real), len(bounds))
        real, bounds = real.expand(rows, -1), bounds.expand(rows, -1).contiguous()
        counts = F.pad(real.cumsum(1), (1, 0))
        # The positions of the real tokens by their count, and last one that stands for none.
        self._by_count = F.pad((~real).byte().argsort(dim=1, stable=True), (0, 1), value=-1)
        before = counts.gather(1, bounds)
        slot_bounds = F.pad((before.diff() // size).cumsum(1), (1, 0))
        totals = slot_bounds[:, -1:].clone()
        self._size, slots = size, int(totals.max())
        self.has_unused_slots = bool((totals < slots).any())

        slot = _counting(slots).expand(rows, -1)
        document = _document_of(slot, slot_bounds)
        self._numbers = torch.where(slot < totals, slot - slot_bounds.gather(1, document), -1)
        self._first_counts = before.gather(1, document) + size * self._numbers

        document = _document_of(_counting(length).expand(rows, -1), bounds)
        start, so_far = slot_bounds.gather(1, document), counts[:, 1:] - before.gather(1, document)
        seen = torch.stack([start, start + so_far // size], dim=1)
        self.mask = masks.intervals(*seen.unbind(1))

        members = self._members(0)
        layout: str | Tensor = "striped"  # Last tokens might all lie on one rank of such a ring.
        if not ring.shards.interleaved:
            layout = _owners(ring.shards)[0][members[int(totals.argmax()), :, -1]]
        slot_bounds[:, -1] = slots
        packing = slot_bounds if bounds.shape[1] > 2 else None
        self.ring = Ring(slots, ring.group, layout=layout, cu_seqlens=packing)
        mark_pooled(self.ring)
        self.numbers = self._numbers[:, self.ring.positions]
        self._routes: dict[tuple[int, int], _Route] = {}

        own, place = ring.peek_positions(), _counting(size)
        spare = (so_far[:, own] % size)[..., None]
        latest = self._positions(counts[:, own + 1, None] - spare + place, place < spare)
        if not _has_gaps(real, so_far % size, bounds):
            members, latest = members[..., :1], latest[..., :1]
        members = F.pad(members, (0, 0, 0, 1), value=-1)
        self.lookup = _Lookup(members.int(), seen[..., own].int(), latest.int())

    def route(self, ring: Ring, batch: int, overlap: int) -> _Route:
        """The route from the tokens of `ring`."""
        if (batch, overlap) not in self._routes:
            with torch.inference_mode(False):
                self._routes[batch, overlap] = self._find_route(ring, batch, overlap)
        return self._routes[batch, overlap]

    def _find_route(self, ring: Ring, batch: int, overlap: int) -> _Route:
        members = self._members(overlap).expand(batch, -1, -1)
        (owners, indices), (readers, _) = _owners(ring.shards), _owners(self.ring.shards)
        senders = F.pad(owners, (0, 1), value=ring.size)[members]  # No rank sends the zeros.

        row, slot, _ = mine = (senders == ring.rank).nonzero(as_tuple=True)
        picked = row * ring.shards.counts[ring.rank] + indices[members[mine]]
        sent = readers[slot].bincount(minlength=ring.size).tolist()

        senders = senders[:, self.ring.peek_positions()]
        *arriving, _ = senders.flatten().bincount(minlength=ring.size + 1).tolist()
        places = senders.flatten().argsort(stable=True).argsort().clamp(max=sum(arriving))
        order = readers[slot].argsort(stable=True)
        return _Route(picked[order], sent, arriving, places.view(senders.shape))

    def _members(self, overlap: int) -> Tensor:
        """The positions of each slot's tokens, or -1: `(rows, slots, overlap + size)`."""
        place, numbers = _counting(overlap + self._size) - overlap, self._numbers[..., None]
        exists = (numbers >= 0) & (numbers * self._size + place >= 0)
        return self._positions(self._first_counts[..., None] + place, exists)

    def _positions(self, counts: Tensor, exists: Tensor) -> Tensor:
        rows = _counting(len(counts))[:, None, None]
        return self._by_count[rows, torch.where(exists, counts, -1)]


def _has_gaps(real: Tensor, spare: Tensor, bounds: Tensor) -> bool:
    """Whether a real token joins a group after padding. `spare` counts the group up to each."""
    begins = torch.zeros(len(real), real.shape[1] + 1, dtype=torch.bool, device="cpu")
    begins.scatter_(1, bounds, True)
    return bool((real[:, 1:] & ~real[:, :-1] & (spare[:, :-1] > 0) & ~begins[:, 1:-1]).any())


def _document_of(places: Tensor, bounds: Tensor) -> Tensor:
    found = torch.searchsorted(bounds, places.contiguous(), right=True) - 1
    return found.clamp(max=bounds.shape[1] - 2)


def _owners(shards: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each position, the rank that holds it and its index there."""
    held = list(shards)
    owners, indices = torch.empty(2, sum(map(len, held)), dtype=torch.int64, device="cpu")
    for rank, positions in enumerate(held):
        owners[positions], indices[positions] = rank, _counting(len(positions))
    return owners, indices


def _counting(stop: int) -> Tensor:
    return torch.arange(stop, device="cpu")
