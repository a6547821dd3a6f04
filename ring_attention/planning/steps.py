"""From a schedule to one rank's steps: its launches, and what it sends and receives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import band
from ring_attention.planning.demand import Demand
from ring_attention.planning.schedule import Schedule, travelling_spans
from ring_kernels.band import Band, visible_pairs

_KEYS_PER_UNREAD_KEY = 16  # A message may grow by one part in this many to become one span.


class Message(NamedTuple):
    """All that one peer gets or gives in one exchange."""

    peer: int
    spans: tuple[range, ...]  # Non-empty runs of keys of the block on this side, in wire order.

    @property
    def keys(self) -> int:
        """The message's length."""
        return sum(map(len, self.spans))


class Part(NamedTuple):
    """One launch."""

    band: Band  # Over the block's keys from `start` to `start + band.keys`.
    start: int
    pairs: float  # About the visible pairs of a batch row. Always positive.


class Step(NamedTuple):
    """One block of keys, as it stands on this rank.

    The backward pass runs steps 1 to n - 1 and then step 0. So the exchange beside step `s` holds
    `kv_out`, `kv_in` and `grad_in` of step `s + 1`, and `grad_out` and `grad_home` of step `s - 1`.
    In one exchange a peer gets at most one message, and gives at most one.
    """

    keys: int  # The block's length.
    parts: Sequence[Part] = ()  # Disjoint and ascending.
    relayed: bool = False  # `kv_out` is cut from the previous step's block, not from own keys.
    kv_out: Sequence[Message] = ()
    kv_in: Sequence[Message] = ()  # One span each. In order they tile the block.
    grad_in: Message | None = None  # The running dK and dV of the whole block, to be added to.
    grad_out: Sequence[Message] = ()  # One span each. They tile the block.
    grad_home: Sequence[Message] = ()  # dK and dV of own keys, to be added up.


class Plan(NamedTuple):
    """One rank's steps. The first holds its own keys, and all ranks have equally many."""

    strategy: str
    steps: Sequence[Step]

    @property
    def nbytes(self) -> int:
        """About how much memory the plan holds on to."""
        return sum(part.band.ranges.nbytes for step in self.steps for part in step.parts)


def plan_alone(intervals: Tensor, keys: int) -> Plan:
    """The plan of a ring of one, whose queries see `intervals`."""
    return Plan("ring", [Step(keys, _parts(Band(intervals.int(), keys), 0))])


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
    steps = [Step(len(own), _parts(band(intervals, own), 0))]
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

    def held(hop: int, owner: int) -> range:
        return range(starts[hop][owner], stops[hop][owner]) if 0 < hop < size else range(0)

    def messages(peer: int, span: range, origin: int) -> list[Message]:
        shifted = range(span.start - origin, span.stop - origin)
        return [Message(peers[peer % size], (shifted,))] if span else []

    origin = 0  # Where the previous block began in its owner's shard.
    for hop in range(1, len(hops) + 1):
        owner = (rank - hop) % size
        block, own = held(hop, owner), held(hop, rank)
        first, stop = demand.start[owner][rank], demand.stop[owner][rank]
        parts: Sequence[Part] = ()
        if first < stop:
            parts = _parts(band(intervals, kv_positions[owner][first:stop]), first - block.start)
        continues = bool(block) and held(hop - 2, owner) == block
        next_holder = rank + 2 if held(hop + 2, owner) == block else owner
        yield Step(
            keys=len(block),
            parts=parts,
            relayed=hop > 1,
            kv_out=messages(rank + 1, held(hop, (owner + 1) % size), origin),
            kv_in=messages(rank - 1, block, block.start),
            grad_in=messages(rank - 2, block, block.start)[0] if continues else None,
            grad_out=messages(next_holder, block, block.start),
            grad_home=[] if held(hop + 2, rank) == own else messages(rank + hop, own, 0),
        )
        origin = block.start


def _gather_steps(
    demand: Demand,
    hops: Sequence[range],
    intervals: Tensor,
    kv_positions: Sequence[Tensor],
    rank: int,
    peers: Sequence[int],
) -> Iterator[Step]:
    size = len(peers)

    def spans(owner: int, reader: int) -> tuple[range, ...]:
        bounds = demand.spans[demand.runs.owner == owner, reader].tolist()
        return _merged([range(start, stop) for start, stop in bounds if start < stop])

    def order(position: Tensor) -> int:
        return int((intervals <= position).sum())

    for step_hops in hops:
        readers = [(rank + hop) % size for hop in step_hops]
        served = [Message(peers[r], cut) for r in readers if (cut := spans(rank, r))]
        fetched = []
        for owner in ((rank - hop) % size for hop in step_hops):
            if cut := spans(owner, rank):
                held = torch.cat([kv_positions[owner][span.start : span.stop] for span in cut])
                fetched.append((order(held[0]), order(held[-1]), owner, held))
        chains: list[list[tuple[int, int, int, Tensor]]] = []
        for item in sorted(fetched, key=lambda item: item[:3]):
            chain = next((chain for chain in chains if chain[-1][1] <= item[0]), None)
            if chain is None:
                chains.append([item])
            else:
                chain.append(item)
        keys, parts, kv_in = 0, [], []
        for chain in chains:
            parts += _parts(band(intervals, torch.cat([c[3] for c in chain]).sort().values), keys)
            for *_, owner, held in chain:
                kv_in.append(Message(peers[owner], (range(keys, keys + len(held)),)))
                keys += len(held)
        yield Step(keys, parts, kv_out=served, kv_in=kv_in, grad_out=kv_in, grad_home=served)


def _merged(spans: Sequence[range]) -> tuple[range, ...]:
    """Ascending `spans`, joined across gaps that add few keys."""
    widest = sum(map(len, spans)) // (_KEYS_PER_UNREAD_KEY * max(len(spans) - 1, 1))
    merged: list[range] = []
    for span in spans:
        if merged and span.start - merged[-1].stop <= widest:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return tuple(merged)


def _parts(seen: Band, start: int) -> list[Part]:
    pairs = visible_pairs(seen)
    return [Part(seen, start, pairs)] if pairs else []
