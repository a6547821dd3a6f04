"""The bands of one rank's launches. Equal bands are shared, and most are built on first use.

A ring of a thousand ranks has a thousand steps, but under a causal mask only a few different bands.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from ring_attention.masks.mask import BoundMask, band, band_of_runs
from ring_attention.masks.table import BandTable
from ring_attention.masks.viewpoint import Viewpoint
from ring_attention.planning.shards import RunShards, Shards, StripedShards, join_runs
from ring_attention.planning.steps import OwnedKeys, Part
from ring_kernels.band import Band, visible_pairs


class Reading(NamedTuple):
    """The keys of one launch. Interleaved shards give just one cut."""

    cuts: Sequence[OwnedKeys]
    start: int  # Where they lie in their block.


class _DeferredBand(Band):
    """The band of some runs of keys, which is built when a launch first needs it."""

    def __init__(self, intervals: Tensor, runs: Sequence[range]) -> None:
        super().__init__(intervals, sum(map(len, runs)))
        del self.ranges  # That uncovers the property below.
        self._intervals, self._runs = intervals, runs

    @cached_property
    def ranges(self) -> Tensor:  # type: ignore[override]
        return band_of_runs(self._intervals, self._runs).ranges


def make_parts(
    mask: BoundMask,
    view: Viewpoint,
    queries: Sequence[range],
    keys: Shards,
    steps: Sequence[Sequence[Reading]],
) -> list[list[Part]]:
    """The launches of each of `steps`, for the queries of `view`, which lie in `queries`."""
    parts: list[list[Part]] = [[] for _ in steps]
    readings = [(index, reading) for index, step in enumerate(steps) for reading in step]
    by_band = [(view, readings)]
    if isinstance(mask, BandTable) and mask.band_count > 1:
        # Each band gets only its own keys, so that its backward launch writes no other key's sums.
        needs = (join_runs(chain(*seen)) for seen in mask.keys_seen(queries))
        by_band = [
            (Viewpoint(own), [(i, x) for i, whole in readings if (x := _trim(whole, need, keys))])
            for own, need in zip(view.intervals.long().split(mask.rows), needs, strict=True)
        ]
    for seen, listed in by_band:
        found = _parts_of_band(seen, keys, [reading for _, reading in listed])
        for (index, _), part in zip(listed, found, strict=True):
            parts[index] += [part] if part else []
    return parts


def _trim(reading: Reading, needs: Sequence[range], keys: Shards) -> Reading | None:
    """`reading` from the first key that lies in `needs` to the last, if there is any."""
    first, stop, passed = None, 0, 0
    for owner, span in reading.cuts:
        for need in needs:
            low, high = (keys.before(owner, x) - span.start for x in (need.start, need.stop))
            if (low := max(low, 0)) < (high := min(high, len(span))):
                first, stop = passed + low if first is None else first, passed + high
        passed += len(span)
    if first is None:
        return None
    cuts, passed = [], 0
    for owner, span in reading.cuts:
        if kept := span[max(first - passed, 0) : max(stop - passed, 0)]:
            cuts.append(OwnedKeys(owner, kept))
        passed += len(span)
    return Reading(cuts, reading.start + first)


def _parts_of_band(view: Viewpoint, keys: Shards, readings: Sequence[Reading]) -> list[Part | None]:
    """The part for each of `readings` by the queries of `view`, if they see any of its keys."""
    if isinstance(keys, RunShards):
        runs = [join_runs(run for cut in cuts for run in keys.cut(*cut)) for cuts, _ in readings]
        found = _bands_of_runs(view, runs)
    else:
        found = _interleaved_bands(view.intervals, keys, [cut for (cut,), _ in readings])
    return [
        Part(seen, reading.start, pairs) if pairs else None
        for reading, (seen, pairs) in zip(readings, found, strict=True)
    ]


def _bands_of_runs(
    view: Viewpoint, readings: Sequence[Sequence[range]]
) -> Iterator[tuple[Band, float]]:
    """The band of each of `readings`, and its visible pairs in a batch row."""
    at = view.probe(key for runs in readings for run in runs for key in (run[0], run[-1], run.stop))

    def name(run: range) -> Hashable:
        """A run whose keys are all of one level is known by that level and its length."""
        level = at[run[0]].level
        return (level, len(run)) if level == at[run[-1]].level else run

    bands: dict[Hashable, Band] = {}
    for runs in readings:
        seen = bands.setdefault(tuple(map(name, runs)), _DeferredBand(view.intervals, runs))
        pairs = sum(at[run.stop].pairs_before - at[run.start].pairs_before for run in runs)
        yield seen, pairs / len(view.intervals)


def _interleaved_bands(
    intervals: Tensor, keys: Shards, cuts: Sequence[OwnedKeys]
) -> Iterator[tuple[Band, float]]:
    """The band of each of `cuts`, and its visible pairs in a batch row."""
    names = _names_of_stripes(intervals, keys, cuts) if isinstance(keys, StripedShards) else cuts
    bands: dict[Hashable, tuple[Band, float]] = {}
    for name, cut in zip(names, cuts, strict=True):
        if name not in bands:
            seen = band(intervals, keys.positions(*cut).to(intervals.dtype))
            bands[name] = seen, visible_pairs(seen)
        yield bands[name]


def _names_of_stripes(
    intervals: Tensor, keys: StripedShards, cuts: Sequence[OwnedKeys]
) -> list[Hashable]:
    """Two owners' stripes look alike unless a bound of `intervals` falls between them."""
    phases = Viewpoint((intervals % keys.period).sort().values.long())
    stripes = [range(cut.owner * keys.width, (cut.owner + 1) * keys.width) for cut in cuts]
    at = phases.probe(key for stripe in stripes for key in (stripe[0], stripe[-1]))
    return [
        ("level", at[stripe[0]].level, cut.span)
        if at[stripe[0]].level == at[stripe[-1]].level
        else cut
        for cut, stripe in zip(cuts, stripes, strict=True)
    ]
