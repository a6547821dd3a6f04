"""A ring's time, from one device that plays each rank in turn.

An emulated rank makes the product's own calls. Its messages go through the ring's NCCL
communicator, in a group of one that sends to itself, so NCCL's kernels, host time and hold on
memory are real. What one device cannot show is added afterwards, by `critical_path`: no transfer
starts before its peers have posted it, or ends sooner than real links would carry it.
`emulated_peers` does the same for peer memory.
"""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.planning.fabric import CHANNELS, Fabric, Transfer, fabric_of
from ring_attention.planning.hardware import NODE_SIZE
from ring_attention.transport import connect
from ring_attention.transport.base import Messages, Trade, Transport
from ring_attention.transport.check.agreement import Collect, Wait, no_wait
from ring_attention.transport.nccl import Communicator
from ring_attention.transport.peer import PeerMemory
from support.critical_path import Copies, Event, Route
from support.emulated_peers import EmulatedMemory, LinkEngine

_TIMEOUT = timedelta(minutes=30)
_SAME, _STOP = b"s" * 32, b"stop"


class Loopback:
    """Delivers noise in place of a peer's message. Times and memory are right, results are not."""

    def __init__(self, noise: Tensor) -> None:
        self.device = noise.device
        noise = noise.view(torch.uint8)  # 16-bit noise is as plausible when it is read as fp32.
        sink = torch.empty_like(noise)
        self._noise = functools.cache(lambda nbytes: noise[:nbytes])
        self._sink = functools.cache(lambda nbytes: sink[:nbytes])
        self._communicators: dict[int, Communicator] = {}
        self._engine: LinkEngine | None = None
        self._memories: list[PeerMemory] = []

    def exchange(self, sends: Messages, receives: Messages, blocks: int) -> Wait:
        """A send and a receive for each message of the busier direction, on up to `blocks` SMs."""
        spare = sends[len(receives) :]
        outgoing = [(0, self._noise(x.nbytes)) for _, x in receives] + [(0, x) for _, x in spare]
        incoming = [(0, x) for _, x in receives] + [(0, self._sink(x.nbytes)) for _, x in spare]
        if self.device.type == "cuda":
            return _waiter(self._communicator(blocks).exchange(outgoing, incoming))
        for (_, source), (_, target) in zip(outgoing, incoming, strict=True):
            target.copy_(source)
        return no_wait

    def trade(self, trade: Trade, blocks: int) -> Wait:
        """The shards must be equal, so that what is sent can come back."""
        if self.device.type != "cuda":
            trade.received.copy_(trade.sent)
            return no_wait
        sizes = [len(trade.sent)]
        alone = Trade(range(1), trade.sent, sizes, trade.received, sizes)
        return _waiter(self._communicator(blocks).trade(alone))

    def peer_memory(
        self, rank: int, fabric: Fabric, log: Callable[..., Wait], note_mark: Callable[[], None]
    ) -> PeerMemory:
        """One rank's end. All ranks share the GPU's copy streams."""
        self._engine = self._engine or LinkEngine(self._noise(None), fabric.rates.nvlink)
        self._memories.append(EmulatedMemory(self._engine, rank, fabric, log, note_mark))
        return self._memories[-1]

    def close(self) -> None:
        while self._memories:
            self._memories.pop().close()
        if self._engine is not None:
            self._engine.close()
        for communicator in self._communicators.values():
            communicator.close()
        self._communicators.clear()

    def _communicator(self, blocks: int) -> Communicator:
        # A message to oneself takes all of a communicator's channels, which are a power of two.
        channels = 2 ** (blocks.bit_length() - 1)
        if channels not in self._communicators:
            self._communicators[channels] = Communicator(dist.HashStore(), 0, 1, _TIMEOUT, channels)
            self._communicators[channels].connect(self.device)
        return self._communicators[channels]


class ByteLoopback(Loopback):
    """A `Loopback` for messages of any shape and dtype, some of them empty."""

    def exchange(self, sends: Messages, receives: Messages, blocks: int) -> Wait:
        sends, receives = (
            [(peer, x.view(-1).view(torch.uint8)) for peer, x in side if x.numel()]
            for side in (sends, receives)
        )
        return super().exchange(sends, receives, blocks)


def _waiter(work: dist.Work) -> Wait:
    def wait() -> None:
        work.wait()

    return wait


