"""The strategies: at which step each rank gets which keys, for all ranks at once.

Rank `r` is `hop` hops after rank `r - hop`. Step 0 is a rank's own keys, and each later step serves
a set of hops that is the same on every rank, so that sends and receives always pair up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ring_attention.planning.demand import Demand, Table

STRATEGIES = ("auto", "ring", "gather")
GATHER_SHARDS = 8  # The most that a rank fetches, or serves, in one step.


class Schedule(NamedTuple):
    """The steps of all ranks, in figures that are each `(steps, ranks)`."""

    strategy: str
    hops: list[range]
    work: Table  # Visible pairs in a batch row.
    received: Table  # Keys.
    sent: Table


def make_schedule(demand: Demand, strategy: str) -> Schedule:
    """The schedule of `strategy`, which is `"ring"` or `"gather"`."""
    size = len(demand.work)
    nothing = [0] * size  # Own keys do not move.
    if strategy == "ring":
        spans = zip(*travelling_spans(demand), strict=True)
        held = [[b - a if a < b else 0 for a, b in zip(*span, strict=True)] for span in spans]
        received = _by_reader([nothing, *held[1:]])
        sent: Table = [[*row[1:], row[0]] for row in received]
    else:
        sent = [nothing, *_by_hop(demand.keys)[1:]]
        received = _by_reader(sent)

    # Interleaved shards, laid end to end, would not be sorted by position, and form no band.
    count = size - 1
    if strategy == "gather" and not demand.runs.interleaved and count:
        count = _fewest_steps(received, sent, GATHER_SHARDS * demand.shard)
    steps = _dealt(size, count)
    if strategy == "gather":
        # Keys go out over a step's hops while the gradients of two steps before go home. Steps with
        # opposite hops become neighbours, so that those two never go to the same peer.
        steps.sort(key=lambda step: min(step[0], size - step[-1]))
    hops = [range(1), *(step for step in steps if any(any(sent[h]) for h in step))]
    work = _by_reader(_by_hop(demand.work))
    return Schedule(strategy, hops, *(_by_step(table, hops) for table in (work, received, sent)))


def travelling_spans(demand: Demand) -> tuple[Table, Table]:
    """The start and stop, `(hops, owners)`, of what is still read at that hop or a later one."""
    start, stop = _by_hop(demand.start), _by_hop(demand.stop)
    for hop in reversed(range(len(start) - 1)):
        start[hop] = [a if a < b else b for a, b in zip(start[hop], start[hop + 1], strict=True)]
        stop[hop] = [a if a > b else b for a, b in zip(stop[hop], stop[hop + 1], strict=True)]
    return start, stop


def _fewest_steps(received: Table, sent: Table, limit: int) -> int:
    """A number of steps, near the least, none of which moves more than `limit` at any rank."""
    size, count = len(sent), 1
    keys = [[*a, *b] for a, b in zip(received, sent, strict=True)]
    while (most := max(map(max, _by_step(keys, _dealt(size, count))))) > limit:
        count = min(max(count + 1, count * most // limit), size - 1)
    return count


def _dealt(size: int, count: int) -> list[range]:
    """All hops but 0, dealt in turn to `count` steps.

    A rank's work comes mostly from a stretch of neighbouring owners. Dealing spreads that over all
    steps, where cutting the hops into stretches would leave ranks waiting for each other.
    """
    return [range(first, size, count) for first in range(1, count + 1)]


def _by_step(table: Table, hops: list[range]) -> Table:
    """From `(hops, ranks)` to the sums `(steps, ranks)`."""
    steps = ([table[hop] for hop in step] for step in hops)
    return [list(map(sum, zip(*rows, strict=True)) if rows[1:] else rows[0]) for rows in steps]


def _by_hop(table: Table) -> list[Sequence[int]]:
    """From `(owners, readers)` to `(hops, owners)`."""
    return list(zip(*([*row[r:], *row[:r]] for r, row in enumerate(table)), strict=True))


def _by_reader(table: Table) -> Table:
    """From `(hops, owners)` to `(hops, readers)`."""
    return [[*row[-hop:], *row[:-hop]] for hop, row in enumerate(table)]
