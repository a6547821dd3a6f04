"""The intersection and the union of masks, each in as few disjoint bands as can be found.

Pieces are first cut wherever two bounds cross. Within a piece, all bounds then keep their order,
so that comparing codes compares every query's bounds at once.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ring_attention.masks.table import ROW_KEYS, BandTable

MAX_BANDS = 16  # Each costs a launch at every step.
_MOST_FRAGMENTS = 4 * MAX_BANDS  # On the way to a union, before its bands merge.
_NOWHERE = 2**62  # The code of a bound past all others.


def intersect(a: BandTable, b: BandTable) -> BandTable:
    """The keys that both `a` and `b` show."""
    pieces, first, second = _aligned(a, b)
    found = [_bands(first[:, 0].maximum(start), first[:, 1].minimum(end)) for start, end in second]
    return _finished(pieces, torch.cat([_used(bands) for bands in found]))


def unite(a: BandTable, b: BandTable) -> BandTable:
    """The keys that `a` or `b` shows."""
    pieces, *operands = _aligned(a, b)
    # The one with fewer keys stays whole, and the other makes way. Where they then share no key,
    # as the first keys and a window do not, neither launch has to add to the other's dK and dV.
    kept, rest = sorted(operands, key=lambda bands: _key_extent(pieces, bands))
    for start, end in kept:
        below = _bands(rest[:, 0], rest[:, 1].minimum(start))
        above = _bands(rest[:, 0].maximum(end), rest[:, 1])
        rest = _merged_in_pairs(pieces, _used(torch.cat([below, above])))
        check_band_count(len(rest), _MOST_FRAGMENTS)
    return _finished(pieces, torch.cat([kept, rest]))


def check_band_count(count: int, most: int = MAX_BANDS) -> None:
    """Refuse a mask, or a part of one, that takes `count` bands."""
    if count > most:
        raise ValueError(
            f"This mask, or a part of it, takes {count} bands, and the limit is {MAX_BANDS}. "
            "A band gives each query one interval of keys, with ends that never fall. Use fewer "
            "separate intervals for a query, or a shallower tree."
        )


def _aligned(a: BandTable, b: BandTable) -> tuple[BandTable, Tensor, Tensor]:
    """Pieces in which no two bounds of `a` and `b` cross, and the bands of each in those pieces."""
    rows = max(a.rows, b.rows)
    a, b = a.repeated(rows), b.repeated(rows)
    a, b = a.cut_at(b.edges), b.cut_at(a.edges)
    both = replace(a, codes=torch.cat([a.codes, b.codes]))
    bounds, firsts, sizes = both.codes.flatten(0, 1), both.edges[:-1], both.edges.diff()
    standing, crossings = (bounds & 1) == 0, [firsts[:1]]
    for bound, stands in zip(bounds, standing, strict=True):
        if not stands.all():
            ahead = (bounds >> 1) - (bound >> 1)  # So many queries on, it meets each other bound.
            met = (firsts + ahead)[standing & ~stands & (ahead >= 0) & (ahead < sizes)]
            crossings += [met, met + 1]
    both = both.cut_at(torch.cat(crossings))
    return both, both.codes[: a.band_count], both.codes[a.band_count :]


def _bands(starts: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([starts, ends.maximum(starts)], dim=-2)


def _is_empty(bands: Tensor) -> Tensor:
    return bands[..., 0, :] == bands[..., 1, :]


def _used(bands: Tensor) -> Tensor:
    return bands[~_is_empty(bands).all(1)]


def _key_extent(pieces: BandTable, bands: Tensor) -> int:
    """The distance from the first key that any query sees to the last."""
    seen = ~_is_empty(bands)
    if not seen.any():
        return 0
    starts, ends = (bands[:, 0] >> 1)[seen], pieces.last_bounds(bands[:, 1])[seen]
    return int((ends % ROW_KEYS).max() - (starts % ROW_KEYS).min())


def _finished(pieces: BandTable, bands: Tensor) -> BandTable:
    """The table of disjoint `bands`, with the least work first.

    The first launch of a step writes every query's fp32 sums and the last one reads them. The
    longest kernel hides that best.
    """
    bands = _fewest(pieces, _used(bands))
    check_band_count(len(bands))
    if not len(bands):
        return replace(pieces, codes=bands.new_zeros(1, *bands.shape[1:]))
    widths = (bands >> 1).diff(dim=1) + pieces.last_bounds(bands).diff(dim=1)
    order = (widths[:, 0].double() * pieces.edges.diff()).sum(1).argsort(stable=True)
    return replace(pieces, codes=_parked(pieces, bands[order]))


def _fewest(pieces: BandTable, bands: Tensor) -> Tensor:
    """`bands`, or fewer that show the same keys."""
    if len(bands) < 2:
        return bands
    # No query's separate intervals can share a band, so their number is the least possible.
    starts, order = bands[:, 0].masked_fill(_is_empty(bands), _NOWHERE).sort(0)
    ends, seen = bands[:, 1].gather(0, order), starts != _NOWHERE
    begins = seen & (starts != ends.roll(1, 0))
    begins[0] = seen[0]
    from_left, counts = begins.cumsum(0) - 1, begins.sum(0)
    least = int(counts.max())
    check_band_count(least)
    if least == len(bands):
        return bands
    for index in (counts - 1 - from_left, from_left):
        index = index.masked_fill(~seen, least)  # Empty intervals go to a spare band.
        blank = starts.new_zeros(least + 1, starts.shape[1])
        joined = _bands(
            blank.scatter_reduce(0, index, starts, "amin", include_self=False)[:least],
            blank.scatter_reduce(0, index, ends, "amax", include_self=False)[:least],
        )
        if _never_fall(pieces, joined).all():
            return joined
    return _merged_in_pairs(pieces, bands)


def _merged_in_pairs(pieces: BandTable, bands: Tensor) -> Tensor:
    """`bands`, in which any two that together are a band have become that band."""
    done = bands[:0]
    for band in bands:
        while len(done):
            empty, others_empty = _is_empty(band), _is_empty(done)
            touch = empty | others_empty | (done[:, 0] == band[1]) | (done[:, 1] == band[0])
            hulls = _bands(done[:, 0].minimum(band[0]), done[:, 1].maximum(band[1]))
            hulls = torch.where(empty, done, torch.where(others_empty[:, None], band, hulls))
            fits = (touch.all(1) & _never_fall(pieces, hulls)).tolist()
            if not any(fits):
                break
            index = fits.index(True)
            band, done = hulls[index], torch.cat([done[:index], done[index + 1 :]])
        done = torch.cat([done, band[None]])
    return done


def _parked(pieces: BandTable, bands: Tensor) -> Tensor:
    """`bands` with each empty interval at the end of the last one that is not empty."""
    empty = _is_empty(bands)
    reached = pieces.last_bounds(bands[:, 1]).masked_fill(empty, 0).cummax(1).values
    return torch.where(empty[:, None], 2 * reached[:, None], bands)


def _never_fall(pieces: BandTable, bands: Tensor) -> Tensor:
    """Whether each of `bands` is a band, once its empty intervals are parked."""
    bands = _parked(pieces, bands)
    return (pieces.last_bounds(bands)[..., :-1] <= bands[..., 1:] >> 1).flatten(1).all(1)
