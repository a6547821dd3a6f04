"""The time of a real ring, from the timelines of ranks that each ran alone."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ring_attention.planning.machine import Transfer
from ring_attention.planning.ring_program import TRANSFER_MARGIN


class Route(NamedTuple):
    """What a real ring would make of one exchange."""

    senders: Sequence[int]
    receivers: Sequence[int]
    seconds: float  # On real links.
    blocks: int  # The SMs that NCCL takes.
    spared: bool = True  # Whether the kernels beside it leave it those SMs.
    in_node: bool = False  # Whether it has the communicator of its node.


class Copies(NamedTuple):
    """A rank's part in an exchange through peer memory."""

    number: int  # All ranks count their exchanges alike.
    senders: Sequence[int]
    lanes: Sequence[Sequence[Transfer]]
    rate: float  # Bytes a second that a GPU sends, and that it receives.
    gap: float  # Seconds before each copy.
    latency: float  # Seconds that the counters take.

    @property
    def seconds(self) -> float:
        """On links that no other rank uses."""
        return self.latency + sum(map(self.time, self.transfers))

    @property
    def transfers(self) -> list[Transfer]:
        return [copy for lane in self.lanes for copy in lane]

    @property
    def blocks(self) -> int:
        return 0

    def time(self, copy: Transfer) -> float:
        return self.gap + copy.nbytes / self.rate


class Event(NamedTuple):
    """A rank posts a transfer, or goes on after waiting for it."""

    transfer: int  # Counted on this rank.
    posts: bool


class Timeline(NamedTuple):
    """One call on one rank, as the device alone ran it."""

    routes: Sequence[Route | Copies]
    events: Sequence[Event]
    times: Sequence[float]  # Of each event since the call began, and then of its end.


# One end of a message: its communicator, its sender, its receiver, its number, and whose end.
_End = tuple[bool, int, int, int, int]


def critical_path(timelines: Sequence[Timeline], multiprocessors: int) -> float:
    """When the last rank of a real ring would be done."""
    posted: dict[_End, float] = {}
    engines = _CopyEngines(timelines)
    ranks = [_replay(r, x, posted, engines, multiprocessors) for r, x in enumerate(timelines)]
    ends: list[float] = []
    while ranks:
        before, states = len(posted) + engines.posts, [(rank, next(rank)) for rank in ranks]
        ends += [end for _, end in states if end is not None]
        ranks = [rank for rank, end in states if end is None]
        if len(ranks) == len(states) and len(posted) + engines.posts == before:
            raise RuntimeError("The ranks wait for messages that none of them posts.")
    return max(ends)


class _CopyEngines:
    """The protocol of peer memory, on all ranks. Copies that meet at a GPU share its links."""

    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self._members: dict[int, dict[int, Copies]] = {}  # By the exchange's number, and the rank.
        for rank, timeline in enumerate(timelines):
            for route in timeline.routes:
                if isinstance(route, Copies):
                    self._members.setdefault(route.number, {})[rank] = route
        self._posted: dict[tuple[int, int], float] = {}  # When each did so, likewise.
        self._landed: dict[int, dict[int, float]] = {}
        self._free = [0.0] * len(timelines)  # When each copy stream is past its last exchange.
        self.posts = 0

    def post(self, number: int, rank: int, time: float) -> None:
        self._posted[number, rank] = time
        self.posts += 1

    def landing(self, number: int, rank: int) -> Generator[None, None, float]:
        """Yields until all ranks have posted, and returns when the exchange is over for `rank`."""
        for earlier in sorted(x for x in self._members if x <= number):
            while earlier not in self._landed:
                if all((earlier, member) in self._posted for member in self._members[earlier]):
                    self._landed[earlier] = self._run(earlier)
                else:
                    yield None
        return self._landed[number][rank]

    def _run(self, number: int) -> dict[int, float]:
        members = self._members[number]
        opened = {r: max(self._posted[number, r], self._free[r]) for r in members}
        queues = {}
        for rank, route in members.items():
            start = max(opened[r] for r in (rank, *(x.receiver for x in route.transfers)))
            lanes = [[_Copy(x, route.time(x)) for x in lane] for lane in route.lanes]
            queues[rank] = _Queue(start, lanes)
        sent = opened | _share_links(queues)
        for rank, route in members.items():
            self._free[rank] = max(sent[r] for r in (rank, *route.senders)) + route.latency
        return {rank: self._free[rank] for rank in members}


