"""The front end of `attention()` and `decode()`: the checks that need no other rank.

Each error names its cause and a fix. Scalar options are checked where they are declared, in
`runtime.options`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ring_attention.masks.boundaries import Boundaries, boundary_tensor
from ring_attention.masks.pattern import check_pattern
from ring_attention.ring import Ring
from ring_attention.runtime.call import NO_HANDLES, Handles, Tensors
from ring_attention.runtime.modifiers import snapshot_seed
from ring_attention.runtime.options import is_integer
from ring_attention.torch_internals import forward_mode_is_on
from ring_kernels.contract import accumulator_dtype

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def read_tensors(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None,
    key_mask: Tensor | None,
    cu_seqlens: Boundaries | None = None,
    kv_cu_seqlens: Boundaries | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    checked: bool = False,
) -> Tensors:
    """The tensors of a call, checked, and cast to the dtypes that the passes take.

    The shapes of q, k and v may be `checked` already, by the rules of a selection.
    """
    if not checked:
        check_tensors(q, k, v)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    if (dtype := q.dtype) not in _DTYPES or not dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}. "
            "Give all three one of bfloat16, float16, float32 and float64."
        )
    if sinks is not None:
        sinks = read_sinks(sinks, q)
    if key_mask is not None:
        key_mask = _read_key_mask(key_mask, k)
    if cu_seqlens is not None:
        cu_seqlens = boundary_tensor("cu_seqlens", cu_seqlens)
    if kv_cu_seqlens is not None:
        kv_cu_seqlens = boundary_tensor("kv_cu_seqlens", kv_cu_seqlens)
    if seed is not None or dropout:
        seed = _read_seed(seed, q.device)
    if alibi_slopes is not None:
        alibi_slopes = _read_slopes(alibi_slopes, q)
    if forward_mode_is_on():
        check_no_tangents(q, k, v, sinks, alibi_slopes)
    return Tensors(q, k, v, sinks, key_mask, cu_seqlens, kv_cu_seqlens, seed, alibi_slopes)


def needs_grad(tensors: Tensors) -> bool:
    """Whether autograd records this call."""
    return torch.is_grad_enabled() and (
        tensors.q.requires_grad
        or tensors.k.requires_grad
        or tensors.v.requires_grad
        or (tensors.sinks is not None and tensors.sinks.requires_grad)
    )


def read_window(window: Any, name: str = "window") -> tuple[int | None, int | None]:
    """The left and the right side of `window`, where `None` is open. Without one, both are."""
    if window is None:
        return None, None
    if not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(side is None or is_integer(side) for side in window)
    ):
        raise TypeError(
            f"{name} is {window!r}. Pass (left, right), each an integer or None for an open side."
        )
    left, right = window
    return left, right


def read_handles(ring: Any, kv_ring: Any, mask: Any) -> Handles:
    """The handles by which operators reach the two rings and the mask."""
    if mask is not None:
        check_pattern(mask)
        mask = mask._handle
    if ring is None and kv_ring is None:
        return NO_HANDLES if mask is None else Handles(None, None, mask)
    if not isinstance(ring, Ring):
        if ring is None:
            raise ValueError("kv_ring was given without ring. Pass the queries' Ring too.")
        raise TypeError(f"ring is a {type(ring).__name__}. Pass Ring(seq_len, group).")
    if kv_ring is not None and not isinstance(kv_ring, Ring):
        raise TypeError(f"kv_ring is a {type(kv_ring).__name__}. Pass Ring(seq_len, group).")
    return Handles(ring._handle, None if kv_ring is None else kv_ring._handle, mask)


def check_tensors(q: Tensor, k: Tensor, v: Tensor, absorbs: bool = False) -> None:
    """Refuse q, k and v whose shapes or devices do not fit together.

    If the call `absorbs` a projection into q, q and k may differ in their head size.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        _refuse_non_4d(q=q, k=k, v=v)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        _refuse_non_4d(q=q, k=k, v=v)
    batch, _, heads, d = q_shape
    k_batch, m, kv_heads, k_d = k_shape
    k_d = d if absorbs else k_d
    v_batch, v_m, v_heads, dv = v_shape
    if not (batch == k_batch == v_batch and d == k_d and m == v_m and kv_heads == v_heads):
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. Pass "
            "(batch, n, heads, d), (batch, m, kv_heads, d) and (batch, m, kv_heads, dv)."
        )
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}. Use a positive multiple of k's heads for "
            "q, and put tokens before heads: (batch, tokens, heads, head size)."
        )
    if d < 1 or dv < 1:
        raise ValueError(f"q and v have head sizes {d} and {dv}. Use at least 1.")
    if not q.device == k.device == v.device:
        raise ValueError(
            f"q, k and v are on {q.device}, {k.device} and {v.device}. Use one device."
        )


