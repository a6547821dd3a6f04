"""Moving tensors between the ranks of a group: the only code that calls `torch.distributed`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh | None
Messages = Sequence[tuple[int, Tensor]]  # Each a peer's rank in the group, and a tensor.
Wait = Callable[[], None]

_opened: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


@runtime_checkable
class Transport(Protocol):
    """All that the ring needs of a network."""

    rank: int
    size: int

    def open(self, device: torch.device) -> bool:
        """Prepare, on every rank, for exchanges that only some join.

        Returns whether transfers run on `device`'s multiprocessors, beside the kernels.
        """

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        """Start the transfers, and return the call after which the buffers may be used.

        Messages between two ranks match in order. Receiving buffers are contiguous.
        """


class Alone:
    """A ring of one."""

    rank = 0
    size = 1

    def open(self, device: torch.device) -> bool:
        return False

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        assert not sends and not receives  # noqa: PT018
        return lambda: None


class Distributed:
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
        works = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for work in works:
                work.wait()
            outgoing.clear()  # Held until now, so that their memory is not reused in flight.
            for _, buffer, landing in incoming:
                if landing is not buffer:
                    buffer.copy_(landing)

        return wait

    def _stage(self, x: Tensor) -> Tensor:
        return (x if x.device.type in self._direct else x.cpu()).contiguous()

    def _landing(self, x: Tensor) -> Tensor:
        return x if x.device.type in self._direct else torch.empty_like(x, device="cpu")


def connect(group: Group | Transport) -> Transport:
    """The transport over `group`: by default the world, or a ring of one without a world."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a {group.ndim}-D DeviceMesh. Pass the ring's dimension: mesh['ring']."
            )
        group = group.get_group()
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return Alone()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, Transport):  # A stand-in, as benchmarks use.
            return group
        raise TypeError(
            f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or a DeviceMesh."
        )
    return Distributed(group) if group.size() > 1 else Alone()


def all_to_all(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Send `pieces[r]` to each rank `r`, and return what each sent here, of shape `shapes[r]`."""
    own = pieces[transport.rank]
    arrived = [own if r == transport.rank else own.new_empty(s) for r, s in enumerate(shapes)]
    peers = [r for r in range(transport.size) if r != transport.rank]
    transport.exchange([(r, pieces[r]) for r in peers], [(r, arrived[r]) for r in peers])()
    return arrived
