"""Announcements between the hosts of a process group."""

import torch.distributed as dist

from ring_attention.torch_internals import group_timeout
from ring_attention.transport.base import Collect
from ring_attention.transport.board import Board


class Hosts:
    """`announce` for one process group. It is set up by the first announcement."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store = dist.PrefixStore("hosts", group.get_group_store())
        self._place = group.rank(), group.size(), group_timeout(group)
        self._board: Board | None = None

    def announce(self, message: bytes) -> Collect:
        if self._board is None:
            self._board = Board(self._store, *self._place)
        return self._board.announce(message)

    def close(self) -> None:
        self._board = None
