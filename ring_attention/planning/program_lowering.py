"""From a rank's plan to the programs of its two passes: the one ring loop of each direction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ring_attention.planning.band_split import equal_runs, first_keys, parts_within
from ring_attention.planning.fabric import Fabric, Transfer
from ring_attention.planning.hardware import TRANSFER_MARGIN
from ring_attention.planning.program import (
    FEWEST_SUMMED,
    Add,
    Finish,
    Launch,
    Parcel,
    Program,
    Region,
    Sum,
    Zero,
)
from ring_attention.planning.program_builder import Builder, Target, cut_keys, parcels
from ring_attention.planning.steps import Message, Part, Plan, Step
from ring_kernels.band import visible_pairs


class Programs:
    """The programs of a plan's two passes. Inference never pays for lowering the backward one."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self._target = plan, target
        self.forward = lower_forward(plan, target)

    @cached_property
    def backward(self) -> Program:
        return lower_backward(self.plan, self._target)


def lower_forward(plan: Plan, target: Target) -> Program:
    """Each step runs while the block of the next one arrives."""
    if plan.in_waves and target.fabric is not None:  # NCCL has no such pass, whose bits to match.
        target = target._replace(fabric=target.fabric._replace(replaces=None))
    builder, block = Builder(plan.steps, target, "forward"), None
    for index, step in enumerate(plan.steps):
        builder.begin_turn(index)
        coming = builder.fetch(index + 1, block)
        builder.release_after_exchange(block)
        builder.overlap([Launch(_keys(block, part), part.band) for part in step.parts])
        block = coming
    return builder.finish()


def lower_backward(plan: Plan, target: Target) -> Program:
    """Each step runs while the next block arrives and the previous block's gradients leave.

    Own keys need no transfer, so some run first, to hide the first block's arrival, and the others
    last, to hide the return of the last gradients. Peer memory starts that return sooner where a
    pass has only one block. What comes home from waves is added only at the end, which takes less
    traffic than adding it wave by wave.
    """
    steps, builder = plan.steps, Builder(plan.steps, target, "backward")
    own = _OwnGradients(builder, *_split_own_keys(steps, target))
    block = sums = previous_sums = cleared = None
    in_batches, clearing = _returns_in_batches(steps, target), []
    coming_home = [message for step in steps for message in step.grad_home]
    # Among several peers, launches have few queries for each key, or few keys. A kernel then cuts
    # its works and must add, so clearing all their sums at once is the cheaper way.
    if (in_batches or plan.in_waves) and len(coming_home) > 1:
        clearing.append(Zero(own.share_one_slot()))
    if in_batches and len(steps[1].grad_out) > 1:
        clearing.append(Zero(builder.slots.take(steps[1].keys, target.rows.gradients)))
        cleared = clearing[-1].target
    if plan.in_waves:
        own.make_room(coming_home)
    for index in range(len(steps) + 1):
        builder.begin_turn(index % len(steps))
        coming = builder.fetch(index + 1, block)
        coming_sums = _fetch_sums(builder, steps, index + 1)
        builder.release_after_exchange(block)

        if in_batches and index == 1:
            own.expect(steps[index].grad_home)
            _return_in_batches(builder, steps[index], block, cleared)
            block = None
            continue
        if index >= 2 and not in_batches:
            own.expect(steps[index - 1].grad_home)
        if previous_sums is not None:
            builder.sends += parcels(previous_sums, steps[index - 1].grad_out)
            builder.release_after_exchange(previous_sums)

        launches = []
        if index == 0 or index == len(steps):
            launches = own.launches(own.late if index else own.early)
        elif block is not None:
            launches, sums = _remote_launches(builder, steps[index], block, sums)
        builder.overlap(launches, () if index else clearing)
        if index == len(steps) or not plan.in_waves:
            own.add_arrivals()
        block, sums, previous_sums = coming, coming_sums, sums
    own.finish()
    return builder.finish()


def _keys(block: Region | None, part: Part) -> Region | range:
    return part.span if block is None else block.cut(part.span)


def _fetch_sums(builder: Builder, steps: Sequence[Step], index: int) -> Region | None:
    """Queue the arrival of the gradients that earlier ranks found for the block of step `index`."""
    message = steps[index].grad_in if index < len(steps) else None
    if message is None:
        return None
    sums = builder.slots.take(message.keys, builder.target.rows.gradients)
    builder.receives.append(Parcel(message.peer, sums))
    return sums


def _remote_launches(
    builder: Builder, step: Step, block: Region, sums: Region | None
) -> tuple[list[Launch], Region]:
    """The backward launches on `block`, and its gradients: `sums` if any came, or else new ones."""
    fresh = sums is None
    if sums is None:
        sums = builder.slots.take(step.keys, builder.target.rows.gradients)
    return _summing(builder, step.parts, block, sums, fresh), sums


