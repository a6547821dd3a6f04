"""Peer memory for a rank that has no peers, at the cost of the real thing.

The host makes the product's own driver calls, and the GPU writes and reads real counters, behind
which the peers are never late. A copy within one GPU would run on its multiprocessors. So each copy
comes from pinned host memory instead, on a copy engine, and has as many bytes as last as long as
the message would on the link.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ring_attention.planning.machine import COPY_GAP, LATENCY, Machine, Transfer
from ring_attention.planning.program import Exchange, Traffic
from ring_attention.transport.base import Transport
from ring_attention.transport.check.agreement import Checker, Collect, Wait, no_wait
from ring_attention.transport.peer.buffers import SharedBuffers
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.counters import NEVER, Counter, Counters, create_file
from ring_attention.transport.peer.memory import Node, PeerMemory
from ring_attention.transport.peer.registration import Landing, Landings, LocalExchange
from support.critical_path import Copies

_TIMED_BYTES, _TIMED_COPIES = 2**24, 4
_TIMEOUT = 1800.0


class LinkEngine(CopyEngine):
    """Its copies last as long as on a link of `rate` bytes a second. `noise` fills the slots."""

    def __init__(self, noise: Tensor, rate: float) -> None:
        super().__init__(noise.device)
        self.noise = noise
        self.on_mark: Callable[[], None] = no_wait
        self._pinned = torch.empty(max(len(noise), _TIMED_BYTES), dtype=torch.uint8).pin_memory()
        self._sink = torch.empty_like(self._pinned, device=self.device)
        self._ends = self._sink.data_ptr(), self._pinned.data_ptr()
        self._share = self._pinned_rate() / rate
        if self._share > 1:
            raise RuntimeError(f"A link of {rate / 1e9:g} GB/s is too slow to be emulated.")

    def mark(self) -> None:
        self.on_mark()
        super().mark()

    def _copy(self, target: int, source: int, nbytes: int, stream: Any) -> tuple[Any, ...]:
        nbytes = int(nbytes * self._share) + 1
        return self._driver.cuMemcpyHtoDAsync(*self._ends, nbytes, stream)

    def _pinned_rate(self) -> float:
        source, target = self._pinned[:_TIMED_BYTES], self._sink[:_TIMED_BYTES]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_COPIES + 1)]
        for event in events:
            target.copy_(source, non_blocking=True)
            event.record()
        events[-1].synchronize()
        # By the fastest copy, so that no emulated one is shorter than it should be.
        return _TIMED_BYTES / min(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3


class _Agreeing(Checker):
    """The hosts of a node whose other ranks all say what this one does."""

    def announce(self, message: bytes) -> Collect:
        return lambda: [message] * self.size


class _NoisyBuffers(SharedBuffers):
    """Each pass has a buffer of its own, and a landing's address is its peer's rank times `NEVER`.

    Nothing arrives, and a GPU that multiplied old gradients as if they were keys would meet NaN, on
    which it draws less power and so runs faster.
    """

    engine: LinkEngine

    @property
    def nbytes(self) -> int:
        """What a real rank holds, whose passes share their buffers."""
        largest: dict[object, int] = {}
        for key, buffer in self.own.items():
            name, _ = cast("tuple[str, str]", key)
            largest[name] = max(largest.get(name, 0), len(buffer))
        return sum(largest.values())

    def register(
        self, purpose: str, traffic: Traffic, exchanges: Sequence[Exchange]
    ) -> tuple[Tensor, list[Landings]]:
        slots = self.own[traffic.name, purpose] = self.engine.allocate(max(traffic.nbytes, 1))
        for part in slots.split(len(self.engine.noise)):
            part.copy_(self.engine.noise[: len(part)])
        landings: list[dict[int, list[Landing]]] = [{} for _ in exchanges]
        for found, exchange in zip(landings, exchanges, strict=True):
            for peer, _, nbytes in exchange.sends:
                found.setdefault(peer, []).append(Landing(peer * NEVER, nbytes))
        return slots[: traffic.nbytes], list(landings)


class EmulatedMemory(PeerMemory):
    """`log` is given each exchange's `Copies`, and the call that queues them.

    `note_mark` is called at the point of the pass's stream from which they may start.
    """

    engine: LinkEngine

    def __init__(
        self,
        engine: LinkEngine,
        transport: Transport,
        machine: Machine,
        log: Callable[[Copies, Callable[[], Wait]], Wait],
        note_mark: Callable[[], None],
    ) -> None:
        ranks = machine.neighbours(transport.rank)
        path = create_file(len(ranks))
        counters = Counters(path, ranks.index(transport.rank), engine)
        os.unlink(path)
        for place in range(len(ranks)):
            if place != counters.place:
                counters.write(Counter.POSTED, place, NEVER)
                counters.write(Counter.SENT, place, NEVER)
        node = Node(ranks, _Agreeing(counters.place, len(ranks)), _TIMEOUT)
        buffers = _NoisyBuffers(engine, node.hosts, ranks)
        super().__init__(transport, machine._replace(copy_engines=True), node, counters, buffers)
        self._log, self._note_mark = log, note_mark
        self._routes: dict[int, tuple[LocalExchange, Copies]] = {}

    def begin_pass(self, name: str) -> None:
        self.engine.on_mark = self._note_mark
        super().begin_pass(name)

    def start(self, exchange: LocalExchange, number: int, source: int) -> Wait:
        if id(exchange) not in self._routes:
            self._routes[id(exchange)] = exchange, self._route(exchange)
        route = Copies(number, *self._routes[id(exchange)][1][1:])
        return self._log(route, partial(super().start, exchange, number, source))

    def close(self) -> None:
        """The engine stays, since the other ranks share it."""
        self.engine.synchronize()
        self.watchdog.stop()
        self.buffers.free_all()
        self.counters.close()

    def _route(self, exchange: LocalExchange) -> Copies:
        senders = [self.node.ranks[place] for place in exchange.awaited.senders]
        lanes = [
            [Transfer(self.rank, x.target // NEVER, x.nbytes) for x in lane]
            for lane in exchange.lanes
        ]
        return Copies(0, senders, lanes, self.machine.links.local, COPY_GAP, LATENCY)
