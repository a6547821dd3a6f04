"""Dividing one launch's keys in two, so that each half can run at another time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ring_attention.masks import band
from ring_attention.planning.machine import KEY_TILE
from ring_attention.planning.plan import Part
from ring_kernels.band import Band, query_ranges

_SHARES = 128  # A share is rounded to so many parts, so that steps with one band share its halves.


def split_keys(whole: Band, share: float) -> tuple[Band | None, Band | None]:
    """The bands of the first keys, which have about `share` of the visible pairs, and the rest."""
    keys = whole.memo(_keys_with_share, round(share * _SHARES))
    if keys in (0, whole.keys):
        return (whole, None) if keys else (None, whole)
    return whole.memo(_band_of, range(keys)), whole.memo(_band_of, range(keys, whole.keys))


def first_keys(parts: Sequence[Part], keys: int, share: float) -> int:
    """How many of a block's first `keys` have about `share` of the visible pairs of `parts`."""
    pairs = torch.zeros(keys, dtype=torch.int64, device="cpu")
    for part in parts:
        pairs[part.span.start : part.span.stop] += _pairs_by_key(part.band)
    return _reaching(pairs, round(share * _SHARES))


def parts_within(parts: Sequence[Part], keys: range) -> list[Part]:
    """What `parts` do on `keys`, counted from the first of those."""
    found = []
    for part in parts:
        inside = range(part.band.keys)[
            max(keys.start - part.start, 0) : max(keys.stop - part.start, 0)
        ]
        if inside:
            band = part.band if len(inside) == part.band.keys else part.band.memo(_band_of, inside)
            found.append(part._replace(band=band, start=part.start + inside.start - keys.start))
    return found


def _pairs_by_key(whole: Band) -> Tensor:
    start, end = whole.memo(query_ranges).unbind(1)
    return (end - start).sum(0)


def _keys_with_share(whole: Band, parts: int) -> int:
    return _reaching(_pairs_by_key(whole), parts)


def _reaching(pairs_by_key: Tensor, parts: int) -> int:
    pairs = pairs_by_key.cumsum(0)
    keys = int(torch.searchsorted(pairs, max(parts, 1) * int(pairs[-1]) // _SHARES)) + 1
    tile = KEY_TILE if len(pairs) >= 8 * KEY_TILE else 1
    return min(max(round(keys / tile), 1) * tile, len(pairs))


def _band_of(whole: Band, keys: range) -> Band:
    return band(whole.ranges.long(), torch.arange(keys.start, keys.stop, device="cpu"))
