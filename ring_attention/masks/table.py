"""The bands of a mask over a whole sequence, in far fewer numbers than there are queries.

Along a *piece* of consecutive queries, each bound of each band either stands still or moves on by
one key a query. Its *code* is twice its value at the piece's first query, plus that slope. So a
causal mask is one piece, and a tree has one for each segment.

Batch rows lie end to end, as if they were documents of one sequence whose keys are `ROW_KEYS`
apart. Nothing but `intervals` need know of them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

ROW_KEYS = 2**32  # More than any sequence has.
_GAPS_KEPT = 4  # At each end of the keys that a run of queries sees. Those between are its own.


@dataclass(frozen=True, eq=False)
class BandTable:
    """Disjoint bands over `rows` batch rows of `length` queries, where `length` is not 0."""

    rows: int
    length: int
    edges: Tensor  # The first query of each piece, and then `rows * length`.
    codes: Tensor  # `(bands, 2, pieces)`: the starts and the ends. One query's slope is 0.

    @property
    def band_count(self) -> int:
        return len(self.codes)

    def intervals(self, positions: Tensor) -> Tensor:
        """As `WindowMask.intervals`, for one band after another: `(bands * rows, 2, n)`."""
        row = _count(self.rows)[:, None]
        bounds = self.codes_at(positions + row * self.length) >> 1
        # A row's first queries may have their empty intervals in the row before.
        return (bounds - row * ROW_KEYS).clamp_(min=0).transpose(1, 2).flatten(0, 1).contiguous()

    def codes_at(self, queries: Tensor) -> Tensor:
        """The codes of pieces that would begin at `queries`: `(bands, 2, *queries.shape)`."""
        piece = torch.searchsorted(self.edges, queries, right=True) - 1
        codes = self.codes[:, :, piece]
        return codes + (codes & 1) * (2 * (queries - self.edges[piece]))

    def cut_at(self, queries: Tensor) -> "BandTable":
        """The same bands, with a new piece at each of `queries`."""
        edges = torch.cat([self.edges, queries]).unique()
        return _with_pieces(self.rows, self.length, edges, self.codes_at(edges[:-1]))

    def repeated(self, rows: int) -> "BandTable":
        """This table for `rows` batch rows, if it has one."""
        if rows == self.rows:
            return self
        row = _count(rows)[:, None]
        edges = torch.cat([self.edges[:1], (self.edges[1:] + row * self.length).flatten()])
        codes = self.codes[:, :, None] + row * (2 * ROW_KEYS)
        return BandTable(rows, self.length, edges, codes.flatten(2))

    def last_bounds(self, codes: Tensor) -> Tensor:
        """What `codes` for these pieces come to at each piece's last query."""
        return (codes >> 1) + (codes & 1) * (self.edges.diff() - 1)

    def pairs_before(self, positions: Tensor) -> Tensor:
        """The visible pairs of the queries before each of `positions`, in all bands and rows."""
        width, growth = (x.diff(dim=1).sum((0, 1)) for x in (self.codes >> 1, self.codes & 1))

        def pairs(piece: Tensor | slice, queries: Tensor) -> Tensor:
            return width[piece] * queries + growth[piece] * (queries * (queries - 1) // 2)

        whole = pairs(slice(None), self.edges.diff())
        queries = torch.cat([positions.new_zeros(1), positions])
        queries = queries + _count(self.rows)[:, None] * self.length
        piece = torch.searchsorted(self.edges[:-1], queries, right=True) - 1
        before = (whole.cumsum(0) - whole)[piece] + pairs(piece, queries - self.edges[piece])
        return (before[:, 1:] - before[:, :1]).sum(0)

    def keys_seen(self, runs: Sequence[range]) -> list[list[list[range]]]:
        """For each band and each of `runs` of queries, runs of keys with all that they see."""
        ends = self.edges.new_tensor([position for run in runs for position in (run[0], run[-1])])
        bounds = self.intervals(ends).view(self.band_count, self.rows, 2, len(ends)).tolist()
        found = []
        for rows, (firsts, stops) in zip(bounds, self._islands, strict=True):
            seen: list[list[range]] = [[] for _ in runs]
            for row, (starts, ends_) in enumerate(rows):
                origin = row * ROW_KEYS
                for keys, start, stop in zip(seen, starts[0::2], ends_[1::2], strict=True):
                    inside = _within(firsts, stops, origin + start, origin + stop)
                    keys += [range(first - origin, last - origin) for first, last in inside]
            found.append(seen)
        return found

    @cached_property
    def _islands(self) -> list[tuple[list[int], list[int]]]:
        """For each band, the starts and the stops of the runs of keys that some query sees."""
        islands = []
        for codes in self.codes:
            used = codes[0] != codes[1]
            starts, stops = (codes[0] >> 1)[used], self.last_bounds(codes[1])[used]
            gaps = (starts[1:] > stops[:-1]).nonzero()[:, 0]
            starts, stops = (
                torch.cat([starts[:1], starts[gaps + 1]]),
                torch.cat([stops[gaps], stops[-1:]]),
            )
            islands.append((starts.tolist(), stops.tolist()))
        return islands


def _within(firsts: list[int], stops: list[int], start: int, stop: int) -> list[tuple[int, int]]:
    """The parts of some islands that lie from `start` to `stop`, joined in the middle if many."""
    inside = range(bisect_right(stops, start), bisect_left(firsts, stop))
    begin: Sequence[int] = inside
    end: Sequence[int] = inside
    if len(inside) > 2 * _GAPS_KEPT + 1:
        begin = [*inside[: _GAPS_KEPT + 1], *inside[-_GAPS_KEPT:]]
        end = [*inside[:_GAPS_KEPT], *inside[-_GAPS_KEPT - 1 :]]
    return [(max(firsts[a], start), min(stops[b], stop)) for a, b in zip(begin, end, strict=True)]


def tabulate(length: int, knots: Tensor, intervals: Callable[[Tensor], Tensor]) -> BandTable:
    """The table of bands that bend or jump only at `knots`, `(rows, any)`, which include 0.

    `intervals` maps positions `(rows, n)` to `(bands, rows, 2, n)`.
    """
    knots = knots.clamp(0, length - 1).sort().values
    here, following = intervals(knots), intervals((knots + 1).clamp(max=length - 1))
    row = _count(len(knots))[:, None]
    codes = 2 * (here + row[:, None] * ROW_KEYS) + (following - here == 1)
    edges = torch.cat([(knots + row * length).flatten(), knots.new_tensor([len(knots) * length])])
    distinct = edges.diff() > 0
    edges = torch.cat([edges[:-1][distinct], edges[-1:]])
    return _with_pieces(len(knots), length, edges, codes.transpose(1, 2).flatten(2)[:, :, distinct])


def tabulate_by_token(intervals: Tensor) -> BandTable:
    """The table of one band, `(rows, 2, n)`, in which each query is a piece. It overwrites that."""
    rows, _, length = intervals.shape
    codes = intervals.add_(_count(rows)[:, None, None] * ROW_KEYS).mul_(2)
    return BandTable(
        rows, length, _count(rows * length + 1), codes.transpose(0, 1).flatten(1)[None]
    )


def _with_pieces(rows: int, length: int, edges: Tensor, codes: Tensor) -> BandTable:
    return BandTable(rows, length, edges, codes - (codes & 1) * (edges.diff() == 1))


def _count(stop: int) -> Tensor:
    return torch.arange(stop, device="cpu")
