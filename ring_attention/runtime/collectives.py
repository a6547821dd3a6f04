"""The differentiable collectives behind `Ring.unshard` and `Ring.all_to_all`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.runtime.ring_state import Sharding
from ring_attention.torch_helpers import upload
from ring_attention.transport import Transport, all_to_all
from ring_attention.transport.check.agreement import Terms


class Unshard(torch.autograd.Function):
    """All-gather along the first dimension, into whole-sequence order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Sharding) -> Tensor:
        transport, terms = ring.transport, _unshard_terms(x, ring)
        with transport.taking_part("unshard()", terms, [ring]) as announced:
            announced.await_check()
            ctx.ring, ctx.terms, ctx.call_id = ring, terms, announced.call_id
            ctx.order = upload(torch.cat(list(ring.positions)), x.device)
            ctx.shapes = [(count, *x.shape[1:]) for count in ring.positions.counts]
            joined = torch.cat(all_to_all(transport, [x.contiguous()] * transport.size, ctx.shapes))
            return torch.empty_like(joined).index_copy_(0, ctx.order, joined)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        transport, operation = ctx.ring.transport, "the backward pass of unshard()"
        with transport.taking_part(operation, ctx.terms, forward_id=ctx.call_id) as announced:
            announced.await_check()
            pieces = grad[ctx.order].split(ctx.ring.positions.counts)
            arrived = all_to_all(transport, pieces, [ctx.shapes[transport.rank]] * transport.size)
            return torch.stack(arrived).sum(0), None


def _unshard_terms(x: Tensor, ring: Sharding) -> Terms | None:
    if not ring.check:
        return None
    sizes = tuple(x.shape[1:])
    key = Unshard, sizes, x.dtype, x.device.type
    terms = ring.jobs.get(key)
    if terms is None:
        tensor = {"the other sizes": sizes, "dtype": x.dtype, "device": x.device.type}
        terms = Terms(ring.placement() | tensor)
        ring.jobs.put(key, terms, 0)
    return terms


class Pieces(NamedTuple):
    """One all-to-all: the tensor that goes to each rank, and the shape of the one from each."""

    sent: Sequence[Tensor]
    shapes: Sequence[Sequence[int]]


def exchange_pieces(
    ring: Sharding, operation: str, compared: Mapping[str, object], exchanges: Sequence[Pieces]
) -> list[Sequence[Tensor]]:
    """`Ring.all_to_all`."""
    sent, terms = [x for pieces in exchanges for x in pieces.sent], None
    if ring.check:
        kinds = [(pieces.sent[0].dtype, pieces.sent[0].device.type) for pieces in exchanges]
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in sent)
        shared = {"dtype and device": kinds, "whether gradients are needed": needs_grad}
        terms = Terms({**ring.placement(), **compared, **shared})
    shapes = [shape for pieces in exchanges for shape in pieces.shapes]
    arrived, size = _AllToAll.apply(ring, operation, terms, shapes, *sent), ring.transport.size
    return [arrived[first : first + size] for first in range(0, len(arrived), size)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ring: Sharding,
        operation: str,
        terms: Terms | None,
        shapes: Sequence[Sequence[int]],
        *pieces: Tensor,
    ) -> tuple[Tensor, ...]:
        transport = ring.transport
        with transport.taking_part(operation, terms, [ring]) as announced:
            announced.await_check()
            ctx.transport, ctx.operation, ctx.terms = transport, operation, terms
            ctx.call_id, ctx.shapes = announced.call_id, [piece.shape for piece in pieces]
            return _send(transport, pieces, shapes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        transport, operation = ctx.transport, f"the backward pass of {ctx.operation}"
        with transport.taking_part(operation, ctx.terms, forward_id=ctx.call_id) as announced:
            announced.await_check()
            return None, None, None, None, *_send(transport, grads, ctx.shapes)


def _send(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> tuple[Tensor, ...]:
    arrived: list[Tensor] = []
    for first in range(0, len(pieces), transport.size):
        span = slice(first, first + transport.size)
        arrived += all_to_all(transport, [x.contiguous() for x in pieces[span]], shapes[span])
    return tuple(arrived)
