"""From a schedule to one rank's steps: its bands, and what it sends and receives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import band
from ring_attention.planning.demand import Demand
from ring_attention.planning.schedule import Schedule, travelling_spans
from ring_kernels.band import Band


class Piece(NamedTuple):
    """One message: some keys of a block, or their gradients."""

    peer: int
    start: int
    stop: int


class Step(NamedTuple):
    """One block of keys, as it stands on this rank.

    A block that is `relayed` comes from its sender's previous step, not from its owner, and the
    gradients so far follow it along the same `sends` and `receives`.
    """

    band: Band | None  # Over the keys from `offset` on. `None` when no query here sees any.
    keys: int
    offset: int = 0
    relayed: bool = False
    sends: Sequence[Piece] = ()  # Of the previous block if `relayed`, else of this rank's own.
    receives: Sequence[Piece] = ()  # They make up this block.
    returns: Sequence[Piece] = ()  # Of this block: finished gradients, for their owners.
    returned: Sequence[Piece] = ()  # Of this rank's own block: gradients that come home.


class Plan(NamedTuple):
    """One rank's steps. The first holds its own keys, and all ranks have equally many."""

    strategy: str
    steps: Sequence[Step]

    @property
    def nbytes(self) -> int:
        """About how much memory the plan holds on to."""
        return sum(step.band.ranges.nbytes for step in self.steps if step.band is not None)


def plan_alone(intervals: Tensor, keys: int) -> Plan:
    """The plan of a ring of one, whose queries see `intervals`."""
    return Plan("ring", [Step(_unless_empty(Band(intervals.int(), keys)), keys)])


def make_plan(
    demand: Demand,
    schedule: Schedule,
    intervals: Tensor,
    kv_positions: Sequence[Tensor],
    rank: int,
    peers: Sequence[int],
) -> Plan:
    """The plan of shard `rank`, whose queries see `intervals`. Rank `peers[r]` holds shard `r`."""
    own = kv_positions[rank]
    steps = [Step(_unless_empty(band(intervals, own)), len(own))]
    remote = _ring_steps if schedule.strategy == "ring" else _gather_steps
    steps += remote(demand, schedule.hops[1:], intervals, kv_positions, rank, peers)
    return Plan(schedule.strategy, steps)


def _ring_steps(
    demand: Demand,
    hops: Sequence[range],
    intervals: Tensor,
    kv_positions: Sequence[Tensor],
    rank: int,
    peers: Sequence[int],
) -> Iterator[Step]:
    size = len(peers)
    starts, stops = travelling_spans(demand)

    def held(hop: int, owner: int) -> tuple[int, int]:
        return (starts[hop][owner], stops[hop][owner]) if hop < size else (0, 0)

    def dropped(hop: int, owner: int) -> list[tuple[int, int]]:
        """The spans of `owner`'s block that go no further than `hop`."""
        (start, stop), (kept, kept_stop) = held(hop, owner), held(hop + 1, owner)
        return [(start, kept), (kept_stop, stop)] if kept < kept_stop else [(start, stop)]

    def pieces(peer: int, spans: list[tuple[int, int]], origin: int) -> list[Piece]:
        return [Piece(peers[peer % size], a - origin, b - origin) for a, b in spans if a < b]

    origin = 0  # Where the previous block began in its owner's shard.
    for (hop,) in hops:
        owner = (rank - hop) % size
        start, stop = held(hop, owner)
        # The first rank to hold a block starts its gradients, so there the kernel covers all of it.
        read = demand.start[owner][rank], demand.stop[owner][rank]
        first, last = (start, stop) if hop == 1 else read
        seen = band(intervals, kv_positions[owner][first:last]) if first < last else None
        yield Step(
            band=seen and _unless_empty(seen),
            keys=max(stop - start, 0),
            offset=first - start if seen else 0,
            relayed=hop > 1,
            sends=pieces(rank + 1, [held(hop, (owner + 1) % size)], origin),
            receives=pieces(rank - 1, [(start, stop)], start),
            returns=pieces(owner, dropped(hop, owner), start),
            returned=pieces(rank + hop, dropped(hop, rank), 0),
        )
        origin = start


def _gather_steps(
    demand: Demand,
    hops: Sequence[range],
    intervals: Tensor,
    kv_positions: Sequence[Tensor],
    rank: int,
    peers: Sequence[int],
) -> Iterator[Step]:
    size, runs = len(peers), demand.runs
    owners = runs.owner.tolist()
    wanted = sorted(zip(runs.first.tolist(), owners, demand.spans[:, rank].tolist(), strict=True))
    served = [demand.spans[run].tolist() for run, owner in enumerate(owners) if owner == rank]

    for step_hops in hops:
        readers = [(rank + hop) % size for hop in step_hops]
        pieces = (Piece(peers[r], *spans[r]) for r in readers for spans in served)
        sends = [piece for piece in pieces if piece.start < piece.stop]
        receives, positions, keys = [], [], 0
        for _, owner, (start, stop) in wanted:
            if start < stop and (rank - owner) % size in step_hops:
                receives.append(Piece(peers[owner], keys, keys + stop - start))
                positions.append(kv_positions[owner][start:stop])
                keys += stop - start
        seen = _unless_empty(band(intervals, torch.cat(positions))) if keys else None
        yield Step(seen, keys, sends=sends, receives=receives, returns=receives, returned=sends)


def _unless_empty(seen: Band) -> Band | None:
    return None if torch.equal(*seen.ranges.unbind(1)) else seen
