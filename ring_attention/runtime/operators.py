"""The two passes as `torch.library` operators, which `torch.compile` sees as opaque.

Whatever depends on a ring's contents happens in here, behind its handle, so that a new `Ring` needs
no new graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ring_attention.runtime import passes
from ring_attention.runtime.jobs import Call, backend_for, job_for
from ring_attention.torch_internals import dispatcher_is_watched
from ring_kernels.contract import Saved, accumulator_dtype

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? key_mask, Tensor? cu_seqlens, "
    "Tensor? kv_cu_seqlens, Tensor? ring, Tensor? kv_ring, bool causal, SymInt? left, "
    "SymInt? right, float? scale, float? softcap, str backend, SymInt? bucket_size, "
    "bool deterministic, bool needs_grad"
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_SAVED = Call._fields.index("ring")  # The tensors before it go through `save_for_backward`.


def run(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The differentiable output and log-sum-exp for the fields of a `Call`."""
    q, k, v, sinks, _ = tensors = arguments[:5]
    if _needs_operator(tensors):
        return forward(*arguments)
    if torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
    ):
        return _Direct.apply(q, k, v, sinks, arguments)
    return _forward(*arguments)


def _needs_operator(tensors: Sequence[Any]) -> bool:
    """Whether a compiler, a dispatch mode, a transform or a tensor subclass must see the call.

    Otherwise the dispatcher is left out: its Python layers cost more than all the rest of a call.
    """
    return (
        torch.compiler.is_compiling()
        or dispatcher_is_watched()
        or not _PLAIN.issuperset(map(type, tensors))
        or tensors[0].is_meta
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call._make(arguments)
    q = _signed(call.q, call.scale)
    return passes.forward(job_for(call), q, call.k, call.v, call.key_mask, call.sinks)


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    saved = Saved(_signed(call.q, call.scale), out, lse, dout, dlse)
    job = job_for(call, "backward")
    dq, dk, dv, delta = passes.backward(job, saved, call.k, call.v, call.key_mask)
    dsinks = lse.new_empty(0)
    if call.sinks is not None:
        weights = torch.where(lse == -math.inf, 0, (call.sinks[:, None] - lse).exp())
        dsinks = -(weights * delta).sum((0, 2))
    return _signed(dq, call.scale), dk, dv, dsinks


def _signed(x: Tensor, scale: float | None) -> Tensor:
    """`x` times the sign of `scale`, of which kernels take only the size."""
    return x if scale is None or scale > 0 else x * (-1 if scale else 0)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    q = call.q
    batch, n, heads, _ = q.shape
    dtype = backend_for(call).output_dtype(q.dtype)
    out = q.new_empty((batch, n, heads, call.v.shape[-1]), dtype=dtype)
    return out, q.new_empty((batch, heads, n), dtype=accumulator_dtype(q.dtype))


def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    dsinks = lse.new_empty(0 if call.sinks is None else call.sinks.shape)
    return *(x.new_empty(x.shape) for x in (call.q, call.k, call.v)), dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_SAVED])
    ctx.rest = inputs[_SAVED:]  # A hook that offloads saved tensors would copy the handles.


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = Call(*tensors, *ctx.rest)
    dout = torch.zeros_like(out) if dout is None else dout
    # Gradients are enabled only for a second derivative, which the operator refuses.
    seen = torch.is_grad_enabled() or _needs_operator((dout, dlse, *call[:5]))
    dq, dk, dv, dsinks = (backward if seen else _backward)(out, lse, dout, dlse, *call)
    return dq, dk, dv, None if call.sinks is None else dsinks, *[None] * (len(call) - 4)


class _Direct(torch.autograd.Function):
    """Takes q, k, v and sinks, then all of a `Call` as one tuple: autograd is slow per argument."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs[4])
        _save(ctx, inputs[4], output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *grads)[:5]


def _refuse_double_backward(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "attention() has no second derivative. Detach its gradients, or use dense attention here."
    )


_library = torch.library.Library("ring_attention", "DEF")
# A graph that the compiler replays would keep the mask and the Ring of the call that it recorded.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"forward({_CALL}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_CALL}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")

forward = torch.ops.ring_attention.forward.default
backward = torch.ops.ring_attention.backward.default
torch.library.register_fake(forward, _forward_shapes, lib=_library)
torch.library.register_fake(backward, _backward_shapes, lib=_library)
torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(backward, _refuse_double_backward, lib=_library)
