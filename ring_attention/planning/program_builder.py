"""What the programs of both passes share: slots that rotate, the K/V transfers, and a turn."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ring_attention.planning.band_split import split_keys
from ring_attention.planning.fabric import CHANNELS, Fabric, Transfer
from ring_attention.planning.hardware import Hardware
from ring_attention.planning.program import (
    AwaitCheck,
    AwaitExchange,
    Instruction,
    Join,
    Launch,
    Mark,
    Pack,
    Parcel,
    Post,
    Program,
    Region,
    RowBytes,
    Turn,
    Zero,
)
from ring_attention.planning.steps import Message, Step
from ring_kernels.band import visible_pairs

_SLOT_ALIGNMENT = 512  # Bytes, as PyTorch's allocator aligns tensors.


class Target(NamedTuple):
    """What a plan is lowered for."""

    rank: int
    size: int
    rows: RowBytes
    fabric: Fabric | None = None  # `None` if the host carries the transfers.
    pair_flops: int = 0  # Of the forward pass, over the whole batch.
    hardware: Hardware = Hardware()

    def transfers(self, post: Post) -> list[Transfer]:
        return [
            *(Transfer(self.rank, peer, region.nbytes) for peer, region in post.sends),
            *(Transfer(peer, self.rank, region.nbytes) for peer, region in post.receives),
        ]


class Slots:
    """Hands out the slots of a workspace. Each ends up as large as the most that it ever holds."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._free: dict[int, list[int]] = {}  # By the size of a row, so that like follows like.

    def take(self, rows: int, row_bytes: int) -> Region:
        """The free slot that fits best, or else a new one."""
        needed, free = rows * row_bytes, self._free.setdefault(row_bytes, [])
        if not free:
            free.append(len(self._sizes))
            self._sizes.append(0)
        slot = min(free, key=lambda s: (self._sizes[s] < needed, abs(self._sizes[s] - needed)))
        free.remove(slot)
        self._sizes[slot] = max(self._sizes[slot], needed)
        return Region(slot, 0, rows, row_bytes)

    def release(self, region: Region | None) -> None:
        """Let later instructions overwrite the slot of `region`."""
        if region is not None:
            self._free[region.row_bytes].append(region.slot)

    def bounds(self) -> list[int]:
        """Where each slot begins, and where the last one ends."""
        padded = (-(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT for size in self._sizes)
        return list(accumulate(padded, initial=0))


class Builder:
    """Writes a program turn by turn. A turn posts one exchange, launches beside it, and waits."""

    def __init__(self, steps: Sequence[Step], target: Target, direction: str) -> None:
        self.slots, self.target, self._direction = Slots(), target, direction
        self.sends: list[Parcel] = []  # Of the exchange that the next `overlap` posts.
        self.receives: list[Parcel] = []
        self._steps = steps
        self._turns: list[tuple[int, list[Instruction]]] = []
        self._checked, self._exchanges, self._batches = False, 0, 0
        self._leaving: list[Region] = []  # These are free once that exchange is over.

        # Own keys are packed once, for all the steps that send from them.
        serving = [i for i, step in enumerate(steps) if step.kv_out and not step.relayed]
        spans = [span for i in serving for message in steps[i].kv_out for span in message.spans]
        self._last_serving = max(serving, default=None)
        self._served = range(
            min((span.start for span in spans), default=0),
            max((span.stop for span in spans), default=0),
        )
        self._packed: Region | None = None

    def begin_turn(self, step: int) -> None:
        self._turns.append((step, []))

    def emit(self, *instructions: Instruction) -> None:
        _, current = self._turns[-1]
        current += instructions

    def release_after_exchange(self, region: Region | None) -> None:
        if region is not None:
            self._leaving.append(region)

    def fetch(self, index: int, in_hand: Region | None) -> Region | None:
        """Queue the K/V transfers of step `index`, and return where its block arrives."""
        if index >= len(self._steps):
            return None
        step = self._steps[index]
        if step.kv_out:
            source = in_hand if step.relayed else self._own_block()
            assert source is not None
            self.sends += [self._parcel(source, message) for message in step.kv_out]
        if index == self._last_serving:
            self.release_after_exchange(self._packed)
        if not step.keys:
            return None
        block = self.slots.take(step.keys, self.target.rows.keys)
        self.receives += parcels(block, step.kv_in)
        return block

    def overlap(self, launches: Sequence[Launch], clearing: Sequence[Zero] = ()) -> None:
        """Post what is queued, run `clearing` and then `launches` beside it, and wait for it."""
        fabric = self.target.fabric
        post = self._next_post()
        self._exchanges, self._batches = self._exchanges + 1, 0
        if post.sends or post.receives:
            if fabric is not None:
                launches = self._making_room(launches, fabric, self.target.transfers(post))
            if self._checked:
                self.emit(post, *clearing, *launches)
            elif fabric is not None and launches:
                # A GPU starts on the keys that it has while the host waits for the other ranks.
                self.emit(Mark(), *clearing, *launches, AwaitCheck(), post)
            else:
                self.emit(AwaitCheck(), post, *clearing, *launches)
            self._checked = True
            self.emit(AwaitExchange())
        else:
            self.emit(*clearing, *launches)
        while self._leaving:
            self.slots.release(self._leaving.pop())

    def post_batch(self) -> None:
        """Post what is queued as a batch of an exchange, which `overlap` ends with more sends."""
        if not self._checked:
            self.emit(AwaitCheck())
        self.emit(self._next_post())
        self._checked, self._batches = True, self._batches + 1

    def finish(self) -> Program:
        if not self._checked:
            self.emit(AwaitCheck())
        launches = [
            (instructions, index)
            for _, instructions in self._turns
            for index, instruction in enumerate(instructions)
            if isinstance(instruction, Launch)
        ]
        for instructions, index in launches[-1:]:
            instructions[index] = instructions[index]._replace(last=True)  # type: ignore[call-arg]
        turns = [Turn(step, instructions) for step, instructions in self._turns if instructions]
        *offsets, end = self.slots.bounds()
        only_band = None
        match [instruction for turn in turns for instruction in turn.instructions]:
            case [Launch(keys, band), AwaitCheck()] if keys == range(self._steps[0].keys):
                only_band = band
        direction, exchanges = self._direction, self._exchanges
        return Program(direction, turns, len(launches), offsets, end, only_band, exchanges)

    def _next_post(self) -> Post:
        fabric = self.target.fabric
        width = CHANNELS if fabric is None else fabric.width
        post = Post(self.sends, self.receives, width, self._exchanges, self._batches)
        self.sends, self.receives = [], []
        return post

    def _making_room(
        self, launches: Sequence[Launch], fabric: Fabric, transfers: Sequence[Transfer]
    ) -> list[Launch]:
        """`launches`, of which the first leave NCCL its SMs for as long as `transfers` need them.

        By then NCCL's kernel has begun. If it is still running, the blocks of a later launch that
        find no SM start when it ends.
        """
        hardware, blocks = self.target.hardware, fabric.blocks(transfers)
        if fabric.copy_engines and self._direction == "forward":
            if fabric.replaces is None:
                return list(launches)
            replaced = fabric.replaces._replace(width=fabric.width)
            alike = self._making_room(launches, replaced, transfers)
            return [x._replace(borrowed_sms=max(x.spare_sms - blocks, 0)) for x in alike]
        if not blocks:
            return list(launches)
        pair = hardware.pair_seconds(self.target.pair_flops, self._direction)
        seconds = [pair * launch.band.memo(visible_pairs) for launch in launches]
        total = sum(seconds)
        left = hardware.work_beside(total, fabric.seconds(transfers, self.target.rank), blocks)
        if left == total:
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

    def _own_block(self) -> Region:
        """The packed own keys, as a region that counts rows from the shard's first key."""
        if self._packed is None:
            self._packed = self.slots.take(len(self._served), self.target.rows.keys)
            self.emit(Pack(self._served, self._packed))
        return self._packed._replace(first=-self._served.start)

    def _parcel(self, source: Region, message: Message) -> Parcel:
        if len(message.spans) == 1:
            return Parcel(message.peer, source.cut(message.spans[0]))
        joined = self.slots.take(message.keys, source.row_bytes)
        self.emit(Join([source.cut(span) for span in message.spans], joined))
        self.release_after_exchange(joined)
        return Parcel(message.peer, joined)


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


def cut_keys(keys: Region | range, span: range) -> Region | range:
    """The keys of a launch at the indices `span` of `keys`."""
    return keys[span.start : span.stop] if isinstance(keys, range) else keys.cut(span)


def parcels(block: Region, messages: Iterable[Message]) -> list[Parcel]:
    """The parts of `block` that `messages` name, each of which has one span."""
    return [Parcel(peer, block.cut(span)) for peer, (span,) in messages]
