"""`attention()` under the signatures of flash-attn 2's functions."""

from typing import Any

from torch import Tensor

from ring_attention.functional import attention
from ring_attention.ring import Ring

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    ring: Ring | None = None,
) -> Any:
    """flash-attn's function, with the shapes, head pairing and causal alignment of `attention()`.

    A negative side of `window_size` is open, and a `softcap` of 0 is off. Dropout drops other
    weights than flash-attn would. `return_attn_probs` gives `(out, lse, None)`, with a log-sum-exp
    `(batch, heads, n)`.
    """
    options = _options(dropout_p, softmax_scale, window_size, softcap, alibi_slopes)
    out, lse = attention(
        q, k, v, causal=causal, ring=ring, deterministic=deterministic, return_lse=True, **options
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    ring: Ring | None = None,
) -> Any:
    """`flash_attn_func` for packed `(tokens, heads, size)` tensors, with log-sum-exp `(heads, n)`.

    In a ring, the boundaries are those of the whole sequence. `max_seqlen_q` and `max_seqlen_k`
    are not needed. A paged cache (`block_table`) and slopes for each document are refused.
    """
    if block_table is not None:
        raise ValueError("block_table was given, but there is no paged cache. Pass packed k and v.")
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.dim() == 2 and len(alibi_slopes) > 1:
        raise ValueError(
            f"alibi_slopes has shape {tuple(alibi_slopes.shape)}, but packed documents share their "
            "slopes. Pass (heads,)."
        )
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. "
            "Pass (tokens, heads, head size)."
        )
    out, lse = attention(
        q[None],
        k[None],
        v[None],
        causal=causal,
        cu_seqlens=cu_seqlens_q,
        kv_cu_seqlens=None if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k,
        ring=ring,
        deterministic=deterministic,
        return_lse=True,
        **_options(dropout_p, softmax_scale, window_size, softcap, alibi_slopes),
    )
    out = out.squeeze(0)
    return (out, lse.squeeze(0), None) if return_attn_probs else out


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """Translate flash-attn's options to `attention()`'s."""
    window = tuple(None if side is None or side < 0 else side for side in window_size)
    return {
        "scale": softmax_scale,
        "window": window,
        "softcap": softcap or None,
        "dropout": dropout_p,
        "alibi_slopes": alibi_slopes,
    }
