"""The time of a real ring, from the timelines of ranks that each ran alone."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from ring_attention.planning.fabric import Transfer
from ring_attention.planning.hardware import TRANSFER_MARGIN


class Route(NamedTuple):
    """What a real ring would make of one exchange or trade."""

    senders: Sequence[int]
    receivers: Sequence[int]
    seconds: float  # On real links.
    blocks: int  # The SMs that NCCL takes.
    is_trade: bool = False  # Trades have their own communicator, and no SMs are spared for them.


class Copies(NamedTuple):
    """A rank's part in an exchange through peer memory."""

    number: int  # All ranks count their exchanges alike.
    senders: Sequence[int]
    batches: Sequence[Sequence[Transfer]]  # Each has a post of its own.
    rate: float  # Bytes a second that a GPU sends, and that it receives.
    gap: float  # Seconds before each copy.
    latency: float  # Seconds that the counters take.

    @property
    def seconds(self) -> float:
        """On links that no other rank uses."""
        return self.latency + sum(self.time(x) for batch in self.batches for x in batch)

    @property
    def blocks(self) -> int:
        return 0

    def time(self, copy: Transfer) -> float:
        return self.gap + copy.nbytes / self.rate


class Event(NamedTuple):
    """A rank posts a transfer or a batch of it, or goes on after waiting for it."""

    transfer: int  # Counted on this rank.
    posts: bool


class Timeline(NamedTuple):
    """One call on one rank, as the device alone ran it."""

    routes: Sequence[Route | Copies]
    events: Sequence[Event]
    times: Sequence[float]  # Of each event since the call began, and then of its end.


# One end of a message: if it is a trade's, its sender, its receiver, its number, and whose end.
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
    """The protocol of peer memory, on all ranks. GPUs that copy to one receiver share its link."""

    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self._members: dict[int, dict[int, Copies]] = {}  # By the exchange's number, and the rank.
        for rank, timeline in enumerate(timelines):
            for route in timeline.routes:
                if isinstance(route, Copies):
                    self._members.setdefault(route.number, {})[rank] = route
        self._posted: dict[tuple[int, int], list[float]] = {}  # Each batch's time, likewise.
        self._landed: dict[int, dict[int, float]] = {}
        self._free = [0.0] * len(timelines)  # When each copy stream is past its last exchange.
        self.posts = 0

    def post(self, number: int, rank: int, time: float) -> None:
        self._posted.setdefault((number, rank), []).append(time)
        self.posts += 1

    def landing(self, number: int, rank: int) -> Generator[None, None, float]:
        """Yields until all ranks have posted, and returns when the exchange is over for `rank`."""
        for earlier in sorted(x for x in self._members if x <= number):
            while earlier not in self._landed:
                members = self._members[earlier].items()
                if all(
                    len(self._posted.get((earlier, r), ())) == len(x.batches) for r, x in members
                ):
                    self._landed[earlier] = self._run(earlier)
                else:
                    yield None
        return self._landed[number][rank]

    def _run(self, number: int) -> dict[int, float]:
        members = self._members[number]
        opened = {r: max(self._posted[number, r][0], self._free[r]) for r in members}
        queues = {}
        for rank, route in members.items():
            start = max(opened[r] for r in (rank, *(x.receiver for b in route.batches for x in b)))
            queues[rank] = deque(
                _Copy(max(start, ready), x.receiver, route.time(x))
                for ready, batch in zip(self._posted[number, rank], route.batches, strict=True)
                for x in batch
            )
        sent = opened | _share_links(queues)
        for rank, route in members.items():
            self._free[rank] = max(sent[r] for r in (rank, *route.senders)) + route.latency
        return {rank: self._free[rank] for rank in members}


class _Copy(NamedTuple):
    ready: float
    receiver: int
    left: float  # Seconds, on a link of its own.


def _share_links(queues: dict[int, deque[_Copy]]) -> dict[int, float]:
    """When each sender has made its copies, one after another."""
    now, ends = 0.0, {}
    while heads := {sender: queue[0] for sender, queue in queues.items() if queue}:
        active = {sender: copy for sender, copy in heads.items() if copy.ready <= now}
        rivals = Counter(copy.receiver for copy in active.values())
        done = {sender: now + x.left * rivals[x.receiver] for sender, x in active.items()}
        then = min([*done.values(), *(x.ready for x in heads.values() if x.ready > now)])
        for sender, copy in active.items():
            queues[sender].popleft()
            ends[sender] = then
            if done[sender] > then:
                left = copy.left - (then - now) / rivals[copy.receiver]
                queues[sender].appendleft(copy._replace(left=left))
        now = then
    return ends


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
            pairs = [(route.is_trade, sender, rank) for sender in route.senders]
            pairs += [(route.is_trade, rank, receiver) for receiver in route.receivers]
            counts.update(pairs)
            posted.update({(*pair, counts[pair], rank): measured + delay for pair in pairs})
            peers = [*route.senders, *route.receivers]
            ends = [(*pair, counts[pair], peer) for pair, peer in zip(pairs, peers, strict=True)]
            starts[transfer] = measured + delay, ends
            continue
        began, other_ends = starts.pop(transfer)
        while not all(end in posted for end in other_ends):
            yield None
        start = max(began, free[route.is_trade], *(posted[end] for end in other_ends))
        landed = free[route.is_trade] = start + route.seconds
        # A kernel that spared no SMs is without NCCL's for as long as the transfer lasts. None is
        # spared for a trade, and for an exchange they may be spared only for its expected time.
        held = route.seconds
        if not route.is_trade:
            held = max(min(landed, measured + delay) - began - TRANSFER_MARGIN * route.seconds, 0)
        delay += held * route.blocks / multiprocessors
        delay = max(delay, landed - measured)
    yield timeline.times[-1] + delay
