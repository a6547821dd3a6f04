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
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.planning.machine import NODE_SIZE, Machine, Transfer, machine_of
from ring_attention.planning.program import Manner
from ring_attention.torch_helpers import bytes_at
from ring_attention.transport import connect
from ring_attention.transport.base import PLAIN, Messages, Network, Transport
from ring_attention.transport.check.agreement import Collect, Wait, no_wait
from ring_attention.transport.nccl import Communicator
from ring_kernels.cache import Cache
from support.critical_path import Copies, Event, Route
from support.emulated_peers import EmulatedMemory, LinkEngine

# What each further rank adds to the host's time for an all-to-all, among real processes.
_SECONDS_A_PEER = 6e-6
_ALL_TO_ALLS_KEPT = 64
_TIMEOUT = timedelta(minutes=30)
_SAME, _STOP = b"s" * 32, b"stop"


class Loopback:
    """Delivers noise in place of a peer's message. Times and memory are right, results are not.

    `noise` must have at least as many bytes as the longest message.
    """

    def __init__(self, noise: Tensor) -> None:
        self.device = noise.device
        noise = noise.view(torch.uint8)  # 16-bit noise is as plausible when it is read as fp32.
        self._noise = functools.cache(functools.partial(_start_of, noise))
        self._sink = functools.cache(functools.partial(_start_of, torch.empty_like(noise)))
        self._all_noise = noise
        self._communicators: dict[int, Communicator] = {}
        self._engine: LinkEngine | None = None
        self._memories: list[EmulatedMemory] = []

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

    def all_to_alls(
        self, sends: Messages, receives: Messages, blocks: int, count: int, peers: int
    ) -> Callable[[], Wait]:
        """What starts `exchange` as `count` calls, whose one message covers its share of rows."""
        ends = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for _, x in receives)
        gaps = sorted(range(1, len(ends)), key=lambda index: ends[index - 1][1] - ends[index][0])
        bounds = [0, *sorted(gaps[: count - 1]), len(ends)] if ends else []
        spans = [(ends[first][0], ends[stop - 1][1]) for first, stop in pairwise(bounds)]
        targets = [bytes_at(start, stop - start, self.device) for start, stop in spans]
        targets = targets or [self._sink(sum(x.nbytes for _, x in sends))]
        outgoing, incoming = [(0, self._noise(len(x))) for x in targets], [(0, x) for x in targets]

        def start() -> Wait:
            until = time.perf_counter() + count * peers * _SECONDS_A_PEER
            while time.perf_counter() < until:
                pass
            return _waiter(self._communicator(blocks).all_to_alls(outgoing, incoming, count))

        return start

    def peer_memory(self, rank: "Emulated") -> EmulatedMemory:
        """One rank's end. All ranks share the GPU's copy streams."""
        self._engine = self._engine or LinkEngine(self._all_noise, rank.machine.links.local)
        memory = EmulatedMemory(self._engine, rank, rank.machine, rank.logged, rank.note_mark)
        self._memories.append(memory)
        return memory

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
        channels = 2 ** (max(blocks, 1).bit_length() - 1)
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
        return super().exchange(sends, receives, blocks) if sends or receives else no_wait


def _start_of(buffer: Tensor, nbytes: int) -> Tensor:
    """A slice alone would shorten a long message, and its time with it."""
    if nbytes > len(buffer):
        raise ValueError(
            f"A message has {nbytes:,} bytes, and the Loopback's noise only {len(buffer):,}. Give "
            "it more noise."
        )
    return buffer[:nbytes]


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


class _AllToAlls(NamedTuple):
    sends: Messages  # It is held, so that no other list gets its `id`.
    route: Route
    start: Callable[[], Wait]


class Emulated(Transport):
    """One rank by itself. Pass it to `Ring` as its group.

    `check` is what it spends on each ranks' check. See `checking_peers`.
    """

    def __init__(self, rank: int, size: int, loopback: Loopback, check: Wait = no_wait) -> None:
        super().__init__(rank, size)
        self._loopback, self._check = loopback, check
        self.machine = machine_of(r // NODE_SIZE for r in range(size))
        self._routes: dict[object, Route] = {}
        self._all_to_alls = Cache(budget=0, always_kept=_ALL_TO_ALLS_KEPT)
        self.recording = False
        self.routes: list[Route | Copies] = []
        self.events: list[tuple[Event, Moment]] = []
        self.memory: EmulatedMemory | None = None
        self._mark: Moment | None = None

    def open(self, device: torch.device, within_nodes: bool = False) -> Machine:
        return self.machine if device.type == "cuda" else super().open(device)

    def network(self, device: torch.device, peer_memory: bool = False) -> Network:
        if not peer_memory:
            return super().network(device)
        self.memory = self.memory or self._loopback.peer_memory(self)
        return self.memory

    def check_network(self, peer_memory: bool, device: torch.device | None = None) -> None:
        """It has both."""

    def announce(self, message: bytes) -> Collect:
        self._check()
        return lambda: [message] * self.size

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        # A workspace keeps its lists of messages. Working them out again would be no real cost.
        if (known := self._all_to_alls.get(id(sends))) is not None:
            return self.logged(known.route, known.start)
        transfers = (
            *((self.rank, peer, x.nbytes) for peer, x in sends),
            *((peer, self.rank, x.nbytes) for peer, x in receives),
        )
        if (transfers, manner) not in self._routes:
            self._routes[transfers, manner] = self._route([*map(Transfer._make, transfers)], manner)
        route = self._routes[transfers, manner]
        if not manner.all_to_alls:
            return self.logged(
                route, lambda: self._loopback.exchange(sends, receives, route.blocks)
            )
        rest = route.blocks, manner.all_to_alls, len(route.senders)
        known = _AllToAlls(sends, route, self._loopback.all_to_alls(sends, receives, *rest))
        self._all_to_alls.put(id(sends), known)
        return self.logged(route, known.start)

    def _route(self, transfers: Sequence[Transfer], manner: Manner) -> Route:
        machine, ranks = self.machine, list(range(self.size))
        in_node = manner.within_nodes and machine.nodes is not None
        if in_node:
            machine, ranks = machine.node_of(self.rank), machine.neighbours(self.rank)
        senders = [x.sender for x in transfers if x.receiver == self.rank]
        receivers = [x.receiver for x in transfers if x.sender == self.rank]
        if manner.all_to_alls:  # Its empty messages also wait for their peers.
            senders = receivers = [rank for rank in ranks if rank != self.rank]
        placed = [Transfer(ranks.index(a), ranks.index(b), nbytes) for a, b, nbytes in transfers]
        seconds, blocks = machine.seconds(placed, ranks.index(self.rank)), machine.blocks(placed)
        return Route(senders, receivers, seconds, blocks, manner.spared, in_node)

    def note_mark(self) -> None:
        self._mark = Moment(self._loopback.device) if self.recording else None

    def logged(self, route: Route | Copies, start: Callable[[], Wait]) -> Wait:
        """`start` an exchange, and record when it is posted and when it is waited for."""
        if not self.recording:
            return start()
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


@contextmanager
def checking_peers(size: int) -> Iterator[Wait]:
    """A ranks' check over the product's own channel, with `size - 1` processes that are on time.

    Each call collects the answers to the previous announcement, and makes the next. The peers
    sleep while this process is busy, and the time that they take to wake is no part of a ring.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # So that 63 peers import PyTorch only once.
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