class Moment:
    """A point in the work queued on a device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record()
        self._host = time.perf_counter()

    def since(self, earlier: "Moment") -> float:
        """Seconds, once the device has passed both."""
        if earlier.event is None or self.event is None:
            return self._host - earlier._host
        return earlier.event.elapsed_time(self.event) / 1e3


class Emulated(Transport):
    """One rank by itself. Pass it to `Ring` as its group.

    `check` is what it spends on each ranks' check. See `checking_peers`.
    """

    def __init__(self, rank: int, size: int, loopback: Loopback, check: Wait = no_wait) -> None:
        super().__init__(rank, size)
        self._loopback, self._check = loopback, check
        self._fabric = fabric_of(r // NODE_SIZE for r in range(size))
        self._routes: dict[object, Route] = {}
        self.recording = False
        self.routes: list[Route | Copies] = []
        self.events: list[tuple[Event, Moment]] = []
        self.memory: PeerMemory | None = None
        self._mark: Moment | None = None

    def peer_memory(self, device: torch.device) -> PeerMemory:
        if self.memory is None:
            self.memory = self._loopback.peer_memory(
                self.rank, self._fabric, self._logged, self._note_mark
            )
        return self.memory

    def open(
        self, device: torch.device, members: range | None = None, width: int = CHANNELS
    ) -> Fabric | None:
        if device.type != "cuda":
            return None
        return fabric_of(r // NODE_SIZE for r in members or range(self.size))._replace(width=width)

    def announce(self, message: bytes) -> Collect:
        self._check()
        return lambda: [message] * self.size

    def exchange(self, sends: Messages, receives: Messages, width: int = CHANNELS) -> Wait:
        transfers = (
            *((self.rank, peer, x.nbytes) for peer, x in sends),
            *((peer, self.rank, x.nbytes) for peer, x in receives),
        )
        if (transfers, width) not in self._routes:
            senders, receivers = ([peer for peer, _ in side] for side in (receives, sends))
            fabric = self._fabric._replace(width=width)
            seconds, blocks = _cost(fabric, self.rank, list(map(Transfer._make, transfers)))
            self._routes[transfers, width] = Route(senders, receivers, seconds, blocks)
        route = self._routes[transfers, width]
        return self._logged(route, lambda: self._loopback.exchange(sends, receives, route.blocks))

    def trade(self, trade: Trade) -> Wait:
        key = members, nbytes = trade.members, trade.sent_sizes[0]
        if key not in self._routes:
            fabric, own = fabric_of(r // NODE_SIZE for r in members), members.index(self.rank)
            others = [index for index in range(len(members)) if index != own]
            transfers = [Transfer(own, other, nbytes) for other in others]
            transfers += [Transfer(other, own, nbytes) for other in others]
            seconds, blocks = _cost(fabric, own, transfers)
            blocks += fabric.channels(nbytes)  # NCCL copies the part that a rank keeps, too.
            peers = [members[other] for other in others]
            self._routes[key] = Route(peers, peers, seconds, min(blocks, CHANNELS), is_trade=True)
        route = self._routes[key]
        return self._logged(route, lambda: self._loopback.trade(trade, route.blocks))

    def _note_mark(self) -> None:
        self._mark = Moment(self._loopback.device) if self.recording else None

    def _logged(self, route: Route | Copies, start: Callable[[], Wait], batch: int = 0) -> Wait:
        if not self.recording:
            return start()
        if batch == 0:
            self.routes.append(route)
        number, device = len(self.routes) - 1, self._loopback.device
        # Copies may be queued after the kernel that they run beside, and start from its mark.
        mark = self._mark if isinstance(route, Copies) else None
        self.events.append((Event(number, posts=True), mark or Moment(device)))
        started = start()

        def wait() -> None:
            started()
            self.events.append((Event(number, posts=False), Moment(device)))

        return wait


def _cost(fabric: Fabric, rank: int, transfers: Sequence[Transfer]) -> tuple[float, int]:
    return fabric.seconds(transfers, rank), fabric.blocks(transfers)


@contextmanager
def checking_peers(size: int) -> Iterator[Wait]:
    """A ranks' check over the product's own channel, with `size - 1` processes that are on time.

    Each call collects the answers to the previous announcement, and makes the next. The peers
    sleep while this process is busy, and the time that they take to wake is no part of a ring.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("spawn")
    peers = [
        context.Process(target=_keep_checking, args=(store.port, rank, size), daemon=True)
        for rank in range(1, size)
    ]
    for peer in peers:
        peer.start()
    dist.init_process_group("gloo", store=store, rank=0, world_size=size, timeout=_TIMEOUT)
    transport = connect(None)
    collect = transport.announce(_SAME)

    def check() -> None:
        nonlocal collect
        collect()
        collect = transport.announce(_SAME)

    try:
        yield check
    finally:
        collect()
        transport.announce(_STOP)()
        for peer in peers:
            peer.join()
        dist.destroy_process_group()


def _keep_checking(port: int, rank: int, size: int) -> None:
    store = dist.TCPStore("127.0.0.1", port, timeout=_TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    transport = connect(None)
    while _STOP not in transport.announce(_SAME)():
        pass
    dist.destroy_process_group()
