"""The band of `causal`, `window` and documents, and the band that any makes between two shards."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Rows, as_documents, check_end
from ring_attention.masks.table import BandTable, tabulate
from ring_kernels.band import Band

MAX_LENGTH = 2**31 - 1024  # Bands are int32, with room to round up to a tile.
_FEW_RUNS = 6  # Up to so many runs of keys, a clamp for each is faster than one search.


class WindowMask(NamedTuple):
    """A window within each document of a whole sequence. Without packing, that is one document."""

    documents: Rows
    kv_documents: Rows
    left: int | None
    right: int | None

    @property
    def rows(self) -> int:
        return max(len(self.documents), len(self.kv_documents))

    @property
    def length(self) -> int:
        return self.documents[0][-1]

    @property
    def kv_length(self) -> int:
        return self.kv_documents[0][-1]

    @property
    def band_count(self) -> int:
        return 1

    def intervals(self, positions: Tensor) -> Tensor:
        """The first key, and one past the last, of the queries at `positions`: `(rows, 2, n)`.

        Both only grow with the position, which is what makes every mask a band.
        """
        positions = positions.expand(self.rows, -1).contiguous()
        bounds = kv_bounds = _by_row(self.documents, positions)
        if self.documents != self.kv_documents:
            kv_bounds = _by_row(self.kv_documents, positions)

        if bounds.shape[1] == 2:  # One document needs no search.
            first, stop, query_stop = kv_bounds[:, :1], kv_bounds[:, 1:], bounds[:, 1:]
            first, stop = first.expand_as(positions), stop.expand_as(positions)
        else:
            following = torch.searchsorted(bounds, positions, right=True)
            first, stop = kv_bounds.gather(1, following - 1), kv_bounds.gather(1, following)
            query_stop = stop if kv_bounds is bounds else bounds.gather(1, following)
        # The queries and the keys of a document align at their ends.
        diagonal = positions if kv_bounds is bounds else positions + stop - query_stop
        start = first if self.left is None else (diagonal - self.left).clamp(first, stop)
        end = stop if self.right is None else (diagonal + (self.right + 1)).clamp(start, stop)
        return torch.stack([start, end], dim=1)

    def diagonal(self, positions: Tensor) -> Tensor:
        """The places among the keys of the queries at `positions`: `(rows or 1, n)`."""
        if self.documents == self.kv_documents:
            return positions[None]
        positions = positions.expand(self.rows, -1).contiguous()
        bounds, kv_bounds = (_by_row(x, positions) for x in (self.documents, self.kv_documents))
        following = torch.searchsorted(bounds, positions, right=True)
        return positions + (kv_bounds - bounds).gather(1, following)

    def narrowed(self, left: int | None, right: int | None) -> "WindowMask":
        """What this mask and the window `(left, right)` both show."""
        reach = self.length + self.kv_length  # Any larger bound means the same, and might overflow.

        def nearer(own: int | None, side: int | None) -> int | None:
            return own if side is None else max(-reach, min(side, reach if own is None else own))

        return self._replace(left=nearer(self.left, left), right=nearer(self.right, right))

    def table(self) -> BandTable:
        """This mask in the form that combines with others."""
        like = torch.empty(self.rows, 0, dtype=torch.int64, device="cpu")
        bounds, kv_bounds = _by_row(self.documents, like), _by_row(self.kv_documents, like)
        # A side of the window bends where it meets the first key of a document, or its last.
        offsets = [] if self.left is None else [-self.left]
        offsets += [] if self.right is None else [self.right + 1]
        knots = [bounds]
        for offset in offsets:
            knots += [bounds[:, 1:] - offset, bounds[:, 1:] - kv_bounds.diff() - offset]
        return tabulate(self.length, torch.cat(knots, 1), lambda at: self.intervals(at)[None])


# A mask over a whole sequence, as planning takes it.
BoundMask = WindowMask | BandTable


def depends_on_order(mask: BoundMask) -> bool:
    """Whether it may hide some key from some query, so that the order of the tokens matters."""
    if isinstance(mask, BandTable):
        return True
    return mask.left is not None or mask.right is not None or len(mask.documents[0]) > 2


def _by_row(documents: Rows, positions: Tensor) -> Tensor:
    table = as_documents(documents).tensor.to(positions)
    return table if len(documents) == len(positions) else table.repeat(len(positions), 1)


def checked_length(name: str, given: Any) -> int:
    """`given` as a number of tokens."""
    try:
        length = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} is {given!r}. Pass an integer.") from None
    if not 0 <= length <= MAX_LENGTH:
        raise ValueError(f"{name} is {length}. Pass a length from 0 to {MAX_LENGTH}.")
    return length


def make_mask(
    length: int,
    kv_length: int,
    causal: bool,
    window: tuple[int | None, int | None],
    documents: Rows | None,
    kv_documents: Rows | None,
) -> WindowMask:
    """The mask that `attention()`'s options describe, for whole-sequence lengths."""
    left, right = window
    if causal:
        right = 0 if right is None else min(right, 0)
    sides = _both_sides(length, kv_length, documents, kv_documents)
    return WindowMask(*sides, None, None).narrowed(left, right)


