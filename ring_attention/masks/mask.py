"""A mask over a whole sequence, and the band that it makes between two shards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Rows, as_documents, check_end
from ring_kernels.band import Band

_FEW_RUNS = 6  # Up to so many runs of keys, a clamp for each is faster than one search.


class Mask(NamedTuple):
    """A mask over a whole sequence. Without packing, the sequence is one document."""

    documents: Rows
    kv_documents: Rows
    left: int | None
    right: int | None

    def intervals(self, positions: Tensor) -> Tensor:
        """The first key, and one past the last, of the queries at `positions`: `(rows, 2, n)`.

        Both only grow with the position, which is what makes every mask a band.
        """
        rows = max(len(self.documents), len(self.kv_documents))
        positions = positions.expand(rows, -1).contiguous()
        bounds = kv_bounds = _table(self.documents, positions)
        if self.documents != self.kv_documents:
            kv_bounds = _table(self.kv_documents, positions)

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


def _table(documents: Rows, positions: Tensor) -> Tensor:
    table = as_documents(documents).tensor.to(positions)
    return table if len(documents) == len(positions) else table.repeat(len(positions), 1)


def make_mask(
    length: int,
    kv_length: int,
    causal: bool,
    window: tuple[int | None, int | None],
    documents: Rows | None,
    kv_documents: Rows | None,
) -> Mask:
    """The mask that `attention()`'s options describe, for whole-sequence lengths."""
    reach = length + kv_length  # Any larger bound means the same, and might overflow.
    left, right = (None if side is None else max(-reach, min(side, reach)) for side in window)
    if causal:
        right = 0 if right is None else min(right, 0)
    if documents is None:
        if kv_documents is not None:
            raise ValueError("kv_cu_seqlens was given without cu_seqlens. Pass both.")
        return Mask(((0, length),), ((0, kv_length),), left, right)

    documents = as_documents(documents)
    check_end("cu_seqlens", documents, length)
    if kv_documents is None:
        if kv_length != length:
            raise ValueError(
                f"cu_seqlens splits {length} queries, but there are {kv_length} keys. "
                "Pass the keys' boundaries as kv_cu_seqlens."
            )
        return Mask(documents, documents, left, right)

    check_end("kv_cu_seqlens", kv_documents, kv_length)
    if len(documents[0]) != len(kv_documents[0]):
        raise ValueError(
            f"cu_seqlens has {len(documents[0]) - 1} documents and kv_cu_seqlens has "
            f"{len(kv_documents[0]) - 1}. Give both the same number; a document may be empty."
        )
    return Mask(documents, as_documents(kv_documents), left, right)


def band(intervals: Tensor, key_positions: Tensor) -> Band:
    """Whole-sequence `intervals` as indices into the keys at rising `key_positions`."""
    runs = consecutive_runs(key_positions, _FEW_RUNS)
    if runs:
        return band_of_runs(intervals, runs)
    return Band(torch.searchsorted(key_positions, intervals, out_int32=True), len(key_positions))


def band_of_runs(intervals: Tensor, runs: Sequence[range]) -> Band:
    """`band`, for keys that are one or more ascending `runs` of positions."""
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
