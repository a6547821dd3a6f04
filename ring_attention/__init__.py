"""Exact flash attention for sequences too long for one GPU."""

from ring_attention.functional import attention
from ring_attention.ring import Ring

__all__ = ["Ring", "attention"]