def _both_sides(
    length: int, kv_length: int, documents: Rows | None, kv_documents: Rows | None
) -> tuple[Rows, Rows]:
    """The checked boundaries of the queries and of the keys."""
    if documents is None:
        if kv_documents is not None:
            raise ValueError("kv_cu_seqlens was given without cu_seqlens. Pass both.")
        return ((0, length),), ((0, kv_length),)

    documents = as_documents(documents)
    check_end("cu_seqlens", documents, length)
    if kv_documents is None:
        if kv_length != length:
            raise ValueError(
                f"cu_seqlens splits {length} queries, but there are {kv_length} keys. "
                "Pass the keys' boundaries as kv_cu_seqlens."
            )
        return documents, documents

    check_end("kv_cu_seqlens", kv_documents, kv_length)
    if len(documents[0]) != len(kv_documents[0]):
        raise ValueError(
            f"cu_seqlens has {len(documents[0]) - 1} documents and kv_cu_seqlens has "
            f"{len(kv_documents[0]) - 1}. Give both the same number; a document may be empty."
        )
    return documents, as_documents(kv_documents)


def band(intervals: Tensor, key_positions: Tensor) -> Band:
    """Whole-sequence `intervals` as indices into the keys at rising `key_positions`."""
    runs = consecutive_runs(key_positions, _FEW_RUNS)
    if runs:
        return band_of_runs(intervals, runs)
    return Band(torch.searchsorted(key_positions, intervals, out_int32=True), len(key_positions))


def band_of_runs(intervals: Tensor, runs: Sequence[range]) -> Band:
    """`band`, for keys that are one or more ascending `runs` of positions."""
    if len(runs) > _FEW_RUNS:
        positions = torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])
        return Band(torch.searchsorted(positions, intervals.long(), out_int32=True), len(positions))
    first, *others = runs
    ranges = intervals.clamp(first.start, first.stop).sub_(first.start)
    for run in others:
        ranges += intervals.clamp(run.start, run.stop).sub_(run.start)
    return Band(ranges.int(), sum(map(len, runs)))


def consecutive_runs(positions: Tensor, most: int) -> list[range] | None:
    """Rising `positions`, cut where they jump, or `None` if that makes over `most` runs."""
    if not len(positions):
        return []
    jumps = (positions.diff() != 1).nonzero()[:, 0]
    if len(jumps) >= most:
        return None
    starts = [int(positions[0]), *positions[jumps + 1].tolist()]
    lasts = [*positions[jumps].tolist(), int(positions[-1])]
    return [range(start, last + 1) for start, last in zip(starts, lasts, strict=True)]
