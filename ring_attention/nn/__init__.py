"""Modules that take `ring=`, pieces for layers that mix tokens, and a loss for DDP and FSDP."""

from ring_attention.nn.decoder import Decoder
from ring_attention.nn.groups import Groups
from ring_attention.nn.halo import with_halo
from ring_attention.nn.log_probs import token_log_probs
from ring_attention.nn.loss import cross_entropy, next_token_labels
from ring_attention.nn.scans import scan_by_heads
from ring_attention.nn.self_attention import SelfAttention
from ring_attention.nn.shards import sum_over_ring
from ring_attention.nn.softmax import TokenScores
from ring_attention.nn.states import scan_by_state

__all__ = [
    "Decoder",
    "Groups",
    "SelfAttention",
    "TokenScores",
    "cross_entropy",
    "next_token_labels",
    "scan_by_heads",
    "scan_by_state",
    "sum_over_ring",
    "token_log_probs",
    "with_halo",
]