@dataclass(eq=False)
class _Copy:
    transfer: Transfer
    left: float  # Seconds, on links of its own.

    @property
    def links(self) -> list[tuple[str, int]]:
        return [("from", self.transfer.sender), ("to", self.transfer.receiver)]


class _Queue(NamedTuple):
    ready: float
    lanes: list[list[_Copy]]


def _share_links(queues: dict[int, _Queue]) -> dict[int, float]:
    """When each sender has made its copies."""
    now, ends = 0.0, {}
    while heads := {sender: queue for sender, queue in queues.items() if any(queue.lanes)}:
        lanes = [lane for x in heads.values() if x.ready <= now for lane in x.lanes if lane]
        shares = _fair_shares([lane[0] for lane in lanes])
        done = {copy: now + copy.left / share for copy, share in shares.items()}
        then = min([*done.values(), *(x.ready for x in heads.values() if x.ready > now)])
        for lane in lanes:
            lane[0].left -= (then - now) * shares[lane[0]]
            if done[lane[0]] <= then:
                ends[lane.pop(0).transfer.sender] = then
        now = then
    return ends


def _fair_shares(copies: Sequence[_Copy]) -> dict[_Copy, float]:
    """Each copy's share of a link's rate. The most crowded link is divided first, and evenly."""
    shares: dict[_Copy, float] = {}
    spare = {link: 1.0 for copy in copies for link in copy.links}
    while waiting := [copy for copy in copies if copy not in shares]:
        users = Counter(link for copy in waiting for link in copy.links)
        share, crowded = min((spare[link] / count, link) for link, count in users.items())
        for copy in (copy for copy in waiting if crowded in copy.links):
            shares[copy] = share
            for link in copy.links:
                spare[link] -= share
    return shares


def _replay(
    rank: int,
    timeline: Timeline,
    posted: dict[_End, float],
    engines: _CopyEngines,
    multiprocessors: int,
) -> Iterator[float | None]:
    """Yields `None` while this rank needs a peer to go on, and at last its end."""
    delay = 0.0  # How far the real ring is behind the measurement.
    counts: Counter[tuple[bool, int, int]] = Counter()  # Messages between two ranks match in order.
    starts: dict[int, tuple[float, list[_End]]] = {}
    free = {False: 0.0, True: 0.0}  # When each communicator has finished its previous transfer.
    for (transfer, posts), measured in zip(timeline.events, timeline.times, strict=False):
        route = timeline.routes[transfer]
        if isinstance(route, Copies):
            if posts:
                engines.post(route.number, rank, measured + delay)
            else:
                delay = max(delay, (yield from engines.landing(route.number, rank)) - measured)
            continue
        if posts:
            pairs = [(route.in_node, sender, rank) for sender in route.senders]
            pairs += [(route.in_node, rank, receiver) for receiver in route.receivers]
            counts.update(pairs)
            posted.update({(*pair, counts[pair], rank): measured + delay for pair in pairs})
            peers = [*route.senders, *route.receivers]
            ends = [(*pair, counts[pair], peer) for pair, peer in zip(pairs, peers, strict=True)]
            starts[transfer] = measured + delay, ends
            continue
        began, other_ends = starts.pop(transfer)
        while not all(end in posted for end in other_ends):
            yield None
        running = max(began, free[route.in_node])  # From then on, NCCL's kernel holds its SMs.
        start = max([running, *(posted[end] for end in other_ends)])
        landed = free[route.in_node] = start + route.seconds
        # A kernel that spared no SMs is without NCCL's for as long as the transfer lasts, and while
        # it waits for its peers. Those that are spared may be so only for its expected time.
        ended = min(landed, measured + delay)
        held = max(route.seconds, ended - running)
        if route.spared:
            held = max(ended - began - TRANSFER_MARGIN * route.seconds, 0)
        delay += held * route.blocks / multiprocessors
        delay = max(delay, landed - measured)
    yield timeline.times[-1] + delay
