"""The lists of work items that the persistent kernels draw from: their size, order and splits.

A forward item is a tile of queries, which the keys pass. A backward item is a K/V tile, which the
queries of some heads pass. Summing a whole head group in one item spares dK and dV an fp32 copy.
But Q, dO and dQ stay in the L2 cache only while blocks pass the same queries at nearly the same
time, and more heads to an item spread blocks out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, key_ranges, query_ranges, spans
from ring_kernels.cuda.family import QUERY_TILE
from ring_kernels.cuda.stream_k import MOST_ITEMS_PER_WORKER, Prices, SplitOrder, split_order
from ring_kernels.tile_order import by_item, section_size, tile_order

# Prices are in iterations of one head, which take 1.5 to 2 microseconds at a head size of 128.
FORWARD_PRICES = Prices(start=2, least=3, merge=1, launch=3)
BACKWARD_PRICES = Prices(start=3, least=4, launch=2)
# Half of what the memory moves in an iteration. See `_LEAST_GAIN` in `stream_k.py`.
_BYTES_PER_ITERATION = 2.5e6
_EXTRA_PASS_ITERATIONS = 10  # To launch the kernels that zero dK and dV, or that round them.
_FEW_KEYS = 4096  # Sorting forward items of up to this many keys would only scatter their loads.

# The rest are for backward items.
# Measured on an H100: a block may trail another by this many queries of one head, and still find
# them in the L2 cache.
_MOST_TRAILING_QUERIES = 210
# A causal band with fewer tiles of keys than this gains nothing from more than two waves.
_LEAST_TILES_FOR_WAVES = 32
# With fewer items than this for each block, ending together matters more than sharing loads.
_FEW_ITEMS = 2
# The costliest item, as the first of a causal band, may take about a block's whole fair share.
_COSTLIEST_SHARE = 1.05
# The average item may take a little over half of it, so that two waves of equal ones stay whole.
_AVERAGE_SHARE = 0.55
# An item starts while each block has at least this many times its cost left to do.
_HEAD_START = 1.1
# Costs are rounded up to this many grades. Neighbours of one grade move forward together, and so
# still share their loads.
_COST_GRADES = 4


class ForwardShape(NamedTuple):
    """The shape of a forward kernel's items. A slab is `QUERY_TILE` queries of one head.

    The slabs of `packed` heads are numbered with the heads varying fastest, and an item is a run of
    them.
    """

    slabs: int  # In one item.
    packed: int
    columns: int  # The keys that pass in one iteration.


class ForwardItems(NamedTuple):
    """How a forward kernel deals its queries."""

    shape: ForwardShape
    batch: int
    units: int  # The runs of `packed` heads in one batch row.
    workers: int


class KeyTiles(NamedTuple):
    """A summary of a band's K/V tiles, whose costs are the queries that see them."""

    per_row: int  # How many each batch row has.
    same_end: bool  # Whether all tiles of a batch row end at the same query.
    in_line: bool  # Whether they all end, or all start, at the same query.
    equal_costs: bool
    row_cost: float  # The mean over the batch rows.
    average_cost: float  # Of the tiles that any query sees.
    typical_cost: float  # The same, if each tile is weighted by its cost.
    largest_cost: float


class BackwardItems(NamedTuple):
    """How a backward kernel deals its heads, and how its blocks move."""

    heads: int  # The query heads of each item, a divisor of the group.
    section: int = 0  # As in `tile_order`, or 0 if blocks do not move in waves.
    period: int = 1  # The items after which the waves start anew.
    rises_first: bool = False  # Whether the first wave starts from the first query, not the last.


def forward_order(band: Band, items: ForwardItems) -> Tensor:
    if not band.ranges.is_cpu:  # A band on the GPU is used once, so sorting would not pay.
        count = items.batch * items.units * _items_per_unit(band, items.shape)
        return torch.arange(count, dtype=torch.int32, device=band.ranges.device)
    slabs, tile = band.memo(_by_slabs, items.shape.packed), items.shape.slabs
    return tile_order(
        slabs, key_ranges, tile, items.batch, items.units, items.workers, cheap=_FEW_KEYS
    )


