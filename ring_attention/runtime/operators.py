"""The two passes as `torch.library` operators, which `torch.compile` sees as opaque.

Whatever depends on a ring's contents happens in here, behind its handle, so that a new `Ring` needs
no new graph. When nothing watches the dispatcher, a plain autograd function takes their place.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.handles import resolve
from ring_attention.runtime import passes, sinks
from ring_attention.runtime.call import Call, Tensors, flatten, schema, unflatten
from ring_attention.runtime.jobs import backend_for, run_job
from ring_attention.runtime.options import apply_sign
from ring_attention.runtime.passes import Job
from ring_attention.torch_internals import dispatcher_is_watched
from ring_attention.transport.check.calls import Announced
from ring_kernels.contract import Saved, Totals, accumulator_dtype

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


class _InputGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


def run(call: Call) -> tuple[Tensor, Tensor]:
    """The differentiable output and log-sum-exp of `call`."""
    tensors, q = call.tensors, call.tensors.q
    if _needs_operator(tensors) or q.is_meta:
        out, lse, _ = forward(*flatten(call))
    elif call.options.needs_grad:
        out, lse = _Direct.apply(q, tensors.k, tensors.v, tensors.sinks, call)
    else:
        out, lse, _ = run_job(call, _forward_pass)
    return (out if out.dtype == q.dtype else rounded(out, call)), lse


def rounded(out: Tensor, call: Call) -> Tensor:
    """The output in the input's dtype, from a backend that keeps it wider for the backward pass."""
    try:
        return out.to(call.tensors.q.dtype)
    except BaseException as error:  # The peers have finished this call, and will not repeat it.
        if call.handles.ring is not None and not torch.compiler.is_compiling():
            resolve(call.handles.ring).transport.fail(error)
        raise


