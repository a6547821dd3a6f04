"""A mask over a whole sequence, and the band that it makes between two shards."""

from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Documents, check_end
from ring_kernels.band import Band

_FEW_RUNS = 6  # Up to so many runs of keys, a clamp for each is faster than one search.
_STRIDE = 64  # Between the positions that are looked at first for a jump.


class Mask(NamedTuple):
    """A mask over a whole sequence. Without packing, the sequence is one document."""

    documents: Documents
    kv_documents: Documents
    left: int | None
    right: int | None

    def intervals(self, positions: Tensor) -> Tensor:
        """The first key, and one past the last, of the queries at `positions`: `(rows, 2, n)`.

        Both only grow with the position, which is what makes every mask a band.
        """
        rows = max(len(self.documents), len(self.kv_documents))
        bounds = kv_bounds = positions.new_tensor(self.documents * (rows // len(self.documents)))
        if self.documents != self.kv_documents:
            kv_bounds = positions.new_tensor(self.kv_documents).expand(rows, -1)
        positions = positions.expand(rows, -1).contiguous()

        following = torch.searchsorted(bounds, positions, right=True)
        first, stop = kv_bounds.gather(1, following - 1), kv_bounds.gather(1, following)
        diagonal = positions
        if kv_bounds is not bounds:  # Documents align at their ends.
            diagonal = positions + stop - bounds.gather(1, following)
        start = first if self.left is None else (diagonal - self.left).clamp(first, stop)
        end = stop if self.right is None else (diagonal + (self.right + 1)).clamp(start, stop)
        return torch.stack([start, end], dim=1)


def make_mask(
    length: int,
    kv_length: int,
    causal: bool,
    window: tuple[int | None, int | None],
    documents: Documents | None,
    kv_documents: Documents | None,
) -> Mask:
    """The mask that `attention()`'s options describe, for whole-sequence lengths."""
    reach = length + kv_length  # Any larger bound means the same, and might overflow.
    left, right = (side and max(-reach, min(side, reach)) for side in window)
    if causal:
        right = 0 if right is None else min(right, 0)
    if documents is None:
        if kv_documents is not None:
            raise ValueError("kv_cu_seqlens was given without cu_seqlens. Pass both.")
        return Mask(((0, length),), ((0, kv_length),), left, right)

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
    return Mask(documents, kv_documents, left, right)


def band(intervals: Tensor, key_positions: Tensor) -> Band:
    """Whole-sequence `intervals` as indices into the keys at rising `key_positions`."""
    runs = consecutive_runs(key_positions, _FEW_RUNS)
    if not runs:
        ranges = torch.searchsorted(key_positions, intervals, out_int32=True)
        return Band(ranges, len(key_positions))
    ranges, *others = (intervals.clamp(run.start, run.stop) for run in runs)
    for other in others:
        ranges += other
    return Band(ranges.sub_(sum(run.start for run in runs)).int(), len(key_positions))


def consecutive_runs(positions: Tensor, most: int) -> list[range] | None:
    """Rising `positions`, cut where they jump, or `None` if that makes over `most` runs."""
    marks = positions[::_STRIDE].tolist()
    bounds, near = marks[:1], []
    for i, (mark, following) in enumerate(zip_longest(marks, marks[1:])):
        if following != mark + _STRIDE:  # A jump, or the end.
            near = positions[i * _STRIDE : (i + 1) * _STRIDE + 1].tolist()
            bounds += gaps(near)
            if len(bounds) > 2 * most:
                return None
    return list(map(range, bounds[::2], [*bounds[1::2], near[-1] + 1])) if near else []


def gaps(numbers: list[int]) -> list[int]:
    """The start and the stop of each gap in rising `numbers`, one after another."""
    return [bound for a, b in pairwise(numbers) if a + 1 < b for bound in (a + 1, b)]