def forward_cost(band: Band, shape: ForwardShape) -> float:
    """The iterations of all slabs, in or outside the band. A band on the GPU counts as full."""
    if not band.ranges.is_cpu:
        return shape.slabs * _items_per_unit(band, shape)
    counts = band.memo(_forward_iterations, shape)
    return shape.slabs * (int(counts.sum()) + FORWARD_PRICES.start * int(counts.count_nonzero()))


def split_forward(band: Band, items: ForwardItems) -> SplitOrder | None:
    """`forward_order` with split-KV for its last items."""
    order = band.memo(forward_order, items)
    if not _may_split(band, order, items.workers):
        return None
    counts = band.memo(_forward_iterations, items.shape)
    iterations = by_item(counts, items.batch, items.units).take(order)
    return split_order(order, iterations, items.workers, FORWARD_PRICES)


def _items_per_unit(band: Band, shape: ForwardShape) -> int:
    slabs = math.ceil(band.ranges.shape[-1] / QUERY_TILE) * shape.packed
    return math.ceil(slabs / shape.slabs)


def _by_slabs(band: Band, packed: int) -> Band:
    """A band with one row for each slab."""
    ranges = torch.stack(band.memo(spans, key_ranges, QUERY_TILE), dim=1)
    return Band(ranges.repeat_interleave(packed, dim=-1), band.keys)


def _forward_iterations(band: Band, shape: ForwardShape) -> Tensor:
    start, end = band.memo(_by_slabs, shape.packed).memo(spans, key_ranges, shape.slabs)
    return (end - start + (shape.columns - 1)) // shape.columns


def backward_cost(band: Band, rows: int) -> int:
    """The iterations that all keys take in items of `rows`, in or outside the band."""
    return rows * int(band.memo(_query_tiles, rows).sum())


def split_backward(
    band: Band,
    items: BackwardItems,
    extra_bytes: tuple[int, ...],
    rows: int,
    batch: int,
    heads: int,
    workers: int,
) -> SplitOrder | None:
    """`backward_order` with its last items split between tiles of queries.

    The splits add to dK and dV. That may take extra passes over them, of `extra_bytes` each.
    """
    order = band.memo(backward_order, rows, batch, heads, workers, items.section)
    if not _may_split(band, order, workers):
        return None
    iterations = by_item(band.memo(_query_tiles, rows), batch, heads).take(order)
    extra = sum(_EXTRA_PASS_ITERATIONS + size / _BYTES_PER_ITERATION for size in extra_bytes)
    prices = Prices(  # A tile of queries takes one iteration for each head of the item.
        start=BACKWARD_PRICES.start / items.heads,
        least=math.ceil(BACKWARD_PRICES.least / items.heads),
        launch=(BACKWARD_PRICES.launch + extra) / items.heads,
    )
    return split_order(order, iterations, workers, prices)


