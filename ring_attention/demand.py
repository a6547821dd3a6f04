"""Which keys each rank reads from each other rank. Every rank works out the same answer.

It is found between runs of consecutive tokens, not between tokens, so its cost depends on the
number of ranks and hardly on the length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import Mask

NOWHERE = 2**40  # The start of an empty span, whose stop is 0: neutral when spans are joined.
_RUNS_A_RANK = 4  # Beyond this, a message for each run would cost more than it saves.


class Runs(NamedTuple):
    """All shards, cut where their positions jump, in order of owner and then of position."""

    owner: Tensor
    first: Tensor  # Whole-sequence positions.
    last: Tensor
    interleaved: bool  # There were too many jumps, so each shard is left whole.


class Demand(NamedTuple):
    """What each rank reads of each run of keys."""

    runs: Runs
    start: Tensor  # `(readers, runs)`, an index into the owner's shard, as is `stop`.
    stop: Tensor
    work: Tensor  # `(readers, owners)`: visible pairs in a batch row, estimated from samples.
    shard: int  # The most keys that a rank owns.

    def spans(self) -> tuple[Tensor, Tensor]:
        """The start and stop of all that a reader needs of an owner, each `(readers, owners)`."""
        return _join(self.start, self.stop, self.runs.owner, len(self.work), dim=1)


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

    first, last = mask.intervals(torch.cat([queries.first, queries.last])).tensor_split(2, dim=2)
    start = torch.maximum(first[:, 0, :, None], keys.first)
    stop = torch.minimum(last[:, 1, :, None], keys.last + 1)
    start, stop = _neutral_if_empty(start, stop)
    spans = torch.stack(_join(start.amin(0), stop.amax(0), queries.owner, size, dim=0))

    # From whole-sequence positions to indices into each owner's shard.
    by_run = spans.permute(2, 0, 1).contiguous()
    by_owner = by_run.split(torch.bincount(keys.owner, minlength=size).tolist())
    local = torch.cat(list(map(torch.searchsorted, kv_positions, by_owner)))
    start, stop = _neutral_if_empty(*local.permute(1, 2, 0).unbind())
    work = _work(mask, positions, kv_positions, samples)
    return Demand(keys, start, stop, work, max(map(Tensor.numel, kv_positions)))


def _runs(positions: Sequence[Tensor], most: int) -> Runs:
    joined = torch.cat(list(positions))
    counts = joined.new_tensor([held.numel() for held in positions])
    ends = counts.cumsum(0)
    shard_starts = (ends - counts)[counts > 0]
    starts = joined.diff().sub_(1).nonzero()[:, 0] + 1
    if len(starts) <= most:
        starts = torch.cat([shard_starts, starts]).unique()
    interleaved = len(starts) > most
    if interleaved:
        starts = shard_starts
    stops = torch.cat([starts, ends[-1:]])[1:]
    owner = torch.searchsorted(ends, starts, right=True)
    return Runs(owner, joined[starts], joined[stops - 1], interleaved)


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


def _work(
    mask: Mask, positions: Sequence[Tensor], kv_positions: Sequence[Tensor], samples: int
) -> Tensor:
    size = len(positions)
    counts = torch.tensor([held.numel() for held in positions], device="cpu")
    if not counts.any():
        return counts.new_zeros(size, size)
    middles = torch.arange(1, 2 * samples, 2, device="cpu") * counts[:, None] // (2 * samples)
    shards = [held if held.numel() else counts.new_zeros(1) for held in positions]
    intervals = mask.intervals(torch.cat(list(map(torch.take, shards, middles.unbind()))))
    intervals = intervals.view(-1, 2, size, samples)
    sums = [torch.searchsorted(keys, intervals).sum((0, 3)) for keys in kv_positions]
    start, stop = torch.stack(sums, dim=2).unbind()
    return (stop - start) * counts[:, None] // (samples * len(intervals))
