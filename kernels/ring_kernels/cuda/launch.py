"""The two persistent kernels' common launch: their grid, and their `struct Step`."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, key_ranges, query_ranges, schedule
from ring_kernels.contract import Block, Settings
from ring_kernels.cuda.driver import SHARED_MEMORY, Gpu, Kernel, Stream, tensor_map
from ring_kernels.cuda.sweeps import choose_sweeps, sweep_order
from ring_kernels.cuda.variants import (
    QUERY_TILE,
    Features,
    Program,
    backward_program,
    forward_program,
)
from ring_kernels.strides import aligned

_STEP = struct.Struct("PPP q iiiii ff 60x")  # After three tensor maps and the key mask.
_POINTER = struct.Struct("P")


class Launch(NamedTuple):
    """All of a launch that does not depend on the addresses of its tensors."""

    kernel: Kernel
    blocks: int
    stream: Stream
    k_tile: int
    fields: bytes
    tables: tuple[Tensor, ...]  # What `fields` point to.
    heads_per_work: int
    period: int  # The works after which the backward kernel's waves start anew.

    def start(self, q: Tensor, block: Block, rest: bytes) -> None:
        """Run on aligned `q`. `rest` holds the fields of `struct Arguments` that follow `step`."""
        k, v = aligned(block.k), aligned(block.v)
        key_mask = None if block.key_mask is None else block.key_mask.contiguous()
        arguments = (
            tensor_map(q, QUERY_TILE),
            tensor_map(k, self.k_tile),
            tensor_map(v, self.k_tile),
            _POINTER.pack(address(key_mask)),
            self.fields,
            rest,
        )
        self.kernel.launch(self.blocks, self.stream, b"".join(arguments))


def prepare(device: Gpu, backward: bool, q: Tensor, block: Block, settings: Settings) -> Launch:
    """The launch of a step on the current stream. Most are made once, and kept with their band."""
    signature = (
        device,
        device.stream(),
        backward,
        q.dtype,
        q.shape,
        block.v.shape,
        settings,
        block.spare_sms,
    )
    if block.key_mask is not None or torch.cuda.is_current_stream_capturing():
        return _prepare(block.band, *signature, block)
    return block.band.memo(_prepare, *signature)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _prepare(
    band: Band,
    device: Gpu,
    stream: int,
    backward: bool,
    dtype: torch.dtype,
    q_shape: torch.Size,
    v_shape: torch.Size,
    settings: Settings,
    spare_sms: int,
    block: Block | None = None,
) -> Launch:
    """All arguments but `block`, which only a launch that is not kept gets, are its signature."""
    (batch, n, heads, d), (_, m, kv_heads, dv) = q_shape, v_shape
    group, workers = heads // kv_heads, max(2, device.multiprocessors - spare_sms)
    masked = block is not None and block.key_mask is not None
    features = Features(dtype == torch.bfloat16, d, dv, settings.softcap is not None, masked)
    where = torch.device("cuda", device.index)
    if backward:
        program, side = backward_program(features), query_ranges
        units, rows = batch * heads, program.rows
        share, section, period = band.memo(choose_sweeps, rows, units, group, workers)
        order = band.table(where, sweep_order, rows, batch, heads // share, workers, section)
    else:
        program, side = forward_program(features, group), key_ranges
        share, workers, period = program.heads, workers // program.cluster, 1
        order = band.table(where, schedule, side, program.rows, batch, heads // share, workers)

    ranges = (band if block is None else block.unpadded_band()).table(where, side)
    tables = (ranges, order, device.counter(stream))
    works = len(order)
    fields = _STEP.pack(
        *(table.data_ptr() for table in tables),
        ranges.stride(0) if len(ranges) > 1 else 0,
        *(works, n, m, heads, group),
        *settings.base_two_scales(),
    )
    blocks = min(works, workers) * program.cluster
    kernel = _load(device, program)
    return Launch(kernel, blocks, Stream(stream), program.k_tile, fields, tables, share, period)


@functools.cache
def _load(device: Gpu, program: Program) -> Kernel:
    return Kernel(program.file, program.name, program.macros, program.threads, SHARED_MEMORY)
