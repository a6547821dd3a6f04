"""Which keys each rank reads from each other rank. Every rank works out the same answer.

It is found between runs of consecutive tokens, not between tokens, so its cost depends on the
number of ranks and hardly on the length.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import Mask
from ring_attention.masks.mask import consecutive_runs

NOWHERE = 2**40  # The start of an empty span, whose stop is 0: neutral when spans are joined.
_RUNS_A_RANK = 4  # Beyond this, a message for each run would cost more than it saves.

# A figure for each pair of ranks. Lists, since so few would not repay a tensor operation.
Table = Sequence[Sequence[int]]


class Runs(NamedTuple):
    """All shards, cut where their positions jump, in order of owner and then of position."""

    owner: Tensor
    start: Tensor  # Indices into the owner's shard.
    stop: Tensor
    first: Tensor  # Whole-sequence positions.
    last: Tensor
    interleaved: bool  # There were too many jumps, so each shard is left whole.


class Demand(NamedTuple):
    """What each rank reads of each run of keys, and of each owner in all."""

    runs: Runs
    spans: Tensor  # `(runs, readers, 2)`: a start and a stop in the owner's shard.
    start: Table  # `(owners, readers)`, as are the next three: the span over all the owner's runs.
    stop: Table
    keys: Table  # Without the gaps in that span.
    work: Table  # Visible pairs in a batch row, estimated from samples.
    shard: int  # The most keys that a rank owns.


def find_demand(
    mask: Mask,
    positions: Sequence[Tensor],
    kv_positions: Sequence[Tensor],
    head_split: int = 1,
    samples: int = 16,
) -> Demand:
    """The demand under `mask`, when each shard joins those of `head_split` ranks."""
    size = len(positions)
    most = _RUNS_A_RANK * size * head_split
    queries = _runs(positions, most)
    keys = queries if kv_positions is positions else _runs(kv_positions, most)

    start, stop, pairs = _survey(mask, queries, kv_positions, samples * size)
    start = start.index_select(1, keys.owner).maximum(keys.start[:, None])
    stop = stop.index_select(1, keys.owner).minimum(keys.stop[:, None])
    start, stop = _neutral_if_empty(start, stop)
    start, stop = _join(start.amin(0), stop.amax(0), queries.owner, size, dim=1)

    zeros = start.new_zeros(size, size)
    read = zeros.index_add(0, keys.owner, (stop - start).clamp_(min=0))
    work = zeros.index_add(1, queries.owner, pairs)
    first, last = _join(start, stop, keys.owner, size, dim=0)
    spans, shard = torch.stack([start, stop], dim=2), max(map(Tensor.numel, kv_positions))
    return Demand(keys, spans, first.tolist(), last.tolist(), read.tolist(), work.tolist(), shard)


def _runs(positions: Sequence[Tensor], most: int) -> Runs:
    rows: list[tuple[int, ...]] = []
    for owner, held in enumerate(positions):
        runs = consecutive_runs(held, most - len(rows))
        if runs is None:
            shards = [(r, shard) for r, shard in enumerate(positions) if len(shard)]
            rows = [(r, 0, len(shard), int(shard[0]), int(shard[-1])) for r, shard in shards]
            break
        spans = pairwise(accumulate(map(len, runs), initial=0))
        rows += [(owner, *span, run[0], run[-1]) for span, run in zip(spans, runs, strict=True)]
    columns = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 5).unbind(1)
    return Runs._make((*columns, runs is None))


def _survey(
    mask: Mask, queries: Runs, kv_positions: Sequence[Tensor], samples: int
) -> tuple[Tensor, Tensor, Tensor]:
    """What each run of queries sees of each shard, from about `samples` queries in all.

    Returns the start and the stop, `(rows, owners, runs)`, and the pairs, `(owners, runs)`.
    """
    # Each run's first query, the middles of its equal parts, and its last query.
    parts = -(-samples // max(len(queries.owner), len(kv_positions)))
    halves = queries.first.new_tensor([0, *range(1, 2 * parts, 2), 2 * parts])[:, None]
    strides = queries.stop - queries.start - 1
    index = halves * strides // (2 * parts)  # A whole token, so that stripes are met exactly.
    points = queries.first + index * (queries.last - queries.first) // strides.clamp(min=1)

    intervals = mask.intervals(points.flatten()).unflatten(2, points.shape)
    ranges = intervals.new_empty((len(kv_positions), *intervals.shape), dtype=torch.int32)
    for held, out in zip(kv_positions, ranges.unbind(), strict=True):
        torch.searchsorted(held, intervals, out_int32=True, out=out)
    start, stop = ranges.transpose(0, 1).unbind(2)
    seen = stop[:, :, 1:-1].sub_(start[:, :, 1:-1]).sum((0, 2))
    pairs = seen * (strides + 1) // (parts * len(intervals))
    return start[:, :, 0], stop[:, :, -1], pairs


def _neutral_if_empty(start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    empty = start >= stop
    return start.masked_fill(empty, NOWHERE), stop.masked_fill(empty, 0)


def _join(start: Tensor, stop: Tensor, rank: Tensor, size: int, dim: int) -> tuple[Tensor, Tensor]:
    """For each rank, the shortest span that covers those along `dim` that belong to it."""
    shape = list(start.shape)
    shape[dim] = size
    index = rank.unsqueeze(1 - dim).expand_as(start)
    return (
        start.new_full(shape, NOWHERE).scatter_reduce_(dim, index, start, "amin"),
        stop.new_zeros(shape).scatter_reduce_(dim, index, stop, "amax"),
    )
