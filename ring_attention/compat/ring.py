"""Passing tensors round a ring by hand. Attention itself uses none of this."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.compat.conventions import ring_place
from ring_attention.compat.distributed import get_rank, get_world_size, is_distributed
from ring_attention.ring import Ring

__all__ = [
    "RingInfo",
    "all_ring_pass",
    "circular_index_left",
    "circular_index_right",
    "circular_rank_left",
    "circular_rank_right",
    "get_rank",
    "get_world_size",
    "is_distributed",
    "null_ring_pass",
    "one_ring_pass",
    "ring_pass",
    "send_and_receive_",
]


class RingInfo(NamedTuple):
    """The tensors' owner, by its rank in the ring, and whether this hop is `(first, last)`."""

    ring_rank: int
    iter_info: tuple[bool, bool]


def circular_index_left(pos: int, ring_size: int, num: int = 1) -> int:
    """The index `num` places before `pos` on a circle."""
    return (pos - num) % ring_size


def circular_index_right(pos: int, ring_size: int, num: int = 1) -> int:
    """The index `num` places after `pos` on a circle."""
    return (pos + num) % ring_size


def circular_rank_left(rank: int | None = None, ring_size: int | None = None, num: int = 1) -> int:
    """The world rank `num` places before `rank` (by default this one) in its ring."""
    return circular_rank_right(rank, ring_size, -num)


def circular_rank_right(rank: int | None = None, ring_size: int | None = None, num: int = 1) -> int:
    """The world rank `num` places after `rank` (by default this one) in its ring."""
    rank = get_rank() if rank is None else rank
    size = get_world_size() if ring_size is None else ring_size
    return rank - rank % size + (rank + num) % size


def send_and_receive_(
    x: Tensor, receive_buffer: Tensor, send_to_rank: int, receive_from_rank: int
) -> None:
    """Send `x` to one rank, and fill `receive_buffer` from another. Only those two are awaited."""
    arrived = x.detach()
    if not send_to_rank == receive_from_rank == get_rank():
        arrived = torch.empty_like(receive_buffer, memory_format=torch.contiguous_format)
        Ring(0).send_and_receive(x.detach(), send_to_rank, arrived, receive_from_rank)
    receive_buffer.detach().copy_(arrived)


def one_ring_pass(
    x: Tensor, receive_buffer: Tensor | None = None, ring_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Pass `x` to the next rank of the ring. Returns what the previous rank passed, and `x`."""
    _, size = ring_place(ring_size)
    received = x.new_empty(x.shape) if receive_buffer is None else receive_buffer
    send_and_receive_(x, received, circular_rank_right(None, size), circular_rank_left(None, size))
    return received, x


def ring_pass(
    num_ring_passes: int,
    x: Tensor,
    receive_buffer: Tensor | None = None,
    ring_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Move one hop whatever `num_ring_passes` says, as ring-attention-pytorch does."""
    return one_ring_pass(x, receive_buffer, ring_size)


def all_ring_pass(
    *tensors: Tensor | None,
    max_iters: int | None = None,
    receive_buffers: Sequence[Tensor | None] | None = None,
    ring_size: int | None = None,
) -> Iterator[tuple[RingInfo, tuple[Any, Any]]]:
    """Yield each rank's `tensors`, this rank's first, as `(info, (tensors, spare buffers))`.

    `receive_buffers` serve the first hop. Later hops get new memory, never the inputs.
    """
    rank, size = ring_place(ring_size)
    hops = size if max_iters is None else max(1, min(max_iters, size))
    no_buffers = (None,) * len(tensors)
    buffers = receive_buffers or no_buffers
    for hop in range(hops):
        yield RingInfo((rank - hop) % size, (hop == 0, hop == hops - 1)), (tensors, buffers)
        if hop < hops - 1:
            tensors = tuple(
                None if x is None else one_ring_pass(x, buffer, size)[0]
                for x, buffer in zip(tensors, buffers, strict=True)
            )
            buffers = no_buffers


def null_ring_pass(
    *tensors: Tensor | None,
    max_iters: int | None = None,
    receive_buffers: Sequence[Tensor | None] | None = None,
    ring_size: int | None = None,
) -> Iterator[tuple[RingInfo, tuple[Any, Any]]]:
    """`all_ring_pass` for a ring of one."""
    yield RingInfo(0, (True, True)), (tensors, receive_buffers)
