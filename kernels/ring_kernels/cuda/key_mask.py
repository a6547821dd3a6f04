"""The launch of `clip_band.cu`, which runs before each main kernel that has a key mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import band_stride
from ring_kernels.cuda.architecture import Architecture, Variant
from ring_kernels.cuda.driver import Context
from ring_kernels.cuda.structs import ClipArguments

_THREADS = 1024  # `kThreads` in the source.
_ROWS_PER_BLOCK = 4096
_MOST_BLOCKS_PER_ROW = 32


class Clipped(NamedTuple):
    """The addresses of what a main kernel reads."""

    ranges: int
    key_mask: int
    memory: Tensor  # Holds both, so keep it until that kernel is launched.


def clip_variant(architecture: Architecture) -> Variant:
    return Variant(architecture, "clip_band.cu", "clip_band", ("-DBFLOAT16=1",), _THREADS)


class Clipper:
    """Clips `ranges`, which are by query or `by_key`, to one key mask after another."""

    def __init__(
        self,
        context: Context,
        architecture: Architecture,
        ranges: Tensor,
        *,
        batch: int,
        n: int,
        m: int,
        by_key: bool,
    ) -> None:
        self._kernel, self._ranges = context.kernel(clip_variant(architecture)), ranges
        self.band_stride = 2 * ranges.shape[-1]  # That of the clipped ranges.
        self._ranges_bytes = batch * self.band_stride * ranges.itemsize
        self._bytes = self._ranges_bytes + batch * m
        blocks_per_row = min(-(-max(n, m) // _ROWS_PER_BLOCK), _MOST_BLOCKS_PER_ROW)
        self._blocks = batch * blocks_per_row
        self._arguments = ClipArguments(
            ranges=ranges.data_ptr(),
            band_stride=band_stride(ranges),
            n=n,
            m=m,
            by_key=by_key,
            blocks_per_row=blocks_per_row,
        )

    def start(self, key_mask: Tensor, stream: object) -> Clipped:
        memory = key_mask.new_empty(self._bytes, dtype=torch.uint8)
        ranges = memory.data_ptr()
        kept = ranges + self._ranges_bytes
        arguments = ClipArguments.from_buffer_copy(self._arguments)
        arguments.mask, arguments.kept, arguments.clipped = key_mask.data_ptr(), kept, ranges
        arguments.mask_batch_stride, arguments.mask_key_stride = key_mask.stride()
        self._kernel.launch(self._blocks, stream, arguments)
        return Clipped(ranges, kept, memory)