def _refuse_non_4d(**given: Any) -> None:
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
        if x.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}. Pass (batch, tokens, heads, head size)."
            )


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    """The dtype to which autocast takes tensors on `q`'s device, or `None` if it is off."""
    # The two flags answer several times faster than `device.type`.
    device = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As in PyTorch's attention, every floating-point type but fp64 is cast."""
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


def check_no_tangents(*tensors: Tensor | None) -> None:
    """Kernels and transfers would silently drop a forward-mode tangent."""
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise TypeError(
            "q, k, v, sinks or a slope carries a forward-mode tangent, which attention() cannot "
            "follow. Differentiate in reverse mode, or use dense attention here."
        )


def _read_key_mask(key_mask: Tensor, k: Tensor) -> Tensor:
    check_beside("key_mask", key_mask, k.shape[:2], "(batch, keys)", k.device)
    if key_mask.is_floating_point() or key_mask.is_complex():
        raise TypeError(
            f"key_mask has dtype {key_mask.dtype}. Pass bool or integers, true where the key "
            "counts; for an additive mask, key_mask=(mask == 0)."
        )
    return key_mask.bool()


def read_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    check_beside("sinks", sinks, q.shape[2:3], "(heads,)", q.device)
    if not sinks.is_floating_point():
        raise TypeError(f"sinks has dtype {sinks.dtype}. Pass floating-point logits.")
    return sinks.to(accumulator_dtype(q.dtype))


def _read_seed(seed: Any, device: torch.device) -> Tensor:
    """The seed as a tensor, which no compiled graph or CUDA graph takes for a constant."""
    if seed is None:  # Checkpointing and the compiler replay this, as they do PyTorch's dropout.
        return torch.randint(2**62, (1,), device=device)
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise TypeError(
                f"seed has dtype {seed.dtype} and shape {tuple(seed.shape)}. Pass one int64."
            )
        if seed.device != device:
            raise ValueError(f"seed is on {seed.device}. Move it to {device}, where q is.")
        return snapshot_seed(seed)
    if not is_integer(seed):
        raise TypeError(f"seed is {seed!r}. Pass an integer, a tensor of one int64, or None.")
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed is {seed}. Pass an integer that fits in 64 bits.")
    return torch.full((1,), int(seed) - (2**64 if seed >= 2**63 else 0), device=device)


def _read_slopes(slopes: Tensor, q: Tensor) -> Tensor:
    batch, _, heads, _ = q.shape
    if isinstance(slopes, Tensor) and slopes.dim() == 2:
        rows = 1 if len(slopes) == 1 else batch
        check_beside("alibi_slopes", slopes, (rows, heads), "(batch, heads)", q.device)
    else:
        check_beside("alibi_slopes", slopes, (heads,), "(heads,)", q.device)
    if not slopes.is_floating_point():
        raise TypeError(f"alibi_slopes has dtype {slopes.dtype}. Pass floating-point slopes.")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, and gets none. Pass slopes.detach().")
    return torch.atleast_2d(slopes).to(accumulator_dtype(q.dtype))


def check_beside(
    name: str, x: Any, shape: tuple[int, ...], meaning: str, device: torch.device
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor of shape {meaning}.")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Pass {meaning} = {tuple(shape)}.")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}. Move it to {device}, where q is.")
