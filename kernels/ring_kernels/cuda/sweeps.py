"""How the backward kernel's work is cut up and ordered.

A sweep is one tile of keys, with the queries of some heads passing it. Summing a whole head group
in one sweep spares dK and dV an fp32 copy. But Q, dO and dQ stay in the L2 cache only while blocks
pass the same queries at nearly the same time, and more heads to a sweep spread blocks out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, query_ranges, tile_spans
from ring_kernels.tile_order import section_size, tile_order

# Measured on an H100: a block may trail another by this many queries of one head, and still find
# them in the L2 cache.
_MOST_TRAILING_QUERIES = 210
# A causal band with fewer tiles of keys than this gains nothing from more than two waves.
_LEAST_TILES_FOR_WAVES = 32
# With fewer sweeps than this for each block, ending together matters more than sharing loads.
_FEW_SWEEPS = 2
# The costliest sweep, as the first of a causal band, may take about a block's whole fair share.
_COSTLIEST_SHARE = 1.05
# The average sweep may take a little over half of it, so that two waves of equal ones stay whole.
_AVERAGE_SHARE = 0.55
# A sweep starts while each block has at least this many times its cost left to do.
_HEAD_START = 1.1
# Costs are rounded up to this many grades. Neighbours of one grade move forward together, and so
# still share their loads.
_COST_GRADES = 4


class Sweeps(NamedTuple):
    heads: int  # The query heads of each sweep, a divisor of the group.
    section: int = 0  # As in `tile_order`, or 0 if blocks do not move in waves.
    period: int = 1  # The sweeps after which the waves start anew.
    rises_first: bool = False  # Whether the first wave starts from the first query, not the last.


def choose_sweeps(
    band: Band, rows: int, units: int, group: int, workers: int, ordered: bool = False
) -> Sweeps:
    """The sweeps of tiles of `rows` keys, for `units` query heads in the whole batch.

    `ordered` sweeps write each tile of dQ in the order of their keys.
    """
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    costs, tiles = (end - start).float(), end.shape[1]
    # Blocks can move in waves if all sweeps end at the same query, as under a causal mask, or if
    # all start at the same one, as those of an earlier shard's keys do under a window.
    same_end = not ((costs > 0) & (end < end.amax(1, keepdim=True))).any()
    same_start = not ((costs > 0) & (start > start.amin(1, keepdim=True))).any()
    in_line = same_end or same_start
    in_waves = in_line and (tiles >= _LEAST_TILES_FOR_WAVES or costs.min() == costs.max())

    most_heads = _most_heads_for_balance(costs, units, workers)
    if not in_waves and not ordered:
        most_heads = min(most_heads, _most_heads_for_cache(costs, workers))
    heads = max(h for h in range(1, group + 1) if group % h == 0 and h <= max(1, most_heads))
    if ordered:
        return Sweeps(heads, section_size(tiles, units // heads, workers))
    if not (in_waves or (in_line and tiles * units // heads < _FEW_SWEEPS * workers)):
        return Sweeps(heads)
    section = section_size(tiles, units // heads, workers) if heads > 1 else 1
    period = tiles * (section if section > 1 else units // heads)
    return Sweeps(heads, section, period, rises_first=not same_end)


def _most_heads_for_balance(costs: Tensor, units: int, workers: int) -> float:
    """With more heads, a sweep would be too large a part of a block's fair share of the work."""
    fair_share = float(costs.sum(1).mean()) * units / workers
    average = float(costs.sum() / costs.count_nonzero().clamp(min=1))
    return fair_share / max(1, float(costs.max()) / _COSTLIEST_SHARE, average / _AVERAGE_SHARE)


def _most_heads_for_cache(costs: Tensor, workers: int) -> float:
    """Without waves, sweeps start one by one, a typical cost divided by `workers` apart."""
    return _MOST_TRAILING_QUERIES * workers * float(costs.sum() / costs.square().sum())


def rising_order(
    band: Band, rows: int, batch: int, heads: int, workers: int, section: int
) -> Tensor:
    """As `sweep_order`, but for ordered sweeps: each head's tiles of keys go first to last."""
    tiles = math.ceil(band.keys / rows)
    works = torch.arange(batch * heads * tiles, device="cpu")
    return works.view(-1, section, tiles).transpose(1, 2).flatten()


def sweep_order(
    band: Band, rows: int, batch: int, heads: int, workers: int, section: int
) -> Tensor:
    """As `tile_order`, for `heads` sweeps of each tile. `section` is that of `Sweeps`."""
    if section:
        return tile_order(band, query_ranges, rows, batch, heads, workers, section)
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    costs = (end - start)[:, None].expand(batch, heads, -1).flatten()
    if len(costs) < _FEW_SWEEPS * workers:
        return costs.argsort(descending=True, stable=True)
    # Tiles that end at the same query, as a document's do, stay together. Long runs go first.
    end = end.contiguous()
    longest = end - start.gather(1, torch.searchsorted(end, end))
    longest = longest[:, None].expand(batch, heads, -1).flatten()
    order = longest.argsort(descending=True, stable=True)
    # A sweep that would then outlast the others moves forward.
    costs = costs[order].double()
    left = (costs.sum() - costs.cumsum(0) + costs) / workers
    grade = costs.max() / _COST_GRADES
    needed = _HEAD_START * grade * (costs / grade).ceil()
    return order[torch.maximum(left, needed).argsort(descending=True, stable=True)]
