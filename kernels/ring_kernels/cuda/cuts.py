"""Cuts a persistent kernel's last works into pieces, so that all of its blocks end together.

Blocks draw works from a list until it is empty. With 256 equal works, 132 blocks need two rounds
but 124 need three, the last of them nearly idle. This is wave quantisation, and the remedy is that
of Stream-K: a work that would run past a deadline is cut there, and the rest of it goes to the end
of the list, for the blocks that would otherwise idle.

Time is counted in turns. In one turn, one tile of columns passes a work's rows.
"""

import heapq
from collections import Counter, deque
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.tables import DeviceTable

# With more works than this for each block, an idle last round costs little, and planning more.
MOST_WORKS_PER_WORKER = 20
# Cutting must save this share of the time. A GPU at its power limit speeds up when some blocks
# idle, so it gains only about half of what this model says.
_LEAST_GAIN = 0.025
_DEADLINE_GROWTH = 1.4  # Each deadline that is tried leaves this much more slack than the last.


class Prices(NamedTuple):
    """What a kernel spends beside its turns."""

    start: float  # To load a work's rows and to write its results.
    least: int  # A shorter piece would let a block draw its next work before others have drawn.
    join: float = 0.0  # To merge one piece's results with those of the others.
    launch: float = 0.0  # What a launch with any cut pays once.


class Piece(NamedTuple):
    work: int  # Its index in the uncut list.
    skip: int  # The turns that earlier pieces of the work take.
    turns: int


class Cut(NamedTuple):
    """As `struct Cut`. All zeros stand for a whole work."""

    skip: int
    take: int
    pieces: int
    first_slot: int
    slot: int


class CutOrder(NamedTuple):
    """An order of works in which a cut work appears once for each piece."""

    order: DeviceTable
    cuts: DeviceTable  # A `Cut` for each entry of `order`.
    slots: int  # The number of pieces of all cut works.


def cut_order(order: Tensor, turns: Tensor, workers: int, prices: Prices) -> CutOrder | None:
    """`order` with its last works cut, or `None` if that does not pay. `turns` is in that order."""
    costs = turns.tolist()
    whole, pieces = cut_works(costs, workers, prices)
    if not pieces:
        return None
    counts = Counter(piece.work for piece in pieces)
    first_slots: dict[int, int] = {}
    taken: Counter[int] = Counter()
    places, records, slots = [], [], 0
    for place, (work, skip, length) in enumerate(pieces, whole):
        if counts[work] == 1:
            continue
        if skip == 0:
            first_slots[work], slots = slots, slots + counts[work]
        take = 0 if skip + length == costs[work] else length
        first = first_slots[work]
        places.append(place)
        records.append(Cut(skip, take, counts[work], first, first + taken[work]))
        taken[work] += 1
    cuts = order.new_zeros((whole + len(pieces), len(Cut._fields)))
    cuts[places] = order.new_tensor(records)
    tail = order[order.new_tensor([piece.work for piece in pieces])]
    return CutOrder(DeviceTable(torch.cat([order[:whole], tail])), DeviceTable(cuts), slots)


def cut_works(turns: list[int], workers: int, prices: Prices) -> tuple[int, list[Piece]]:
    """How many works stay as they are, and the pieces that replace the rest, if cutting pays."""
    ideal = (sum(turns) + prices.start * (len(turns) - turns.count(0))) / workers
    ends, whole = [0.0] * workers, 0  # A heap of the times at which the workers are free.
    for cost in turns:
        if cost:
            end = ends[0] + prices.start + cost
            if end > ideal:
                break
            heapq.heapreplace(ends, end)
        whole += 1
    uncut = list(ends)
    for cost in filter(None, turns[whole:]):
        heapq.heapreplace(uncut, uncut[0] + prices.start + cost)

    best: list[Piece] = []
    to_beat, slack = max(uncut) * (1 - _LEAST_GAIN) - prices.launch, max(prices.start, 1.0)
    while ideal + slack < to_beat:
        if pieces := _cut_at(ideal + slack, list(ends), turns, whole, prices):
            most = max(Counter(piece.work for piece in pieces).values())
            if most > 1 and (time := ideal + slack + prices.join * most) < to_beat:
                best, to_beat = pieces, time
        slack *= _DEADLINE_GROWTH
    return (whole, best) if best else (len(turns), [])


def _cut_at(
    deadline: float, ends: list[float], turns: list[int], whole: int, prices: Prices
) -> list[Piece] | None:
    """The works from `whole` on, cut to end by `deadline`, or `None` if they do not fit."""
    waiting = deque((work, 0, turns[work]) for work in range(whole, len(turns)))
    pieces = []
    while waiting:
        work, skip, left = waiting.popleft()
        length = min(left, int(deadline - ends[0] - prices.start)) if left else 0
        if length < left:
            if length < prices.least:
                return None
            waiting.append((work, skip + length, left - length))
        if length:
            heapq.heapreplace(ends, ends[0] + prices.start + length)
        pieces.append(Piece(work, skip, length))
    return pieces
