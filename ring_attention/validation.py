"""Checks of `attention()`'s arguments that need no other rank. Each error names cause and fix."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ring_attention.ring import Ring
from ring_attention.torch_internals import forward_mode_is_on

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
        if x.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}. Pass (batch, tokens, heads, head size)."
            )
    batch, _, heads, d = q.shape
    k_batch, m, kv_heads, k_d = k.shape
    v_batch, v_m, v_heads, dv = v.shape
    if (k_batch, k_d, v_batch, v_m, v_heads) != (batch, d, batch, m, kv_heads):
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


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As for PyTorch's attention: under autocast, every float type but fp64 takes its dtype."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )


def check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise TypeError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}. "
            "Give all three one of bfloat16, float16, float32 and float64."
        )


def check_no_tangents(*tensors: Tensor | None) -> None:
    """Kernels and transfers would silently drop a forward-mode tangent."""
    if forward_mode_is_on() and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise TypeError(
            "q, k, v or sinks carries a forward-mode tangent, which attention() cannot follow. "
            "Differentiate in reverse mode, or use dense attention here."
        )


def checked_key_mask(key_mask: Tensor, k: Tensor) -> Tensor:
    _check_beside("key_mask", key_mask, k.shape[:2], "(batch, keys)", k.device)
    if key_mask.is_floating_point() or key_mask.is_complex():
        raise TypeError(
            f"key_mask has dtype {key_mask.dtype}. Pass bool or integers, true where the key "
            "counts; for an additive mask, key_mask=(mask == 0)."
        )
    return key_mask.bool()


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    _check_beside("sinks", sinks, q.shape[2:3], "(heads,)", q.device)
    if not sinks.is_floating_point():
        raise TypeError(f"sinks has dtype {sinks.dtype}. Pass floating-point logits.")


def _check_beside(name: str, x: Any, shape: torch.Size, meaning: str, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor of shape {meaning}.")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Pass {meaning} = {tuple(shape)}.")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}. Move it to {device}, where q is.")


def checked_window(window: Any) -> tuple[int | None, int | None]:
    if not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(side is None or _is_integer(side) for side in window)
    ):
        raise TypeError(
            f"window is {window!r}. Pass (left, right), each an integer or None for an open side."
        )
    left, right = window
    return None if left is None else int(left), None if right is None else int(right)


def checked_number(name: str, value: Any, *, positive: bool) -> float:
    if not isinstance(value, (int, float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass a Python number, or None.")
    if not (0 if positive else -math.inf) < float(value) < math.inf:
        kind = "positive, finite" if positive else "finite"
        raise ValueError(f"{name} is {value!r}. Pass a {kind} number, or None.")
    if value and not 1e-15 <= abs(float(value)) <= 1e15:  # Their ratio must fit in fp32 too.
        raise ValueError(f"{name} is {value!r}. Pass a size from 1e-15 to 1e15, or None.")
    return float(value)


def checked_bucket_size(bucket_size: Any) -> int:
    if not _is_integer(bucket_size) or bucket_size < 1:
        raise ValueError(f"bucket_size is {bucket_size!r}. Pass a positive integer, or None.")
    return int(bucket_size)


def check_rings(ring: Any, kv_ring: Any) -> None:
    for name, value in (("ring", ring), ("kv_ring", kv_ring)):
        if value is not None and not isinstance(value, Ring):
            raise TypeError(f"{name} is a {type(value).__name__}. Pass Ring(seq_len, group).")
    if ring is None and kv_ring is not None:
        raise ValueError("kv_ring was given without ring. Pass the queries' Ring too.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)
