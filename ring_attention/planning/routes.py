"""From a schedule to one rank's steps, for each strategy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ring_attention.masks.viewpoint import Viewpoint
from ring_attention.planning.bands import Reading, make_parts
from ring_attention.planning.demand import Demand
from ring_attention.planning.schedule import Schedule
from ring_attention.planning.steps import Message, OwnedKeys, Plan, Step


class _RoutedStep(NamedTuple):
    """A step that has its messages, and the keys of the parts that it still lacks."""

    step: Step
    readings: Sequence[Reading]


class _Fetch(NamedTuple):
    """A message of keys that this rank gathers, and the levels of its first and its last key."""

    first: int
    last: int
    owner: int
    spans: tuple[range, ...]


def make_plan(demand: Demand, schedule: Schedule, rank: int, peers: Sequence[int]) -> Plan:
    """The plan of shard `rank`, where rank `peers[r]` of the group holds shard `r`."""
    view = Viewpoint(demand.mask.intervals(demand.queries[rank]))
    own = range(demand.keys.counts[rank])
    routes = [_RoutedStep(Step(len(own)), [Reading([OwnedKeys(rank, own)], 0)] if own else [])]
    if schedule.strategy == "ring":
        routes += _ring_routes(demand, len(schedule.hops), rank, peers)
    else:
        routes += (_gather_route(demand, h, view, rank, peers) for h in schedule.hops[1:])

    readings = [route.readings for route in routes]
    parts = make_parts(demand.mask, view, demand.queries.cover(rank), demand.keys, readings)
    steps = [route.step._replace(parts=own) for route, own in zip(routes, parts, strict=True)]
    band_bytes = view.intervals.nbytes // demand.mask.band_count
    return Plan(schedule.strategy, steps, band_bytes, schedule.width, schedule.in_waves)


def _ring_routes(
    demand: Demand, count: int, rank: int, peers: Sequence[int]
) -> Iterator[_RoutedStep]:
    """Blocks go to the next rank, and their gradients to the rank after that.

    Gradients leave a step after they were made. By skipping a rank, they arrive before the launch
    that adds to them. So the odd and the even hops each have a chain of running sums, which goes
    home where its block shrinks or ends.
    """
    size = demand.size

    def padded(blocks: list[range]) -> list[range]:
        return [*blocks, range(0), range(0)]  # For the hops past the last, and for hop -1.

    def messages(distance: int, block: range, origin: int) -> list[Message]:
        span = range(block.start - origin, block.stop - origin)
        return [Message(peers[(rank + distance) % size], (span,))] if block else []

    two_behind, here, next_rank, two_ahead = (
        padded(demand.blocks_held((rank + distance) % size)) for distance in (-2, 0, 1, 2)
    )
    lent = padded(demand.blocks_lent(rank))
    for hop in range(1, count):
        owner, block = (rank - hop) % size, here[hop]
        continued = bool(block) and two_behind[hop - 2] == block
        passed_on = two_ahead[hop + 2] == block
        step = Step(
            keys=len(block),
            relayed=hop > 1,
            kv_out=messages(1, next_rank[hop], here[hop - 1].start),
            kv_in=messages(-1, block, block.start),
            grad_in=messages(-2, block, block.start)[0] if continued else None,
            grad_out=messages(2 if passed_on else -hop, block, block.start),
            grad_home=[] if lent[hop + 2] == lent[hop] else messages(hop, lent[hop], 0),
            cuts=[OwnedKeys(owner, block)],
        )
        readings = []
        if block and (spans := demand.spans(owner, rank)):
            read = range(spans[0].start, spans[-1].stop)
            readings.append(Reading([OwnedKeys(owner, read)], read.start - block.start))
        yield _RoutedStep(step, readings)


def _gather_route(
    demand: Demand, hops: Sequence[int], view: Viewpoint, rank: int, peers: Sequence[int]
) -> _RoutedStep:
    """Each owner sends each reader one message, and gets its gradients back in the same shape."""
    readers = [(rank + hop) % demand.size for hop in hops]
    served = [Message(peers[r], spans) for r in readers if (spans := demand.spans(rank, r))]
    owners = [(rank - hop) % demand.size for hop in hops]
    wanted = [(owner, spans) for owner in owners if (spans := demand.spans(owner, rank))]
    ends = [
        (demand.keys.position(owner, spans[0][0]), demand.keys.position(owner, spans[-1][-1]))
        for owner, spans in wanted
    ]
    at = view.probe(key for both in ends for key in both)
    fetches = [
        _Fetch(at[first].level, at[last].level, owner, spans)
        for (first, last), (owner, spans) in zip(ends, wanted, strict=True)
    ]

    keys, fetched, readings = 0, [], []
    for chain in _chains(fetches):
        cuts = [OwnedKeys(fetch.owner, span) for fetch in chain for span in fetch.spans]
        readings.append(Reading(cuts, keys))
        for fetch in chain:
            start, keys = keys, keys + sum(map(len, fetch.spans))
            fetched.append(Message(peers[fetch.owner], (range(start, keys),)))
    held = [cut for reading in readings for cut in reading.cuts]
    step = Step(keys, kv_out=served, kv_in=fetched, grad_out=fetched, grad_home=served, cuts=held)
    return _RoutedStep(step, readings)


def _chains(fetches: Sequence[_Fetch]) -> list[list[_Fetch]]:
    """`fetches` in the fewest sequences along which levels never fall. Each forms one band."""
    chains: list[list[_Fetch]] = []
    for fetch in sorted(fetches, key=lambda fetch: (fetch.first, fetch.last)):
        for chain in chains:
            if chain[-1].last <= fetch.first:
                chain.append(fetch)
                break
        else:
            chains.append([fetch])
    return chains
