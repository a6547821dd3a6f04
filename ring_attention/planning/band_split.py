"""Dividing one launch's keys in two, so that each half can run at another time."""

import torch

from ring_attention.masks import band
from ring_kernels.band import Band, query_ranges

_KEY_TILE = 128  # Many keys are split where a kernel's tile ends.
_SHARES = 128  # A share is rounded to so many parts, so that steps with one band share its halves.


def split_keys(whole: Band, share: float) -> tuple[Band | None, Band | None]:
    """The bands of the first keys, which have about `share` of the visible pairs, and the rest."""
    keys = whole.memo(_keys_with_share, round(share * _SHARES))
    if keys in (0, whole.keys):
        return (whole, None) if keys else (None, whole)
    return whole.memo(_band_of, range(keys)), whole.memo(_band_of, range(keys, whole.keys))


def _keys_with_share(whole: Band, parts: int) -> int:
    start, end = whole.memo(query_ranges).unbind(1)
    pairs = (end - start).sum(0).cumsum(0)
    keys = int(torch.searchsorted(pairs, max(parts, 1) * int(pairs[-1]) // _SHARES)) + 1
    tile = _KEY_TILE if whole.keys >= 8 * _KEY_TILE else 1
    return min(max(round(keys / tile), 1) * tile, whole.keys)


def _band_of(whole: Band, keys: range) -> Band:
    return band(whole.ranges.long(), torch.arange(keys.start, keys.stop, device="cpu"))
