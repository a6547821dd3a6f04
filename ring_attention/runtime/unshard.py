"""The differentiable all-gather behind `Ring.unshard`."""

from typing import Any

import torch
from torch import Tensor

from ring_attention.runtime.lockstep import taking_part
from ring_attention.runtime.ring_state import Sharding
from ring_attention.transport import all_to_all
from ring_attention.transport.agreement import Terms


class Unshard(torch.autograd.Function):
    """All-gather along the first dimension, into whole-sequence order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Sharding) -> Tensor:
        transport, terms = ring.transport, _terms(x, ring)
        with taking_part(transport, "unshard()", terms, [ring]) as admission:
            admission.await_check()
            ctx.ring, ctx.terms, ctx.ticket = ring, terms, admission.ticket
            ctx.order = upload(torch.cat(list(ring.positions)), x.device)
            ctx.shapes = [(count, *x.shape[1:]) for count in ring.positions.counts]
            joined = torch.cat(all_to_all(transport, [x.contiguous()] * transport.size, ctx.shapes))
            return torch.empty_like(joined).index_copy_(0, ctx.order, joined)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        transport, operation = ctx.ring.transport, "the backward pass of unshard()"
        with taking_part(transport, operation, ctx.terms, forward_ticket=ctx.ticket) as admission:
            admission.await_check()
            pieces = grad[ctx.order].split(ctx.ring.positions.counts)
            arrived = all_to_all(transport, pieces, [ctx.shapes[transport.rank]] * transport.size)
            return torch.stack(arrived).sum(0), None


def upload(index: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without waiting for a GPU."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return index.to(device)
    return index.pin_memory().to(device, non_blocking=True)


def _terms(x: Tensor, ring: Sharding) -> Terms | None:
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
