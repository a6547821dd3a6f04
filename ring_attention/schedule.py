"""The strategies: at which step each rank gets which keys, for all ranks at once.

Rank `r` is `hop` hops after rank `r - hop`. Step 0 is a rank's own keys, and each later step serves
a range of hops that is the same on every rank, so that sends and receives always pair up.
"""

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
        moved = (stop - start).clamp(min=0)
        moved[0] = 0
        received = _by_reader(moved)
        sent = received.roll(-1, dims=1)
        hops = [range(hop, hop + 1) for hop in range(1 + int(moved.any(1).sum()))]
    else:
        keys = (demand.stop - demand.start).clamp(min=0)
        sent = _by_hop(keys.new_zeros(size, size).index_add_(1, demand.runs.owner, keys))
        sent[0] = 0
        received = _by_reader(sent)
        # Interleaved shards, laid end to end, would not be sorted by position, and form no band.
        limit = 0 if demand.runs.interleaved else GATHER_SHARDS * demand.shard
        hops = _pack(torch.cat([received, sent], dim=1), limit)

    edges = sent.new_tensor([(served.start, served.stop) for served in hops])
    by_hop = torch.stack([_by_reader(_by_hop(demand.work)), received, sent])
    totals = torch.nn.functional.pad(by_hop.cumsum(1), (0, 0, 1, 0))
    return Schedule(strategy, hops, *(totals[:, edges[:, 1]] - totals[:, edges[:, 0]]))


def travelling_spans(demand: Demand) -> tuple[Tensor, Tensor]:
    """The start and stop, `(hops, owners)`, of what is still read at that hop or a later one."""
    start, stop = (_by_hop(bound).flip(0) for bound in demand.spans())
    return start.cummin(0).values.flip(0), stop.cummax(0).values.flip(0)


def _pack(keys: Tensor, limit: int) -> list[range]:
    """Hop 0, then ranges of hops that move at most `limit` in any column of `keys`, or one hop."""
    totals, busy = keys.cumsum(0), keys.any(1).tolist()
    hops = [range(1)]
    for hop in range(1, len(keys)):
        if busy[hop] and hop >= hops[-1].stop:
            fitting = int(((totals[hop:] - totals[hop - 1]).amax(1) <= limit).sum()) if limit else 0
            hops.append(range(hop, hop + max(fitting, 1)))
    return hops


def _by_hop(table: Tensor) -> Tensor:
    """From `(readers, owners)` to `(hops, owners)`."""
    ranks = torch.arange(len(table), device="cpu")
    return table.gather(0, (ranks + ranks[:, None]) % len(table))


def _by_reader(table: Tensor) -> Tensor:
    """From `(hops, owners)` to `(hops, readers)`."""
    ranks = torch.arange(len(table), device="cpu")
    return table.gather(1, (ranks - ranks[:, None]) % len(table))
