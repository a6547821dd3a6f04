"""The names of ring-attention-pytorch's module `ring_attention`, gathered under that path."""

from ring_attention.compat.attention_module import RingAttention
from ring_attention.compat.blocks import (
    FeedForward,
    RingRotaryEmbedding,
    RMSNorm,
    apply_rotary_pos_emb,
    rotate_half,
)
from ring_attention.compat.dense import default_attention, softclamp
from ring_attention.compat.sharding import (
    maybe_pad_seq_and_mask,
    pad_at_dim,
    pad_to_multiple,
    sharded_batch_to_sharded_seq,
    sharded_seq_to_sharded_batch,
)
from ring_attention.compat.transformer_module import RingTransformer

__all__ = [
    "FeedForward",
    "RMSNorm",
    "RingAttention",
    "RingRotaryEmbedding",
    "RingTransformer",
    "apply_rotary_pos_emb",
    "default_attention",
    "maybe_pad_seq_and_mask",
    "pad_at_dim",
    "pad_to_multiple",
    "rotate_half",
    "sharded_batch_to_sharded_seq",
    "sharded_seq_to_sharded_batch",
    "softclamp",
]
