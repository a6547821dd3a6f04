"""From the messages that the ranks of a node expect to the copies that each of them makes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ring_attention.planning.fabric import copy_lanes
from ring_attention.transport.peer.copy_engine import Copy, Handshake, Lanes
from ring_attention.transport.peer.watchdog import Awaited


class Piece(NamedTuple):
    """Bytes that go to one rank of the group, or that come from it."""

    peer: int
    offset: int
    nbytes: int
    batch: int = 0  # Of the exchange. A message may leave as several pieces, first to last.


class Exchange(NamedTuple):
    """At most one message to each peer, and one from it, which lands in the booking's buffer."""

    sends: Sequence[Piece] = ()
    receives: Sequence[Piece] = ()


class Landing(NamedTuple):
    """Where a peer expects this rank's message."""

    address: int
    nbytes: int


class Crossing(NamedTuple):
    """The part of an exchange that stays within the node, ready to be queued."""

    before: Handshake
    batches: Sequence[Lanes]
    after: Handshake
    awaited: Awaited


@dataclass
class Booking:
    """What the node has agreed on for one kind of pass or trade."""

    buffer_name: Hashable
    buffer: Tensor
    crossings: list[Crossing | None]  # For each exchange, as is the next.
    remote: list[Exchange | None]  # What must travel to or from other nodes.
    views: Any = None  # The caller's views of `buffer`, which must not outlive the booking.


def batches_of(rank: int, sends: Sequence[Piece], landings: Mapping[int, Landing]) -> list[Lanes]:
    """The copies that take `sends` to the `landings` of the peers, which they must fill exactly."""
    batches: list[list[Copy]] = [[] for _ in range(1 + max((x.batch for x in sends), default=0))]
    filled = dict.fromkeys(landings, 0)
    # Each GPU starts with the rank behind it, so that they do not all crowd into one receiver.
    for peer, offset, nbytes, batch in sorted(sends, key=lambda x: (x.peer > rank, -x.peer)):
        if peer in landings:
            batches[batch].append(Copy(landings[peer].address + filled[peer], offset, nbytes))
        filled[peer] = filled.get(peer, 0) + nbytes
    for peer, nbytes in filled.items():
        if peer not in landings or landings[peer].nbytes != nbytes:
            raise RuntimeError(
                f"Rank {peer} expects other messages than rank {rank} has for it. "
                "Make the Ring with check=True to see how their calls differ."
            )
    counts = [copy_lanes([copy.nbytes for copy in batch]) for batch in batches]
    return [[x[lane::n] for lane in range(n)] for x, n in zip(batches, counts, strict=True)]
