"""The protocol: the ranks of a node copy their messages straight into each other's slots.

Each rank plans alone, so the first pass of its kind is *booked*: the hosts of the node tell each
other where their messages are to land. Later passes of that kind need no word between hosts. For
exchange `n`, a rank's copy stream does this, once the pass's own stream has reached the post:

    1. It sets its POSTED to n, which says that its slots are free.
    2. It waits until the POSTED of each receiver is at least n.
    3. It copies, and sets its SENT to n.
    4. It waits until the SENT of each sender is at least n.

So no rank, however far ahead, writes to a slot that is still read. The copies may come in batches,
each behind the kernel that makes its data. Each wait is queued after this rank's own write to that
counter, so no wait depends on anything that is queued behind it: streams may share one queue.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ring_attention.planning.fabric import Fabric
from ring_attention.transport.check.agreement import Checker, Wait, no_wait
from ring_attention.transport.errors import LostPeerError
from ring_attention.transport.peer.bookings import (
    Booking,
    Crossing,
    Exchange,
    Landing,
    Piece,
    batches_of,
)
from ring_attention.transport.peer.buffers import SharedBuffers
from ring_attention.transport.peer.copy_engine import CopyEngine, Handshake
from ring_attention.transport.peer.counters import Counter, Counters
from ring_attention.transport.peer.watchdog import Awaited, Watchdog

_BOOKINGS = 256  # The most that are kept. The oldest goes first, on all ranks alike.
_CLOSING, _CLOSING_TICK = 5.0, 0.002  # Seconds for which `close` waits, and between its looks.


class Node(NamedTuple):
    """The ranks of a group that share a host."""

    ranks: Sequence[int]  # In the group. A rank's index here is its *place*.
    hosts: Checker  # Among those ranks, by their places.
    timeout: float


class PeerMemory:
    """One rank's end, on one GPU. All ranks of its node make the same calls in the same order."""

    def __init__(self, engine: CopyEngine, counters: Counters, node: Node, fabric: Fabric) -> None:
        self.engine, self.counters, self.node, self.fabric = engine, counters, node, fabric
        self.rank = node.ranks[node.hosts.rank]
        self._places = {rank: place for place, rank in enumerate(node.ranks)}
        self._buffers = SharedBuffers(engine, node.hosts, node.ranks)
        self._watchdog = Watchdog(counters, node.ranks, node.timeout)
        self._bookings: dict[Hashable, Booking] = {}
        self._numbered = 0  # How many exchanges the node has had.
        self._queued = 0  # The latest that this rank has queued in full.
        self._closed, self._process = False, os.getpid()
        self.call = ""  # The name that all ranks have for the current pass.
        self.trades = 0  # In that pass so far.
        self.in_flight: dict[Hashable, Tensor] = {}  # Sources that lie outside the buffers.

    @property
    def nbytes(self) -> int:
        """The GPU memory that this rank holds for its peers, outside PyTorch's allocator."""
        return sum(map(len, self._buffers.own.values()))

    @contextmanager
    def running(self, call: str) -> Iterator[None]:
        """A pass, which all ranks name `call`. Exchanges are started and waited for only inside."""
        self.raise_if_lost()  # The GPU would only say that an assertion failed.
        with self.engine.context:
            self.begin_pass(call)
            yield
            self.require_intact()

    def begin_pass(self, call: str) -> None:
        if self._closed:
            raise RuntimeError("This ring's process group has been destroyed. Make a new Ring.")
        self.call, self.trades = call, 0
        self.engine.begin_pass()

    def require_intact(self) -> None:
        """Let nothing use what the current stream has made so far, if a wait was cut short."""
        self.engine.stop_unless(self.counters.intact_on_gpu)

    def raise_if_lost(self) -> None:
        if not self.counters.intact:
            raise LostPeerError(self._watchdog.reason)

    def find(self, kind: Hashable) -> Booking | None:
        """The booking of `kind` in the current call. All ranks of the node find it, or none."""
        return self._bookings.get((self.call, kind))

    def book(
        self, kind: Hashable, buffer_name: Hashable, nbytes: int, exchanges: Sequence[Exchange]
    ) -> Booking:
        """Agree on `exchanges`, and on `nbytes` of a buffer that no one is using in this pass.

        The ranks' check must have passed. This waits for the node's hosts, and if some rank's
        buffer must grow, for its GPUs too.
        """
        local = [self._part(exchange, local=True) for exchange in exchanges]
        buffer, landings = self._agree(kind, buffer_name, nbytes, local)
        crossings = list(map(self._crossing, local, landings))
        remote = [self._part(exchange, local=False) for exchange in exchanges]
        booking = Booking(buffer_name, buffer, crossings, [x if any(x) else None for x in remote])
        if len(self._bookings) == _BOOKINGS:
            del self._bookings[next(iter(self._bookings))]
        self._bookings[self.call, kind] = booking
        return booking

    def number(self, booking: Booking) -> int:
        """The number of the first exchange in one use of `booking`, once the check has passed."""
        first = self._numbered + 1
        self._numbered += len(booking.crossings)
        return first

    def mark(self) -> None:
        """Let the next `start` begin once the pass's stream has come this far."""
        self.engine.mark()

    def start(self, crossing: Crossing | None, number: int, source: Tensor, batch: int = 0) -> Wait:
        """Queue a `batch` of `crossing`, which is exchange `number`, behind the `mark`.

        The result of its last batch is the wait for the whole exchange.
        """
        if crossing is None:
            return no_wait
        before, batches, after, awaited = crossing
        if batch == 0:
            self._watchdog.pending.append((number, awaited))
        opening, closing = None if batch else before, after if batch == len(batches) - 1 else None
        wait = self.engine.transfer(number, opening, source.data_ptr(), batches[batch], closing)
        if closing is not None:
            self._queued = number
        if self.fabric.nodes is None:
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
        self._bookings.clear()
        self.counters.write(Counter.REFUSED, self.counters.place, self._queued + 1)
        if not threading.main_thread().is_alive():  # The process ends, which frees it all.
            # Peers need its last copies, which may be queued behind minutes of kernels.
            has_crashed = hasattr(sys, "last_value")
            patience = _CLOSING if has_crashed else self.node.timeout
            _poll(lambda: not self._watchdog.pending or not self.counters.intact, patience)
            return
        with suppress(RuntimeError):  # After an assertion, the GPU takes no more calls.
            self.engine.synchronize()
            self._buffers.detach_all()
        self._watchdog.stop()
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
                self._buffers.free_all()
                counters.close()
                self.engine.close()

    def _part(self, exchange: Exchange, local: bool) -> Exchange:
        return Exchange._make(
            [x for x in pieces if x.nbytes and (x.peer in self._places) == local]
            for pieces in exchange
        )

    def _agree(
        self, kind: Hashable, buffer_name: Hashable, nbytes: int, exchanges: Sequence[Exchange]
    ) -> tuple[Tensor, list[dict[int, Landing]]]:
        """This rank's buffer, and for each exchange where its peers expect its messages."""
        buffers, receives = self._buffers, [exchange.receives for exchange in exchanges]
        own = {"grows": not buffers.holds(buffer_name, nbytes), "receives": receives}
        notices = self.node.hosts.gather(f"booking {kind} of {self.call}", own)
        if growing := [place for place, notice in enumerate(notices) if notice["grows"]]:
            kept = self._bookings.items()
            self._bookings = {key: x for key, x in kept if x.buffer_name != buffer_name}
            buffers.grow(buffer_name, nbytes, growing)
        landings: list[dict[int, Landing]] = [{} for _ in exchanges]
        for place, notice in enumerate(notices):
            for found, pieces in zip(landings, notice["receives"], strict=True):
                for piece in map(Piece._make, pieces):
                    if piece.peer == self.rank:
                        address = buffers.addresses[buffer_name, place] + piece.offset
                        found[self.node.ranks[place]] = Landing(address, piece.nbytes)
        return buffers.own[buffer_name][:nbytes], landings

    def _crossing(self, own: Exchange, landings: Mapping[int, Landing]) -> Crossing | None:
        batches = batches_of(self.rank, own.sends, landings)
        if not any(own):
            return None
        receivers = [self._places[peer] for peer in landings]
        senders = [self._places[piece.peer] for piece in own.receives]
        before = self._handshake(Counter.POSTED, receivers)
        after = self._handshake(Counter.SENT, senders)
        return Crossing(before, batches, after, Awaited(receivers, senders))

    def _handshake(self, counter: Counter, places: Sequence[int]) -> Handshake:
        own, *awaited = (self.counters.address(counter, x) for x in (self.counters.place, *places))
        return self.engine.handshake(own, awaited)


@runtime_checkable
class SharesMemory(Protocol):
    """What a `Transport` needs besides, for `Ring(peer_memory=True)`."""

    def peer_memory(self, device: torch.device) -> PeerMemory:
        """The same for each call. All ranks make the first together."""


def _poll(ready: Callable[[], bool], seconds: float) -> bool:
    began = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(max(_CLOSING_TICK, waited / 16))
    return True
