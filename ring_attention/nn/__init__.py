"""Modules that take `ring=`, and a loss whose gradients stay exact under DDP and FSDP."""

from ring_attention.nn.decoder import Decoder
from ring_attention.nn.loss import cross_entropy, next_token_labels
from ring_attention.nn.self_attention import SelfAttention

__all__ = ["Decoder", "SelfAttention", "cross_entropy", "next_token_labels"]
