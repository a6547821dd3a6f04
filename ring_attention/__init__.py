"""Exact flash attention for sequences too long for one GPU."""

from ring_attention.compat import (
    RingAttention,
    RingTransformer,
    default_attention,
    ring_flash_attn,
    ring_flash_attn_cuda,
    tree_attn_decode,
)
from ring_attention.decoding import decode
from ring_attention.functional import attention
from ring_attention.interfaces import FlashAttention, scaled_dot_product_attention
from ring_attention.ring import Ring

__all__ = [
    "FlashAttention",
    "Ring",
    "RingAttention",
    "RingTransformer",
    "attention",
    "decode",
    "default_attention",
    "ring_flash_attn",
    "ring_flash_attn_cuda",
    "scaled_dot_product_attention",
    "tree_attn_decode",
]