def _needs_operator(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a compiler, a dispatch mode, a transform or a tensor subclass must see the call.

    Otherwise the dispatcher is left out: its Python layers cost more than all the rest of a call.
    """
    return (
        torch.compiler.is_compiling()
        or dispatcher_is_watched()
        or not _PLAIN.issuperset(map(type, tensors))
    )


def _forward_pass(call: Call, job: Job, announced: Announced) -> tuple[Tensor, Tensor, int]:
    """The output, the log-sum-exp, and the call id by which the backward pass names this one."""
    tensors = call.tensors
    if job.modifying is not None:
        job = job.with_modifiers(seed=tensors.seed, alibi_slopes=tensors.alibi_slopes)
    q = apply_sign(tensors.q, call.options)
    logits = None if tensors.sinks is None else sinks.bounded(tensors.sinks)
    out, lse = passes.forward(
        job, q, tensors.k, tensors.v, tensors.key_mask, logits, announced.await_check
    )
    if tensors.sinks is not None:
        sinks.restore_lse(lse, tensors.sinks)
    return out, lse, announced.call_id


def _backward_pass(saved: Saved, call: Call, job: Job, announced: Announced) -> _InputGradients:
    tensors, options = call.tensors, call.options
    if job.modifying is not None:
        job = job.with_modifiers(seed=tensors.seed, alibi_slopes=tensors.alibi_slopes)
    logits = None if tensors.sinks is None else tensors.sinks.contiguous()
    saved = saved._replace(q=apply_sign(saved.q, options), totals=Totals(saved.dlse, logits))
    dq, dk, dv, delta = passes.backward(
        job, saved, tensors.k, tensors.v, tensors.key_mask, announced.await_check
    )
    dsinks = None if tensors.sinks is None else sinks.gradient(tensors.sinks, saved.lse, delta)
    return _InputGradients(apply_sign(dq, options), dk, dv, dsinks)


# Autograd, for both routes.


def _save(ctx: Any, call: Call, out: Tensor, lse: Tensor, call_id: Tensor | int) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, lse, *call.tensors)
    # These bypass saved-tensor hooks. A copy of a handle would not keep its ring alive, and a
    # checkpoint would replace the call id by that of the recomputation.
    ctx.handles, ctx.options, ctx.call_id = call.handles, call.options, call_id


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and sinks."""
    out, lse, *tensors = ctx.saved_tensors
    call = Call(Tensors(*tensors), ctx.handles, ctx.options)
    dout = torch.zeros_like(out) if dout is None else dout
    # Gradients are enabled only for a second derivative, which the operator refuses.
    if torch.is_grad_enabled() or _needs_operator((dout, dlse, *tensors)) or out.is_meta:
        call_id = ctx.call_id if isinstance(ctx.call_id, Tensor) else as_tensor(ctx.call_id)
        dq, dk, dv, dsinks = backward(out, lse, dout, dlse, call_id, *flatten(call))
    else:
        saved = Saved(call.tensors.q, out, lse, dout, dlse)
        dq, dk, dv, dsinks = run_job(call, partial(_backward_pass, saved), int(ctx.call_id))
    return dq, dk, dv, None if call.tensors.sinks is None else dsinks


def as_tensor(call_id: int) -> Tensor:
    return torch.tensor(call_id, dtype=torch.int64, device="cpu")


class _Direct(torch.autograd.Function):
    """The route past the dispatcher. Autograd is slow for each argument, so it sees only four."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call
    ) -> tuple[Tensor, Tensor]:
        out, lse, call_id = run_job(call, _forward_pass)
        _save(ctx, call, out, lse, call_id)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, *grads), None


# The operators. A call id is a tensor here, so that a compiled graph does not depend on its value.


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, call_id = run_job(unflatten(arguments), _forward_pass)
    return out, lse, as_tensor(call_id)


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, call_id: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    call = unflatten(arguments)
    saved = Saved(call.tensors.q, out, lse, dout, dlse)
    dq, dk, dv, dsinks = run_job(call, partial(_backward_pass, saved), int(call_id))
    return dq, dk, dv, lse.new_empty(0) if dsinks is None else dsinks  # The schema needs a tensor.


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = unflatten(arguments)
    q = call.tensors.q
    batch, n, heads, _ = q.shape
    dtype = backend_for(call).output_dtype(q.dtype)
    out = q.new_empty((batch, n, heads, call.tensors.v.shape[-1]), dtype=dtype)
    lse = q.new_empty((batch, heads, n), dtype=accumulator_dtype(q.dtype))
    return out, lse, torch.empty((), dtype=torch.int64, device="cpu")


def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, call_id: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    tensors = unflatten(arguments).tensors
    dsinks = lse.new_empty(0 if tensors.sinks is None else tensors.sinks.shape)
    return *(x.new_empty(x.shape) for x in (tensors.q, tensors.k, tensors.v)), dsinks


def _save_operator(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]
) -> None:
    _save(ctx, unflatten(inputs), *output)


def _differentiate_operator(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, dcall_id: None
) -> tuple[Tensor | None, ...]:
    grads = _differentiate(ctx, dout, dlse)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def refuse_double_backward(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "attention() has no second derivative. Detach its gradients, or use dense attention here."
    )


_library = torch.library.Library("ring_attention", "DEF")
# A graph that the compiler replays would keep the mask and the Ring of the call that it recorded.
TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"forward({schema()}) -> (Tensor out, Tensor lse, Tensor call_id)", tags=TAGS)
_library.define(
    f"backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, Tensor call_id, {schema()}) "
    "-> (Tensor dq, Tensor dk, Tensor dv, Tensor dsinks)",
    tags=TAGS,
)
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")

forward = torch.ops.ring_attention.forward.default
backward = torch.ops.ring_attention.backward.default
torch.library.register_fake(forward, _forward_shapes, lib=_library)
torch.library.register_fake(backward, _backward_shapes, lib=_library)
torch.library.register_autograd(
    forward, _differentiate_operator, setup_context=_save_operator, lib=_library
)
torch.library.register_autograd(backward, refuse_double_backward, lib=_library)
