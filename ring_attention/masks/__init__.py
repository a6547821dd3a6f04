"""The one home of mask logic: from causal, window and documents to each query's run of keys."""

from ring_attention.masks.mask import Mask, band, make_mask

__all__ = ["Mask", "band", "make_mask"]
