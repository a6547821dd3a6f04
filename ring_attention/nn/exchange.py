"""A differentiable all-to-all on a ring, on which the other pieces for sharded layers are built."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.ring import Ring
from ring_attention.runtime.lockstep import taking_part
from ring_attention.transport import Transport, all_to_all
from ring_attention.transport.agreement import Terms


class Parcels(NamedTuple):
    """One all-to-all: what goes to each rank, and the shape of what comes from each."""

    pieces: Sequence[Tensor]
    shapes: Sequence[Sequence[int]]


def swap(
    ring: Ring, operation: str, fields: dict[str, object], *parcels: Parcels
) -> list[Sequence[Tensor]]:
    """For each of `parcels`, what each rank sent here. Gradients travel the other way.

    The ranks first check that they agree on `fields`, which must decide all the shapes.
    """
    sharding, terms = ring._sharding, None
    pieces = [piece for parcel in parcels for piece in parcel.pieces]
    if sharding.check:
        kinds = [(p.pieces[0].dtype, p.pieces[0].device.type) for p in parcels]
        needs_grad = torch.is_grad_enabled() and any(piece.requires_grad for piece in pieces)
        shared = {"dtype and device": kinds, "whether gradients are needed": needs_grad}
        terms = Terms(sharding.placement() | fields | shared)
    shapes = [shape for parcel in parcels for shape in parcel.shapes]
    arrived = _Swap.apply(ring, operation, terms, shapes, *pieces)
    return [arrived[i : i + ring.size] for i in range(0, len(arrived), ring.size)]


def sum_over_ring(x: Tensor, ring: Ring) -> Tensor:
    """The sum of all ranks' `x`, the same on each. Its backward sums too, as `unshard`'s does.

    Every rank gets every term, so it is meant for small tensors.
    """
    parcels = Parcels([x] * ring.size, [x.shape] * ring.size)
    (terms,) = swap(ring, "sum_over_ring()", {"shape": tuple(x.shape)}, parcels)
    return torch.stack(list(terms)).sum(0)


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ring: Ring,
        operation: str,
        terms: Terms | None,
        shapes: Sequence[Sequence[int]],
        *pieces: Tensor,
    ) -> tuple[Tensor, ...]:
        transport = ring._sharding.transport
        with taking_part(transport, operation, terms, [ring._sharding]) as admission:
            admission.await_check()
            transport.open(pieces[0].device)  # A rank may have nothing to send or to receive.
            ctx.transport, ctx.operation, ctx.terms = transport, operation, terms
            ctx.ticket, ctx.shapes = admission.ticket, [piece.shape for piece in pieces]
            return _send(transport, pieces, shapes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        transport, operation = ctx.transport, f"the backward pass of {ctx.operation}"
        with taking_part(transport, operation, ctx.terms, forward_ticket=ctx.ticket) as admission:
            admission.await_check()
            return None, None, None, None, *_send(transport, grads, ctx.shapes)


def _send(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> tuple[Tensor, ...]:
    arrived: list[Tensor] = []
    for first in range(0, len(pieces), transport.size):
        span = slice(first, first + transport.size)
        arrived += all_to_all(transport, [x.contiguous() for x in pieces[span]], shapes[span])
    return tuple(arrived)
