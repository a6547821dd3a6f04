"""The band: the only form in which a kernel sees a mask."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ring_kernels.tables import DeviceTable

T = TypeVar("T")


class Band:
    """Which of `keys` keys each query sees: `ranges[row, 0, i] <= j < ranges[row, 1, i]`.

    `ranges` is int32 `(batch or 1, 2, queries)`. Starts and ends both lie in `[0, keys]` and never
    fall from one query to the next, and no start is past its end. So the first and last rows of a
    tile of queries tell which tiles of keys to skip, and which need no mask.

    A band normally lives on the host, where planning never waits for the GPU.
    """

    def __init__(self, ranges: Tensor, keys: int) -> None:
        self.ranges = ranges
        self.keys = keys
        self._memos: dict[Hashable, Any] = {}

    def memo(self, make: Callable[..., T], *args: Hashable) -> T:
        """`make(self, *args)`, made once."""
        found = self._memos.get((make, args))
        if found is None:
            found = self._memos[make, args] = make(self, *args)
        return found

    def table(self, device: torch.device, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
        """`make(self, *args)` on `device`: made once, and uploaded without a synchronisation."""
        return self.memo(_device_table, make, *args).on(device)


def _device_table(band: Band, make: Callable[..., Tensor], *args: Hashable) -> DeviceTable:
    return DeviceTable(band.memo(make, *args))


def key_ranges(band: Band) -> Tensor:
    """The keys of each query, `(rows, 2, queries)`."""
    return band.ranges


def query_ranges(band: Band) -> Tensor:
    """The queries of each key, `(rows, 2, keys)`: the transpose of a band is again a band."""
    bounds = band.ranges.flip(1)
    keys = torch.arange(band.keys, dtype=torch.int32, device=bounds.device)
    keys = keys.expand(len(bounds), 2, -1).contiguous()
    return torch.searchsorted(bounds.contiguous(), keys, right=True, out_int32=True)


def tile_spans(ranges: Tensor, tile: int) -> Tensor:
    """For each run of `tile` rows, the first start and the last end: `(rows, 2, tiles)`."""
    length = ranges.shape[-1]
    first = torch.arange(0, length, tile, device=ranges.device)
    last = (first + tile).clamp(max=length) - 1
    return torch.stack([ranges[:, 0, first], ranges[:, 1, last]], dim=1)


def visible_pairs(band: Band) -> float:
    """How many scores a batch row has, on average."""
    start, end = band.ranges.unbind(1)
    return int((end - start).sum()) / len(start)


def schedule(
    band: Band,
    side: Callable[[Band], Tensor],
    tile: int,
    batch: int,
    heads: int,
    workers: int,
    section: int = 1,
) -> Tensor:
    """The order of work on the tiles of `side(band)`, each `(row * heads + head) * tiles + tile`.

    Heads are taken `section` at a time, so that few share the L2 cache, and within a section costly
    tiles go first. The last section is large enough for `workers` to end together on cheap ones.
    """
    units, tiles = batch * heads, -(-band.memo(side).shape[-1] // tile)
    if not band.ranges.is_cpu:  # Such a band serves one launch, which sorting would not repay.
        return torch.arange(units * tiles, dtype=torch.int32, device=band.ranges.device)
    start, end = tile_spans(band.memo(side), tile).unbind(1)
    costs = (end - start)[:, None].expand(batch, heads, tiles).flatten()
    last = max(section, min(units, -(-2 * workers // tiles)))
    sections = (torch.arange(units, device="cpu") // section).clamp(max=(units - last) // section)
    by_section_then_cost = sections.repeat_interleave(tiles) * 2**32 - costs
    return torch.argsort(by_section_then_cost, stable=True)


def section_size(tiles: int, units: int, workers: int) -> int:
    """A `section` that gives each of `workers` about three tiles, and that divides `units`.

    It suits programs that each pass more queries than the L2 cache holds, and so must move in step.
    """
    enough = min(units, -(-3 * workers // tiles))
    return next(size for size in range(enough, units + 1) if units % size == 0)


def clip(band: Band, key_mask: Tensor) -> Band:
    """`band` without each batch row's leading and trailing padding, on the mask's device."""
    index = torch.arange(band.keys, dtype=torch.int32, device=key_mask.device)
    first = torch.where(key_mask, index, band.keys).amin(-1)[:, None, None]
    last = torch.where(key_mask, index, -1).amax(-1)[:, None, None]
    return Band(band.table(key_mask.device, key_ranges).clamp(first, last + 1), band.keys)
