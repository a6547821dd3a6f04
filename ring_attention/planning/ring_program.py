"""The ring strategy's programs. Each turn posts one exchange, launches beside it, and waits.

Keys travel in the input's dtype, and their gradients in fp32, since every hop adds to them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ring_attention.planning.band_split import first_keys, parts_within, split_keys
from ring_attention.planning.machine import Direction, Transfer
from ring_attention.planning.plan import Message, Part
from ring_attention.planning.program import (
    Add,
    AwaitExchange,
    Finish,
    FinishQueries,
    Instruction,
    Launch,
    Mark,
    Pack,
    Post,
    Program,
    Region,
    StartQueries,
    Zero,
)
from ring_attention.planning.program_builder import (
    Builder,
    Parcels,
    Target,
    cut_keys,
    disjoint,
    gaps,
    overlap,
)
from ring_attention.planning.ring_plan import Step
from ring_attention.planning.schedule import Row
from ring_kernels.band import visible_pairs

TRANSFER_MARGIN = 2  # SMs stay spare for this many times a transfer's modelled time.
# One more launch must save so many seconds, and this share of its kernel for the sums it carries.
_LEAST_SAVING, _LEAST_SAVED_SHARE = 100e-6, 0.015


def lower_forward(steps: Sequence[Step], target: Target) -> Program:
    """Each step runs while the block of the next one arrives."""
    builder, block = _RingBuilder(steps, target, "forward"), None
    for index, step in enumerate(steps):
        builder.begin_turn(index)
        coming = builder.fetch(index + 1, block)
        keys = range(step.keys) if block is None else block
        builder.overlap([Launch(cut_keys(keys, x.span), x.band, index) for x in step.parts])
        block = coming
    return builder.finish(steps[0].keys)


def lower_backward(steps: Sequence[Step], target: Target) -> Program:
    """Each step runs while the next block arrives and the previous block's gradients leave.

    Own keys need no transfer, so some run first, to hide the first block's arrival, and the others
    last, to hide the return of the last gradients.
    """
    builder = _RingBuilder(steps, target, "backward")
    own = _OwnGradients(builder, *_split_own_keys(steps, target))
    block = sums = previous_sums = None
    for index in range(len(steps) + 1):
        builder.begin_turn(index % len(steps))
        if index == 0:
            builder.emit(StartQueries())
        coming, coming_sums = builder.fetch(index + 1, block), None
        if index + 1 < len(steps):
            coming_sums = builder.expect_sums(steps[index + 1].grad_in)
        done = steps[index - 1]
        arriving = builder.expect_sums(done.grad_home) if index else None
        if previous_sums is not None and done.grad_out is not None:
            builder.parcels.send(previous_sums, done.grad_out)
            builder.leaving.append(previous_sums)

        launches = []
        if index == 0 or index == len(steps):
            launches = own.launches(own.late if index else own.early)
        elif block is not None:
            fresh, sums = sums is None, sums or builder.take_sums(block.rows)
            launches = builder.summing(steps[index].parts, block, sums, fresh, index)
        builder.overlap(launches, ends=index == len(steps))
        if arriving is not None and done.grad_home is not None:
            own.add(done.grad_home.span, arriving)
        block, sums, previous_sums = coming, coming_sums, sums
    own.finish()
    return builder.finish(steps[0].keys)


def work_beside(kernels: float, transfer: float, spared: float) -> float:
    """How many of a step's `kernels` seconds leave the share `spared` of the SMs to a `transfer`.

    NCCL gives the largest messages the most SMs, and those are the ones that the kernels outlast by
    far. There, the rest of the work is a launch of its own, on all the SMs.
    """
    needed = TRANSFER_MARGIN * transfer * (1 - spared)
    saving = (kernels - needed) * spared / (1 - spared)
    return needed if saving > max(_LEAST_SAVING, _LEAST_SAVED_SHARE * kernels) else kernels


class _RingBuilder(Builder):
    def __init__(self, steps: Sequence[Step], target: Target, direction: Direction) -> None:
        super().__init__(target, direction)
        self._steps = steps
        self.parcels = Parcels()  # Of the exchange that the next `overlap` posts.
        self.leaving: list[Region] = []  # These are free once that exchange is over.

    def fetch(self, index: int, in_hand: Region | None) -> Region | None:
        """Queue the K/V transfers of step `index`, and return where its block arrives."""
        self.leaving += [] if in_hand is None else [in_hand]
        if index >= len(self._steps):
            return None
        step, row = self._steps[index], self.target.load.key_row()
        if step.kv_out is not None and in_hand is not None:
            self.parcels.send(in_hand, step.kv_out)
        elif step.kv_out is not None:  # These are own keys.
            peer, span = step.kv_out
            packed = self.slots.take(len(span), row)
            self.emit(Pack(span, packed))
            self.parcels.send(packed, Message(peer, range(len(span))))
            self.leaving.append(packed)
        if step.kv_in is None:
            return None
        block = self.slots.take(step.keys, row)
        self.parcels.receive(block, step.kv_in)
        return block

    def take_sums(self, keys: int) -> Region:
        return self.slots.take(keys, self.target.load.gradient_row(wide=True))

    def expect_sums(self, message: Message | None) -> Region | None:
        """Queue the arrival of gradients, if there are any, and return where they land."""
        if message is None:
            return None
        sums = self.take_sums(len(message.span))
        self.parcels.receive(sums, Message(message.peer, range(sums.rows)))
        return sums

    def overlap(self, launches: Sequence[Launch], ends: bool = False) -> None:
        """Post what is queued, run `launches` beside it, and wait for it.

        Where the backward pass `ends`, rounding dQ helps to hide the return of the last gradients.
        """
        parcels, self.parcels = self.parcels, Parcels()
        exchange = self.number(parcels) if len(self._steps) > 1 else 0
        work: list[Instruction] = [*self._making_room(launches, parcels)]
        work += [FinishQueries()] if ends else []
        if not parcels:
            self.emit(*work)
        elif not self.checked and launches and not self.target.machine.on_host:
            # A GPU starts on the keys that it has while the host waits for the other ranks.
            self.emit(Mark(), *work)
            self.await_check()
            self.emit(Post(exchange), AwaitExchange(exchange))
        else:
            self.await_check()
            self.emit(Post(exchange), *work, AwaitExchange(exchange))
        while self.leaving:
            self.slots.release(self.leaving.pop())

    def _making_room(self, launches: Sequence[Launch], parcels: Parcels) -> list[Launch]:
        """`launches`, of which the first leave NCCL its SMs for as long as `parcels` need them.

        By then NCCL's kernel has begun. If it is still running, the blocks of a later launch that
        find no SM start when it ends.
        """
        machine, transfers = self.target.machine, parcels.transfers(self.target.rank)
        blocks = machine.spared_sms(transfers)
        if not blocks:
            return list(launches)
        pair = machine.gpu.pair_seconds(self.target.load.pair_flops, self.direction)
        parcels.spared, seconds = True, [pair * x.band.memo(visible_pairs) for x in launches]
        transfer = machine.seconds(transfers, self.target.rank)
        left = work_beside(sum(seconds), transfer, blocks / machine.gpu.multiprocessors)
        if left == sum(seconds):
            return [launch._replace(spare_sms=blocks) for launch in launches]
        found = []
        for launch, needed in zip(launches, seconds, strict=True):
            if left <= 0:
                found.append(launch)
                continue
            first, *rest = _split(launch, left / needed) if left < needed else [launch]
            found += [first._replace(spare_sms=blocks), *rest]
            left -= needed
        return found


def _split(launch: Launch, share: float) -> Iterator[Launch]:
    """`launch` as one on its first keys, with about `share` of its work, and one on any others."""
    start, (keys, sums) = 0, (launch.keys, launch.sums)
    for half in split_keys(launch.band, share):
        if half is not None:
            span = range(start, start + half.keys)
            yield launch._replace(
                keys=cut_keys(keys, span),
                band=half,
                sums=None if sums is None else sums.cut(span),
            )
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
    own, cut, load = steps[0], 0, target.load
    returned = [step.grad_home.span for step in steps if step.grad_home is not None]

    def seconds(sent: Message | None, received: Message | None, row: Row) -> float:
        transfers = [Transfer(target.rank, sent.peer, len(sent.span) * row.nbytes)] if sent else []
        if received:
            transfers.append(Transfer(received.peer, target.rank, len(received.span) * row.nbytes))
        return target.machine.seconds(transfers, target.rank)

    def own_keys(keys: range) -> _OwnKeys:
        parts = parts_within(own.parts, keys)
        shared = any(overlap(keys, span) for span in returned)
        return _OwnKeys(keys, parts, summed=shared or len(disjoint(parts)) < len(parts))

    if own.parts and len(steps) > 1:
        first = seconds(steps[1].kv_out, steps[1].kv_in, load.key_row())
        last = seconds(steps[-1].grad_out, steps[-1].grad_home, load.gradient_row(wide=True))
        if first:
            cut = first_keys(own.parts, own.keys, first / (first + last)) if last else own.keys
    return own_keys(range(cut)), own_keys(range(cut, own.keys))


class _OwnGradients:
    """Sums the gradients of own keys from this rank's launches and from those that come home."""

    def __init__(self, builder: _RingBuilder, early: _OwnKeys, late: _OwnKeys) -> None:
        self._builder, self.early, self.late = builder, early, late

    def launches(self, own: _OwnKeys) -> list[Launch]:
        if not (own.summed and own.parts):
            return [Launch(cut_keys(own.keys, part.span), part.band) for part in own.parts]
        fresh, own.sums = own.sums is None, own.sums or self._builder.take_sums(len(own.keys))
        return self._builder.summing(own.parts, own.keys, own.sums, fresh, block=0)

    def add(self, span: range, message: Region) -> None:
        """Add the gradients of the own keys `span`, which have come home in `message`."""
        builder, adopted = self._builder, False
        for own in (self.early, self.late):
            if not (keys := overlap(own.keys, span)):
                continue
            source = message.cut(_shifted(keys, span.start))
            if own.sums is None and keys == own.keys:  # Later gradients are added where these lie.
                own.sums, adopted = source, True
                continue
            if own.sums is None:
                own.sums = builder.take_sums(len(own.keys))
                builder.emit(Zero(own.sums))
            builder.emit(Add(source, own.sums.cut(_shifted(keys, own.keys.start))))
        if not adopted:
            builder.slots.release(message)

    def finish(self) -> None:
        """Round the sums. Keys that only one launch sees went straight to the result."""
        for own in (self.early, self.late):
            if own.summed:
                self._builder.emit(Finish(own.keys, own.sums))
            else:
                unseen = gaps(disjoint(own.parts), len(own.keys))
                self._builder.emit(*(Finish(own.keys[x.start : x.stop], None) for x in unseen))


def _shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)
