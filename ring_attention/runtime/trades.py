"""The two all-to-alls of a head split: from tokens to heads, and back.

Several tensors travel in one message. A token's row holds each tensor's `(batch, heads, size)`, one
after another, so a single gather sorts them all by position and kernels read them where they lie.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.runtime.carriers import trade_by_copies
from ring_attention.runtime.workspace import allocate
from ring_attention.transport.base import Trade, Transport
from ring_attention.transport.check.agreement import Wait
from ring_attention.transport.peer import PeerMemory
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
        self,
        transport: Transport,
        peers: PeerMemory | None,
        members: range,
        positions: Sequence[Tensor],
    ) -> None:
        self._transport, self._peers, self._members = transport, peers, members
        self._counts = [len(held) for held in positions]
        self._own, self.total = self._counts[members.index(transport.rank)], sum(self._counts)
        # Tables are int32, and PyTorch scatters by int64 indices.
        self._order = DeviceTable(torch.cat(list(positions)).argsort().view(torch.int32))

    def to_heads(self, fields: Sequence[Field], await_check: Wait) -> Callable[[], list[Tensor]]:
        """Start to trade. The result gives each field as `(batch, all tokens, its heads, size)`."""
        row, device = _Row(fields), fields[0].tensor.device
        sent = allocate(len(self._members) * self._own * row.nbytes, device)
        for index, (tensor, heads) in enumerate(fields):
            source = self._by_member(_in_words(tensor), heads)
            row.by_member(sent, index, source).copy_(source)
        await_check()
        received, wait = self._trade(sent, self._own_sizes(row), self._member_sizes(row))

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

    def to_tokens(self, results: Sequence[Tensor], fields: Sequence[Field]) -> Wait:
        """Start the inverse. Once waited for, `results` have filled the heads of `fields`."""
        row, device = _Row(fields), fields[0].tensor.device
        sent = allocate(self.total * row.nbytes, device)
        order = self._sorting_order(device)
        for index, source in enumerate(map(_in_words, results)):
            target = row.by_token(sent, index, source, source.shape[2], self.total)
            target.index_copy_(1, order, source)
        received, wait = self._trade(sent, self._member_sizes(row), self._own_sizes(row))

        def finish() -> None:
            wait()
            for index, (tensor, heads) in enumerate(fields):
                target = self._by_member(_in_words(tensor), heads)
                target.copy_(row.by_member(received, index, target))

        return finish

    def _sorting_order(self, device: torch.device) -> Tensor:
        return self._order.on(device).view(torch.int64)

    def _own_sizes(self, row: "_Row") -> list[int]:
        return [self._own * row.nbytes] * len(self._members)

    def _member_sizes(self, row: "_Row") -> list[int]:
        return [count * row.nbytes for count in self._counts]

    def _trade(
        self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]
    ) -> tuple[Tensor, Wait]:
        """Start an all-to-all, and return where it lands and the wait for that."""
        transport, peers, members = self._transport, self._peers, self._members
        if peers is not None:
            return trade_by_copies(transport, peers, members, sent, sent_sizes, received_sizes)
        received = allocate(sum(received_sizes), sent.device)
        return received, transport.trade(Trade(members, sent, sent_sizes, received, received_sizes))

    def _by_member(self, x: Tensor, heads: range) -> Tensor:
        """The `heads` of each member's share: `(batch, tokens, members, heads, size)`."""
        shares = x.unflatten(2, (len(self._members), x.shape[2] // len(self._members)))
        return shares if len(heads) == shares.shape[3] else shares.narrow(3, heads[0], len(heads))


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
            self._offsets[index] // unit,
        )

    def by_member(self, rows: Tensor, index: int, like: Tensor) -> Tensor:
        """Field `index` of one run of rows for each member, in the shape and dtype of `like`."""
        (_, tokens, _, heads, size), unit = like.shape, like.itemsize
        row = self.nbytes // unit
        return rows.view(like.dtype).as_strided(
            like.shape, (heads * size, row, tokens * row, size, 1), self._offsets[index] // unit
        )


def _in_words(x: Tensor) -> Tensor:
    """`x` in elements of 16 bytes, if its rows allow. A contiguous `x` is never copied."""
    if x.is_cuda and x.numel() and x.shape[3] * x.itemsize % ALIGNMENT == 0:
        return aligned(x).view(_WORD)
    return x
