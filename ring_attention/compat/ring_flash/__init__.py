"""A drop-in for ring-flash-attention 0.1.8, with its shards and its arguments.

Replace `ring_flash_attn` by `ring_attention.compat.ring_flash` in a program's imports. The
functions differ only in how they find their `Ring`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ring_attention.compat.flash_options import FlashOptions
from ring_attention.compat.packed_forms import packed_form
from ring_attention.compat.ring_flash import shards
from ring_attention.compat.ring_flash.shards import llama3_flash_attn_prepare_cu_seqlens
from ring_attention.compat.ring_flash.substitution import (
    substitute_hf_flash_attn,
    update_ring_flash_attn_params,
)
from ring_attention.ring import RingGroup

__all__ = [
    "llama3_flash_attn_prepare_cu_seqlens",
    "llama3_flash_attn_varlen_func",
    "llama3_flash_attn_varlen_kvpacked_func",
    "llama3_flash_attn_varlen_qkvpacked_func",
    "ring_flash_attn_func",
    "ring_flash_attn_kvpacked_func",
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_func",
    "ring_flash_attn_varlen_kvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "stripe_flash_attn_func",
    "stripe_flash_attn_kvpacked_func",
    "stripe_flash_attn_qkvpacked_func",
    "substitute_hf_flash_attn",
    "update_ring_flash_attn_params",
    "zigzag_ring_flash_attn_func",
    "zigzag_ring_flash_attn_kvpacked_func",
    "zigzag_ring_flash_attn_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_func",
    "zigzag_ring_flash_attn_varlen_kvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
]

Function = Callable[..., Any]


def _for_rows(name: str, layout: str) -> tuple[Function, Function, Function]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: RingGroup = None,
    ) -> Any:
        """Attention on this rank's `(batch, tokens, heads, size)` shards. All are equally long."""
        ring, kv_ring = shards.rings_for_rows(q, k, layout, group)
        options = FlashOptions(
            dropout_p,
            softmax_scale,
            causal,
            window_size,
            alibi_slopes,
            deterministic,
            return_attn_probs,
        )
        return options.attend(q, k, v, ring, kv_ring=kv_ring)

    function.__name__ = function.__qualname__ = f"{name}_flash_attn_func"
    return _three_forms(function)


def _for_documents(name: str, layout: str) -> tuple[Function, Function, Function]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: RingGroup = None,
    ) -> Any:
        """Attention on `(tokens, heads, size)`, which holds this rank's shard of each document.

        `cu_seqlens` has the boundaries within this rank's tokens. `max_seqlen` is not needed.
        """
        ring = shards.ring_for_documents(cu_seqlens, layout, group)
        options = FlashOptions(
            dropout_p,
            softmax_scale,
            causal,
            window_size,
            alibi_slopes,
            deterministic,
            return_attn_probs,
        )
        return options.attend_packed(q, k, v, ring)

    function.__name__ = function.__qualname__ = f"{name}_flash_attn_varlen_func"
    return _three_forms(function)


def _three_forms(function: Function) -> tuple[Function, Function, Function]:
    return function, packed_form(function, "kv"), packed_form(function, "qkv")


def llama3_flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    heads_k_stride: int,
    local_k_slice: slice,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: RingGroup = None,
) -> Any:
    """Attention on `(tokens, heads, size)`, this rank's contiguous shard of a packed row.

    `local_k_slice` must come from `llama3_flash_attn_prepare_cu_seqlens`, since it carries all the
    row's boundaries. The five arguments before it are not needed: keys are never gathered whole.
    """
    ring = shards.ring_for_prepared(local_k_slice, group)
    options = FlashOptions(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    return options.attend_packed(q, k, v, ring)


llama3_flash_attn_varlen_kvpacked_func = packed_form(llama3_flash_attn_varlen_func, "kv")
llama3_flash_attn_varlen_qkvpacked_func = packed_form(llama3_flash_attn_varlen_func, "qkv")
(ring_flash_attn_func, ring_flash_attn_kvpacked_func, ring_flash_attn_qkvpacked_func) = _for_rows(
    "ring", "contiguous"
)
(
    zigzag_ring_flash_attn_func,
    zigzag_ring_flash_attn_kvpacked_func,
    zigzag_ring_flash_attn_qkvpacked_func,
) = _for_rows("zigzag_ring", "zigzag")
(stripe_flash_attn_func, stripe_flash_attn_kvpacked_func, stripe_flash_attn_qkvpacked_func) = (
    _for_rows("stripe", "striped")
)
(
    ring_flash_attn_varlen_func,
    ring_flash_attn_varlen_kvpacked_func,
    ring_flash_attn_varlen_qkvpacked_func,
) = _for_documents("ring", "contiguous")
(
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
) = _for_documents("zigzag_ring", "zigzag")
