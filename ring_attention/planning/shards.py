"""Which tokens each rank holds, as values that are far smaller than the sequence."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import overload

import torch
from torch import Tensor

from ring_attention.masks.boundaries import int64_bytes
from ring_attention.masks.mask import consecutive_runs

_RUNS_A_RANK = 4  # Beyond this, a span for each run would cost more than it saves.


class Shards(Sequence[Tensor]):
    """Each rank's positions, ascending. `shards[rank]` builds them as a new int64 CPU tensor.

    Shards are immutable, compare by value and pickle.
    """

    counts: tuple[int, ...]  # The number of tokens of each rank.

    @abstractmethod
    def positions(self, rank: int, span: range) -> Tensor:
        """The positions at the indices `span` of `rank`'s shard."""

    @abstractmethod
    def position(self, rank: int, index: int) -> int:
        """The position at `index` of `rank`'s shard."""

    @abstractmethod
    def before(self, rank: int, position: int) -> int:
        """How many tokens of `rank` come before `position`."""

    @abstractmethod
    def joined(self, width: int) -> "Shards":
        """The shards of groups of `width` neighbouring ranks."""

    @property
    def interleaved(self) -> bool:
        """Whether ranks hold many short runs of consecutive tokens, and not a few long ones."""
        return not isinstance(self, RunShards)

    def runs_of(self, rank: int) -> Sequence[range]:
        """The runs of consecutive positions that `rank` holds."""
        return consecutive_runs(self[rank], self.counts[rank]) or []

    def cover(self, rank: int) -> Sequence[range]:
        """A few ascending runs of positions that include all of `rank`'s."""
        count = self.counts[rank]
        return [range(self.position(rank, 0), self.position(rank, count - 1) + 1)] if count else []

    def __len__(self) -> int:
        return len(self.counts)

    @overload
    def __getitem__(self, rank: int) -> Tensor: ...

    @overload
    def __getitem__(self, rank: slice) -> Sequence[Tensor]: ...

    def __getitem__(self, rank: int | slice) -> Tensor | Sequence[Tensor]:
        chosen = range(len(self.counts))[rank]
        if isinstance(chosen, range):
            return [self[r] for r in chosen]
        return self.positions(chosen, range(self.counts[chosen]))


@dataclass(frozen=True)
class RunShards(Shards):
    """Each rank holds a few runs of consecutive tokens."""

    runs: tuple[tuple[range, ...], ...]  # Of each rank: ascending, not empty and not touching.
    counts: tuple[int, ...]

    def cut(self, rank: int, span: range) -> list[range]:
        """The runs of positions at the indices `span` of `rank`'s shard."""
        found, start, stop = [], span.start, span.stop
        for run in self.runs[rank]:
            if stop > 0 and start < len(run):
                found.append(run[max(start, 0) : stop])
            start, stop = start - len(run), stop - len(run)
        return found

    def positions(self, rank: int, span: range) -> Tensor:
        return positions_in(self.cut(rank, span))

    def position(self, rank: int, index: int) -> int:
        for run in self.runs[rank]:
            if index < len(run):
                break
            index -= len(run)
        return run[index]

    def before(self, rank: int, position: int) -> int:
        count = 0
        for run in self.runs[rank]:
            if position < run.stop:
                return count + position - run.start if position > run.start else count
            count += len(run)
        return count

    def joined(self, width: int) -> "RunShards":
        return run_shards(chain(*self.runs[r : r + width]) for r in range(0, len(self), width))

    def runs_of(self, rank: int) -> Sequence[range]:
        return self.runs[rank]

    cover = runs_of


@dataclass(frozen=True)
class StripedShards(Shards):
    """The ranks take `width` tokens each in turn."""

    width: int
    counts: tuple[int, ...]

    @property
    def period(self) -> int:
        """The tokens of one turn of all ranks."""
        return self.width * len(self.counts)

    def positions(self, rank: int, span: range) -> Tensor:
        index = torch.arange(span.start, span.stop, device="cpu")
        return index // self.width * self.period + index % self.width + rank * self.width

    def position(self, rank: int, index: int) -> int:
        return index // self.width * self.period + index % self.width + rank * self.width

    def before(self, rank: int, position: int) -> int:
        turns, rest = divmod(position, self.period)
        return turns * self.width + min(max(rest - rank * self.width, 0), self.width)

    def joined(self, width: int) -> "StripedShards":
        groups = (self.counts[r : r + width] for r in range(0, len(self), width))
        return StripedShards(self.width * width, tuple(map(sum, groups)))


@dataclass(frozen=True)
class ListedShards(Shards):
    """Any other layout, token by token. Only a layout that was given as a tensor needs this."""

    listed: tuple[bytes, ...] = field(repr=False)  # Each rank's positions, as int64.
    counts: tuple[int, ...]

    def positions(self, rank: int, span: range) -> Tensor:
        data = bytearray(self._view(rank)[span.start : span.stop])
        return torch.frombuffer(data, dtype=torch.int64) if data else positions_in([])

    def position(self, rank: int, index: int) -> int:
        return self._view(rank)[index]

    def before(self, rank: int, position: int) -> int:
        return bisect_left(self._view(rank), position)

    def joined(self, width: int) -> Shards:
        groups = (self[r : r + width] for r in range(0, len(self), width))
        return shards_of([torch.cat(list(group)).sort().values for group in groups])

    def _view(self, rank: int) -> memoryview:
        return memoryview(self.listed[rank]).cast("q")


def run_shards(runs: Iterable[Iterable[range]]) -> RunShards:
    """The shards of ranks that hold these `runs`, which may be in any order, empty or touching."""
    held = tuple(tuple(join_runs(own)) for own in runs)
    return RunShards(held, tuple(sum(map(len, own)) for own in held))


def shards_of(positions: Sequence[Tensor]) -> Shards:
    """The shards of ranks that hold these ascending `positions`."""
    runs, allowed = [], _RUNS_A_RANK * len(positions)
    for held in positions:
        own = consecutive_runs(held, allowed)
        if own is None:
            return ListedShards(tuple(map(int64_bytes, positions)), tuple(map(len, positions)))
        runs.append(own)
        allowed -= len(own)
    return run_shards(runs)


def join_runs(runs: Iterable[range], gap: int = 0) -> list[range]:
    """`runs` in order, without the empty ones, and joined where at most `gap` lies between them."""
    joined: list[range] = []
    for start, stop in sorted([(run.start, run.stop) for run in runs if run]):
        if not joined or start > joined[-1].stop + gap:
            joined.append(range(start, stop))
        elif stop > joined[-1].stop:
            joined[-1] = range(joined[-1].start, stop)
    return joined


def positions_in(runs: Sequence[range]) -> Tensor:
    """The positions of `runs`, end to end."""
    pieces = [torch.arange(run.start, run.stop, device="cpu") for run in runs or [range(0)]]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
