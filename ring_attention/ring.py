"""`Ring`: which rank holds which token of one sequence."""

import operator
import zlib
from typing import Any

import torch
from torch import Tensor

from ring_attention.masks.boundaries import (
    Boundaries,
    boundary_tensor,
    check_end,
    read_documents,
)
from ring_attention.planning.layouts import deal
from ring_attention.planning.schedule import STRATEGIES
from ring_attention.runtime.handles import make_handle
from ring_attention.runtime.sharding import MAX_LENGTH, Sharding
from ring_attention.transport import Alone, Group, Transport, all_to_all, connect
from ring_attention.transport.agreement import agree, refusing


class Ring:
    """Which rank holds which token of one sequence.

    A ring is immutable and cheap: make one for each batch and give it to every layer, so that they
    share the plans it caches. Any `seq_len` works without padding; shards may be uneven or empty.

    Args:
        seq_len: The length of the whole sequence.
        group: A `ProcessGroup` or a 1-D `DeviceMesh`. The default is the world, or a ring of one
            when there is no process group.
        layout: `"contiguous"`; `"striped"` (token `i` on rank `i % size`); `"zigzag"` (`2 * size`
            chunks, rank `r` holding chunks `r` and `2 * size - 1 - r`); `"balanced"` (equal tokens
            and equal causal work for the given documents); `"auto"` (balanced with documents, else
            zigzag); or a `(seq_len,)` tensor that names each token's rank. What `"auto"` and
            `"balanced"` pick may change between releases: `positions` is the promise.
        cu_seqlens: The boundaries of packed documents, `[0, ..., seq_len]`, or one such for each
            batch row. They are `attention()`'s default.
        strategy: `"ring"` passes keys from neighbour to neighbour, one shard at a time. `"gather"`
            fetches them straight from their owners, up to eight shards at a time. `"auto"` chooses
            for each mask and shape from the bytes and the work of both.
        head_split: Groups of this many neighbouring ranks trade tokens for heads, and the ring runs
            across the groups. It must divide the number of ranks and of K/V heads.
        check: Before each pass and each `unshard`, make sure over the host that all ranks make the
            same call, and raise on all of them if they do not.
    """

    def __init__(
        self,
        seq_len: int,
        group: Group | Transport = None,
        *,
        layout: str | Tensor = "auto",
        cu_seqlens: Boundaries | None = None,
        strategy: str = "auto",
        head_split: int = 1,
        check: bool = True,
    ) -> None:
        transport = connect(group)
        check = bool(check) and transport.size > 1
        self._told = transport if check else Alone()  # Who hears of this rank's errors.
        with refusing(self._told):
            length = _checked_length(seq_len)
            if strategy not in STRATEGIES:
                raise ValueError(f"strategy={strategy!r} is unknown. Use one of {STRATEGIES}.")
            documents = None
            if cu_seqlens is not None:
                documents = read_documents("cu_seqlens", boundary_tensor("cu_seqlens", cu_seqlens))
                check_end("cu_seqlens", documents, length)
            head_split = _checked_head_split(head_split, transport.size)
            positions = deal(layout, length, transport.size, documents)
        name = _layout_name(layout)
        self._sharding = Sharding(
            transport, length, positions, documents, strategy, head_split, name, check
        )
        self._handle = make_handle(self._sharding)
        self._positions = positions[transport.rank].clone()

    @property
    def rank(self) -> int:
        """This process's rank within the group."""
        return self._sharding.transport.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._sharding.transport.size

    @property
    def seq_len(self) -> int:
        """The length of the whole sequence."""
        return self._sharding.length

    @property
    def positions(self) -> Tensor:
        """This rank's whole-sequence token indices: int64, ascending, on the CPU."""
        return self._positions

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of `x`, which holds the whole sequence along `dim`. Differentiable."""
        with refusing(self._told):
            if x.shape[dim] != self.seq_len:
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but the ring's seq_len is "
                    f"{self.seq_len}. Pass the whole sequence, or another dim."
                )
        return x.index_select(dim, _upload(self._positions, x.device))

    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, on every rank, from each rank's shard `x`.

        Its backward sums over ranks, as that of a differentiable all-gather does.
        """
        with refusing(self._told):
            if x.shape[dim] != len(self._positions):
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but rank {self.rank} holds "
                    f"{len(self._positions)}. Pass this rank's shard, or another dim."
                )
        return _Unshard.apply(x.movedim(dim, 0), self._sharding).movedim(0, dim)

    def __repr__(self) -> str:
        return f"Ring(seq_len={self.seq_len}, rank={self.rank}, size={self.size})"


class _Unshard(torch.autograd.Function):
    """All-gather along the first dimension, into whole-sequence order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Sharding) -> Tensor:
        _agree_to_unshard("unshard()", x, sharding)
        ctx.sharding, ctx.shape = sharding, x.shape
        ctx.order = _upload(torch.cat(sharding.positions), x.device)
        shapes = [(len(held), *x.shape[1:]) for held in sharding.positions]
        joined = torch.cat(all_to_all(sharding.transport, [x.contiguous()] * len(shapes), shapes))
        return torch.empty_like(joined).index_copy_(0, ctx.order, joined)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _agree_to_unshard("the backward pass of unshard()", grad, ctx.sharding)
        pieces = grad[ctx.order].split([len(held) for held in ctx.sharding.positions])
        arrived = all_to_all(ctx.sharding.transport, pieces, [ctx.shape] * len(pieces))
        return torch.stack(arrived).sum(0), None


def _agree_to_unshard(operation: str, x: Tensor, sharding: Sharding) -> None:
    if sharding.check:
        tensor = {"the other sizes": tuple(x.shape[1:]), "dtype": x.dtype, "device": x.device.type}
        agree(sharding.transport, operation, sharding.placement() | tensor)


def _upload(index: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return index.to(device)
    return index.pin_memory().to(device, non_blocking=True)


def _layout_name(layout: str | Tensor) -> str:
    if not isinstance(layout, Tensor):
        return layout
    data = bytearray(4 * len(layout))  # PyTorch gives a tensor's bytes only through NumPy.
    if data:
        torch.frombuffer(data, dtype=torch.int32).copy_(layout)
    return f"a tensor with checksum {zlib.crc32(data):08x}"


def _checked_length(seq_len: int) -> int:
    try:
        length = operator.index(seq_len)
    except TypeError:
        raise TypeError(f"seq_len is {seq_len!r}. Pass an integer.") from None
    if not 0 <= length <= MAX_LENGTH:
        raise ValueError(f"seq_len is {length}. Pass a length from 0 to {MAX_LENGTH}.")
    return length


def _checked_head_split(head_split: int, size: int) -> int:
    try:
        split = operator.index(head_split)
    except TypeError:
        raise TypeError(f"head_split is {head_split!r}. Pass an integer.") from None
    if split < 1 or size % split:
        raise ValueError(f"head_split is {split}. Pass a divisor of the group's {size} ranks.")
    return split
