"""The lists of works that the persistent kernels draw from, with their last works cut."""

import math
from typing import NamedTuple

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
_FEW_KEYS = 4096  # Sorting forward works of up to this many keys would only scatter their loads.


class ForwardWorks(NamedTuple):
    """How a forward kernel deals its queries. A slab is `QUERY_TILE` queries of one head.

    The slabs of `packed` heads are numbered with the heads varying fastest, and a work is a run of
    them.
    """

    slabs: int  # In one work.
    packed: int
    columns: int  # The keys that pass in one turn.
    batch: int
    units: int  # The runs of `packed` heads in one batch row.
    workers: int


def forward_order(band: Band, works: ForwardWorks) -> Tensor:
    if not band.ranges.is_cpu:  # A band on the GPU is used once, so sorting would not pay.
        count = works.batch * works.units * _works_per_unit(band, works)
        return torch.arange(count, dtype=torch.int32, device=band.ranges.device)
    slabs = band.memo(_by_slabs, works.packed)
    return tile_order(
        slabs, key_ranges, works.slabs, works.batch, works.units, works.workers, cheap=_FEW_KEYS
    )


def forward_cost(band: Band, works: ForwardWorks) -> float:
    """The turns that all slabs take, in or outside the band. A band on the GPU counts as full."""
    if not band.ranges.is_cpu:
        return works.slabs * _works_per_unit(band, works)
    turns = band.memo(_forward_turns, works)
    return works.slabs * (int(turns.sum()) + FORWARD_PRICES.start * int(turns.count_nonzero()))


def cut_forward(band: Band, works: ForwardWorks) -> CutOrder | None:
    """`forward_order` with split-KV for its last works."""
    order = band.memo(forward_order, works)
    if not _may_cut(band, order, works.workers):
        return None
    turns = _in_order(band.memo(_forward_turns, works), order, works.batch, works.units)
    return cut_order(order, turns, works.workers, FORWARD_PRICES)


def _works_per_unit(band: Band, works: ForwardWorks) -> int:
    slabs = math.ceil(band.ranges.shape[-1] / QUERY_TILE) * works.packed
    return math.ceil(slabs / works.slabs)


def _by_slabs(band: Band, packed: int) -> Band:
    """A band with one row for each slab."""
    return Band(tile_spans(band.ranges, QUERY_TILE).repeat_interleave(packed, dim=-1), band.keys)


def _forward_turns(band: Band, works: ForwardWorks) -> Tensor:
    start, end = tile_spans(band.memo(_by_slabs, works.packed).ranges, works.slabs).unbind(1)
    return (end - start + (works.columns - 1)) // works.columns


def backward_cost(band: Band, rows: int) -> int:
    """The turns that all keys take in sweeps of `rows`, in or outside the band."""
    return rows * int(_query_tiles(band, rows).sum())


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
    tiles = _query_tiles(band, rows)
    extra = sum(_EXTRA_PASS_TURNS + size / _BYTES_PER_TURN for size in extra_bytes)
    prices = Prices(  # A tile of queries takes one turn for each head of the sweep.
        start=BACKWARD_PRICES.start / sweeps.heads,
        least=math.ceil(BACKWARD_PRICES.least / sweeps.heads),
        launch=(BACKWARD_PRICES.launch + extra) / sweeps.heads,
    )
    return cut_order(order, _in_order(tiles, order, batch, heads), workers, prices)


def _query_tiles(band: Band, rows: int) -> Tensor:
    """How many tiles of queries pass each tile of `rows` keys."""
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    return torch.where(start < end, (end - 1) // QUERY_TILE - start // QUERY_TILE + 1, 0)


def _may_cut(band: Band, order: Tensor, workers: int) -> bool:
    return band.ranges.is_cpu and len(order) <= MOST_WORKS_PER_WORKER * workers


def _in_order(by_tile: Tensor, order: Tensor, batch: int, heads: int) -> Tensor:
    return by_tile[:, None].expand(batch, heads, -1).flatten()[order]