def _returns_in_batches(steps: Sequence[Step], target: Target) -> bool:
    return target.fabric is not None and target.fabric.returns_in_batches(len(steps))


def _return_in_batches(
    builder: Builder, step: Step, block: Region | None, cleared: Region | None
) -> None:
    """Launch on one run of `block` after another, and send each run's gradients beside the next.

    The receives are posted first, so that peers can do the same. The last run's sends stay queued.
    The gradients are added to `cleared`, if that is given.
    """
    if block is None:
        return
    target = builder.target
    sums = cleared or builder.slots.take(step.keys, target.rows.gradients)
    builder.release_after_exchange(sums)
    count = target.hardware.batches(_seconds(target, step.grad_out, [], target.rows.gradients))
    for keys in equal_runs(step.keys, count):
        if builder.sends or builder.receives:
            builder.post_batch()
        parts = parts_within(step.parts, keys)
        builder.emit(*_summing(builder, parts, block.cut(keys), sums.cut(keys), fresh=not cleared))
        for peer, (span,) in step.grad_out:
            if done := _overlap(span, keys):
                builder.sends.append(Parcel(peer, sums.cut(done)))


def _summing(
    builder: Builder, parts: Sequence[Part], keys: Region | range, sums: Region, fresh: bool
) -> list[Launch]:
    """The launches that put the gradients of `parts` in `sums`, which if `fresh` hold nothing.

    Fresh sums are written by parts that do not overlap, and cleared elsewhere. The others then add.
    """
    writers = _disjoint(parts) if fresh else []
    if fresh:
        builder.emit(*(Zero(sums.cut(gap)) for gap in _gaps(writers, sums.rows)))
    adders = [part for part in parts if part not in writers]
    return [
        Launch(cut_keys(keys, part.span), part.band, sums=sums.cut(part.span), add=add)
        for some, add in ((writers, False), (adders, True))
        for part in some
    ]


def _disjoint(parts: Sequence[Part]) -> list[Part]:
    """Those of `parts` that overlap no wider one that is chosen, in ascending order."""
    if len(parts) < 2:
        return list(parts)
    chosen: list[Part] = []
    for part in sorted(parts, key=lambda part: -part.band.keys):
        if not any(_overlap(part.span, other.span) for other in chosen):
            chosen.append(part)
    return sorted(chosen, key=lambda part: part.start)


def _gaps(parts: Sequence[Part], keys: int) -> Iterator[range]:
    """The runs of a block of `keys` that none of the disjoint and ascending `parts` covers."""
    start = 0
    for span in (*(part.span for part in parts), range(keys, keys)):
        if start < span.start:
            yield range(start, span.start)
        start = span.stop


@dataclass
class _OwnKeys:
    """A run of this rank's keys, and the fp32 sums of their gradients once there are any."""

    keys: range
    parts: Sequence[Part]  # This rank's launches on them, counted from the first.
    summed: bool  # Whether some key gets gradients from other ranks, or from two launches.
    sums: Region | None = None


def _split_own_keys(steps: Sequence[Step], target: Target) -> tuple[_OwnKeys, _OwnKeys]:
    """The own keys that run first and last, with work in proportion to the transfers they hide."""
    own, cut = steps[0], 0
    returned = [span for step in steps for message in step.grad_home for span in message.spans]
    if own.parts and len(steps) > 1:
        first = _seconds(target, steps[1].kv_out, steps[1].kv_in, target.rows.keys)
        last = _seconds(target, steps[-1].grad_out, steps[-1].grad_home, target.rows.gradients)
        if _returns_in_batches(steps, target):
            last *= target.hardware.share_left(last)
        if first:
            cut = first_keys(own.parts, own.keys, first / (first + last)) if last else own.keys
        # Keys that no peer reads need no fp32 sums if they all run first, as under a window.
        one_run = _returns_in_batches(steps, target) and len(returned) == 1
        if one_run and cut < returned[0].start and _outlasts(own.parts, returned[0], last, target):
            cut = returned[0].start

    def own_keys(keys: range) -> _OwnKeys:
        parts = parts_within(own.parts, keys)
        shared = any(_overlap(keys, span) for span in returned)
        return _OwnKeys(keys, parts, summed=shared or len(_disjoint(parts)) < len(parts))

    return own_keys(range(cut)), own_keys(range(cut, own.keys))


def _outlasts(parts: Sequence[Part], keys: range, transfer: float, target: Target) -> bool:
    """Whether the backward work of `parts` on `keys` safely hides a `transfer` of seconds."""
    pairs = sum(part.band.memo(visible_pairs) for part in parts_within(parts, keys))
    seconds = pairs * target.hardware.pair_seconds(target.pair_flops, "backward")
    return seconds > TRANSFER_MARGIN * transfer


