"""What carries the messages of a program, and so where its workspace lies."""

import functools
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from ring_attention.planning.fabric import CHANNELS
from ring_attention.planning.program import Parcel, Post, Program
from ring_attention.runtime.workspace import Keys, Workspace, allocate
from ring_attention.transport import Transport
from ring_attention.transport.base import Messages
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_attention.transport.peer import Booking, Exchange, PeerMemory, Piece

_NOTHING = nullcontext()


class GroupCarrier:
    """The group's own transport, for one run of a program. The workspace is new each time."""

    def __init__(
        self, program: Program, own: Keys, transport: Transport, await_check: Wait
    ) -> None:
        self._transport, self._device, self.await_check = transport, own.k.device, await_check
        self._mark: torch.Event | None = None
        self.space = Workspace(program, own, allocate(program.workspace_bytes, self._device))

    def mark(self) -> None:
        self._mark = _mark_stream(self._device)

    def post(self, post: Post) -> Wait:
        sends, receives = self.space.messages(post.sends), self.space.messages(post.receives)
        mark, self._mark = self._mark, None
        with _NOTHING if mark is None else _behind(mark, self._device):
            return self._transport.exchange(sends, receives, post.width)


class PeerCarrier:
    """Peer memory, for one run of a program. The workspace is shared, and its views are kept."""

    def __init__(
        self,
        program: Program,
        own: Keys,
        transport: Transport,
        await_check: Wait,
        peers: PeerMemory,
    ) -> None:
        kind = program.direction
        booking = peers.find(kind)
        if booking is None:
            await_check()
            await_check = no_wait
            booking = peers.book(kind, "workspace", program.workspace_bytes, _exchanges(program))
            with torch.inference_mode(False):  # The views serve later calls in any mode.
                booking.views = Workspace(program, own, booking.buffer)
        self._transport, self._peers, self._booking = transport, peers, booking
        self._await_check, self._first = await_check, 0
        self._marked = False
        self._mark: torch.Event | None = None
        self.space: Workspace = booking.views

    def await_check(self) -> None:
        self._await_check()
        self._first = self._peers.number(self._booking)

    def mark(self) -> None:
        self._peers.mark()
        self._marked = True
        if self._peers.fabric.nodes is not None:
            self._mark = _mark_stream(self._peers.engine.device)

    def post(self, post: Post) -> Wait:
        if not self._marked:
            self._peers.mark()
        mark, self._mark, self._marked = self._mark, None, False
        booking, index, number = self._booking, post.exchange, self._first + post.exchange
        if booking.remote[index] is None:
            return self._peers.start(booking.crossings[index], number, booking.buffer, post.batch)
        return _start(self._transport, self._peers, booking, index, number, booking.buffer, mark)


def trade_by_copies(
    transport: Transport,
    peers: PeerMemory,
    members: range,
    sent: Tensor,
    sent_sizes: list[int],
    received_sizes: list[int],
) -> tuple[Tensor, Wait]:
    """Start an all-to-all. What it receives is shared memory, to be copied within the pass."""
    # The trades of a pass are in flight together, so each has a buffer of its own.
    name, peers.trades = ("trade", peers.trades), peers.trades + 1
    booking = peers.find(name)
    if booking is None:
        sends, receives = _end_to_end(members, sent_sizes), _end_to_end(members, received_sizes)
        own = members.index(peers.rank)
        kept = Exchange([sends.pop(own)], [receives.pop(own)])
        booking = peers.book(name, name, sum(received_sizes), [Exchange(sends, receives)])
        booking.views = kept
    peers.mark()
    started = _start(transport, peers, booking, 0, peers.number(booking), sent, None)
    ((_, source),) = _messages(sent, booking.views.sends)
    ((_, target),) = _messages(booking.buffer, booking.views.receives)
    target.copy_(source)
    peers.in_flight[name] = sent  # The allocator does not know that the copy stream reads it.

    def wait() -> None:
        started()
        del peers.in_flight[name]

    return booking.buffer, wait


def _start(
    transport: Transport,
    peers: PeerMemory,
    booking: Booking,
    index: int,
    number: int,
    source: Tensor,
    mark: torch.Event | None,
) -> Wait:
    """Start exchange `index` of `booking`, whose messages lie in `source`."""
    crossing, remote = booking.crossings[index], booking.remote[index]
    if remote is None:
        return peers.start(crossing, number, source)
    # NCCL goes first on all ranks. Its kernel blocks no queue, as the copy stream's waits may.
    sends, receives = _messages(source, remote.sends), _messages(booking.buffer, remote.receives)
    with _NOTHING if mark is None else _behind(mark, source.device):
        await_remote = transport.exchange(sends, receives, CHANNELS)
    await_local = peers.start(crossing, number, source)

    def wait() -> None:
        await_local()
        await_remote()

    return wait


def _exchanges(program: Program) -> list[Exchange]:
    def pieces(parcels: Sequence[Parcel], batch: int) -> list[Piece]:
        return [Piece(peer, x.start(program.offsets), x.nbytes, batch) for peer, x in parcels]

    exchanges = [Exchange()] * program.exchanges
    for post in program.posts():
        sends, receives = exchanges[post.exchange]
        exchanges[post.exchange] = Exchange(
            [*sends, *pieces(post.sends, post.batch)], [*receives, *pieces(post.receives, 0)]
        )
    return exchanges


def _end_to_end(members: range, sizes: Sequence[int]) -> list[Piece]:
    return list(map(Piece, members, accumulate(sizes, initial=0), sizes))


def _messages(memory: Tensor, pieces: Sequence[Piece]) -> Messages:
    return [(peer, memory.narrow(0, offset, nbytes)) for peer, offset, nbytes, _ in pieces]


def _mark_stream(device: torch.device) -> torch.Event | None:
    if device.type != "cuda":
        return None
    return torch.accelerator.current_stream(device).record_event()


def _behind(mark: torch.Event, device: torch.device) -> torch.Stream:
    """A stream that is only as far as `mark`. NCCL starts behind the stream that posts."""
    stream = _side_stream(device, threading.get_ident())
    stream.wait_event(mark)
    return stream


@functools.lru_cache(maxsize=64)
def _side_stream(device: torch.device, thread: int) -> torch.Stream:
    """Each thread needs its own, since a stream's `with` block keeps its state in the stream."""
    return torch.Stream(device)
