"""The strategies: at which step each rank gets which keys, for all ranks at once.

Rank `r` is `hop` hops after rank `r - hop`. Step 0 is a rank's own keys, and each later step serves
a set of hops that is the same on every rank, so that sends and receives always pair up.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.demand import Demand

STRATEGIES = ("auto", "ring", "gather")
GATHER_SHARDS = 8  # The most that a rank fetches, or serves, in one step.


class Schedule(NamedTuple):
    """The steps of all ranks, in figures that are each `(steps, ranks)`."""

    strategy: str
    hops: list[range]
    work: Tensor  # Visible pairs in a batch row.
    received: Tensor  # Keys.
    sent: Tensor


def make_schedule(demand: Demand, strategy: str) -> Schedule:
    """The schedule of `strategy`, which is `"ring"` or `"gather"`."""
    size = len(demand.work)
    if strategy == "ring":
        start, stop = travelling_spans(demand)
        received = _by_reader((stop - start).clamp(min=0))
        sent = received.roll(-1, dims=1)
    else:
        keys = (demand.stop - demand.start).clamp(min=0)
        sent = _by_hop(keys.new_zeros(size, size).index_add_(1, demand.runs.owner, keys))
        received = _by_reader(sent)
    figures = torch.stack([_by_reader(_by_hop(demand.work)), received, sent], dim=1)
    figures[0, 1:] = 0  # Own keys do not move.

    # Interleaved shards, laid end to end, would not be sorted by position, and form no band.
    count = size - 1
    if strategy == "gather" and not demand.runs.interleaved and count:
        count = _fewest_steps(figures[:, 1:], GATHER_SHARDS * demand.shard)
    figures = _by_step(figures, count)
    steps = figures[:, 1].any(1).nonzero()[:, 0].tolist()
    hops = [range(1), *(range(step, size, count) for step in steps)]
    return Schedule(strategy, hops, *figures[[0, *steps]].unbind(1))


def travelling_spans(demand: Demand) -> tuple[Tensor, Tensor]:
    """The start and stop, `(hops, owners)`, of what is still read at that hop or a later one."""
    start, stop = (_by_hop(bound).flip(0) for bound in demand.spans())
    return start.cummin(0).values.flip(0), stop.cummax(0).values.flip(0)


def _fewest_steps(keys: Tensor, limit: int) -> int:
    """A number of steps, near the least, none of which moves more than `limit` at any rank."""
    count = 1
    while (most := int(_by_step(keys, count).max())) > limit:
        count = min(max(count + 1, count * most // limit), len(keys) - 1)
    return count


def _by_step(table: Tensor, count: int) -> Tensor:
    """Sum `(hops, ...)` into step 0 and `count` more, to which the other hops are dealt in turn.

    A rank's work comes mostly from a stretch of neighbouring owners. Dealing spreads that over all
    steps, where cutting the hops into stretches would leave ranks waiting for each other.
    """
    if count == len(table) - 1:
        return table
    steps = torch.arange(-1, len(table) - 1, device="cpu") % count + 1
    steps[0] = 0
    return table.new_zeros(count + 1, *table.shape[1:]).index_add_(0, steps, table)


def _by_hop(table: Tensor) -> Tensor:
    """From `(readers, owners)` to `(hops, owners)`."""
    return table.gather(0, _shifted(len(table), 1))


def _by_reader(table: Tensor) -> Tensor:
    """From `(hops, owners)` to `(hops, readers)`."""
    return table.gather(1, _shifted(len(table), -1))


@functools.lru_cache(maxsize=8)
def _shifted(size: int, direction: int) -> Tensor:
    """The rank that is so many hops from each rank, `(hops, ranks)`."""
    ranks = torch.arange(size, device="cpu")
    return (ranks + direction * ranks[:, None]) % size
