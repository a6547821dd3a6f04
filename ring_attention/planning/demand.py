"""Which keys each rank reads from each other rank. Every rank gets the same answers.

A rank's needs are a few runs of positions, so those of all ranks are cheap to hold. What one rank
reads from another is worked out from them only when it is asked for, since a table of all pairs
would grow with the square of the ring.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.mask import BoundMask
from ring_attention.masks.table import BandTable
from ring_attention.planning.shards import RunShards, Shards, join_runs

KEYS_PER_UNREAD_KEY = 16  # A message may grow by one part in this many to become one span.
_FEW_RANKS = 8  # Asking about every pair of so few is faster than listing their reads.
_READS_A_RANK = 128  # Reads are listed only while there are at most so many, on average.

# Disjoint runs of positions, as `[start, stop, start, stop, ...]` in ascending order.
Bounds = list[int]


class Tiling(NamedTuple):
    """The runs of all owners' keys, in order of position."""

    edges: list[int]  # Where each run begins, and where the last one ends.
    owners: list[int]


class Reads(NamedTuple):
    """Rank `readers[i]` reads `keys[i]` keys from one run of another rank, `owners[i]`."""

    readers: Tensor
    owners: Tensor
    keys: Tensor


class Demand:
    """What each shard of `queries` reads of each shard of `keys` under `mask`.

    It may include a key that no query of the reader sees, but misses none that one does.
    """

    def __init__(self, mask: BoundMask, queries: Shards, keys: Shards) -> None:
        self.mask, self.queries, self.keys, self.size = mask, queries, keys, len(queries)
        self._needs = _find_needs(mask, queries)
        self._spans: dict[tuple[int, int], tuple[range, ...]] = {}

    def spans(self, owner: int, reader: int) -> tuple[range, ...]:
        """The indices in `owner`'s shard of what `reader` reads, joined across narrow gaps."""
        spans = self._spans.get((owner, reader))
        if spans is None:
            spans = self._spans[owner, reader] = self._find_spans(owner, reader)
        return spans

    def blocks_held(self, rank: int) -> list[range]:
        """For each hop of the ring strategy, the span of its owner's shard that `rank` holds.

        That is the shortest span with all that this rank, or any later one on its way, reads.
        """
        blocks, needed = [range(0)] * self.size, Bounds()
        for hop in reversed(range(1, self.size)):  # At each hop less, one more rank is on its way.
            self._include(needed, (rank + self.size - 1 - hop) % self.size)
            blocks[hop] = self._hull((rank - hop) % self.size, needed)
        return blocks

    def blocks_lent(self, owner: int) -> list[range]:
        """For each hop, the span of `owner`'s shard that `blocks_held` puts that far away."""
        blocks, needed = [range(0)] * self.size, Bounds()
        for hop in reversed(range(1, self.size)):
            self._include(needed, (owner + hop) % self.size)
            blocks[hop] = self._hull(owner, needed)
        return blocks

    @cached_property
    def tiling(self) -> Tiling | None:
        """Who owns which run of keys, or `None` if the shards are interleaved."""
        if not isinstance(self.keys, RunShards):
            return None
        runs = sorted((run.stop, owner) for owner, own in enumerate(self.keys.runs) for run in own)
        return Tiling([0, *(stop for stop, _ in runs)], [owner for _, owner in runs])

    @cached_property
    def reads(self) -> Reads | None:
        """All reads between ranks, or `None` if they are too many to list or the ring is small."""
        if self.size <= _FEW_RANKS or self.tiling is None:
            return None
        edges, owners = map(_tensor, self.tiling)
        listed = [(r, need.start, need.stop) for r, own in enumerate(self._needs) for need in own]
        readers, starts, stops = _tensor(listed).view(-1, 3).T.contiguous()
        first_runs = torch.searchsorted(edges, starts, right=True) - 1
        counts = torch.searchsorted(edges, stops) - first_runs
        if int(counts.sum()) > _READS_A_RANK * self.size:
            return None
        # Each need meets consecutive runs. List all those meetings, need by need.
        need = torch.repeat_interleave(counts)
        run = torch.arange(len(need), device="cpu") + (first_runs + counts - counts.cumsum(0))[need]
        keys = edges[run + 1].minimum(stops[need]) - edges[run].maximum(starts[need])
        meetings = torch.stack([readers[need], owners[run], keys])
        return Reads(*meetings[:, meetings[0] != meetings[1]])

    @cached_property
    def hops(self) -> Collection[int]:
        """The distances at which some rank may read from another."""
        hops, ranks = range(1, self.size), range(self.size)
        if self.size <= _FEW_RANKS:
            return {h for h in hops if any(self.spans(r, (r + h) % self.size) for r in ranks)}
        if self.reads is None:
            return hops
        return set(((self.reads.readers - self.reads.owners) % self.size).tolist())

    def _find_spans(self, owner: int, reader: int) -> tuple[range, ...]:
        spans, before = [], self.keys.before
        for need in self._needs[reader]:
            if span := range(before(owner, need.start), before(owner, need.stop)):
                spans.append(span)
        if len(spans) < 2:
            return tuple(spans)
        if not isinstance(self.keys, RunShards):  # Interleaved shards are cut only at their ends.
            return (range(spans[0].start, spans[-1].stop),)
        gap = sum(map(len, spans)) // (KEYS_PER_UNREAD_KEY * (len(spans) - 1))
        return tuple(join_runs(spans, gap))

    def _include(self, needed: Bounds, reader: int) -> None:
        for need in self._needs[reader]:
            # An odd index lies inside a run, whose own bound then stays.
            first, last = bisect_left(needed, need.start), bisect_right(needed, need.stop)
            needed[first:last] = [need.start, need.stop][first % 2 : 2 - last % 2]

    def _hull(self, owner: int, needed: Bounds) -> range:
        """The shortest span of `owner`'s shard with all of its keys that are `needed`."""
        start = stop = None
        for run in self.keys.cover(owner):
            first, last = bisect_right(needed, run.start), bisect_left(needed, run.stop)
            if first < last or first % 2:
                if start is None:
                    start = run.start if first % 2 else needed[first]
                stop = run.stop if last % 2 else needed[last - 1]
        if start is None or stop is None:
            return range(0)
        return range(self.keys.before(owner, start), self.keys.before(owner, stop))


def _find_needs(mask: BoundMask, queries: Shards) -> Sequence[Sequence[range]]:
    """For each rank, the runs of key positions that its queries see in any batch row."""
    covers = [queries.cover(rank) for rank in range(len(queries))]
    if isinstance(mask, BandTable):
        by_run = zip(*mask.keys_seen(list(chain(*covers))), strict=True)
        seen = (chain(*bands) for bands in by_run)
        return [join_runs(chain(*islice(seen, len(cover)))) for cover in covers]
    ends = [position for cover in covers for run in cover for position in (run[0], run[-1])]
    intervals = mask.intervals(_tensor(ends))
    # Intervals never fall, so a run needs the keys from its first start to its last stop.
    rows = [map(range, starts[0::2], stops[1::2]) for starts, stops in intervals.tolist()]
    needs = map(_across_rows, zip(*rows, strict=True)) if len(rows) > 1 else rows[0]
    return [join_runs(islice(needs, len(cover))) for cover in covers]


def _across_rows(needs: Sequence[range]) -> range:
    starts, stops = [need.start for need in needs if need], [need.stop for need in needs if need]
    return range(min(starts, default=0), max(stops, default=0))


def _tensor(numbers: Sequence[object]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
