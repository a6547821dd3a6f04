"""The order in which a GPU's blocks take the tiles of a band."""

from collections.abc import Callable

import torch
from torch import Tensor

from ring_kernels.band import Band, tile_spans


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
    """The order of work on the tiles of `side(band)`, each `(row * heads + head) * tiles + tile`.

    Heads are taken `section` at a time, so that few share the L2 cache, and within a section costly
    tiles go first. The last section is large enough for `workers` to end together on cheap ones.
    In the others, tiles of up to `cheap` columns stay beside their neighbours, and share loads.
    """
    units, tiles = batch * heads, -(-band.memo(side).shape[-1] // tile)
    if not band.ranges.is_cpu:  # A band on the GPU is used once, so sorting would not pay.
        return torch.arange(units * tiles, dtype=torch.int32, device=band.ranges.device)
    start, end = tile_spans(band.memo(side), tile).unbind(1)
    costs = (end - start)[:, None].expand(batch, heads, tiles).flatten()
    last = max(section, min(units, -(-2 * workers // tiles)))
    sections = (torch.arange(units, device="cpu") // section).clamp(max=(units - last) // section)
    is_last = (sections == sections[-1]).repeat_interleave(tiles)
    costs = costs.where(is_last, costs.clamp(min=cheap))
    by_section_then_cost = sections.repeat_interleave(tiles) * 2**32 - costs
    return torch.argsort(by_section_then_cost, stable=True)


def section_size(tiles: int, units: int, workers: int) -> int:
    """A `section` that gives each of `workers` about three tiles, and that divides `units`.

    It suits programs that each pass more queries than the L2 cache holds, and so must move in step.
    """
    enough = min(units, -(-3 * workers // tiles))
    return next(size for size in range(enough, units + 1) if units % size == 0)
