"""Stream-K: splitting a persistent kernel's last work items, so that its blocks end together.

Blocks draw items from a list until it is empty. With 256 equal items, 132 blocks need two rounds
but 124 need three, the last of them nearly idle. This is wave quantisation, and the remedy is that
of Stream-K: an item that would run past a deadline is split there, and the rest of it goes to the
end of the list, for the blocks that would otherwise idle.

Time is counted in iterations. In one iteration, one tile of columns passes an item's rows.
"""

import heapq
from collections import Counter, deque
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


class IterationRange(NamedTuple):
    """The iterations that one split of a work item takes."""

    item: int  # Its index in the unsplit list.
    skip: int  # The iterations that earlier splits of the item take.
    iterations: int


class Split(NamedTuple):
    """As `struct Split`. All zeros stand for a whole item."""

    skip: int
    take: int
    splits: int
    first_slot: int
    slot: int


class SplitOrder(NamedTuple):
    """An order of work items, in which an item appears once for each of its splits."""

    order: DeviceTable
    splits: DeviceTable  # A `Split` for each entry of `order`.
    slots: int  # How many splits there are, leaving out whole items.


def split_order(
    order: Tensor, iterations: Tensor, workers: int, prices: Prices
) -> SplitOrder | None:
    """`order` with its last items split, or `None` if that does not pay.

    `iterations` is in that order.
    """
    costs = iterations.tolist()
    whole, ranges = split_items(costs, workers, prices)
    if not ranges:
        return None
    counts = Counter(part.item for part in ranges)
    first_slots: dict[int, int] = {}
    taken: Counter[int] = Counter()
    places, records, slots = [], [], 0
    for place, (item, skip, length) in enumerate(ranges, whole):
        if counts[item] == 1:
            continue
        if skip == 0:
            first_slots[item], slots = slots, slots + counts[item]
        take = 0 if skip + length == costs[item] else length
        first = first_slots[item]
        places.append(place)
        records.append(Split(skip, take, counts[item], first, first + taken[item]))
        taken[item] += 1
    splits = order.new_zeros((whole + len(ranges), len(Split._fields)))
    splits[places] = order.new_tensor(records)
    tail = order[order.new_tensor([part.item for part in ranges])]
    return SplitOrder(DeviceTable(torch.cat([order[:whole], tail])), DeviceTable(splits), slots)


def split_items(
    iterations: list[int], workers: int, prices: Prices
) -> tuple[int, list[IterationRange]]:
    """How many items stay as they are, and the ranges that replace the rest, if splitting pays."""
    ideal = (sum(iterations) + prices.start * (len(iterations) - iterations.count(0))) / workers
    ends, whole = [0.0] * workers, 0  # A heap of the times at which the workers are free.
    for cost in iterations:
        if cost:
            end = ends[0] + prices.start + cost
            if end > ideal:
                break
            heapq.heapreplace(ends, end)
        whole += 1
    unsplit = list(ends)
    for cost in filter(None, iterations[whole:]):
        heapq.heapreplace(unsplit, unsplit[0] + prices.start + cost)

    best: list[IterationRange] = []
    to_beat, slack = max(unsplit) * (1 - _LEAST_GAIN) - prices.launch, max(prices.start, 1.0)
    while ideal + slack < to_beat:
        if ranges := _split_at(ideal + slack, list(ends), iterations, whole, prices):
            most = max(Counter(part.item for part in ranges).values())
            if most > 1 and (time := ideal + slack + prices.merge * most) < to_beat:
                best, to_beat = ranges, time
        slack *= _DEADLINE_GROWTH
    return (whole, best) if best else (len(iterations), [])


def _split_at(
    deadline: float, ends: list[float], iterations: list[int], whole: int, prices: Prices
) -> list[IterationRange] | None:
    """The items from `whole` on, split to end by `deadline`, or `None` if they do not fit."""
    waiting = deque((item, 0, iterations[item]) for item in range(whole, len(iterations)))
    ranges = []
    while waiting:
        item, skip, left = waiting.popleft()
        length = min(left, int(deadline - ends[0] - prices.start)) if left else 0
        if length < left:
            if length < prices.least:
                return None
            waiting.append((item, skip + length, left - length))
        if length:
            heapq.heapreplace(ends, ends[0] + prices.start + length)
        ranges.append(IterationRange(item, skip, length))
    return ranges
