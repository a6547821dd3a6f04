"""Announcements that pass from host to host, in a number of rounds logarithmic in the ranks.

Up to eight ranks tell each other directly. In a larger group, each eight neighbours form a team
whose first rank leads it, each eight leaders form a team in turn, and so on. Messages climb to the
top team, whose members tell each other, and all that they know then descends again.
"""

import time
from typing import NamedTuple

from ring_attention.transport.check.agreement import Collect
from ring_attention.transport.check.rendezvous import Member
from ring_attention.transport.check.sockets import Wires
from ring_attention.transport.errors import lost_peer

TEAM_SIZE = 8

# Each distinct message, with a bit set for each rank that gave it. While all ranks agree, this has
# one entry, however many they are.
Heard = dict[bytes, int]


class Round(NamedTuple):
    """A rank sends all that it has heard to some ranks, and then hears from some."""

    tell: list[int]
    hear: list[int]


def teams(rank: int, size: int) -> list[range]:
    """The teams that `rank` belongs to, lowest first. It leads all but perhaps the last."""
    found, stride = [], 1
    while stride < size and rank % stride == 0:
        span = stride * TEAM_SIZE
        leader = rank - rank % span
        found.append(range(leader, min(leader + span, size), stride))
        stride = span
    return [team for team in found if len(team) > 1]


def rounds(rank: int, size: int) -> list[Round]:
    """The rounds after which `rank` has heard of every rank's message."""
    up: list[Round] = []
    down: list[Round] = []
    for team in teams(rank, size):
        others = [peer for peer in team if peer != rank]
        if team.step * TEAM_SIZE >= size:  # The top team.
            up.append(Round(tell=others, hear=others))
        elif rank == team.start:
            up.append(Round(tell=[], hear=others))
            down.insert(0, Round(tell=others, hear=[]))
        else:
            up.append(Round(tell=[team.start], hear=[team.start]))
    return up + down


class Relay:
    """An all-gather of messages, once its `wires` are connected to its `peers`."""

    def __init__(self, member: Member) -> None:
        self._member, self._rounds = member, rounds(member.rank, member.size)
        self.peers = {peer for tell, hear in self._rounds for peer in tell + hear}
        self.wires = Wires()

    def start(self, message: bytes) -> Collect:
        """Send what can be sent at once. Call the result before starting another announcement."""
        heard = {message: 1 << self._member.rank}
        self.wires.send(self._rounds[0].tell, _pack(heard))
        return lambda: self._finish(heard)

    def _finish(self, heard: Heard) -> list[bytes]:
        deadline = time.monotonic() + self._member.timeout
        for index, (tell, hear) in enumerate(self._rounds):
            if index > 0:
                self.wires.send(tell, _pack(heard))
            self._hear(heard, hear, deadline)
        self.wires.flush(deadline)
        return _by_rank(heard, self._member.size)

    def _hear(self, heard: Heard, peers: list[int], deadline: float) -> None:
        lost: dict[int, OSError] = {}
        for peer in peers:
            try:
                _merge(heard, self.wires.receive(peer, deadline))
            except TimeoutError as error:  # Looking at the other peers too now takes no time.
                lost[peer] = error
            except OSError as error:
                lost[peer] = error
                break
        if lost:
            self.wires.cut()  # Other ranks may be waiting for this one to pass messages on.
            raise lost_peer(self._member.rank, lost, lost[min(lost)])


def _by_rank(heard: Heard, size: int) -> list[bytes]:
    if len(heard) == 1:
        return [*heard] * size
    messages = [b""] * size
    for message, holders in heard.items():
        while holders:
            rank = holders.bit_length() - 1
            messages[rank] = message
            holders ^= 1 << rank
    return messages


def _pack(heard: Heard) -> bytes:
    return b"".join(b"%x %x %b" % (holders, len(x), x) for x, holders in heard.items())


def _merge(heard: Heard, packet: bytes) -> None:
    while packet:
        holders, length, rest = packet.split(b" ", 2)
        end = int(length, 16)
        message, packet = rest[:end], rest[end:]
        heard[message] = heard.get(message, 0) | int(holders, 16)
