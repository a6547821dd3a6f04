"""The protocol: the ranks of a node copy their messages straight into each other's slots.

Each rank plans alone, so the first pass of its kind is *registered*: the hosts of the node tell
each other where their messages are to land. Later passes of that kind need no word between hosts.
For exchange `n`, a rank's copy stream does this, once the pass's own stream has reached the post:

    1. It sets its POSTED to n, which says that its slots are free.
    2. It waits until the POSTED of each receiver is at least n.
    3. It copies, and sets its SENT to n.
    4. It waits until the SENT of each sender is at least n.

So no rank, however far ahead, writes to a slot that is still read. Each wait is queued after this
rank's own write to that counter, so no wait depends on anything that is queued behind it: streams
may share one queue.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from cachetools import FIFOCache

from ring_attention.planning.machine import Machine
from ring_attention.planning.program import Exchange, Traffic
from ring_attention.transport.base import (
    Alone,
    Memory,
    Transport,
    Workspace,
    behind,
    mark_stream,
    views_of,
)
from ring_attention.transport.check.agreement import Checker, Wait, no_wait
from ring_attention.transport.errors import LostPeerError
from ring_attention.transport.peer.buffers import SharedBuffers
from ring_attention.transport.peer.copy_engine import Handshake
from ring_attention.transport.peer.counters import Counter, Counters
from ring_attention.transport.peer.registration import (
    Landings,
    LocalExchange,
    Registration,
    lanes_of,
)
from ring_attention.transport.peer.watchdog import Awaited, Watchdog

# The most that are kept. The oldest goes first, and not the least used, so that all ranks drop the
# same: they make them together, but look them up before they know that their calls agree.
_REGISTRATIONS = 256
_CLOSING, _CLOSING_TICK = 5.0, 0.002  # Seconds for which `close` waits, and between its looks.


class Node(NamedTuple):
    """The ranks of a group that share a host."""

    ranks: Sequence[int]  # In the group. A rank's index here is its *place*.
    hosts: Checker  # Among those ranks, by their places.
    timeout: float


class PeerMemory:
    """A `Network`: one rank's end, on one GPU. Other nodes are reached through `transport`.

    All ranks of its node make the same calls in the same order.
    """

    def __init__(
        self,
        transport: Transport,
        machine: Machine,
        node: Node,
        counters: Counters,
        buffers: SharedBuffers,
    ) -> None:
        self.transport, self.machine, self.node = transport, machine, node
        self.engine, self.counters, self.buffers = buffers.engine, counters, buffers
        self.rank = transport.rank
        self._places = {rank: place for place, rank in enumerate(node.ranks)}
        self.watchdog = Watchdog(counters, node.ranks, node.timeout)
        self._registrations = FIFOCache[tuple[str, str], Registration](_REGISTRATIONS)
        self._numbered = 0  # How many exchanges the node has had.
        self._queued = 0  # The latest that this rank has queued.
        self._closed, self._process = False, os.getpid()
        self._pass = ""  # The name that all ranks have for the current pass.

    @contextmanager
    def running(self, name: str, direction: str) -> Iterator[None]:
        self.raise_if_lost()  # The GPU would only say that an assertion failed.
        with self.engine.context:
            self.begin_pass(f"the {direction} pass {name}")
            yield
            self.require_intact()

    def begin_pass(self, name: str) -> None:
        if self._closed:
            raise RuntimeError("This ring's process group has been destroyed. Make a new Ring.")
        self._pass = name
        self.engine.begin_pass()

    def workspace(self, traffic: Traffic, await_check: Wait) -> Workspace:
        """A part of the buffer of that name, which no one else is using in this pass."""
        if not traffic.exchanges:  # Some ranks may then need no workspace, so none can register.
            return Alone().network(self.engine.device).workspace(traffic, await_check)
        key = self._pass, traffic.name
        found = self._registrations.get(key)  # All ranks of the node find it, or none.
        if found is None or found.generation != self.buffers.generations[traffic.name]:
            await_check()
            found, await_check = self._register(traffic), no_wait
            self._registrations[key] = found
        return _SharedWorkspace(self, found, await_check)

    def require_intact(self) -> None:
        """Let nothing use what the current stream has made so far, if a wait was cut short."""
        self.engine.stop_unless(self.counters.intact_on_gpu)

    def raise_if_lost(self) -> None:
        if not self.counters.intact:
            raise LostPeerError(self.watchdog.reason)

    def number(self, exchanges: int) -> int:
        """The number of the first of so many `exchanges`, once the check has passed."""
        self._numbered += exchanges
        return self._numbered - exchanges + 1

    def start(self, exchange: LocalExchange, number: int, source: int) -> Wait:
        """Queue the copies of exchange `number`, from the address `source`, behind the `mark`."""
        before, lanes, after, awaited = exchange
        self.watchdog.pending.append((number, awaited))
        wait = self.engine.transfer(number, before, source, lanes, after)
        self._queued = number
        if self.machine.nodes is None:
            return wait

        def wait_and_assert() -> None:  # Other nodes would not know that a block is half-written.
            wait()
            self.require_intact()

        return wait_and_assert

    def abort(self) -> None:
        """Tell the node that this rank will queue nothing more."""
        self.counters.write(Counter.REFUSED, self.counters.place, self._queued + 1)
        self.node.hosts.fail(RuntimeError(f"rank {self.rank} has given up its group"))

    def close(self) -> None:
        """Free everything. A buffer that a peer still has attached is freed once it lets go."""
        if os.getpid() != self._process:  # A forked child shares the counters with its parent.
            return
        self._closed = True
        self._registrations.clear()
        self.counters.write(Counter.REFUSED, self.counters.place, self._queued + 1)
        if not threading.main_thread().is_alive():  # The process ends, which frees it all.
            # Peers need its last copies, which may be queued behind minutes of kernels.
            has_crashed = hasattr(sys, "last_value")
            patience = _CLOSING if has_crashed else self.node.timeout
            _poll(lambda: not self.watchdog.pending or not self.counters.intact, patience)
            return
        with suppress(RuntimeError):  # After an assertion, the GPU takes no more calls.
            self.engine.synchronize()
            self.buffers.detach_all()
        self.watchdog.stop()
        self.counters.write(Counter.DETACHED, self.counters.place, 1)
        freeing = threading.Thread(target=self._free, name="ring_attention peers", daemon=True)
        freeing.start()
        freeing.join(_CLOSING)

    def _free(self) -> None:
        counters, places = self.counters, self._places.values()

        def detached() -> bool:
            return all(counters.read(Counter.DETACHED, x) or counters.has_ended(x) for x in places)

        if _poll(detached, self.node.timeout):
            with suppress(RuntimeError):
                self.buffers.free_all()
                counters.close()
                self.engine.close()

    def _register(self, traffic: Traffic) -> Registration:
        local = [self._part(exchange, local=True) for exchange in traffic.exchanges]
        remote = [self._part(exchange, local=False) for exchange in traffic.exchanges]
        buffer, landings = self.buffers.register(f"{traffic.name} of {self._pass}", traffic, local)
        return Registration(
            Memory(buffer),
            self.buffers.generations[traffic.name],
            list(map(self._queueable, local, landings)),
            [x if x.sends or x.receives else None for x in remote],
        )

    def _part(self, exchange: Exchange, local: bool) -> Exchange:
        sends, receives = (
            [x for x in messages if x.nbytes and (x.peer in self._places) == local]
            for messages in (exchange.sends, exchange.receives)
        )
        return Exchange(sends, receives, exchange.manner)

    def _queueable(self, own: Exchange, landings: Landings) -> LocalExchange | None:
        lanes = lanes_of(self.rank, own.sends, landings)
        if not (own.sends or own.receives):
            return None
        receivers = [self._places[peer] for peer in landings]
        senders = sorted({self._places[x.peer] for x in own.receives})
        before = self._handshake(Counter.POSTED, receivers)
        after = self._handshake(Counter.SENT, senders)
        return LocalExchange(before, lanes, after, Awaited(receivers, senders))

    def _handshake(self, counter: Counter, places: Sequence[int]) -> Handshake:
        own, *awaited = (self.counters.address(counter, x) for x in (self.counters.place, *places))
        return self.engine.handshake(own, awaited, for_data=counter is Counter.SENT)


class _SharedWorkspace:
    def __init__(self, peers: PeerMemory, registration: Registration, await_check: Wait) -> None:
        self._peers, self._registration, self._await_check = peers, registration, await_check
        self.memory, self._first, self._marked = registration.memory, 0, False
        self._mark: torch.Event | None = None

    def await_check(self) -> None:
        self._await_check()
        self._first = self._peers.number(len(self._registration.local))

    def mark(self) -> None:
        engine, self._marked = self._peers.engine, True
        engine.mark()
        if self._peers.machine.nodes is not None:
            self._mark = mark_stream(engine.device)

    def post(self, exchange: int) -> Wait:
        peers, (memory, _, local, remote) = self._peers, self._registration
        if not self._marked:
            peers.engine.mark()
        mark, self._mark, self._marked = self._mark, None, False
        await_local = await_remote = no_wait
        # NCCL goes first on all ranks. Its kernel blocks no queue, as the copy stream's waits may.
        if (far := remote[exchange]) is not None:
            sends, receives = memory.view(exchange, views_of, far.sends, far.receives)
            with behind(mark, peers.engine.device):
                await_remote = peers.transport.exchange(sends, receives, far.manner)
        if (near := local[exchange]) is not None:
            await_local = peers.start(near, self._first + exchange, memory.data.data_ptr())

        def wait() -> None:
            await_local()
            await_remote()

        return wait


def _poll(ready: Callable[[], bool], seconds: float) -> bool:
    began = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(max(_CLOSING_TICK, waited / 16))
    return True
