"""What the ring needs of a network, and the ring of one that needs none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.fabric import CHANNELS, Fabric
from ring_attention.transport.check.agreement import Collect, Wait, no_wait
from ring_attention.transport.check.calls import CallChecker

Messages = Sequence[tuple[int, Tensor]]  # Each a peer's rank in the group, and a tensor.


class Trade(NamedTuple):
    """An all-to-all of bytes among neighbouring ranks, each of which also keeps a part."""

    members: range
    sent: Tensor
    sent_sizes: list[int]  # For each member, in bytes.
    received: Tensor
    received_sizes: list[int]

    def by_exchange(self, rank: int, exchange: Callable[[Messages, Messages], Wait]) -> Wait:
        """Carry it out for `rank`, on a network that has only `exchange`."""
        sends = dict(zip(self.members, self.sent.split(self.sent_sizes), strict=True))
        receives = dict(zip(self.members, self.received.split(self.received_sizes), strict=True))
        receives.pop(rank).copy_(sends.pop(rank))
        return exchange(list(sends.items()), list(receives.items()))


class Transport(CallChecker):
    """All that the ring needs of a network. Losing a peer raises a `LostPeerError`."""

    def open(
        self, device: torch.device, members: range | None = None, width: int = CHANNELS
    ) -> Fabric | None:
        """Prepare, on every rank, for exchanges that only some join, or for trades among `members`.

        `width` is the number of channels that they will ask for, where a network has channels.
        Returns what connects those ranks if transfers run on `device`'s SMs, and otherwise `None`.
        """
        raise NotImplementedError

    def exchange(self, sends: Messages, receives: Messages, width: int = CHANNELS) -> Wait:
        """Start the transfers, and return the call after which the buffers may be used.

        Messages between two ranks match in order. Receiving buffers are contiguous.
        """
        raise NotImplementedError

    def trade(self, trade: Trade) -> Wait:
        """Start an all-to-all, and return the call after which its buffers may be used."""
        raise NotImplementedError


class Alone(Transport):
    """A ring of one."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def open(
        self, device: torch.device, members: range | None = None, width: int = CHANNELS
    ) -> Fabric | None:
        return None

    def exchange(self, sends: Messages, receives: Messages, width: int = CHANNELS) -> Wait:
        assert not sends and not receives  # noqa: PT018
        return no_wait

    def trade(self, trade: Trade) -> Wait:
        return trade.by_exchange(self.rank, self.exchange)

    def announce(self, message: bytes) -> Collect:
        return lambda: [message]


def all_to_all(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Send `pieces[r]` to each rank `r`, and return what each sent here, of shape `shapes[r]`."""
    own = pieces[transport.rank]
    arrived = [own if r == transport.rank else own.new_empty(s) for r, s in enumerate(shapes)]
    peers = [r for r in range(transport.size) if r != transport.rank]
    transport.exchange([(r, pieces[r]) for r in peers], [(r, arrived[r]) for r in peers])()
    return arrived
