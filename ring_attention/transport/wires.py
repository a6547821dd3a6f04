"""Connections between hosts, on gloo groups that the check keeps to itself."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ring_attention.transport.board import Board
from ring_attention.transport.meeting import Member
from ring_attention.transport.relay import teams

# A receiver must know a message's size. So a packet travels as a head of fixed size, which starts
# with the packet's length, and if it does not fit there, as a tail too.
_HEAD_BYTES, _LENGTH_BYTES = 512, 8
_HEAD, _TAIL, _NEVER_SENT = range(3)  # gloo's tags.
_LONGEST_CONNECTING = 30.0  # Seconds. All ranks are present by then.
_AN_INSTANT = timedelta(milliseconds=1)  # To gloo, zero means no limit.


def connect_wires(store: dist.Store, member: Member, board: Board) -> "GlooWires | str":
    """This rank's wires if all ranks get theirs. Otherwise all ranks return the reason why not."""
    wires = GlooWires()
    # A rank whose gloo finds no interface says so before any other starts waiting for it.
    for attempt in (_find_interface, lambda: wires.connect(store, member)):
        problem = ""
        try:
            attempt()
        except (AttributeError, RuntimeError, ValueError) as error:
            problem = repr(error)
        for rank, theirs in enumerate(board.gather(problem.encode())):
            if theirs:
                return f"rank {rank} met {theirs.decode()}"
    return wires


def _find_interface() -> None:
    dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=_LONGEST_CONNECTING))


class _Wire:
    """The connection to one peer. A receive is always posted, so that the peer never waits."""

    def __init__(self, team: Any, index: int) -> None:
        self.team, self.index = team, index
        self.head = bytearray(_HEAD_BYTES)
        self._tensors = _tensors(self.head)
        self.listen()

    def listen(self) -> None:
        self.arrival: Any = None
        with suppress(RuntimeError):  # The peer may have exited after its last check.
            self.arrival = self.team.recv(self._tensors, self.index, _HEAD)


class GlooWires:
    """One gloo group for each team. One for all ranks would connect every pair of them."""

    def __init__(self) -> None:
        self._wires: dict[int, _Wire] = {}
        self._sending: list[Any] = []

    def connect(self, store: dist.Store, member: Member) -> None:
        timeout = timedelta(seconds=min(member.timeout / 4, _LONGEST_CONNECTING))
        # gloo blocks the store while it waits, and another thread may be setting up another group.
        with suppress(RuntimeError):  # A store of the user's own need not have `clone`.
            store = store.clone()
        for team in teams(member.rank, member.size):
            own = dist.PrefixStore(f"team/{team.start}/{team.step}", store)
            group = dist.ProcessGroupGloo(own, team.index(member.rank), len(team), timeout)
            for index, peer in enumerate(team):
                if peer != member.rank:
                    self._wires[peer] = _Wire(group, index)

    def send(self, peers: Sequence[int], packet: bytes) -> None:
        framed = len(packet).to_bytes(_LENGTH_BYTES, "little") + packet
        parts = [(_HEAD, _tensors(bytearray(framed[:_HEAD_BYTES].ljust(_HEAD_BYTES))))]
        if len(framed) > _HEAD_BYTES:
            parts.append((_TAIL, _tensors(bytearray(framed[_HEAD_BYTES:]))))
        for peer in peers:
            wire = self._wires[peer]
            with suppress(RuntimeError):
                for tag, tensors in parts:
                    self._sending.append(wire.team.send(tensors, wire.index, tag))

    def receive(self, peer: int, deadline: float) -> bytes:
        wire = self._wires[peer]
        if wire.arrival is None:
            raise RuntimeError("The connection is closed")
        wire.arrival.wait(_until(deadline))
        length = _LENGTH_BYTES + int.from_bytes(wire.head[:_LENGTH_BYTES], "little")
        packet = bytes(wire.head[_LENGTH_BYTES:length])
        wire.listen()
        if length > _HEAD_BYTES:
            tail = bytearray(length - _HEAD_BYTES)
            wire.team.recv(_tensors(tail), wire.index, _TAIL).wait(_until(deadline))
            packet += tail
        return packet

    def flush(self, deadline: float) -> None:
        for work in self._sending:
            with suppress(RuntimeError):
                work.wait(_until(deadline))
        self._sending.clear()

    def cut(self) -> None:
        # gloo has no call for this, but it closes a group's connections when a wait times out.
        for wire in self._wires.values():
            with suppress(RuntimeError):
                wire.team.recv(_tensors(bytearray(1)), wire.index, _NEVER_SENT).wait(_AN_INSTANT)


def _tensors(memory: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(memory, dtype=torch.uint8)]


def _until(deadline: float) -> timedelta:
    return max(timedelta(seconds=deadline - time.monotonic()), _AN_INSTANT)
