"""Exact flash attention for sequences too long for one GPU."""

import importlib
from typing import TYPE_CHECKING

from ring_attention import masks
from ring_attention.decoding import decode, select_cached_keys
from ring_attention.functional import attention
from ring_attention.indexer import select_keys
from ring_attention.interfaces import FlashAttention, scaled_dot_product_attention
from ring_attention.merging import merge
from ring_attention.ring import Ring
from ring_attention.sampler import RingSampler
from ring_attention.selection import Latent, Selection
from ring_attention.transport import LostPeerError

__version__ = "0.2.0"
__all__ = [
    "FlashAttention",
    "Latent",
    "LostPeerError",
    "Ring",
    "RingAttention",
    "RingSampler",
    "RingTransformer",
    "Selection",
    "attention",
    "decode",
    "default_attention",
    "masks",
    "merge",
    "ring_flash_attn",
    "ring_flash_attn_cuda",
    "scaled_dot_product_attention",
    "select_cached_keys",
    "select_keys",
    "tree_attn_decode",
]

if TYPE_CHECKING:
    from ring_attention.compat import (
        RingAttention,
        RingTransformer,
        default_attention,
        ring_flash_attn,
        ring_flash_attn_cuda,
        tree_attn_decode,
    )
else:

    def __getattr__(name: str) -> object:
        """Load `compat`, which holds the rest of `__all__`, only for programs that use it."""
        if name != "compat" and name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        compat = importlib.import_module("ring_attention.compat")
        return compat if name == "compat" else getattr(compat, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
