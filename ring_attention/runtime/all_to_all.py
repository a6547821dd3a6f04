"""The two all-to-alls of a head split: from tokens to heads, and back.

Several tensors travel in one message. A token's row holds each tensor's `(batch, heads, size)`, one
after another, so a single gather sorts them all by position and kernels read them where they lie.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.program import Bytes, Exchange, Manner, Traffic
from ring_attention.planning.shards import Shards
from ring_attention.transport.base import Network, Workspace, views_of
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_kernels.strides import ALIGNMENT, aligned
from ring_kernels.tables import DeviceTable

# PyTorch copies a strided tensor one element at a time, so the widest element is the fastest.
_WORD = torch.complex128


class Field(NamedTuple):
    """A tensor `(batch, this rank's tokens, all heads, size)`, and which of its heads travel."""

    tensor: Tensor
    heads: range  # Counted within each member's share of the heads.


class Tokens:
    """The tokens of a head split's members, which form a band only when sorted by position."""

    def __init__(
        self, network: Network, rank: int, members: range, shards: Shards, manner: Manner
    ) -> None:
        self._network, self._rank, self.members, self._manner = network, rank, members, manner
        self._counts = shards.counts[members.start : members.stop]
        self._own, self.total = shards.counts[rank], sum(self._counts)
        # Tables are int32, and PyTorch scatters by int64 indices.
        order = torch.cat(list(shards[members.start : members.stop])).argsort()
        self._order = DeviceTable(order.view(torch.int32))
        self._all_to_alls: dict[tuple[str, int], _AllToAll] = {}

    def to_heads(
        self, name: str, fields: Sequence[Field], await_check: Wait
    ) -> Callable[[], list[Tensor]]:
        """Start to exchange. The result gives each field as `(batch, all tokens, its heads, size)`.

        Those of one pass have different names, since they are in flight together.
        """
        row, device = _Row(fields), fields[0].tensor.device
        all_to_all = self._all_to_all(name, row, [self._own] * len(self.members), self._counts)
        workspace = self._network.workspace(all_to_all.traffic, await_check)
        sent, received = all_to_all.buffers(workspace)
        for index, (tensor, heads) in enumerate(fields):
            source = self._by_member(_in_words(tensor), heads)
            row.by_member(sent, index, source).copy_(source)
        wait = all_to_all.post(workspace)

        def finish() -> list[Tensor]:
            wait()
            rows = received.view(self.total, row.nbytes)
            rows = rows.view(_WORD) if rows.is_cuda and rows.numel() else rows
            ordered = rows.index_select(0, self._sorting_order(device)).view(torch.uint8)
            return [
                row.by_token(ordered, index, tensor, len(heads), self.total)
                for index, (tensor, heads) in enumerate(fields)
            ]

        return finish

    def to_tokens(self, name: str, results: Sequence[Tensor], fields: Sequence[Field]) -> Wait:
        """Start the inverse. Once waited for, `results` have filled the heads of `fields`."""
        row = _Row(fields)
        all_to_all = self._all_to_all(name, row, self._counts, [self._own] * len(self.members))
        workspace = self._network.workspace(all_to_all.traffic, no_wait)
        sent, received = all_to_all.buffers(workspace)
        order = self._sorting_order(sent.device)
        for index, source in enumerate(map(_in_words, results)):
            target = row.by_token(sent, index, source, source.shape[2], self.total)
            target.index_copy_(1, order, source)
        wait = all_to_all.post(workspace)

        def finish() -> None:
            wait()
            for index, (tensor, heads) in enumerate(fields):
                target = self._by_member(_in_words(tensor), heads)
                target.copy_(row.by_member(received, index, target))

        return finish

    def _sorting_order(self, device: torch.device) -> Tensor:
        return self._order.on(device).view(torch.int64)

    def _all_to_all(
        self, name: str, row: "_Row", sent: Sequence[int], received: Sequence[int]
    ) -> "_AllToAll":
        """The all-to-all of so many rows for each member, and so many from each."""
        if (name, row.nbytes) not in self._all_to_alls:
            sizes = [count * row.nbytes for count in (*sent, *received)]
            made = _AllToAll(name, self._rank, self.members, sizes, self._manner)
            self._all_to_alls[name, row.nbytes] = made
        return self._all_to_alls[name, row.nbytes]

    def _by_member(self, x: Tensor, heads: range) -> Tensor:
        """The `heads` of each member's share: `(batch, tokens, members, heads, size)`."""
        shares = x.unflatten(2, (len(self.members), x.shape[2] // len(self.members)))
        return shares if len(heads) == shares.shape[3] else shares.narrow(3, heads[0], len(heads))


class _AllToAll:
    """A workspace with a message for each member, and then one from each, of these `sizes`."""

    def __init__(
        self, name: str, rank: int, members: range, sizes: Sequence[int], manner: Manner
    ) -> None:
        *offsets, nbytes = accumulate(sizes, initial=0)
        messages = list(map(Bytes, [*members, *members], offsets, sizes))
        sides = messages[: len(members)], messages[len(members) :]
        self._kept = [side.pop(members.index(rank)) for side in sides]
        self._first_received = offsets[len(members)]
        self.traffic = Traffic(name, nbytes, [Exchange(*sides, manner)])

    def buffers(self, workspace: Workspace) -> Sequence[Tensor]:
        """What is sent, and what is received."""
        return workspace.memory.view("buffers", Tensor.tensor_split, [self._first_received])

    def post(self, workspace: Workspace) -> Wait:
        workspace.await_check()
        started = workspace.post(0)
        (((_, source), (_, target)),) = workspace.memory.view("kept", views_of, self._kept)
        target.copy_(source)

        def wait(alive: Workspace = workspace) -> None:  # It owns the memory that is then read.
            started()

        return wait


class _Row:
    """Where each field lies in a token's row of bytes."""

    def __init__(self, fields: Sequence[Field]) -> None:
        sizes = (len(x) * len(heads) * x.shape[3] * x.itemsize for x, heads in fields)
        padded = (-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)
        *self._offsets, self.nbytes = accumulate(padded, initial=0)

    def by_token(self, rows: Tensor, index: int, like: Tensor, heads: int, tokens: int) -> Tensor:
        """Field `index` of `rows` as `(batch, tokens, heads, size)`, with `like`'s other traits."""
        size, unit = like.shape[3], like.itemsize
        return rows.view(like.dtype).as_strided(
            (len(like), tokens, heads, size),
            (heads * size, self.nbytes // unit, size, 1),
            (rows.storage_offset() + self._offsets[index]) // unit,
        )

    def by_member(self, rows: Tensor, index: int, like: Tensor) -> Tensor:
        """Field `index` of one run of rows for each member, in the shape and dtype of `like`."""
        (_, tokens, _, heads, size), unit = like.shape, like.itemsize
        row, start = self.nbytes // unit, (rows.storage_offset() + self._offsets[index]) // unit
        strides = heads * size, row, tokens * row, size, 1
        return rows.view(like.dtype).as_strided(like.shape, strides, start)


def _in_words(x: Tensor) -> Tensor:
    """`x` in elements of 16 bytes, if its rows allow. A contiguous `x` is never copied."""
    if x.is_cuda and x.numel() and x.shape[3] * x.itemsize % ALIGNMENT == 0:
        return aligned(x).view(_WORD)
    return x
