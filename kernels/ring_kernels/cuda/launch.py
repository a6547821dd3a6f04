"""The two persistent kernels' common launch: their grid, and their `struct Step`."""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, key_ranges, query_ranges, schedule, section_size, tile_spans
from ring_kernels.contract import Block, Settings
from ring_kernels.cuda.driver import SHARED_MEMORY, Gpu, Kernel, Stream, tensor_map
from ring_kernels.cuda.variants import Features, Program, backward_program, forward_program
from ring_kernels.strides import aligned

_STEP = struct.Struct("PPP q iiiii ff 60x")  # After three tensor maps and the key mask.
_POINTER = struct.Struct("P")


class Launch(NamedTuple):
    """All of a launch that does not depend on the addresses of its tensors."""

    kernel: Kernel
    blocks: int
    stream: Stream
    q_tile: int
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
            tensor_map(q, self.q_tile),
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
    side: Callable[[Band], Tensor]
    share: int  # The query heads of one work.
    if backward:
        program, side = backward_program(features), query_ranges
        share = band.memo(_heads_per_work, program.rows, batch * heads, group, workers)
        q_tile, k_tile = program.step, program.rows
    else:
        program, side = forward_program(features, group), key_ranges
        share, workers = program.cluster, workers // program.cluster
        q_tile, k_tile = program.rows, program.step // program.cluster

    where = torch.device("cuda", device.index)
    ranges = (band if block is None else block.unpadded_band()).table(where, side)
    tiles, units = -(-(m if backward else n) // program.rows), batch * heads // share
    section = section_size(tiles, units, workers) if backward and share > 1 else 1
    order = band.table(where, schedule, side, program.rows, batch, heads // share, workers, section)
    tables = (ranges, order, device.counter(stream))
    works = len(order)
    fields = _STEP.pack(
        *(table.data_ptr() for table in tables),
        ranges.stride(0) if len(ranges) > 1 else 0,
        *(works, n, m, heads, group),
        *settings.base_two_scales(),
    )
    blocks = min(works, workers) * program.cluster
    period = tiles * section if section > 1 else works
    kernel = _load(device, program)
    return Launch(kernel, blocks, Stream(stream), q_tile, k_tile, fields, tables, share, period)


def _heads_per_work(band: Band, rows: int, units: int, group: int, workers: int) -> int:
    """How many of a group's query heads one block of the backward kernel sums.

    All of them is cheapest, but for two cases. Blocks pass the queries at different times unless
    all tiles end at the same query and are either alike or many, and then only one head's queries
    stay in the L2 cache. And the costliest tile must not keep its block much longer than others.
    """
    start, end = tile_spans(band.memo(query_ranges), rows).unbind(1)
    costs = (end - start).float()
    ragged = ((costs > 0) & (end < end.amax(1, keepdim=True))).any()
    if ragged or (costs.shape[1] < 32 and costs.min() < costs.max()):
        return 1
    # A little over half of a block's fair share, so that two waves of equal tiles stay whole.
    limit = 0.55 * float(costs.sum(1).mean()) * units / workers
    divisors = (size for size in range(group, 0, -1) if group % size == 0)
    return next((size for size in divisors if size * float(costs.max()) <= limit), 1)


@functools.cache
def _load(device: Gpu, program: Program) -> Kernel:
    return Kernel(program.file, program.name, program.macros, program.threads, SHARED_MEMORY)
