"""Peer memory for a rank that has no peers, at the cost of the real thing.

The host makes the product's own driver calls, and the GPU writes and reads real counters, behind
which the peers are never late. A copy within one GPU would run on its multiprocessors. So each copy
comes from pinned host memory instead, on a copy engine, and has as many bytes as last as long as
the message would on the link.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ring_attention.planning.fabric import COPY_GAP, LATENCY, Fabric, Transfer
from ring_attention.transport.check.agreement import Checker, Collect, Wait, no_wait
from ring_attention.transport.peer.bookings import Crossing, Exchange, Landing
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.counters import NEVER, Counter, Counters, create_file
from ring_attention.transport.peer.memory import Node, PeerMemory
from support.critical_path import Copies

_TIMED_BYTES, _TIMED_COPIES = 2**24, 4
_TIMEOUT = 1800.0


class LinkEngine(CopyEngine):
    """Its copies last as long as on a link of `rate` bytes a second. `noise` fills the slots."""

    def __init__(self, noise: Tensor, rate: float) -> None:
        super().__init__(noise.device)
        self.noise = noise
        self._pinned = torch.empty(max(len(noise), _TIMED_BYTES), dtype=torch.uint8).pin_memory()
        self._sink = torch.empty_like(self._pinned, device=self.device)
        self._ends = self._sink.data_ptr(), self._pinned.data_ptr()
        self._share = self._pinned_rate() / rate
        if self._share > 1:
            raise RuntimeError(f"A link of {rate / 1e9:g} GB/s is too slow to be emulated.")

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


class EmulatedMemory(PeerMemory):
    """`log` is given each batch's `Copies`, the call that queues it, and its index.

    `note_mark` is called at the point of the pass's stream from which that batch may start.
    """

    def __init__(
        self,
        engine: LinkEngine,
        rank: int,
        fabric: Fabric,
        log: Callable[..., Wait],
        note_mark: Callable[[], None],
    ) -> None:
        ranks = [other for other in range(fabric.size) if not fabric.is_remote(rank, other)]
        path = create_file(len(ranks))
        counters = Counters(path, ranks.index(rank), engine)
        os.unlink(path)
        for place in set(range(len(ranks))) - {counters.place}:
            counters.write(Counter.POSTED, place, NEVER)
            counters.write(Counter.SENT, place, NEVER)
        node = Node(ranks, _Agreeing(counters.place, len(ranks)), _TIMEOUT)
        super().__init__(engine, counters, node, fabric.with_peer_memory())
        self._noise, self._log, self._note_mark = engine.noise, log, note_mark
        self._slots: dict[tuple[Hashable, Hashable], Tensor] = {}
        self._routes: dict[int, tuple[Crossing, Copies]] = {}

    @property
    def nbytes(self) -> int:
        """What a real rank holds, whose passes share their buffers."""
        names = {name for name, _ in self._slots}
        return sum(max(len(x) for (n, _), x in self._slots.items() if n == name) for name in names)

    def mark(self) -> None:
        self._note_mark()
        super().mark()

    def start(self, crossing: Crossing | None, number: int, source: Tensor, batch: int = 0) -> Wait:
        if crossing is None:
            return no_wait
        if id(crossing) not in self._routes:
            self._routes[id(crossing)] = crossing, self._route(crossing)
        route = Copies(number, *self._routes[id(crossing)][1][1:])
        return self._log(route, partial(super().start, crossing, number, source, batch), batch)

    def close(self) -> None:
        self.engine.synchronize()
        self._watchdog.stop()
        self._bookings.clear()
        while self._slots:
            self.engine.free(self._slots.popitem()[1])
        self.counters.close()

    def _agree(
        self, kind: Hashable, buffer_name: Hashable, nbytes: int, exchanges: Sequence[Exchange]
    ) -> tuple[Tensor, list[dict[int, Landing]]]:
        """A landing's address is its peer's rank, times `NEVER`.

        Each pass has a buffer of its own. Nothing arrives, and a GPU that multiplied old gradients
        as if they were keys would meet NaN, on which it draws less power and so runs faster.
        """
        slots = self.engine.allocate(max(nbytes, 1))
        for part in slots.split(len(self._noise)):
            part.copy_(self._noise[: len(part)])
        self._slots[buffer_name, self.call] = slots
        landings: list[dict[int, Landing]] = [{} for _ in exchanges]
        for found, exchange in zip(landings, exchanges, strict=True):
            for peer in {piece.peer for piece in exchange.sends}:
                total = sum(piece.nbytes for piece in exchange.sends if piece.peer == peer)
                found[peer] = Landing(peer * NEVER, total)
        return slots[:nbytes], landings

    def _route(self, crossing: Crossing) -> Copies:
        senders = [self.node.ranks[place] for place in crossing.awaited.senders]
        batches = [
            [[Transfer(self.rank, x.target // NEVER, x.nbytes) for x in lane] for lane in batch]
            for batch in crossing.batches
        ]
        return Copies(0, senders, batches, self.fabric.rates.nvlink, COPY_GAP, LATENCY)
