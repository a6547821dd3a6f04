"""A CUDA step's launch, bound to all that does not depend on the addresses of tensors.

A band's first step picks the kernel's variant, lists its work items and fills in most arguments.
With a key mask, a launch of `clip_band.cu` goes before each one of the main kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, band_stride, key_ranges, query_ranges
from ring_kernels.cache import Cache
from ring_kernels.contract import Block, Features, Settings
from ring_kernels.cuda.compiler import Architecture, Variant
from ring_kernels.cuda.driver import Context, stream_handle
from ring_kernels.cuda.family import (
    QUERY_TILE,
    WARP_ROWS,
    DqWrites,
    Family,
    MainKernel,
    padded_queries,
)
from ring_kernels.cuda.structs import (
    BackwardArguments,
    ClipArguments,
    ForwardArguments,
    Inputs,
    SeenKeys,
    Write,
)
from ring_kernels.cuda.work_items import (
    ForwardItems,
    ForwardShape,
    backward_cost,
    backward_order,
    choose_backward_items,
    forward_cost,
    forward_order,
    rising_order,
    split_backward,
    split_forward,
)
from ring_kernels.strides import aligned

_MOST_LAYOUTS = 256  # A launch remembers this many layers' addresses of Q, K and V.
_CLIP_THREADS = 1024  # `kThreads` in `clip_band.cu`.
_CLIP_ROWS_PER_BLOCK = 4096
_MOST_CLIP_BLOCKS_PER_ROW = 32


class LaunchKey(NamedTuple):
    """All that a launch depends on, but for its band and its tensors' addresses and strides."""

    family: Family
    context: Context
    stream: int
    dtype: torch.dtype
    q_shape: torch.Size
    v_shape: torch.Size
    settings: Settings
    masked: bool
    spare_sms: int
    all_heads: int  # `q_shape` has only the heads that the launch serves.
    write: Write  # What the caller asks for.

    @property
    def features(self) -> Features:
        capped = self.settings.softcap is not None
        return Features(self.dtype, self.q_shape[-1], self.v_shape[-1], capped, self.masked)

    @property
    def multiprocessors(self) -> int:
        return max(2, self.context.multiprocessors - self.spare_sms)  # A cluster needs two.


