"""Stream-K: splitting a persistent kernel's last work items, so that its blocks end together.

Blocks draw items from a list until it is empty. With 256 equal items, 132 blocks need two rounds
but 124 need three, the last of them nearly idle. This is wave quantisation, and the remedy is that
of Stream-K: an item that would run past a deadline is split there, and the rest of it goes to the
end of the list, for the blocks that would otherwise idle.

Time is counted in iterations. In one iteration, one tile of columns passes an item's rows.
"""

import struct
from heapq import heapreplace
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.tables import DeviceTable

# With more items than this for each block, an idle last round costs little, and planning more.
MOST_ITEMS_PER_WORKER = 20
# Splitting must save this share of the time. A GPU at its power limit speeds up when some blocks
# idle, so it gains only about half of what this model says.
_LEAST_GAIN = 0.025
_DEADLINE_GROWTH = 1.4  # Each deadline that is tried leaves this much more slack than the last.


class Prices(NamedTuple):
    """What a kernel spends beside its iterations."""

    start: float  # To load an item's rows and to write its results.
    least: int  # A shorter split would let a block draw its next item before others have drawn.
    merge: float = 0.0  # To merge one split's results with those of the others.
    launch: float = 0.0  # What a launch with any split pays once.


class Split(NamedTuple):
    """As `struct Split`. All zeros stand for a whole item."""

    skip: int
    take: int
    splits: int
    first_slot: int
    slot: int


_PACKED_SPLIT = struct.Struct(f"{len(Split._fields)}i")

# For each item that is split, by its place in the list, the iterations of all splits but the last.
Takes = dict[int, list[int]]


class SplitOrder(NamedTuple):
    """An order of work items, in which an item appears once for each of its splits."""

    table: DeviceTable  # A `Split` for each entry of the order, and then the order: one upload.
    entries: int
    slots: int  # How many splits there are, leaving out whole items.

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The order, and the fields of its splits."""
        table = self.table.on(device)
        return table[-self.entries :], table[: -self.entries]


def split_order(
    order: Tensor, iterations: Tensor, workers: int, prices: Prices
) -> SplitOrder | None:
    """`order` with its last items split, or `None` if that does not pay.

    `iterations` is in that order. An item's first split keeps its place. All second splits follow
    the last item, then all third ones, and so on.
    """
    if not _may_pay(iterations, workers, prices):
        return None
    takes = split_items(iterations.tolist(), workers, prices)
    if not takes:
        return None
    later = sorted((turn, item) for item in takes for turn in range(1, len(takes[item]) + 1))
    places = {split: place for place, split in enumerate(later, len(order))}
    entries, slots = len(order) + len(later), 0
    splits = bytearray(entries * _PACKED_SPLIT.size)
    for item, lengths in takes.items():
        skip, count = 0, len(lengths) + 1
        for turn, take in enumerate([*lengths, 0]):
            offset = (places[turn, item] if turn else item) * _PACKED_SPLIT.size
            _PACKED_SPLIT.pack_into(splits, offset, skip, take, count, slots, slots + turn)
            skip += take
        slots += count
    tail = order.take(order.new_tensor([item for _, item in later]))
    table = torch.cat([torch.frombuffer(splits, dtype=torch.int32), order.int(), tail.int()])
    return SplitOrder(DeviceTable(table), entries, slots)


def _may_pay(iterations: Tensor, workers: int, prices: Prices) -> bool:
    """Whether the list might end unevenly enough to be worth a simulation.

    No item starts later than if the workers had shared all earlier ones equally.
    """
    times = iterations.double().add(iterations.sign(), alpha=prices.start)
    totals = times.cumsum(0)
    latest_end = float(totals.add(times, alpha=workers - 1).max()) / workers
    soonest = float(totals[-1]) / workers + _least_slack(prices) + 2 * prices.merge
    return soonest < _time_to_beat(latest_end, prices)


def _least_slack(prices: Prices) -> float:
    return max(prices.start, 1.0)


def _time_to_beat(unsplit: float, prices: Prices) -> float:
    return unsplit * (1 - _LEAST_GAIN) - prices.launch


def split_items(iterations: list[int], workers: int, prices: Prices) -> Takes:
    """The splits with which the workers end soonest, or none if splitting does not pay."""
    start = prices.start
    ideal = (sum(iterations) + start * (len(iterations) - iterations.count(0))) / workers
    ends, whole = [0.0] * workers, 0  # A heap of the times at which the workers are free.
    for cost in iterations:
        if cost:
            end = ends[0] + start + cost
            if end > ideal:
                break
            heapreplace(ends, end)
        whole += 1
    rest = [(item, cost) for item, cost in enumerate(iterations[whole:], whole) if cost]
    unsplit = list(ends)
    for _, cost in rest:
        heapreplace(unsplit, unsplit[0] + start + cost)

    best: Takes = {}
    to_beat, slack = _time_to_beat(max(unsplit), prices), _least_slack(prices)
    while ideal + slack + 2 * prices.merge < to_beat:  # A split item has at least two splits.
        if takes := _split_at(ideal + slack, list(ends), list(rest), prices):
            most = 1 + max(map(len, takes.values()))
            if (time := ideal + slack + prices.merge * most) < to_beat:
                best, to_beat = takes, time
        slack *= _DEADLINE_GROWTH
    return best


def _split_at(
    deadline: float, ends: list[float], waiting: list[tuple[int, int]], prices: Prices
) -> Takes | None:
    """The `waiting` items and their iterations, split to end by `deadline`, if they fit."""
    start = prices.start
    takes: Takes = {}
    for item, left in waiting:  # What is left of a split item joins the end of the list.
        free, length = ends[0], left
        room = deadline - free - start
        if room < left:
            length = int(room)
            if length < prices.least:
                return None
            takes.setdefault(item, []).append(length)
            waiting.append((item, left - length))
        heapreplace(ends, free + start + length)
    return takes
