"""The order in which a GPU's blocks take the tiles of a band."""

from collections.abc import Callable

import torch
from torch import Tensor

from ring_kernels.band import Band, spans


def tile_order(
    band: Band,
    side: Callable[[Band], Tensor],
    tile: int,
    batch: int,
    heads: int,
    workers: int,
    section: int = 1,
    cheap: int = 0,
) -> Tensor:
    """The order of the tiles of `side(band)`, each `(row * heads + head) * tiles + tile`.

    Heads are taken `section` at a time, so that few share the L2 cache, and within a section costly
    tiles go first. The last section is large enough for `workers` to end together on cheap ones.
    Tiles of up to `cheap` columns instead stay beside their neighbours, and so share loads, where
    enough work follows to even out their ends.
    """
    units, tiles = batch * heads, -(-band.memo(side).shape[-1] // tile)
    if not band.ranges.is_cpu:  # A band on the GPU is used once, so sorting would not pay.
        return torch.arange(units * tiles, dtype=torch.int32, device=band.ranges.device)
    start, end = band.memo(spans, side, tile)
    costs = by_item(end - start, batch, heads)
    last = max(section, min(units, -(-2 * workers // tiles)))
    last_section = (units - last) // section
    if last_section == 0:
        return costs.argsort(descending=True, stable=True)
    costs = costs.view(units, tiles)
    sections = (torch.arange(units, device="cpu") // section).clamp(max=last_section)
    if cheap:
        work = costs.sum(1).cumsum(0)
        is_covered = (sections < last_section) & (work[-1] - work >= costs.amax(1).long() * workers)
        costs = costs.clamp(min=is_covered[:, None] * cheap)
    by_section_then_cost = sections[:, None] * 2**32 - costs
    return torch.argsort(by_section_then_cost.flatten(), stable=True)


def by_item(by_tile: Tensor, batch: int, heads: int) -> Tensor:
    """Values `(batch or 1, tiles)` for each head, in the numbering of `tile_order`."""
    return by_tile.unsqueeze(1).expand(batch, heads, -1).flatten()


def section_size(tiles: int, units: int, workers: int) -> int:
    """A `section` that gives each of `workers` about three tiles, and that divides `units`.

    It suits programs that each pass more queries than the L2 cache holds, and so must move in step.
    """
    enough = min(units, -(-3 * workers // tiles))
    return next(size for size in range(enough, units + 1) if units % size == 0)
