"""`attention()` under the signatures of flash-attn 2's functions."""

from typing import Any

from torch import Tensor

from ring_attention.compat.flash_options import FlashOptions
from ring_attention.compat.packed_forms import packed_form
from ring_attention.ring import Ring, checked

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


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

    A negative side of `window_size` is open, and a `softcap` of 0 or less is off. Dropout drops
    other weights than flash-attn would. `return_attn_probs` gives `(out, lse, None)`, with a
    log-sum-exp `(batch, heads, n)`.
    """
    options = FlashOptions(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        alibi_slopes,
        deterministic,
        return_attn_probs,
        softcap,
    )
    return options.attend(q, k, v, ring)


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
        with checked(ring):
            raise ValueError(
                "block_table was given, but there is no paged cache. Pass packed k and v."
            )
    options = FlashOptions(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        alibi_slopes,
        deterministic,
        return_attn_probs,
        softcap,
    )
    kv_cu_seqlens = None if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k
    return options.attend_packed(
        q, k, v, ring, cu_seqlens=cu_seqlens_q, kv_cu_seqlens=kv_cu_seqlens
    )


def _flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    """With one set of boundaries, as flash-attn takes them beside a stacked `qkv`."""
    options = FlashOptions(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        alibi_slopes,
        deterministic,
        return_attn_probs,
        softcap,
    )
    return options.attend_packed(q, k, v, ring, cu_seqlens=cu_seqlens)


flash_attn_qkvpacked_func = packed_form(flash_attn_func, "qkv")
flash_attn_kvpacked_func = packed_form(flash_attn_func, "kv")
flash_attn_varlen_qkvpacked_func = packed_form(_flash_attn_varlen_func, "qkv")
flash_attn_varlen_kvpacked_func = packed_form(flash_attn_varlen_func, "kv")
