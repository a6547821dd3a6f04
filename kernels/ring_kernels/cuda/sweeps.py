"""How the backward kernel's work is cut up and ordered.

A sweep is one tile of keys, with the queries of some heads passing it. Summing a whole head group
in one sweep spares dK and dV an fp32 copy. But Q, dO and dQ stay in the L2 cache only while blocks
pass the same queries at nearly the same time, and more heads to a sweep spread blocks out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, query_ranges, schedule, section_size, tile_spans

_TRAIL = 210  # The queries of one head by which a block may trail another and still hit the cache.
_WAVE_TILES = 32  # A shorter diagonal does not repay more than two waves.
_FEW = 2  # With fewer sweeps for each block, ending together matters more than sharing loads.
_LEAD = 1.1  # A sweep starts while each block has at least this many times its cost left to do.
_GRADES = 4  # Of cost. Neighbours of one grade move forward together, and so still share loads.


class Sweeps(NamedTuple):
    heads: int  # The query heads of each. A divisor of the group.
    section: int = 0  # As in `band.schedule`, or 0 if blocks do not move in waves.
    period: int = 1  # The sweeps after which the waves start anew.


def choose_sweeps(band: Band, rows: int, units: int, group: int, workers: int) -> Sweeps:
    """For tiles of `rows` keys, and `units` query heads in the whole batch."""
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    costs, tiles = (end - start).float(), end.shape[1]
    one_end = not ((costs > 0) & (end < end.amax(1, keepdim=True))).any()
    in_waves = one_end and (tiles >= _WAVE_TILES or costs.min() == costs.max())

    # The costliest sweep may take a block's fair share, and the average one a little over half of
    # it, so that two waves of equal ones stay whole.
    fair = float(costs.sum(1).mean()) * units / workers
    average = float(costs.sum() / costs.count_nonzero().clamp(min=1))
    most = fair / max(1, float(costs.max()) / 1.05, average / 0.55)
    if not in_waves:  # Sweeps start one by one, a typical cost divided by `workers` apart.
        most = min(most, _TRAIL * workers * float(costs.sum() / costs.square().sum()))
    heads = max(size for size in range(1, group + 1) if group % size == 0 and size <= max(1, most))
    if not (in_waves or (one_end and tiles * units // heads < _FEW * workers)):
        return Sweeps(heads)
    section = section_size(tiles, units // heads, workers) if heads > 1 else 1
    return Sweeps(heads, section, tiles * (section if section > 1 else units // heads))


def sweep_order(
    band: Band, rows: int, batch: int, heads: int, workers: int, section: int
) -> Tensor:
    """As `band.schedule`, for `heads` sweeps of each tile. `section` is that of `Sweeps`."""
    if section:
        return schedule(band, query_ranges, rows, batch, heads, workers, section)
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    costs = (end - start)[:, None].expand(batch, heads, -1).flatten()
    if len(costs) < _FEW * workers:
        return costs.argsort(descending=True, stable=True)
    # Tiles that end at the same query, as a document's do, stay together. Long runs go first.
    end = end.contiguous()
    longest = end - start.gather(1, torch.searchsorted(end, end))
    longest = longest[:, None].expand(batch, heads, -1).flatten()
    order = longest.argsort(descending=True, stable=True)
    # A sweep that would then outlast the others moves forward.
    costs = costs[order].double()
    left = (costs.sum() - costs.cumsum(0) + costs) / workers
    grade = costs.max() / _GRADES
    needed = _LEAD * grade * (costs / grade).ceil()
    return order[torch.maximum(left, needed).argsort(descending=True, stable=True)]
