"""The ring strategy's plan: at each step, one rank's block of keys, and its messages.

Rank `r` is `hop` hops after rank `r - hop`. Step 0 is a rank's own keys, and step `hop` has those
of the rank so far behind. A ring of a thousand ranks has a thousand steps, but under a causal mask
only a few different bands. So equal bands are shared, and most are built on first use.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from ring_attention.masks.mask import band, band_of_runs
from ring_attention.masks.table import BandTable
from ring_attention.masks.viewpoint import Viewpoint
from ring_attention.planning.demand import Demand
from ring_attention.planning.plan import Message, OwnedKeys, Part, Plan
from ring_attention.planning.shards import RunShards, Shards, StripedShards, join_runs
from ring_kernels.band import Band, visible_pairs


class Step(NamedTuple):
    """One block of keys, as it stands on this rank. A block may be empty.

    The backward pass runs steps 1 to n - 1 and then step 0. So the exchange beside step `s` holds
    `kv_out`, `kv_in` and `grad_in` of step `s + 1`, and `grad_out` and `grad_home` of step `s - 1`.
    """

    held: OwnedKeys
    parts: Sequence[Part] = ()
    kv_out: Message | None = None  # It is cut from the previous step's block.
    kv_in: Message | None = None
    grad_in: Message | None = None  # The running dK and dV of the block, to be added to.
    grad_out: Message | None = None
    grad_home: Message | None = None  # dK and dV of own keys, to be added up.

    @property
    def keys(self) -> int:
        return len(self.held.span)

    @property
    def cuts(self) -> Sequence[OwnedKeys]:
        return [self.held]


def plan_ring(demand: Demand, shard: int, peers: Sequence[int]) -> Plan[Step]:
    """The plan of `shard`, where rank `peers[s]` of the group holds shard `s`."""
    own = Step(OwnedKeys(shard, range(demand.keys.counts[shard])))
    steps = [own, *_later_steps(demand, shard, peers)]
    read = {0: own.held} if own.keys else {}
    for index, step in enumerate(steps[1:], 1):
        if step.keys and (spans := demand.spans(step.held.owner, shard)):
            read[index] = OwnedKeys(step.held.owner, range(spans[0].start, spans[-1].stop))

    mask, keys = demand.mask, demand.keys
    intervals = mask.intervals(demand.queries[shard])
    by_band = [(intervals, read)]
    if isinstance(mask, BandTable) and mask.band_count > 1:
        # Each band gets only its own keys, so that its backward launch writes no other key's sums.
        needs = (join_runs(chain(*seen)) for seen in mask.keys_seen(demand.queries.cover(shard)))
        by_band = [
            (rows, {i: x for i, cut in read.items() if (x := _trim(cut, need, keys)).span})
            for rows, need in zip(intervals.split(mask.rows), needs, strict=True)
        ]
    parts: list[list[Part]] = [[] for _ in steps]
    for rows, cuts in by_band:
        found = _bands(Viewpoint(rows), keys, list(cuts.values()))
        for (index, cut), (seen, pairs) in zip(cuts.items(), found, strict=True):
            if pairs:
                parts[index].append(
                    Part(seen, cut.span.start - steps[index].held.span.start, pairs)
                )
    steps = [step._replace(parts=own) for step, own in zip(steps, parts, strict=True)]
    return Plan(steps, band_bytes=8 * mask.rows * intervals.shape[2])


def _later_steps(demand: Demand, rank: int, peers: Sequence[int]) -> Iterator[Step]:
    """Blocks go to the next rank, and their gradients to the rank after that.

    Gradients leave a step after they were made. By skipping a rank, they arrive before the launch
    that adds to them. So the odd and the even hops each have a chain of running sums, which goes
    home where its block shrinks or ends.
    """
    size = demand.size

    def padded(blocks: list[range]) -> list[range]:
        return [*blocks, range(0), range(0)]  # For the hops past the last, and for hop -1.

    def message(distance: int, block: range, origin: int) -> Message | None:
        span = range(block.start - origin, block.stop - origin)
        return Message(peers[(rank + distance) % size], span) if block else None

    if not demand.hops:
        return
    two_behind, here, next_rank, two_ahead = (
        padded(demand.blocks_held((rank + distance) % size)) for distance in (-2, 0, 1, 2)
    )
    lent = padded(demand.blocks_lent(rank))
    for hop in range(1, max(demand.hops) + 1):
        block = here[hop]
        continued, passed_on = two_behind[hop - 2] == block, two_ahead[hop + 2] == block
        yield Step(
            held=OwnedKeys((rank - hop) % size, block),
            kv_out=message(1, next_rank[hop], here[hop - 1].start),
            kv_in=message(-1, block, block.start),
            grad_in=message(-2, block, block.start) if continued else None,
            grad_out=message(2 if passed_on else -hop, block, block.start),
            grad_home=None if lent[hop + 2] == lent[hop] else message(hop, lent[hop], 0),
        )


def _trim(cut: OwnedKeys, needs: Sequence[range], keys: Shards) -> OwnedKeys:
    """`cut` from its first key that lies in `needs` to its last. There may be none."""
    owner, span = cut
    bounds = ((keys.before(owner, need.start), keys.before(owner, need.stop)) for need in needs)
    kept = [x for low, high in bounds if (x := range(max(low, span.start), min(high, span.stop)))]
    return OwnedKeys(owner, range(kept[0].start, kept[-1].stop) if kept else range(0))


def _bands(
    view: Viewpoint, keys: Shards, cuts: Sequence[OwnedKeys]
) -> Iterator[tuple[Band, float]]:
    """The band of each of `cuts` for the queries of `view`, and its visible pairs in a row."""
    if isinstance(keys, RunShards):
        return _bands_of_runs(view, [keys.cut(*cut) for cut in cuts])
    return _interleaved_bands(view.intervals, keys, cuts)


class _DeferredBand(Band):
    """The band of some runs of keys, which is built when a launch first needs it."""

    def __init__(self, intervals: Tensor, runs: Sequence[range]) -> None:
        super().__init__(intervals, sum(map(len, runs)))
        del self.ranges  # That uncovers the property below.
        self._intervals, self._runs = intervals, runs

    @cached_property
    def ranges(self) -> Tensor:  # type: ignore[override]
        return band_of_runs(self._intervals, self._runs).ranges


def _bands_of_runs(
    view: Viewpoint, blocks: Sequence[Sequence[range]]
) -> Iterator[tuple[Band, float]]:
    at = view.probe(key for runs in blocks for run in runs for key in (run[0], run[-1], run.stop))

    def name(run: range) -> Hashable:
        """A run whose keys are all of one level is known by that level and its length."""
        level = at[run[0]].level
        return (level, len(run)) if level == at[run[-1]].level else run

    bands: dict[Hashable, Band] = {}
    for runs in blocks:
        seen = bands.setdefault(tuple(map(name, runs)), _DeferredBand(view.intervals, runs))
        pairs = sum(at[run.stop].pairs_before - at[run.start].pairs_before for run in runs)
        yield seen, pairs / len(view.intervals)


def _interleaved_bands(
    intervals: Tensor, keys: Shards, cuts: Sequence[OwnedKeys]
) -> Iterator[tuple[Band, float]]:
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
