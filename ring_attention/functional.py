"""`attention()`: check the arguments, then run the operator."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ring_attention import validation
from ring_attention.masks.boundaries import Boundaries, boundary_tensor
from ring_attention.ring import Ring
from ring_attention.runtime import operators
from ring_attention.transport import agreement
from ring_kernels.contract import accumulator_dtype


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    kv_cu_seqlens: Boundaries | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    ring: Ring | None = None,
    kv_ring: Ring | None = None,
    backend: str = "auto",
    bucket_size: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention, on one device or across a ring.

    Below, query `i` and key `j` are whole-sequence positions, and `i' = i + keys - queries` is the
    query's place among the keys when both (or, with packing, both documents) align at their ends.
    A query that sees no key gives output 0, zero gradients and, without sinks, log-sum-exp `-inf`.

    Args:
        q: `(batch, n, heads, d)`, with any strides. In a ring, this rank's shard, as are `k`, `v`,
            `key_mask` and the results.
        k: `(batch, m, kv_heads, d)`. Query head `h` reads K/V head `h // (heads // kv_heads)`.
        v: `(batch, m, kv_heads, dv)`.
        causal: Query `i` sees only keys `j <= i'`.
        window: `(left, right)`: query `i` sees only `i' - left <= j <= i' + right`. `None` leaves
            a side open; a bound may be negative.
        key_mask: `(batch, m)`, bool or integer, true where the key counts.
        cu_seqlens: The boundaries of packed documents in the whole sequence, `[0, ..., seq_len]`,
            or one such for each batch row. The default is the ring's. A GPU tensor costs a
            synchronisation.
        kv_cu_seqlens: The keys' boundaries, when they differ. The default is `kv_ring`'s.
        scale: A score is `scale * q.k`. The default is `d ** -0.5`.
        softcap: A score `s` becomes `softcap * tanh(s / softcap)` before it is masked.
        sinks: `(heads,)`, trainable: one more logit in each row's softmax, with no value. In a
            ring, each rank's gradient covers its own queries, like any other weight's.
        ring: How the queries, and by default the keys, are spread over ranks.
        kv_ring: How the keys are spread, when they have another length.
        backend: `"reference"`, `"triton"`, `"cuda"`, or `"auto"` for the fastest that can do the
            call. A named backend runs or raises.
        bucket_size: The reference backend's block length. It changes memory, never the function.
        deterministic: Make reruns bit-identical, gradients included.
            `torch.use_deterministic_algorithms(True)` implies it.
        return_lse: Also return the log-sum-exp.

    Returns:
        The output `(batch, n, heads, dv)` and, on request, the differentiable natural-log
        log-sum-exp `(batch, heads, n)`, sinks included, in fp32 (fp64 for fp64 input).
    """
    try:
        validation.check_tensors(q, k, v)
        q, k, v = validation.autocast_inputs(q, k, v)
        validation.check_dtypes(q, k, v)
        validation.check_rings(ring, kv_ring)
        if sinks is not None:
            validation.check_sinks(sinks, q)
            sinks = sinks.to(accumulator_dtype(q.dtype))
        validation.check_no_tangents(q, k, v, sinks)
        left, right = (None, None) if window is None else validation.checked_window(window)
        call = (
            q,
            k,
            v,
            sinks,
            None if key_mask is None else validation.checked_key_mask(key_mask, k),
            None if cu_seqlens is None else boundary_tensor("cu_seqlens", cu_seqlens),
            None if kv_cu_seqlens is None else boundary_tensor("kv_cu_seqlens", kv_cu_seqlens),
            None if ring is None else ring._handle,
            None if kv_ring is None else kv_ring._handle,
            bool(causal),
            left,
            right,
            None if scale is None else validation.checked_number("scale", scale, positive=False),
            None
            if softcap is None
            else validation.checked_number("softcap", softcap, positive=True),
            backend,
            None if bucket_size is None else validation.checked_bucket_size(bucket_size),
            bool(deterministic),
            ring is not None and _needs_grad(q, k, v, sinks),
        )
    except (TypeError, ValueError) as error:
        # A compiler that meets an error runs the call again eagerly.
        if not torch.compiler.is_compiling() and isinstance(ring, Ring):
            agreement.refuse(ring._told, error)
        raise

    out, lse = operators.run(*call)
    if out.dtype != q.dtype:
        out = out.to(q.dtype)
    return (out, lse) if return_lse else out


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
