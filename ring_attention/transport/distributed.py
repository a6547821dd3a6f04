"""The transport over a PyTorch process group."""

import weakref

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.transport.base import Alone, Collect, Messages, Transport, Wait
from ring_attention.transport.board import Board
from ring_attention.transport.links import Links
from ring_attention.transport.timeouts import group_timeout

Group = dist.ProcessGroup | DeviceMesh | None

_boards: "weakref.WeakKeyDictionary[dist.ProcessGroup, Board]" = weakref.WeakKeyDictionary()


class Distributed:
    """A process group: tensors travel on its links, and announcements between its hosts."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self._links = Links(group)

    def open(self, device: torch.device) -> bool:
        return self._links.open(device)

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        return self._links.exchange(sends, receives)

    def announce(self, message: bytes) -> Collect:
        group = self.group
        if group not in _boards:
            _boards[group] = Board(
                group.get_group_store(), self.rank, self.size, group_timeout(group)
            )
        return _boards[group].announce(message)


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
