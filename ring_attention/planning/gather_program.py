"""The gather strategy's programs: a pipeline of chunks, each of a few K/V heads.

    arrives   chunk 0 | chunk 1 | chunk 2 |         |
    kernel            | chunk 0 | chunk 1 | chunk 2 |
    leaves            |         | chunk 0 | chunk 1 | chunk 2    (dK and dV, in the backward pass)

A launch has all the keys of its heads, so it carries nothing and writes the output once. Its dK and
dV are rounded once, and their owner sums all ranks' shares in fp32.

A pass may be cut by keys instead: where there are too few heads, or where own keys have enough work
to hide the others' travel. The output is then carried from one chunk to the next. The gradients
are summed together at the end, or if there are many chunks, carried too.

A launch that far outlasts the exchange beside it leaves NCCL no SM. The exchange is posted ahead of
the small copies that precede the launch, so NCCL has its SMs first, and the kernel's remaining
blocks join in when it ends.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ring_attention.planning import cost
from ring_attention.planning.gather_plan import MOST_SHARED_MESSAGES, Gathered, GatherPlan, summing
from ring_attention.planning.machine import Direction, Transfer
from ring_attention.planning.program import (
    AwaitExchange,
    CopyRows,
    FinishQueries,
    Launch,
    Post,
    Program,
    Region,
    Round,
    StartQueries,
    SumRows,
)
from ring_attention.planning.program_builder import Builder, Parcels, Target, cut_keys, disjoint
from ring_attention.planning.schedule import Schedule
from ring_kernels.tables import DeviceTable


class _Chunk(NamedTuple):
    number: int  # Of its block in the plan.
    block: Gathered
    kv_heads: range
    travels: bool  # Whether any rank has messages for it.


def lower_gather(
    plan: GatherPlan, schedule: Schedule, target: Target, all_to_all: bool, direction: Direction
) -> Program:
    """The program of one pass. With `all_to_all`, most ranks read from most others."""
    chunks, count = [], target.load.kv_heads
    for chunk in schedule.chunks(direction):
        number, (start, stop, of) = plan.number(chunk), chunk.heads
        heads = range(start * count // of, stop * count // of)
        chunks.append(_Chunk(number, plan.blocks[number], heads, chunk.traffic > 0))
    return _Pipeline(chunks, target, direction, all_to_all).write()


class _Pipeline(Builder):
    def __init__(
        self, chunks: Sequence[_Chunk], target: Target, direction: Direction, all_to_all: bool
    ) -> None:
        super().__init__(target, direction)
        self._chunks, self._all_to_all = chunks, all_to_all
        self._backward = direction == "backward"
        self._keys: dict[int, Region] = {}  # Each chunk's slot while it is in use, as is the next.
        self._gradients: dict[int, Region] = {}
        self._carry: Region | None = None  # The sums of own keys, between chunks of keys.
        self._summing = functools.cache(lambda block: summing([block]))
        self._all_gradients: Region | None = None  # Of a few chunks of keys, end to end.
        self._by_keys = chunks[0].number != chunks[-1].number
        if self._backward and self._by_keys and len(chunks) <= MOST_SHARED_MESSAGES:
            rows = sum(chunk.block.gradient_rows for chunk in chunks)
            self._all_gradients = self.slots.take(rows, target.load.gradient_row())
        self._spare = list(map(self._sms_to_spare, range(len(chunks))))

    def write(self) -> Program:
        count, backward = len(self._chunks), self._backward
        self.begin_turn(0)
        waits = self._post(fetched=0, returned=None)
        for index in range(count):
            self.begin_turn(index)
            later = self._post(*self._beside(index), spared=self._spare[index] is not None)
            if backward and index == 0:  # That hides some of the first fetch.
                self.emit(StartQueries())
            self.emit(*waits)
            if backward and index >= 2:
                self._sum(index - 2)
            self._compute(index)
            self.slots.release(self._keys.pop(index))
            waits = later
        if backward:
            last = self._post(fetched=None, returned=count - 1)
            self.emit(FinishQueries(), *waits)
            if count > 1:
                self._sum(count - 2)
            self.emit(*last)
            self._sum(count - 1)
        return self.finish(own_keys=0)

    def _beside(self, index: int) -> tuple[int | None, int | None]:
        """The chunks whose keys arrive beside that chunk's launch, and whose gradients leave."""
        fetched = index + 1 if index + 1 < len(self._chunks) else None
        return fetched, index - 1 if self._backward and index else None

    def _sms_to_spare(self, index: int) -> int | None:
        """The SMs that a chunk's launch leaves to the exchange, or `None` if NCCL takes them."""
        rank, load, machine = self.target
        transfers = []
        for other in self._beside(index):
            if other is not None:
                _, block, heads, _ = self._chunks[other]
                size = load.key_row(len(heads)).nbytes
                incoming, outgoing = (block.fetches, block.serves)[:: 1 if other > index else -1]
                transfers += [Transfer(peer, rank, len(span) * size) for peer, span in incoming]
                transfers += [Transfer(rank, peer, len(span) * size) for peer, span in outgoing]
        _, block, heads, _ = self._chunks[index]
        pair = machine.gpu.pair_seconds(load.pair_flops, self.direction)
        seconds = pair * sum(part.pairs for part in block.parts) * len(heads) / load.kv_heads
        blocks = machine.spared_sms(transfers)
        if not blocks or block.placing is None:  # Then no copy would give NCCL its start.
            return blocks
        return blocks if seconds <= cost.MOST_SPARING * machine.seconds(transfers, rank) else None

    def _post(
        self, fetched: int | None, returned: int | None, spared: bool = False
    ) -> list[AwaitExchange]:
        """Start one chunk's fetch and the return of another's gradients, and give their wait."""
        kinds = sum(x is not None and self._chunks[x].travels for x in (fetched, returned))
        parcels = Parcels(kinds * self._all_to_all, spared)
        if fetched is not None:
            _, block, heads, _ = self._chunks[fetched]
            slot = self.slots.take(block.key_rows, self.target.load.key_row(len(heads)))
            self._keys[fetched] = slot
            self._copy(
                heads, slot, block.packing if self._spare[fetched] is None else block.filling
            )
            parcels.send(slot, *block.serves)
            parcels.receive(slot, *block.fetches)
        if returned is not None:
            slot, block = self._gradients[returned], self._chunks[returned].block
            parcels.send(slot, *block.fetches)
            parcels.receive(slot, *block.returns)
        if not kinds:
            return []
        exchange = self.number(parcels)
        if not parcels:
            return []
        self.await_check()
        self.emit(Post(exchange))
        return [AwaitExchange(exchange)]

    def _compute(self, index: int) -> None:
        """Complete a chunk's block, and launch on it."""
        number, block, heads, _ = self._chunks[index]
        slot, load = self._keys[index], self.target.load
        if self._spare[index] is None:
            self._copy(heads, slot, block.placing)
        self._copy(slot, slot, block.copying_in)
        keys = block.in_place or slot
        if not self._backward:
            launches = [Launch(cut_keys(keys, x.span), x.band, number) for x in block.parts]
            self._launch(index, launches)
            return
        if self._all_gradients is None:
            gradients = self.slots.take(block.gradient_rows, load.gradient_row(len(heads)))
        else:
            first = sum(chunk.block.gradient_rows for chunk in self._chunks[:index])
            gradients = self._all_gradients.cut(range(first, first + block.gradient_rows))
        self._gradients[index] = gradients
        sums = rounded = gradients.cut(range(block.keys))
        if len(disjoint(block.parts)) < len(block.parts):  # Several bands add to some key's.
            sums = self.slots.take(block.keys, load.gradient_row(len(heads), wide=True))
        self._launch(index, self.summing(block.parts, keys, sums, fresh=True, block=number))
        if sums is not rounded:
            self.emit(Round(sums, rounded))
            self.slots.release(sums)
        self._copy(gradients, gradients, block.copying_out)

    def _launch(self, index: int, launches: Sequence[Launch]) -> None:
        load, kv_heads, heads = self.target.load, self._chunks[index].kv_heads, None
        if len(kv_heads) < load.kv_heads:
            group = load.heads // load.kv_heads
            heads = range(group * kv_heads.start, group * kv_heads.stop)
        self.emit(*(x._replace(heads=heads, spare_sms=self._spare[index] or 0) for x in launches))

    def _sum(self, index: int) -> None:
        """Sum the gradients of own keys in a chunk whose return has ended."""
        (_, block, heads, _), source = self._chunks[index], self._gradients.pop(index)
        is_final = not self._by_keys or index == len(self._chunks) - 1
        if self._all_gradients is not None:
            if is_final and block.own_keys:
                table = summing([chunk.block for chunk in self._chunks])
                self.emit(SumRows(self._all_gradients, heads, table))
            return
        if block.own_keys:
            carry, row = self._carry, self.target.load.gradient_row(wide=True)
            if not is_final:
                self._carry = carry or self.slots.take(block.own_keys, row)
            target = heads if is_final or self._carry is None else self._carry
            self.emit(SumRows(source, target, self._summing(block), carry))
        self.slots.release(source)

    def _copy(self, source: Region | range, target: Region, table: DeviceTable | None) -> None:
        if table is not None:
            self.emit(CopyRows(source, target, table))
