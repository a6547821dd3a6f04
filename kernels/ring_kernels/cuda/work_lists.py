"""The lists of works that the persistent kernels draw from, with their last works cut."""

import math

import torch
from torch import Tensor

from ring_kernels.band import Band, key_ranges, query_ranges, tile_spans
from ring_kernels.cuda.cuts import MOST_WORKS_PER_WORKER, CutOrder, Prices, cut_order
from ring_kernels.cuda.family import QUERY_TILE
from ring_kernels.cuda.sweeps import Sweeps, sweep_order
from ring_kernels.tile_order import tile_order

# Prices are in turns of one head, which take 1.5 to 2 microseconds at a head size of 128.
FORWARD_PRICES = Prices(start=2, least=3, join=1, launch=3)
BACKWARD_PRICES = Prices(start=3, least=4, launch=2)
_BYTES_PER_TURN = 2.5e6  # Half of what the memory moves in a turn. See `_LEAST_GAIN` in `cuts.py`.
_EXTRA_PASS_TURNS = 10  # To launch the kernels that zero dK and dV, or that round them.


def forward_order(band: Band, rows: int, batch: int, heads: int, workers: int) -> Tensor:
    """For `heads` works of each tile of `rows` queries."""
    return tile_order(band, key_ranges, rows, batch, heads, workers)


def cut_forward(
    band: Band, columns: int, rows: int, batch: int, heads: int, workers: int
) -> CutOrder | None:
    """`forward_order` with split-KV for its last works, whose keys pass `columns` at a time."""
    order = band.memo(forward_order, rows, batch, heads, workers)
    if not _may_cut(band, order, workers):
        return None
    start, end = tile_spans(band.ranges, rows).unbind(1)
    turns = (end - start + (columns - 1)) // columns
    return cut_order(order, _in_order(turns, order, batch, heads), workers, FORWARD_PRICES)


def cut_backward(
    band: Band,
    sweeps: Sweeps,
    extra_bytes: tuple[int, ...],
    rows: int,
    batch: int,
    heads: int,
    workers: int,
) -> CutOrder | None:
    """`sweep_order` with its last sweeps cut between tiles of queries.

    The pieces add to dK and dV. That may take extra passes over them, of `extra_bytes` each.
    """
    order = band.memo(sweep_order, rows, batch, heads, workers, sweeps.section)
    if not _may_cut(band, order, workers):
        return None
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    tiles = torch.where(start < end, (end - 1) // QUERY_TILE - start // QUERY_TILE + 1, 0)
    extra = sum(_EXTRA_PASS_TURNS + size / _BYTES_PER_TURN for size in extra_bytes)
    prices = Prices(  # A tile of queries takes one turn for each head of the sweep.
        start=BACKWARD_PRICES.start / sweeps.heads,
        least=math.ceil(BACKWARD_PRICES.least / sweeps.heads),
        launch=(BACKWARD_PRICES.launch + extra) / sweeps.heads,
    )
    return cut_order(order, _in_order(tiles, order, batch, heads), workers, prices)


def _may_cut(band: Band, order: Tensor, workers: int) -> bool:
    return band.ranges.is_cpu and len(order) <= MOST_WORKS_PER_WORKER * workers


def _in_order(by_tile: Tensor, order: Tensor, batch: int, heads: int) -> Tensor:
    return by_tile[:, None].expand(batch, heads, -1).flatten()[order]