def _query_tiles(band: Band, rows: int) -> Tensor:
    """How many tiles of queries pass each tile of `rows` keys."""
    start, end = band.memo(spans, query_ranges, rows)
    return ((end + (QUERY_TILE - 1)) // QUERY_TILE - start // QUERY_TILE) * (start < end)


def choose_backward_items(
    band: Band, rows: int, units: int, group: int, workers: int, ordered: bool = False
) -> BackwardItems:
    """The items for K/V tiles of `rows` keys, for `units` query heads in the whole batch.

    `ordered` items write each tile of dQ in the order of their keys.
    """
    summary = band.memo(_summarize, rows)
    tiles, in_line = summary.per_row, summary.in_line
    # Blocks can move in waves if all items end at the same query, as under a causal mask, or if
    # all start at the same one, as those of an earlier shard's keys do under a window.
    in_waves = in_line and (tiles >= _LEAST_TILES_FOR_WAVES or summary.equal_costs)

    most_heads = _most_heads_for_balance(summary, units, workers)
    if not in_waves and not ordered:
        # Without waves, items start one by one, a typical cost divided by `workers` apart.
        most_heads = min(most_heads, _MOST_TRAILING_QUERIES * workers / summary.typical_cost)
    heads = max(h for h in range(1, group + 1) if group % h == 0 and h <= max(1, most_heads))
    if ordered:
        return BackwardItems(heads, section_size(tiles, units // heads, workers))
    if not (in_waves or (in_line and tiles * units // heads < _FEW_ITEMS * workers)):
        return BackwardItems(heads)
    section = section_size(tiles, units // heads, workers) if heads > 1 else 1
    period = tiles * (section if section > 1 else units // heads)
    return BackwardItems(heads, section, period, rises_first=not summary.same_end)


def _summarize(band: Band, rows: int) -> KeyTiles:
    start, end = band.memo(spans, query_ranges, rows)
    costs = (end - start).double()
    # Starts and ends never fall, so the last end is the latest and the first start the earliest.
    same_end = not costs.logical_and(end != end[:, -1:]).any()
    in_line = same_end or not costs.logical_and(start != start[:, :1]).any()
    total, (least, largest) = float(costs.sum()), map(float, costs.aminmax())
    return KeyTiles(
        per_row=costs.shape[1],
        same_end=same_end,
        in_line=in_line,
        equal_costs=least == largest,
        row_cost=total / len(costs),
        average_cost=total / max(1, int(costs.count_nonzero())),
        typical_cost=float(costs.square().sum()) / total if total else 1.0,
        largest_cost=largest,
    )


def _most_heads_for_balance(tiles: KeyTiles, units: int, workers: int) -> float:
    """With more heads, an item would be too large a part of a block's fair share of the work."""
    fair_share = tiles.row_cost * units / workers
    largest, average = tiles.largest_cost / _COSTLIEST_SHARE, tiles.average_cost / _AVERAGE_SHARE
    return fair_share / max(1, largest, average)


def rising_order(
    band: Band, rows: int, batch: int, heads: int, workers: int, section: int
) -> Tensor:
    """As `backward_order`, but for ordered items: each head's tiles of keys go first to last."""
    tiles = math.ceil(band.keys / rows)
    items = torch.arange(batch * heads * tiles, device="cpu")
    return items.view(-1, section, tiles).transpose(1, 2).flatten()


def backward_order(
    band: Band, rows: int, batch: int, heads: int, workers: int, section: int
) -> Tensor:
    """As `tile_order`, for `heads` items of each tile. `section` is that of `BackwardItems`."""
    if section:
        return tile_order(band, query_ranges, rows, batch, heads, workers, section)
    start, end = band.memo(spans, query_ranges, rows)
    costs = by_item(end - start, batch, heads)
    if len(costs) < _FEW_ITEMS * workers:
        return costs.argsort(descending=True, stable=True)
    # Tiles that end at the same query, as a document's do, stay together. Long runs go first.
    end = end.contiguous()
    longest = end - start.gather(1, torch.searchsorted(end, end))
    order = by_item(longest, batch, heads).argsort(descending=True, stable=True)
    # An item that would then outlast the others moves forward.
    costs = costs.take(order).double()
    left = costs.flip(0).cumsum(0).flip(0) / workers
    grade = float(costs.max()) / _COST_GRADES
    needed = _HEAD_START * grade * (costs / grade).ceil()
    return order.take(torch.maximum(left, needed).argsort(descending=True, stable=True))


def _may_split(band: Band, order: Tensor, workers: int) -> bool:
    return band.ranges.is_cpu and len(order) <= MOST_ITEMS_PER_WORKER * workers
