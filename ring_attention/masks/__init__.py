"""Masks as values, and the one home of mask logic: from what a user says to bands of keys."""

from ring_attention.masks.algebra import MAX_BANDS
from ring_attention.masks.constructors import (
    blocks,
    causal,
    documents,
    first,
    intervals,
    tree,
    window,
)
from ring_attention.masks.mask import WindowMask, band, make_mask
from ring_attention.masks.pattern import Pattern

__all__ = [
    "MAX_BANDS",
    "Pattern",
    "WindowMask",
    "band",
    "blocks",
    "causal",
    "documents",
    "first",
    "intervals",
    "make_mask",
    "tree",
    "window",
]