class BoundLaunch:
    """A kernel, its grid, and its arguments with the tensors of a step left blank."""

    def __init__(
        self,
        band: Band,
        key: LaunchKey,
        main: MainKernel,
        order: Tensor,
        splits: Tensor | None,
        arguments: ForwardArguments | BackwardArguments,
        arrivals: Tensor | None = None,
        partial_floats: int = 0,
    ) -> None:
        context, (batch, n, heads, _), (_, m, kv_heads, _) = key.context, key.q_shape, key.v_shape
        by_key = isinstance(arguments, BackwardArguments)
        ranges = band.table(context.device, query_ranges if by_key else key_ranges)
        counter = context.counter(key.stream)
        self._kernel, self._stream = context.kernel(main.variant), stream_handle(key.stream)
        self._blocks = min(len(order), key.multiprocessors // main.cluster) * main.cluster
        self._all_blocks = key.multiprocessors // main.cluster * main.cluster
        self._describe, self._keys_per_copy = key.family.describe, main.keys_per_copy
        self._clipper = None
        if key.masked:
            self._clipper = Clipper(
                context, key.family.architecture, ranges, batch=batch, n=n, m=m, by_key=by_key
            )
        logit_scale, tanh_scale = key.settings.base_two_scales()
        arguments.inputs = Inputs(
            ranges=ranges.data_ptr(),
            order=order.data_ptr(),
            counter=counter.data_ptr(),
            band_stride=self._clipper.band_stride if self._clipper else band_stride(ranges),
            items=len(order),
            n=n,
            m=m,
            heads=heads,
            group=heads // kv_heads,
            all_heads=key.all_heads,
            logit_scale=logit_scale,
            tanh_scale=tanh_scale,
            splits=None if splits is None else splits.data_ptr(),
        )
        by_query = band.table(context.device, key_ranges)
        if isinstance(arguments, BackwardArguments):
            arguments.centres.keys = SeenKeys(
                ranges=by_query.data_ptr(), band_stride=band_stride(by_query), n=n, m=m
            )
        self._arguments = arguments
        self._filled = Cache(budget=0, always_kept=_MOST_LAYOUTS)
        # The arguments point into these.
        self._tables = ranges, by_query, order, splits, counter, arrivals
        self.partial_floats = partial_floats  # The workspace that a forward step needs.
        self.stages_out = main.stages_out and key.write == Write.ROUNDED
        self.rounds_dq = main.rounds_dq

    def fill(self, q: Tensor, block: Block) -> tuple[Any, list[Tensor]]:
        """New arguments that describe `q`, K and V, and the copies to keep until `start`.

        The allocator hands out the same few addresses, so most descriptions are found again.
        """
        k, v, copies = block.k, block.v, []
        layout = q.data_ptr(), k.data_ptr(), v.data_ptr(), q.stride(), k.stride(), v.stride()
        filled = self._filled.get(layout)
        if filled is None:
            filled = type(self._arguments).from_buffer_copy(self._arguments)
            inputs, keys = filled.inputs, self._keys_per_copy
            for name, x, tokens in (("q", q, QUERY_TILE), ("k", k, keys), ("v", v, keys)):
                readable = aligned(x)
                setattr(inputs, name, self._describe(readable, tokens))
                if name == "k" and isinstance(filled, BackwardArguments):
                    filled.centres.keys.k = readable.data_ptr(), readable.stride()[:3]
                if readable is not x:
                    copies.append(readable)
            if not copies:
                self._filled.put(layout, filled)
        return type(filled).from_buffer_copy(filled), copies  # Threads may share a launch.

    def start(self, arguments: Any, key_mask: Tensor | None) -> "Clipped | None":
        """Launch. With a key mask, `arguments` point into the result from then on."""
        clipped, blocks = None, self._blocks
        if self._clipper is not None and key_mask is not None:
            clipped, inputs = self._clipper.start(key_mask, self._stream), arguments.inputs
            inputs.ranges, inputs.key_mask = clipped.ranges, clipped.key_mask
        if isinstance(arguments, BackwardArguments):
            centres = arguments.centres
            if clipped is not None:
                centres.keys.key_mask, centres.keys.unpadded = clipped.key_mask, clipped.unpadded
            if centres.stored:  # Blocks without a work item still take their share of these.
                blocks = self._all_blocks
        self._kernel.launch(blocks, self._stream, arguments)
        return clipped


@torch.inference_mode()  # It makes each of the many small operations cheaper.
def prepare_forward(band: Band, key: LaunchKey) -> BoundLaunch:
    (batch, _, heads, _), kv_heads, device = key.q_shape, key.v_shape[2], key.context.device
    reach = key.settings.keys_per_query, key.settings.chunked
    main = band.memo(_forward_kernel, key.family, key.features, heads // kv_heads, *reach)
    shape = _forward_shape(main, heads // kv_heads)
    workers = key.multiprocessors * main.workers_per_block // main.cluster
    items = ForwardItems(shape, batch, heads // shape.packed, workers)
    arguments = ForwardArguments(write=key.write)
    split = band.memo(split_forward, items) if main.split_kv else None
    if main.split_kv is None or split is None:
        order = band.table(device, forward_order, items)
        return BoundLaunch(band, key, main, order, None, arguments)

    # Each warp has a counter and a partial result for each split, as `merge_splits` lays them out.
    main, counters = main._replace(variant=main.split_kv), main.rows // WARP_ROWS
    floats = counters * 32 * (key.family.padded(key.features).padded_dv // 2 + 4)
    arrivals = torch.zeros(split.slots * counters, dtype=torch.int32, device=device)
    arguments.arrivals = arrivals.data_ptr()
    order, splits = split.on(device)
    return BoundLaunch(band, key, main, order, splits, arguments, arrivals, split.slots * floats)


def _forward_kernel(
    band: Band, family: Family, features: Features, group: int, keys_per_query: float, chunked: bool
) -> MainKernel:
    kernels = family.forwards(features, keys_per_query, chunked)
    return _fastest(kernels, lambda main: forward_cost(band, _forward_shape(main, group)))


def _fastest(kernels: list[MainKernel], cost: Callable[[MainKernel], float]) -> MainKernel:
    """Pairs of blocks load half as much, but their larger items reach further outside the band."""
    if len(kernels) == 1:
        return kernels[0]
    return min(kernels, key=lambda main: cost(main) / main.speed)


def _forward_shape(main: MainKernel, group: int) -> ForwardShape:
    return ForwardShape(main.rows // QUERY_TILE, group if main.packs_group else 1, main.columns)


@torch.inference_mode()
def prepare_backward(band: Band, key: LaunchKey) -> BoundLaunch:
    """If several work items share a tile of dK and dV, the launch does not write them as was asked.

    It then adds to them, or if it must be deterministic, stores each item's share apart in fp32.
    """
    (batch, n, heads, _), kv_heads, device = key.q_shape, key.v_shape[2], key.context.device
    ordered, group = key.settings.deterministic, heads // kv_heads
    main = band.memo(_backward_kernel, key.family, key.features, key.family.dq_writes(key.settings))
    workers = key.multiprocessors // main.cluster
    items = band.memo(choose_backward_items, main.rows, batch * heads, group, workers, ordered)
    sizes = main.rows, batch, heads // items.heads, workers
    write, splits = key.write, None
    if items.heads < group:
        write = Write.FLOAT if ordered else Write.ADD_FLOAT
    if ordered:
        order = band.table(device, rising_order, *sizes, items.section)
    elif split := band.memo(split_backward, items, _bytes_to_add(key, write), *sizes):
        (order, splits), write = split.on(device), Write.ADD_FLOAT
    else:
        order = band.table(device, backward_order, *sizes, items.section)
    arguments = BackwardArguments(
        padded_n=padded_queries(n),
        heads_per_item=items.heads,
        period=items.period,
        first_wave=items.rises_first,
        scale=key.settings.scale,
        write=write,
    )
    return BoundLaunch(band, key, main, order, splits, arguments)


def _backward_kernel(
    band: Band, family: Family, features: Features, writes: DqWrites
) -> MainKernel:
    return _fastest(family.backwards(features, writes), lambda main: backward_cost(band, main.rows))


def _bytes_to_add(key: LaunchKey, write: Write) -> tuple[int, ...]:
    """The traffic of each pass over dK and dV that adding in fp32 needs, and `write` does not."""
    elements = math.prod(key.v_shape[:3]) * (key.q_shape[-1] + key.v_shape[-1])
    zero, round_off = 4 * elements, (4 + 2) * elements
    return {Write.ADD_FLOAT: (), Write.FLOAT: (zero,), Write.ROUNDED: (zero, round_off)}[write]


class Clipped(NamedTuple):
    """The addresses of what a main kernel reads."""

    ranges: int
    key_mask: int
    unpadded: int
    memory: Tensor  # Holds them all, so keep it until that kernel is launched.


def clip_variant(architecture: Architecture) -> Variant:
    return Variant(architecture, "clip_band.cu", "clip_band", ("-DBFLOAT16=1",), _CLIP_THREADS)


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
        self._kept_offset = self._ranges_bytes + 2 * batch * ranges.itemsize
        self._bytes = self._kept_offset + batch * m
        blocks_per_row = min(-(-max(n, m) // _CLIP_ROWS_PER_BLOCK), _MOST_CLIP_BLOCKS_PER_ROW)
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
        unpadded, kept = ranges + self._ranges_bytes, ranges + self._kept_offset
        arguments = ClipArguments.from_buffer_copy(self._arguments)
        arguments.mask, arguments.kept, arguments.clipped = key_mask.data_ptr(), kept, ranges
        arguments.unpadded = unpadded
        arguments.mask_batch_stride, arguments.mask_key_stride = key_mask.stride()
        self._kernel.launch(self._blocks, stream, arguments)
        return Clipped(ranges, kept, unpadded, memory)
