"""A drop-in for ring-attention-pytorch 0.5.20, and flash-attn's functions.

Replace `ring_attention_pytorch` by `ring_attention.compat` in a program's imports. What changes is
listed in `docs/migrating.md`. The drop-in for ring-flash-attention is the module `ring_flash`.
"""

from ring_attention.compat.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ring_attention.compat.ring_attention import (
    RingAttention,
    RingRotaryEmbedding,
    RingTransformer,
    apply_rotary_pos_emb,
    default_attention,
)
from ring_attention.compat.ring_flash_attention import ring_flash_attn, ring_flash_attn_
from ring_attention.compat.ring_flash_attention_cuda import (
    ring_flash_attn_cuda,
    ring_flash_attn_cuda_,
)
from ring_attention.compat.tree_attn_decoding import tree_attn_decode

__all__ = [
    "RingAttention",
    "RingRotaryEmbedding",
    "RingTransformer",
    "apply_rotary_pos_emb",
    "default_attention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "ring_flash_attn",
    "ring_flash_attn_",
    "ring_flash_attn_cuda",
    "ring_flash_attn_cuda_",
    "tree_attn_decode",
]
