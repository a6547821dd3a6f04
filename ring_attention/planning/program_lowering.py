"""From a rank's plan to the programs of its two passes: the one ring loop of each direction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ring_attention.planning.band_split import split_keys
from ring_attention.planning.fabric import Fabric, Transfer
from ring_attention.planning.program import Add, Finish, Launch, Parcel, Program, Region, Zero
from ring_attention.planning.program_builder import Builder, Target, parcels
from ring_attention.planning.steps import Message, Part, Plan, Step
from ring_kernels.band import Band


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
    last, to hide the return of the last gradients.
    """
    steps, builder = plan.steps, Builder(plan.steps, target, "backward")
    own = _OwnGradients(builder, *_split_own_keys(steps, target))
    block = sums = previous_sums = None
    for index in range(len(steps) + 1):
        builder.begin_turn(index % len(steps))
        coming = builder.fetch(index + 1, block)
        coming_sums = _fetch_sums(builder, steps, index + 1)
        builder.release_after_exchange(block)

        if index >= 2:
            own.expect(steps[index - 1].grad_home)
        if previous_sums is not None:
            builder.sends += parcels(previous_sums, steps[index - 1].grad_out)
            builder.release_after_exchange(previous_sums)

        launches = []
        if index == 0 or index == len(steps):
            launches = own.launches(own.late if index else own.early)
        elif block is not None:
            launches, sums = _remote_launches(builder, steps[index], block, sums)
        builder.overlap(launches)
        own.add_arrivals()
        block, sums, previous_sums = coming, coming_sums, sums
    own.finish()
    return builder.finish()


def _span(part: Part) -> range:
    return range(part.start, part.start + part.band.keys)


def _keys(block: Region | None, part: Part) -> Region | range:
    return _span(part) if block is None else block.cut(_span(part))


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
    add = sums is not None
    if sums is None:
        sums = builder.slots.take(step.keys, builder.target.rows.gradients)
        builder.emit(*(Zero(sums.cut(gap)) for gap in _unread(step)))
    launches = [
        Launch(block.cut(_span(part)), part.band, sums=sums.cut(_span(part)), add=add)
        for part in step.parts
    ]
    return launches, sums


def _unread(step: Step) -> Iterator[range]:
    """The runs of a block that none of its parts covers."""
    start = 0
    for span in (*map(_span, step.parts), range(step.keys, step.keys)):
        if start < span.start:
            yield range(start, span.start)
        start = span.stop


@dataclass
class _OwnKeys:
    """A run of this rank's keys, and the fp32 sums of their gradients once there are any."""

    keys: range
    band: Band | None  # `None` if no query of this rank sees them.
    shared: bool  # Whether other ranks find gradients for them too.
    sums: Region | None = None


def _split_own_keys(steps: Sequence[Step], target: Target) -> tuple[_OwnKeys, _OwnKeys]:
    """The own keys that run first and last, with work in proportion to the transfers they hide."""
    early, late = None, next((part.band for part in steps[0].parts), None)
    if late is not None and len(steps) > 1:
        first = _seconds(target, steps[1].kv_out, steps[1].kv_in, target.rows.keys)
        last = _seconds(target, steps[-1].grad_out, steps[-1].grad_home, target.rows.gradients)
        if first:
            early, late = split_keys(late, first / (first + last)) if last else (late, None)

    returned = [span for step in steps for message in step.grad_home for span in message.spans]

    def own_keys(keys: range, band: Band | None) -> _OwnKeys:
        return _OwnKeys(keys, band, shared=any(_overlap(keys, span) for span in returned))

    cut = 0 if early is None else early.keys
    return own_keys(range(cut), early), own_keys(range(cut, steps[0].keys), late)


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


class _OwnGradients:
    """Sums the gradients of own keys from this rank's launches and from those that come home."""

    def __init__(self, builder: Builder, early: _OwnKeys, late: _OwnKeys) -> None:
        self._builder, self.early, self.late = builder, early, late
        self._landing: Region | None = None  # One slot for all that comes home in an exchange.
        self._arrivals: list[tuple[range, Region]] = []

    def launches(self, own: _OwnKeys) -> list[Launch]:
        if own.band is None:
            return []
        add = own.sums is not None
        if own.shared and not add:
            own.sums = self._take(len(own.keys))
        return [Launch(own.keys, own.band, sums=own.sums, add=add)]

    def expect(self, messages: Sequence[Message]) -> None:
        """Queue the arrival of `messages`."""
        if not messages:
            return
        self._landing, row = self._take(sum(x.keys for x in messages)), 0
        for message in messages:
            rows = range(row, row + message.keys)
            self._builder.receives.append(Parcel(message.peer, self._landing.cut(rows)))
            for span in message.spans:
                self._arrivals.append((span, self._landing.cut(range(row, row + len(span)))))
                row += len(span)

    def add_arrivals(self) -> None:
        """Add what the exchange that just ended brought home."""
        adopted = False
        for span, arrived in self._arrivals:
            for own in (self.early, self.late):
                if not (keys := _overlap(own.keys, span)):
                    continue
                source = arrived.cut(_shifted(keys, span.start))
                if own.sums is None and keys == own.keys and len(self._arrivals) == 1:
                    own.sums, adopted = source, True  # Later gradients are added where these lie.
                    continue
                if own.sums is None:
                    own.sums = self._take(len(own.keys))
                    self._builder.emit(Zero(own.sums))
                self._builder.emit(Add(source, own.sums.cut(_shifted(keys, own.keys.start))))
        if not adopted:
            self._builder.slots.release(self._landing)
        self._landing, self._arrivals = None, []

    def finish(self) -> None:
        """Round the sums. Keys that only this rank sees went straight to the result."""
        for own in (self.early, self.late):
            if own.keys and (own.shared or own.band is None):
                self._builder.emit(Finish(own.keys, own.sums))

    def _take(self, keys: int) -> Region:
        return self._builder.slots.take(keys, self._builder.target.rows.gradients)
