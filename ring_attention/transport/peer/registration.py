"""From the messages that the ranks of a node expect to the copies that each of them makes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ring_attention.planning.machine import copy_lanes
from ring_attention.planning.program import Bytes, Exchange
from ring_attention.transport.base import Memory
from ring_attention.transport.peer.copy_engine import Copy, Handshake, Lanes
from ring_attention.transport.peer.watchdog import Awaited


class Landing(NamedTuple):
    """Where a peer expects one of this rank's messages."""

    address: int
    nbytes: int


Landings = Mapping[int, Sequence[Landing]]  # Of one exchange: by the peer's rank, and in order.


class LocalExchange(NamedTuple):
    """The part of an exchange that stays within the node, ready to be queued."""

    before: Handshake
    lanes: Lanes
    after: Handshake
    awaited: Awaited


class Registration(NamedTuple):
    """What the node has agreed on for the traffic of one kind of pass."""

    memory: Memory
    generation: int  # Of its buffer. It is void once any rank's buffer of that name has grown.
    local: Sequence[LocalExchange | None]  # For each exchange, as is the next.
    remote: Sequence[Exchange | None]  # What must travel to or from other nodes.


def lanes_of(rank: int, sends: Sequence[Bytes], landings: Landings) -> Lanes:
    """The copies that take `sends` to the `landings` of the peers, which they must fill exactly."""
    copies = []
    # Each GPU starts with the rank behind it, so that they do not all crowd into one receiver.
    for peer in sorted({x.peer for x in sends} | landings.keys(), key=lambda x: (x > rank, -x)):
        own, theirs = [x for x in sends if x.peer == peer], landings.get(peer, ())
        if [x.nbytes for x in own] != [x.nbytes for x in theirs]:
            raise RuntimeError(
                f"Rank {peer} expects other messages than rank {rank} has for it. "
                "Make the Ring with check=True to see how their calls differ."
            )
        copies += [Copy(y.address, x.offset, x.nbytes) for x, y in zip(own, theirs, strict=True)]
    count = copy_lanes([copy.nbytes for copy in copies])
    return [copies[lane::count] for lane in range(count)]
