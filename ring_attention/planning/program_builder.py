"""What the programs of both strategies share: slots that rotate, exchanges, and launches."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ring_attention.planning.machine import Direction, Machine, Transfer
from ring_attention.planning.plan import Message, Part
from ring_attention.planning.program import (
    AwaitCheck,
    Bytes,
    Exchange,
    FinishQueries,
    Instruction,
    Launch,
    Manner,
    Program,
    Region,
    StartQueries,
    Traffic,
    Turn,
    Zero,
)
from ring_attention.planning.schedule import Load, Row

_SLOT_ALIGNMENT = 512  # Bytes, as PyTorch's allocator aligns tensors.


class Target(NamedTuple):
    """What a plan is lowered for."""

    rank: int
    load: Load
    machine: Machine


class Slots:
    """Hands out the slots of a workspace. Each ends up as large as the most that it ever holds."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._free: dict[str, list[int]] = {}  # By what the rows hold, so that like follows like.

    def take(self, rows: int, row: Row) -> Region:
        """The free slot that fits best, or else a new one."""
        needed, free = rows * row.nbytes, self._free.setdefault(row.holds, [])
        if not free:
            free.append(len(self._sizes))
            self._sizes.append(0)
        slot = min(free, key=lambda s: (self._sizes[s] < needed, abs(self._sizes[s] - needed)))
        free.remove(slot)
        self._sizes[slot] = max(self._sizes[slot], needed)
        return Region(slot, 0, rows, row)

    def release(self, region: Region | None) -> None:
        """Let later instructions overwrite the slot of `region`."""
        if region is not None:
            self._free[region.row.holds].append(region.slot)

    def bounds(self) -> list[int]:
        """Where each slot begins, and where the last one ends."""
        padded = (-(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT for size in self._sizes)
        return list(accumulate(padded, initial=0))


class Parcels:
    """The messages of an exchange, before the slots have their places."""

    def __init__(self, all_to_alls: int = 0, spared: bool = False) -> None:
        self.sends: list[tuple[int, Region]] = []
        self.receives: list[tuple[int, Region]] = []
        self.all_to_alls, self.spared = all_to_alls, spared

    def __bool__(self) -> bool:
        """Whether this rank must post it."""
        return bool(self.sends or self.receives or self.all_to_alls)

    def send(self, slot: Region, *messages: Message) -> None:
        self.sends += [(peer, slot.cut(span)) for peer, span in messages]

    def receive(self, slot: Region, *messages: Message) -> None:
        self.receives += [(peer, slot.cut(span)) for peer, span in messages]

    def transfers(self, rank: int) -> list[Transfer]:
        return [
            *(Transfer(rank, peer, region.nbytes) for peer, region in self.sends),
            *(Transfer(peer, rank, region.nbytes) for peer, region in self.receives),
        ]

    def placed(self, offsets: Sequence[int]) -> Exchange:
        sends, receives = (
            [Bytes(peer, region.start(offsets), region.nbytes) for peer, region in side]
            for side in (self.sends, self.receives)
        )
        return Exchange(sends, receives, Manner(self.all_to_alls, spared=self.spared))


class Builder:
    """Writes a program turn by turn."""

    def __init__(self, target: Target, direction: Direction) -> None:
        self.slots, self.target, self.direction = Slots(), target, direction
        self._turns: list[tuple[int, list[Instruction]]] = []
        self._exchanges: list[Parcels] = []
        self.checked = False  # Whether the program has waited for the ranks' check.

    def begin_turn(self, step: int) -> None:
        self._turns.append((step, []))

    def emit(self, *instructions: Instruction) -> None:
        _, current = self._turns[-1]
        current += instructions

    def number(self, parcels: Parcels) -> int:
        """Count an exchange, as all ranks do, whether or not this one has a message in it."""
        self._exchanges.append(parcels)
        return len(self._exchanges) - 1

    def await_check(self) -> None:
        if not self.checked:
            self.emit(AwaitCheck())
        self.checked = True

    def summing(
        self, parts: Sequence[Part], keys: Region | range, sums: Region, fresh: bool, block: int
    ) -> list[Launch]:
        """The launches that put the gradients of `parts` in `sums`, which if `fresh` hold nothing.

        Fresh sums are written by parts that do not overlap, and cleared elsewhere. The others add.
        """
        writers = disjoint(parts) if fresh else []
        if fresh:
            self.emit(*(Zero(sums.cut(gap)) for gap in gaps(writers, sums.rows)))
        adders = [part for part in parts if part not in writers]
        return [
            Launch(cut_keys(keys, part.span), part.band, block, sums=sums.cut(part.span), add=add)
            for some, add in ((writers, False), (adders, True))
            for part in some
        ]

    def finish(self, own_keys: int) -> Program:
        self.await_check()
        by_heads: dict[range | None, list[tuple[list[Instruction], int]]] = {}
        for _, instructions in self._turns:
            for index, instruction in enumerate(instructions):
                if isinstance(instruction, Launch):
                    by_heads.setdefault(instruction.heads, []).append((instructions, index))
        for places in by_heads.values():
            for (instructions, index), flag in ((places[0], "first"), (places[-1], "last")):
                instructions[index] = instructions[index]._replace(**{flag: True})  # type: ignore[arg-type]
        around = StartQueries, FinishQueries  # Without a launch, there is no backend's pass.
        turns = [
            Turn(step, [x for x in instructions if by_heads or not isinstance(x, around)])
            for step, instructions in self._turns
            if instructions
        ]
        *offsets, end = self.slots.bounds()
        traffic = Traffic("blocks", end, [parcels.placed(offsets) for parcels in self._exchanges])
        only_band = None
        match [
            x
            for turn in turns
            for x in turn.instructions
            if not isinstance(x, (AwaitCheck, *around))
        ]:
            case [Launch(keys, band)] if keys == range(own_keys) and not traffic.exchanges:
                only_band = band
        launches = sum(map(len, by_heads.values()))
        return Program(self.direction, turns, launches, tuple(offsets), traffic, only_band)


def cut_keys(keys: Region | range, span: range) -> Region | range:
    """The keys of a launch at the indices `span` of `keys`."""
    return keys[span.start : span.stop] if isinstance(keys, range) else keys.cut(span)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def disjoint(parts: Sequence[Part]) -> list[Part]:
    """Those of `parts` that overlap no wider one that is chosen, in ascending order."""
    if len(parts) < 2:
        return list(parts)
    chosen: list[Part] = []
    for part in sorted(parts, key=lambda part: -part.band.keys):
        if not any(overlap(part.span, other.span) for other in chosen):
            chosen.append(part)
    return sorted(chosen, key=lambda part: part.start)


def gaps(parts: Sequence[Part], keys: int) -> Iterator[range]:
    """The runs of a block of `keys` that none of the disjoint and ascending `parts` covers."""
    start = 0
    for span in (*(part.span for part in parts), range(keys, keys)):
        if start < span.start:
            yield range(start, span.start)
        start = span.stop
