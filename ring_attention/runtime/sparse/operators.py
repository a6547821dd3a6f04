"""Selecting and sparse attention as `torch.library` operators, as in `runtime.operators`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ring_attention.masks.pattern import rule_of
from ring_attention.runtime.call import Call, Tensors, flatten, schema, unflatten
from ring_attention.runtime.jobs import run_job
from ring_attention.runtime.operators import TAGS, as_tensor, refuse_double_backward, rounded
from ring_attention.runtime.sparse import attending, selecting
from ring_attention.runtime.sparse.attending import Attending, Sparsity
from ring_attention.runtime.sparse.selecting import Selecting
from ring_kernels.contract import Saved
from ring_kernels.sparse_contract import Scoring

_SPARSITY = (
    "Tensor indices, Tensor? key_up, Tensor? value_up, SymInt block, bool distinct, SymInt? latent"
)
_SCORING = "SymInt top_k, bool relu, SymInt block, bool per_head"


def run(call: Call, sparsity: Sparsity) -> tuple[Tensor, Tensor]:
    """The differentiable output and log-sum-exp of `call` over a selection."""
    out, lse, _, _ = forward(*sparsity, *flatten(call))
    return (out if out.dtype == call.tensors.q.dtype else rounded(out, call)), lse


def run_select(
    call: Call, weights: Tensor | None, always: Tensor | None, scoring: Scoring
) -> Tensor:
    """The indices that `call`'s queries select. `always` is the handle of a mask."""
    return select(weights, always, *scoring, *flatten(call))


def _select(weights: Tensor | None, always: Tensor | None, *arguments: Any) -> Tensor:
    scoring, call = _split(Scoring, arguments)
    work = Selecting(scoring, weights is not None, None if always is None else rule_of(always))
    return run_job(call, partial(selecting.select, weights), work=work)


def _select_shape(weights: Tensor | None, always: Tensor | None, *arguments: Any) -> Tensor:
    scoring, call = _split(Scoring, arguments)
    batch, n, heads, _ = call.tensors.q.shape
    shape = batch, n, heads if scoring.per_head else 1, scoring.top_k
    return call.tensors.q.new_empty(shape, dtype=torch.int32)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    sparsity, call = _split(Sparsity, arguments)
    work = Attending.of(call, sparsity)
    results, call_id = run_job(call, partial(attending.forward, sparsity), work=work)
    return *results, as_tensor(call_id)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    sparsity, call = _split(Sparsity, arguments)
    results = attending.new_results(call, sparsity, Attending.of(call, sparsity).backend(call))
    return *results, torch.empty((), dtype=torch.int64, device="cpu")


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, call_id: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    sparsity, call = _split(Sparsity, arguments)
    run_pass = partial(attending.backward, sparsity, Saved(call.tensors.q, out, lse, dout, dlse))
    return tuple(run_job(call, run_pass, int(call_id), Attending.of(call, sparsity)))


def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, call_id: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    sparsity, call = _split(Sparsity, arguments)
    q, k, v, sinks, *_ = call.tensors
    dq, dk, dv, dkey_up, dvalue_up = (
        q.new_empty(0 if x is None else x.shape)
        for x in (q, k, v, sparsity.key_up, sparsity.value_up)
    )
    return dq, dk, dv, lse.new_empty(0 if sinks is None else sinks.shape), dkey_up, dvalue_up


def _split(kind: Any, arguments: tuple[Any, ...]) -> tuple[Any, Call]:
    """The named tuple of this `kind` with which `arguments` begin, and the call that follows."""
    count = len(kind._fields)
    return kind(*arguments[:count]), unflatten(arguments[count:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (sparsity, call), (out, lse, absorbed, call_id) = _split(Sparsity, inputs), output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(absorbed)
    attended = out if sparsity.value_up is None else absorbed
    maps = sparsity.key_up, sparsity.value_up
    ctx.save_for_backward(attended, lse, sparsity.indices, *maps, *call.tensors)
    # These bypass saved-tensor hooks, for the reasons that the dense operator has.
    ctx.handles, ctx.options, ctx.call_id = call.handles, call.options, call_id
    ctx.scalars, ctx.value_size = (sparsity.block, sparsity.distinct, sparsity.latent), out.shape[3]


def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    out, lse, indices, key_up, value_up, *tensors = ctx.saved_tensors
    call = Call(Tensors(*tensors), ctx.handles, ctx.options)
    sparsity = Sparsity(indices, key_up, value_up, *ctx.scalars)
    q = call.tensors.q
    dout = q.new_zeros(*q.shape[:3], ctx.value_size) if dout is None else dout
    dq, dk, dv, dsinks, *dmaps = backward(
        out, lse, dout, dlse, ctx.call_id, *sparsity, *flatten(call)
    )
    maps = (None, None) if key_up is None else dmaps
    grads = None, *maps, *[None] * len(ctx.scalars), dq, dk, dv
    grads += (None if call.tensors.sinks is None else dsinks,)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_library = torch.library.Library("ring_attention", "FRAGMENT")
_library.define(
    f"select(Tensor? weights, Tensor? always, {_SCORING}, {schema()}) -> Tensor", tags=TAGS
)
_library.define(
    f"sparse_forward({_SPARSITY}, {schema()}) "
    "-> (Tensor out, Tensor lse, Tensor absorbed, Tensor call_id)",
    tags=TAGS,
)
_library.define(
    "sparse_backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, Tensor call_id, "
    f"{_SPARSITY}, {schema()}) "
    "-> (Tensor dq, Tensor dk, Tensor dv, Tensor dsinks, Tensor dkey_up, Tensor dvalue_up)",
    tags=TAGS,
)
_library.impl("select", _select, "CompositeExplicitAutograd")
_library.impl("sparse_forward", _forward, "CompositeExplicitAutograd")
_library.impl("sparse_backward", _backward, "CompositeExplicitAutograd")

select = torch.ops.ring_attention.select.default
forward = torch.ops.ring_attention.sparse_forward.default
backward = torch.ops.ring_attention.sparse_backward.default
torch.library.register_fake(select, _select_shape, lib=_library)
torch.library.register_fake(forward, _forward_shapes, lib=_library)
torch.library.register_fake(backward, _backward_shapes, lib=_library)
torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(backward, refuse_double_backward, lib=_library)
