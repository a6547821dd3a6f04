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
        key = make, args
        if key not in self._memos:
            self._memos[key] = make(self, *args)
        return self._memos[key]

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
    rows, device = len(band.ranges), band.ranges.device
    if not band.ranges.is_cpu:  # A GPU searches for all keys at once.
        keys = torch.arange(band.keys, dtype=torch.int32, device=device).repeat(rows, 2, 1)
        bounds = band.ranges.flip(1).contiguous()
        return torch.searchsorted(bounds, keys, right=True, out_int32=True)
    # A key's start counts the queries that end by that key, and its end those that start by it.
    counts = band.ranges.new_zeros(rows, 2, band.keys + 1)
    counts.scatter_add_(2, band.ranges.flip(1).long(), counts.new_ones(1).expand_as(band.ranges))
    return counts[..., :-1].cumsum(2, dtype=torch.int32)


def tile_spans(ranges: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """For each run of `tile` rows, the first start and the last end. Each is `(rows, tiles)`."""
    starts, ends = ranges.unbind(1)
    last_ends = ends[:, tile - 1 :: tile]
    if ends.shape[1] % tile:
        last_ends = torch.cat([last_ends, ends[:, -1:]], dim=1)
    return starts[:, ::tile], last_ends


def spans(band: Band, side: Callable[[Band], Tensor], tile: int) -> tuple[Tensor, Tensor]:
    """`tile_spans` of `side(band)`, in the form that `Band.memo` takes."""
    return tile_spans(band.memo(side), tile)


def band_stride(ranges: Tensor) -> int:
    """From one batch row's ranges to the next one's, in contiguous `ranges` that all may share."""
    return 2 * ranges.shape[-1] if len(ranges) > 1 else 0


def visible_pairs(band: Band) -> float:
    """How many scores a batch row has, on average."""
    start, end = band.ranges.unbind(1)
    return int((end - start).sum()) / len(start)


def clip(band: Band, key_mask: Tensor) -> Band:
    """`band` without each batch row's leading and trailing padding, on the mask's device.

    This is the specification of the small kernel with which each GPU backend does the same.
    """
    index = torch.arange(band.keys, dtype=torch.int32, device=key_mask.device)
    first = torch.where(key_mask, index, band.keys).amin(-1)[:, None, None]
    last = torch.where(key_mask, index, -1).amax(-1)[:, None, None]
    return Band(band.table(key_mask.device, key_ranges).clamp(first, last + 1), band.keys)
