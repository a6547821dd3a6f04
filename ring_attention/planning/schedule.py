"""The strategies: which hops each step serves. This is all that the ranks must agree on.

Rank `r` is `hop` hops after rank `r - hop`. Step 0 is a rank's own keys, and each later step serves
a set of hops that is the same on every rank, so that sends and receives always pair up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ring_attention.planning.demand import KEYS_PER_UNREAD_KEY, Demand
from ring_attention.planning.fabric import CHANNELS

STRATEGIES = ("auto", "ring", "gather")
GATHER_SHARDS = 8  # The most that a rank fetches, or serves, in one step.
# The first and the last of three waves each have this share of the hops. They are the short ones,
# since only own keys hide the first fetch and the last return.
_OUTER_WAVE_SHARE = 2 / 7


class Schedule(NamedTuple):
    """The hops of each step. A step may be empty on some ranks, or even on all."""

    strategy: str
    hops: Sequence[Sequence[int]]
    width: int = CHANNELS  # Of the communicator that carries it.
    in_waves: bool = False  # Whether its steps are the parts of a gather that would fit in one.


def make_schedule(demand: Demand, strategy: str) -> Schedule:
    """The schedule of `strategy`, which is `"ring"` or `"gather"`."""
    size, used = demand.size, demand.hops
    if strategy == "ring":
        return Schedule(strategy, [range(hop, hop + 1) for hop in range(max(used, default=0) + 1)])

    # A rank's work comes mostly from a stretch of neighbouring owners. Taking the hops in turn
    # spreads it over all steps, where stretches of hops would leave ranks waiting for each other.
    count = _gather_steps(demand)
    steps = [range(first, size, count) for first in range(1, count + 1)]
    # Keys go out over a step's hops while the gradients of two steps before go home. Steps with
    # opposite hops become neighbours, so that those two never go to the same peer.
    steps.sort(key=lambda step: min(step[0], size - step[-1]))
    return Schedule(strategy, [range(1), *(s for s in steps if any(hop in used for hop in s))])


def make_waves(demand: Demand) -> Schedule:
    """A gather that would fit in one step, in up to three. Each hides the others' transfers."""
    # As in any gather, opposite hops must lie in one step or in neighbouring ones.
    hops = sorted(demand.hops, key=lambda hop: (min(hop, demand.size - hop), hop))
    middle = round(_OUTER_WAVE_SHARE * len(hops))
    last = len(hops) - middle
    waves = [wave for wave in (hops[:middle], hops[middle:last], hops[last:]) if wave]
    return Schedule("gather", [range(1), *waves], in_waves=len(waves) > 1)


def _gather_steps(demand: Demand) -> int:
    """A number of steps, near the least, in which no rank moves more than `GATHER_SHARDS`."""
    size = demand.size
    if demand.tiling is None:  # Interleaved shards laid end to end would form no band.
        return size - 1
    enough = -(-(size - 1) // GATHER_SHARDS)  # Then no step has more peers than that.
    if enough <= 1 or demand.reads is None or not demand.hops:
        return enough

    shard = max(demand.keys.counts)
    limit = GATHER_SHARDS * shard * KEYS_PER_UNREAD_KEY // (KEYS_PER_UNREAD_KEY + 1)
    readers, owners, keys = demand.reads
    hops, count = (readers - owners) % size, 1
    while count < enough:
        most = 0
        for ranks in (readers, owners):
            turns, turn = (ranks * count + hops % count).unique(return_inverse=True)
            most = max(most, int(torch.zeros_like(turns).index_add_(0, turn, keys).max()))
        if most <= limit:
            return count
        count = max(count + 1, count * most // limit)
    return enough
