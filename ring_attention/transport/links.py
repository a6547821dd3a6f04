"""Moving tensors between the ranks of a process group."""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.transport.base import Messages, Wait, lost_peer

_opened: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Links:
    """A process group. On one that cannot send a device's tensors, they go through the host."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in backends.items() if name != "gloo" or kind == "cpu"}

    def open(self, device: torch.device) -> bool:
        on_device = device.type != "cpu" and device.type in self._direct
        if on_device and self.group not in _opened:
            # NCCL builds its communicator in a group's first operation, which all ranks must join.
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            _opened.add(self.group)
        return on_device

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        outgoing = [(peer, self._stage(x)) for peer, x in sends if x.numel()]
        incoming = [(peer, x, self._landing(x)) for peer, x in receives if x.numel()]
        operations = [
            *(dist.P2POp(dist.irecv, x, group=self.group, group_peer=p) for p, _, x in incoming),
            *(dist.P2POp(dist.isend, x, group=self.group, group_peer=p) for p, x in outgoing),
        ]
        peers = [peer for peer, _, _ in incoming] + [peer for peer, _ in outgoing]
        try:
            works = dist.batch_isend_irecv(operations) if operations else []
        except RuntimeError as error:
            raise lost_peer(self.rank, peers, error) from error

        def wait() -> None:
            for index, work in enumerate(works):
                try:
                    work.wait()
                except RuntimeError as error:  # NCCL joins all operations into one work.
                    suspects = [peers[index]] if len(works) == len(peers) else peers
                    raise lost_peer(self.rank, suspects, error) from error
            outgoing.clear()  # Held until now, so that their memory is not reused in flight.
            for _, buffer, landing in incoming:
                if landing is not buffer:
                    buffer.copy_(landing)

        return wait

    def _stage(self, x: Tensor) -> Tensor:
        return (x if x.device.type in self._direct else x.cpu()).contiguous()

    def _landing(self, x: Tensor) -> Tensor:
        return x if x.device.type in self._direct else torch.empty_like(x, device="cpu")
