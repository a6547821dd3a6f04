"""Trees of segments, such as a prompt and its completions: one band for each depth."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.algebra import check_band_count
from ring_attention.masks.boundaries import Numbers
from ring_attention.masks.mask import WindowMask
from ring_attention.masks.rules import Listed
from ring_attention.masks.table import BandTable, tabulate


class _Segment(NamedTuple):
    start: int
    stop: int
    depth: int
    offset: int  # From a token's position to its place on the path from its root.


class Tree(Listed):
    """One forest for each batch row. Each has the same number of tokens."""

    name = "tree"
    hides_future = True

    def __init__(self, lengths: Sequence[list[int]], parents: Sequence[list[int]]) -> None:
        forests = [_segments(*row) for row in zip(lengths, parents, strict=True)]
        totals = sorted({sum(row) for row in lengths})
        if len(totals) > 1:
            raise ValueError(
                f"The rows of lengths add up to {totals}. Pad each to the same number of tokens; "
                "padding can be a root of its own."
            )
        self._depths = 1 + max((x.depth for forest in forests for x in forest), default=0)
        check_band_count(self._depths)
        padding, width = _Segment(totals[0], totals[0], 0, 0), max(map(len, forests)) + 1
        rows = [forest + [padding] * (width - len(forest)) for forest in forests]
        self._segments = Numbers.of(torch.tensor(rows, device="cpu").permute(2, 0, 1))
        super().__init__(len(rows), totals[0], self._segments)

    @property
    def has_branches(self) -> bool:
        """Whether some path skips tokens, so that a distance along it is not the sequence's."""
        return self._depths > 1

    def table(self, keywords: WindowMask) -> BandTable:
        starts, stops, depths, _ = self._segments.tensor
        depth = torch.arange(self._depths, device="cpu")[:, None, None]
        # A segment's ancestor at some depth is the last segment there that began before it.
        first, stop = (torch.where(depths == depth, x, 0).cummax(2).values for x in (starts, stops))
        first = torch.where(depth <= depths, first, stop)

        def intervals(positions: Tensor) -> Tensor:
            segment = self._segment_at(positions).expand(self._depths, -1, -1)
            ends = stop.gather(2, segment).minimum(positions + 1)
            return torch.stack([first.gather(2, segment), ends], dim=2)

        return tabulate(self.length, starts, intervals)

    def position_ids(self, positions: Tensor) -> Tensor:
        """The places on their paths of the tokens at `positions`: `(rows, n)`."""
        *_, offsets = self._segments.tensor
        positions = positions.expand(len(offsets), -1).contiguous()
        return positions + offsets.gather(1, self._segment_at(positions))

    def _segment_at(self, positions: Tensor) -> Tensor:
        return torch.searchsorted(self._segments.tensor[0], positions, right=True) - 1


def _segments(lengths: list[int], parents: list[int]) -> list[_Segment]:
    """One row's segments, without the empty ones, and with an only child as part of its parent."""
    parents = _without_empty(lengths, parents)
    children = [0] * (len(lengths) + 1)  # The last counts the roots.
    for length, parent in zip(lengths, parents, strict=True):
        children[parent] += length > 0
    segments: list[_Segment] = []
    found = {-1: _Segment(0, 0, -1, 0)}
    for index, stop in enumerate(accumulate(lengths)):
        if not lengths[index]:
            continue
        start, above = stop - lengths[index], found[parents[index]]
        if parents[index] >= 0 and children[parents[index]] == 1:
            segments[-1] = above._replace(stop=stop)
        else:
            offset = above.stop + above.offset - start
            segments.append(_Segment(start, stop, above.depth + 1, offset))
        found[index] = segments[-1]
    return segments


def _without_empty(lengths: list[int], parents: list[int]) -> list[int]:
    """Check a row, and give each segment's nearest ancestor that has tokens, or -1."""
    if len(lengths) != len(parents):
        raise ValueError(
            f"There are {len(lengths)} lengths and {len(parents)} parents. "
            "Pass one of each for every segment."
        )
    path: list[int] = []
    nearest: list[int] = []
    for index, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        if length < 0:
            raise ValueError(f"Segment {index} has length {length}. Pass 0 or more.")
        while path and path[-1] != parent:
            path.pop()
        if not path and parent != -1:
            raise ValueError(
                f"Segment {index} has parent {parent}. List the segments in depth-first order, "
                "where a parent is the segment before, an ancestor of that, or -1 for a root."
            )
        path.append(index)
        nearest.append(parent if parent == -1 or lengths[parent] else nearest[parent])
    return nearest
