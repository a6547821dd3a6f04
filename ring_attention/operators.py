"""The two passes as `torch.library` operators, which `torch.compile` sees as opaque.

Whatever depends on a ring's contents happens in here, behind its handle, so that a new `Ring` needs
no new graph.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import passes
from ring_attention.handles import resolve
from ring_attention.masks import Documents, Mask, make_mask, read_documents
from ring_attention.plan import Plan, make_plan
from ring_attention.ring import MAX_LENGTH, Sharding
from ring_attention.transport import Alone
from ring_kernels.choice import choose
from ring_kernels.contract import Backend, Saved, Settings, accumulator_dtype


class Call(NamedTuple):
    """The arguments of both operators, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None
    cu_seqlens: Tensor | None
    kv_cu_seqlens: Tensor | None
    ring: Tensor | None
    kv_ring: Tensor | None
    causal: bool
    left: int | None
    right: int | None
    scale: float | None
    softcap: float | None
    backend: str
    bucket_size: int | None
    deterministic: bool


_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? key_mask, Tensor? cu_seqlens, "
    "Tensor? kv_cu_seqlens, Tensor? ring, Tensor? kv_ring, bool causal, SymInt? left, "
    "SymInt? right, float? scale, float? softcap, str backend, SymInt? bucket_size, "
    "bool deterministic"
)
_SAVED = Call._fields.index("ring")  # The tensors before it go through `save_for_backward`.


def run(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The differentiable output and log-sum-exp for the fields of a `Call`.

    The dispatcher's Python layers cost more host time than all the rest of a call, so it is left
    out unless a compiler, a dispatch mode or a tensor subclass needs to see the operator.
    """
    q, k, v, sinks = arguments[:4]
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()  # There is no public way to ask this.
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
    ):
        return forward(*arguments)
    if torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
    ):
        return _Direct.apply(*arguments)
    return _forward(*arguments)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    q = _signed(call.q, call.scale)
    out, lse = passes.forward(_job(call), q, call.k, call.v, call.key_mask, call.sinks)
    return out, lse


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    saved = Saved(_signed(call.q, call.scale), out, lse, dout, dlse)
    dq, dk, dv, delta = passes.backward(_job(call), saved, call.k, call.v, call.key_mask)
    dsinks = lse.new_empty(0)
    if call.sinks is not None:
        weights = torch.where(lse == -math.inf, 0, (call.sinks[:, None] - lse).exp())
        dsinks = -(weights * delta).sum((0, 2))
    return _signed(dq, call.scale), dk, dv, dsinks


def _signed(x: Tensor, scale: float | None) -> Tensor:
    """`x` times the sign of `scale`, of which kernels take only the size."""
    return x if scale is None or scale > 0 else x * (-1 if scale else 0)


def _backend(call: Call) -> Backend:
    head_size = max(int(call.q.shape[-1]), int(call.v.shape[-1]))
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    return choose(call.backend, call.q.device, call.q.dtype, head_size, deterministic)


def _job(call: Call) -> passes.Job:
    scale = call.q.shape[-1] ** -0.5 if call.scale is None else abs(call.scale) or 1.0
    settings = Settings(scale, call.softcap, call.bucket_size)
    n, m = call.q.shape[1], call.k.shape[1]
    if call.ring is None:
        plan = _plan_alone(n, m, _mask(call, n, m, None, None))
        return passes.Job(plan, Alone(), _backend(call), settings)

    ring: Sharding = resolve(call.ring)
    kv_ring: Sharding = ring if call.kv_ring is None else resolve(call.kv_ring)
    _check_shards(ring, kv_ring, n, m)
    kv_documents = None if kv_ring is ring else kv_ring.documents
    mask = _mask(call, ring.length, kv_ring.length, ring.documents, kv_documents)
    key = (mask, None if call.kv_ring is None else int(call.kv_ring))
    if key not in ring.plans:
        ring.plans[key] = make_plan(mask, ring.positions, kv_ring.positions, ring.transport.rank)
    return passes.Job(ring.plans[key], ring.transport, _backend(call), settings)


def _mask(
    call: Call, n: int, m: int, documents: Documents | None, kv_documents: Documents | None
) -> Mask:
    if call.cu_seqlens is not None:
        documents = read_documents("cu_seqlens", call.cu_seqlens)
    if call.kv_cu_seqlens is not None:
        kv_documents = read_documents("kv_cu_seqlens", call.kv_cu_seqlens)
    for name, rows in (("cu_seqlens", documents), ("kv_cu_seqlens", kv_documents)):
        if rows is not None and len(rows) not in (1, len(call.q)):
            raise ValueError(
                f"{name} has {len(rows)} rows for a batch of {len(call.q)}. "
                "Pass one list of boundaries for all rows, or one for each."
            )
    return make_mask(n, m, call.causal, (call.left, call.right), documents, kv_documents)


@functools.lru_cache(maxsize=32)
def _plan_alone(n: int, m: int, mask: Mask) -> Plan:
    if max(n, m) > MAX_LENGTH:
        raise ValueError(f"q or k has {max(n, m)} tokens. Use at most {MAX_LENGTH}.")
    return make_plan(mask, [torch.arange(n, device="cpu")], [torch.arange(m, device="cpu")], 0)


def _check_shards(ring: Sharding, kv_ring: Sharding, n: int, m: int) -> None:
    rank, size = ring.transport.rank, ring.transport.size
    if (kv_ring.transport.rank, kv_ring.transport.size) != (rank, size):
        raise ValueError("ring and kv_ring are over different groups. Make both on one group.")
    if n != len(ring.positions[rank]):
        raise ValueError(
            f"q has {n} tokens, but rank {rank} holds {len(ring.positions[rank])} of the ring's "
            f"{ring.length}. Pass this rank's shard: ring.shard(q)."
        )
    if m != len(kv_ring.positions[rank]):
        raise ValueError(
            f"k has {m} tokens, but rank {rank} holds {len(kv_ring.positions[rank])} of the ring's "
            f"{kv_ring.length}. Pass this rank's shard, and kv_ring if keys have their own length."
        )


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    q = call.q
    batch, n, heads, _ = q.shape
    dtype = _backend(call).output_dtype(q.dtype)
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
    dq, dk, dv, dsinks = backward(out, lse, dout, dlse, *call)
    return dq, dk, dv, None if call.sinks is None else dsinks, *[None] * (len(call) - 4)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        _save(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)


def _refuse_double_backward(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "attention() has no second derivative. Detach its gradients, or use dense attention here."
    )


_library = torch.library.Library("ring_attention", "DEF")
_library.define(f"forward({_CALL}) -> (Tensor, Tensor)")
_library.define(
    f"backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_CALL}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")

forward = torch.ops.ring_attention.forward.default
backward = torch.ops.ring_attention.backward.default
torch.library.register_fake(forward, _forward_shapes, lib=_library)
torch.library.register_fake(backward, _backward_shapes, lib=_library)
torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(backward, _refuse_double_backward, lib=_library)
