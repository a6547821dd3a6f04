"""What the cost model knows of a ring: the work and the traffic of a sample of its ranks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import sub
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.demand import Demand


class Sample(NamedTuple):
    """One rank. Each sequence has an entry for every hop, and at hop 0 nothing moves."""

    rank: int
    queries: int
    keys: int
    pairs: Sequence[float]  # About the visible pairs of a batch row, with the keys from there.
    fetched: Sequence[tuple[range, ...]]  # What it reads from the rank that far behind.
    served: Sequence[tuple[range, ...]]  # What the rank that far ahead reads from it.


def sample_ranks(demand: Demand, count: int) -> list[int]:
    """`count` evenly spaced ranks, and those that fetch and that serve the most, if known."""
    if demand.size <= count:
        return list(range(demand.size))
    busiest, reads = [], demand.reads
    if reads is not None:
        for ranks in (reads.readers, reads.owners):
            totals = ranks.new_zeros(demand.size).index_add_(0, ranks, reads.keys).tolist()
            busiest.append(totals.index(max(totals)))
    return sorted({*busiest, *(i * (demand.size - 1) // (count - 1) for i in range(count))})


def survey(demand: Demand, ranks: Sequence[int], points: int) -> list[Sample]:
    """The samples of `ranks`, whose work is estimated from `points` queries of each."""
    size, spans, samples = demand.size, demand.spans, []
    for rank, pairs in zip(ranks, _pairs_by_owner(demand, ranks, points), strict=True):
        owners = [(rank - hop) % size for hop in range(1, size)]
        fetched = [(), *(spans(owner, rank) for owner in owners)]
        served = [(), *(spans(rank, reader) for reader in reversed(owners))]
        by_hop = [pairs[rank], *(pairs[owner] for owner in owners)]
        counts = demand.queries.counts[rank], demand.keys.counts[rank]
        samples.append(Sample(rank, *counts, by_hop, fetched, served))
    return samples


def total_pairs(demand: Demand, points: int) -> list[float]:
    """About the visible pairs of a batch row on each rank, from `points` queries of each."""
    totals = []
    for rank, count in enumerate(demand.queries.counts):
        widths = _intervals(demand, [rank], points).diff(dim=1)
        totals.append(int(widths.sum()) * count * demand.mask.band_count / widths.numel())
    return totals


def _pairs_by_owner(demand: Demand, ranks: Sequence[int], points: int) -> Iterator[list[float]]:
    """For each of `ranks`, about the visible pairs of a batch row with each owner's keys."""
    rows, counts = _intervals(demand, ranks, points).tolist(), demand.keys.counts
    for index, rank in enumerate(ranks):
        own = slice(index * points, (index + 1) * points)
        starts, stops = (sorted(chain(*(row[side][own] for row in rows))) for side in (0, 1))
        weight = demand.queries.counts[rank] * demand.mask.band_count / len(starts)
        if demand.tiling is None:  # Interleaved shards have their share of every interval.
            each_key = weight * (sum(stops) - sum(starts)) / max(sum(counts), 1)
            yield [each_key * count for count in counts]
            continue
        edges, owners = demand.tiling
        before = map(sub, _distances(starts, edges), _distances(stops, edges))
        pairs = [0.0] * demand.size
        for owner, (earlier, later) in zip(owners, pairwise(before), strict=True):
            pairs[owner] += weight * (later - earlier)
        yield pairs


def _distances(bounds: list[int], edges: list[int]) -> list[int]:
    """For each edge, its summed distance from those of the ascending `bounds` that precede it."""
    sums = list(accumulate(bounds, initial=0))
    passed = [bisect_left(bounds, edge) for edge in edges]
    return [count * edge - sums[count] for count, edge in zip(passed, edges, strict=True)]


def _intervals(demand: Demand, ranks: Sequence[int], points: int) -> Tensor:
    """What `points` evenly spaced queries of each rank see: `(bands * rows, 2, queries)`."""
    shards, middles = demand.queries, range(1, 2 * points, 2)
    if not any(shards.counts):
        return torch.zeros(1, 2, len(ranks) * points, dtype=torch.int64, device="cpu")
    positions = []
    for rank in ranks:
        if count := shards.counts[rank]:
            positions += [shards.position(rank, i * count // (2 * points)) for i in middles]
        else:
            positions += [0] * points  # An empty shard has no weight, so any position will do.
    return demand.mask.intervals(torch.tensor(positions, device="cpu"))