def _seconds(
    target: Target, sends: Sequence[Message], receives: Sequence[Message], row_bytes: int
) -> float:
    transfers = [Transfer(target.rank, x.peer, x.keys * row_bytes) for x in sends]
    transfers += [Transfer(x.peer, target.rank, x.keys * row_bytes) for x in receives]
    return (target.fabric or Fabric(target.size)).seconds(transfers, target.rank)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)


class _Arrival(NamedTuple):
    """Messages of gradients that come home for the same `spans` of own keys, end to end."""

    spans: tuple[range, ...]
    messages: int
    region: Region


class _OwnGradients:
    """Sums the gradients of own keys from this rank's launches and from those that come home."""

    def __init__(self, builder: Builder, early: _OwnKeys, late: _OwnKeys) -> None:
        self._builder, self.early, self.late = builder, early, late
        self._landing: Region | None = None  # One slot for all that is added at one time.
        self._places: dict[int, Region] = {}  # Each peer's message in that slot.
        self._arrivals: list[_Arrival] = []
        self._runs = [early, late]  # Each is added to, and finished, by itself.

    def share_one_slot(self) -> Region:
        """Sum all own keys' gradients in one slot, which the caller must clear."""
        sums = self._take(self.late.keys.stop)
        for own in self._runs:
            own.summed, own.sums = True, sums.cut(own.keys)
        self._runs = [_OwnKeys(range(sums.rows), [], True, sums)]
        return sums

    def launches(self, own: _OwnKeys) -> list[Launch]:
        if not (own.summed and own.parts):
            return [Launch(cut_keys(own.keys, part.span), part.band) for part in own.parts]
        fresh = own.sums is None
        if own.sums is None:
            own.sums = self._take(len(own.keys))
        return _summing(self._builder, own.parts, own.keys, own.sums, fresh)

    def expect(self, messages: Sequence[Message]) -> None:
        """Queue the arrival of `messages`."""
        if self._landing is None:
            self.make_room(messages)
        self._builder.receives += [Parcel(x.peer, self._places.pop(x.peer)) for x in messages]

    def make_room(self, messages: Sequence[Message]) -> None:
        """Lay out all the `messages` that `add_arrivals` will next add, each from its own peer."""
        if not messages:
            return
        self._landing, row = self._take(sum(x.keys for x in messages)), 0
        alike: dict[tuple[range, ...], list[Message]] = {}
        for message in messages:
            alike.setdefault(message.spans, []).append(message)
        for spans, same in alike.items():
            for group in [same] if len(same) >= FEWEST_SUMMED else [[x] for x in same]:
                first = row
                for message in group:
                    self._places[message.peer] = self._landing.cut(range(row, row + message.keys))
                    row += message.keys
                region = self._landing.cut(range(first, row))
                self._arrivals.append(_Arrival(spans, len(group), region))

    def add_arrivals(self) -> None:
        """Add what has come home, once all of its exchanges have ended."""
        slots, adopted = self._builder.slots, False
        for spans, messages, region in self._arrivals:
            if messages == 1:
                adopted |= self._add(spans, region, len(self._arrivals) == len(spans) == 1)
                continue
            total = self._take(region.rows // messages)
            self._builder.emit(Sum(region, total))
            self._add(spans, total, may_adopt=False)
            slots.release(total)
        if not adopted:
            slots.release(self._landing)
        self._landing, self._arrivals = None, []

    def _add(self, spans: Sequence[range], message: Region, may_adopt: bool) -> bool:
        """Add one `message`. Returns whether later gradients are to be added where it lies."""
        adopted, row = False, 0
        for span in spans:
            for own in self._runs:
                if not (keys := _overlap(own.keys, span)):
                    continue
                source = message.cut(_shifted(keys, span.start - row))
                if own.sums is None and keys == own.keys and may_adopt:
                    own.sums, adopted = source, True
                    continue
                if own.sums is None:
                    own.sums = self._take(len(own.keys))
                    self._builder.emit(Zero(own.sums))
                self._builder.emit(Add(source, own.sums.cut(_shifted(keys, own.keys.start))))
            row += len(span)
        return adopted

    def finish(self) -> None:
        """Round the sums. Keys that only one launch sees went straight to the result."""
        for own in self._runs:
            if own.summed:
                self._builder.emit(Finish(own.keys, own.sums))
            else:
                unseen = _gaps(_disjoint(own.parts), len(own.keys))
                self._builder.emit(*(Finish(own.keys[x.start : x.stop], None) for x in unseen))

    def _take(self, keys: int) -> Region:
        return self._builder.slots.take(keys, self._builder.target.rows.gradients)
