"""Moving tensors between the ranks of a process group."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.planning.fabric import CHANNELS, Fabric, fabric_of
from ring_attention.torch_internals import group_timeout
from ring_attention.transport.base import Messages, Trade
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_attention.transport.errors import lost_peer
from ring_attention.transport.nccl import Communicator, can_make_communicator

Gather = Callable[[str], list[str]]  # From this rank's value to those of all ranks.


class _Key(NamedTuple):
    """What tells one communicator of a group from another."""

    members: range
    width: int


class Links:
    """The links of one process group.

    Once opened on NCCL, GPU tensors travel on communicators of the ring's own. Any others use the
    group itself, and go through the host if the group cannot send from their device.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._rank, self._everyone = group.rank(), range(group.size())
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in backends.items() if name != "gloo" or kind == "cpu"}
        self._on_nccl = backends.get("cuda") == "nccl"
        self._token, self._nodes = "", list[str]()
        self._fabrics: dict[tuple[torch.device, _Key], Fabric] = {}
        self._communicators: dict[_Key, Communicator] = {}
        # A pass that fails never waits, and its memory must not be reused while NCCL writes to it.
        self._in_flight: dict[int, object] = {}

    def open(
        self, device: torch.device, members: range | None, width: int, gather: Gather
    ) -> Fabric | None:
        if not self._sends_from(device):
            return None
        key = _Key(members or self._everyone, width)
        if (device, key) not in self._fabrics:
            self._meet(gather)
            if device.type == "cuda" and self._on_nccl and can_make_communicator():
                self._communicator(key).connect(device)
            elif key == (self._everyone, CHANNELS):
                # A backend may connect in the group's first operation, which all ranks must join.
                dist.all_reduce(torch.zeros(1, device=device), group=self._group)
            fabric = fabric_of(self._nodes[rank] for rank in key.members)
            self._fabrics[device, key] = fabric._replace(width=width)
        return self._fabrics[device, key]

    def describe(self, device: torch.device, gather: Gather) -> Fabric | None:
        """What `open` would return for all ranks. This connects nothing."""
        if not self._sends_from(device):
            return None
        self._meet(gather)
        return fabric_of(self._nodes)

    def exchange(self, sends: Messages, receives: Messages, width: int = CHANNELS) -> Wait:
        sends = [(peer, x) for peer, x in sends if x.numel()]
        receives = [(peer, x) for peer, x in receives if x.numel()]
        if not sends and not receives:
            return no_wait
        _, first = (sends or receives)[0]
        peers = [peer for peer, _ in (*receives, *sends)]
        own = self._communicators.get(_Key(self._everyone, width)) if first.is_cuda else None
        if own is None:
            return self._exchange_on_group(sends, receives, peers)
        sends = [(peer, x.contiguous()) for peer, x in sends]
        return self._start(lambda: own.exchange(sends, receives), (sends, receives), peers)

    def trade(self, trade: Trade) -> Wait:
        own = self._communicators.get(_Key(trade.members, CHANNELS)) if trade.sent.is_cuda else None
        if own is None:
            return trade.by_exchange(self._rank, self.exchange)
        return self._start(lambda: own.trade(trade), trade, trade.members)

    def close(self, failed: bool) -> None:
        """Free the communicators, in the same order on all ranks, which may wait for each other."""
        while self._communicators:
            _, communicator = self._communicators.popitem()
            communicator.close(failed)

    def _sends_from(self, device: torch.device) -> bool:
        """Whether the GPU carries its transfers, and not the host."""
        return device.type != "cpu" and device.type in self._direct

    def _meet(self, gather: Gather) -> None:
        """Learn each rank's node, and agree on a name that no earlier run has left in the store."""
        if not self._nodes:
            node = os.environ.get("NCCL_HOSTID") or socket.gethostname()
            answers = gather(f"{secrets.token_hex(8)} {node}")
            tokens, nodes = zip(*(x.split(" ", 1) for x in answers), strict=True)
            self._token, self._nodes = tokens[0], list(nodes)

    def _communicator(self, key: _Key) -> Communicator:
        if key not in self._communicators:
            members, width = key
            name = f"ring_attention/{self._token}/{members.start}-{members.stop}/{width}"
            store = dist.PrefixStore(name, self._group.get_group_store())
            rank, timeout = members.index(self._rank), group_timeout(self._group)
            self._communicators[key] = Communicator(store, rank, len(members), timeout, width)
        return self._communicators[key]

    def _start(self, start: Callable[[], dist.Work], buffers: object, peers: Sequence[int]) -> Wait:
        self._in_flight[id(buffers)] = buffers  # A start that raises may have posted some.
        try:
            work = start()
        except dist.DistError as error:
            raise lost_peer(self._rank, peers, error) from error

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise lost_peer(self._rank, peers, error) from error
            del self._in_flight[id(buffers)]

        return wait

    def _exchange_on_group(self, sends: Messages, receives: Messages, peers: list[int]) -> Wait:
        group = self._group
        outgoing = [(peer, self._stage(x)) for peer, x in sends]
        incoming = [(peer, self._landing(x)) for peer, x in receives]
        operations = [
            *(dist.P2POp(dist.irecv, x, group=group, group_peer=peer) for peer, x in incoming),
            *(dist.P2POp(dist.isend, x, group=group, group_peer=peer) for peer, x in outgoing),
        ]
        try:
            works = dist.batch_isend_irecv(operations)
        except RuntimeError as error:
            raise lost_peer(self._rank, peers, error) from error
        self._in_flight[id(works)] = works, operations

        def wait() -> None:
            for index, work in enumerate(works):
                try:
                    work.wait()
                except RuntimeError as error:  # NCCL joins all operations into one work.
                    suspects = [peers[index]] if len(works) == len(peers) else peers
                    raise lost_peer(self._rank, suspects, error) from error
            del self._in_flight[id(works)]
            for (_, buffer), (_, landing) in zip(receives, incoming, strict=True):
                if landing is not buffer:
                    buffer.copy_(landing)

        return wait

    def _stage(self, x: Tensor) -> Tensor:
        return (x if x.device.type in self._direct else x.cpu()).contiguous()

    def _landing(self, x: Tensor) -> Tensor:
        return x if x.device.type in self._direct else torch.empty_like(x, device="cpu")
