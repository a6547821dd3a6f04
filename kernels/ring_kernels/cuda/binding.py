"""Binds all of a persistent kernel's launch that does not depend on the addresses of tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, band_stride, key_ranges, query_ranges
from ring_kernels.cache import Cache
from ring_kernels.contract import Block, Features, Settings
from ring_kernels.cuda.argument_structs import (
    BackwardArguments,
    ForwardArguments,
    Inputs,
    Write,
)
from ring_kernels.cuda.driver import Context, stream_handle
from ring_kernels.cuda.family import (
    QUERY_TILE,
    WARP_ROWS,
    Family,
    MainKernel,
    padded_queries,
)
from ring_kernels.cuda.key_mask import Clipper
from ring_kernels.cuda.sweeps import choose_sweeps, rising_order, sweep_order
from ring_kernels.cuda.work_lists import (
    ForwardWorks,
    backward_cost,
    cut_backward,
    cut_forward,
    forward_cost,
    forward_order,
)
from ring_kernels.strides import aligned

_MOST_LAYOUTS = 256  # A launch remembers this many layers' addresses of Q, K and V.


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
    borrowed_sms: int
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
        cuts: Tensor | None,
        arguments: ForwardArguments | BackwardArguments,
        arrivals: Tensor | None = None,
        partial_floats: int = 0,
    ) -> None:
        context, (batch, n, heads, _), (_, m, kv_heads, _) = key.context, key.q_shape, key.v_shape
        by_key = isinstance(arguments, BackwardArguments)
        ranges = band.table(context.device, query_ranges if by_key else key_ranges)
        counter = context.counter(key.stream)
        self._kernel, self._stream = context.kernel(main.variant), stream_handle(key.stream)
        usable = min(key.multiprocessors + key.borrowed_sms, context.multiprocessors)
        self._blocks = min(len(order), usable // main.cluster) * main.cluster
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
            works=len(order),
            n=n,
            m=m,
            heads=heads,
            group=heads // kv_heads,
            logit_scale=logit_scale,
            tanh_scale=tanh_scale,
            cuts=None if cuts is None else cuts.data_ptr(),
        )
        self._arguments = arguments
        self._filled = Cache(budget=0, always_kept=_MOST_LAYOUTS)
        self._tables = ranges, order, cuts, counter, arrivals  # The arguments point into these.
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
                if readable is not x:
                    copies.append(readable)
            if not copies:
                self._filled.put(layout, filled)
        return type(filled).from_buffer_copy(filled), copies  # Threads may share a launch.

    def start(self, arguments: Any, key_mask: Tensor | None) -> None:
        if self._clipper is not None and key_mask is not None:
            clipped, inputs = self._clipper.start(key_mask, self._stream), arguments.inputs
            inputs.ranges, inputs.key_mask = clipped.ranges, clipped.key_mask
        self._kernel.launch(self._blocks, self._stream, arguments)


def prepare_forward(band: Band, key: LaunchKey) -> BoundLaunch:
    main, device = _forward_kernel(band, key), key.context.device
    works, arguments = _forward_works(key, main), ForwardArguments(write=key.write)
    cut = band.memo(cut_forward, works) if main.split_kv else None
    if main.split_kv is None or cut is None:
        order = band.table(device, forward_order, works)
        return BoundLaunch(band, key, main, order, None, arguments)

    # Each warp has a counter and a partial result for each piece, as `join_pieces` lays them out.
    split, counters = main._replace(variant=main.split_kv), main.rows // WARP_ROWS
    floats = counters * 32 * (key.family.padded(key.features).padded_dv // 2 + 4)
    arrivals = torch.zeros(cut.slots * counters, dtype=torch.int32, device=device)
    arguments.arrivals = arrivals.data_ptr()
    order, cuts = cut.order.on(device), cut.cuts.on(device)
    return BoundLaunch(band, key, split, order, cuts, arguments, arrivals, cut.slots * floats)


def _forward_kernel(band: Band, key: LaunchKey) -> MainKernel:
    kernels = key.family.forwards(key.features, key.settings.keys_per_query, key.settings.chunked)
    return _fastest(kernels, lambda main: forward_cost(band, _forward_works(key, main)))


def _fastest(kernels: list[MainKernel], cost: Callable[[MainKernel], float]) -> MainKernel:
    """Pairs of blocks load half as much, but their larger works reach further outside the band."""
    if len(kernels) == 1:
        return kernels[0]
    return min(kernels, key=lambda main: cost(main) / main.speed)


def _forward_works(key: LaunchKey, main: MainKernel) -> ForwardWorks:
    (batch, _, heads, _), kv_heads = key.q_shape, key.v_shape[2]
    packed = heads // kv_heads if main.packs_group else 1
    workers = key.multiprocessors * main.teams // main.cluster
    slabs = main.rows // QUERY_TILE
    return ForwardWorks(slabs, packed, main.columns, batch, heads // packed, workers)


def prepare_backward(band: Band, key: LaunchKey) -> BoundLaunch:
    """If several works share a tile of dK and dV, the launch does not write them as was asked.

    It then adds to them, or if it must be deterministic, stores each work's share apart in fp32.
    """
    (batch, n, heads, _), kv_heads, device = key.q_shape, key.v_shape[2], key.context.device
    ordered, group = key.settings.deterministic, heads // kv_heads
    main = _backward_kernel(band, key)
    workers = key.multiprocessors // main.cluster
    sweeps = band.memo(choose_sweeps, main.rows, batch * heads, group, workers, ordered)
    works = main.rows, batch, heads // sweeps.heads, workers
    write, cuts = key.write, None
    if sweeps.heads < group:
        write = Write.FLOAT if ordered else Write.ADD_FLOAT
    if ordered:
        order = band.table(device, rising_order, *works, sweeps.section)
    elif cut := band.memo(cut_backward, sweeps, _bytes_to_add(key, write), *works):
        order, cuts, write = cut.order.on(device), cut.cuts.on(device), Write.ADD_FLOAT
    else:
        order = band.table(device, sweep_order, *works, sweeps.section)
    arguments = BackwardArguments(
        padded_n=padded_queries(n),
        heads_per_work=sweeps.heads,
        period=sweeps.period,
        first_wave=sweeps.rises_first,
        scale=key.settings.scale,
        write=write,
    )
    return BoundLaunch(band, key, main, order, cuts, arguments)


def _backward_kernel(band: Band, key: LaunchKey) -> MainKernel:
    kernels = key.family.backwards(key.features, key.family.dq_writes(key.settings))
    return _fastest(kernels, lambda main: band.memo(backward_cost, main.rows))


def _bytes_to_add(key: LaunchKey, write: Write) -> tuple[int, ...]:
    """The traffic of each pass over dK and dV that adding in fp32 needs, and `write` does not."""
    elements = math.prod(key.v_shape[:3]) * (key.q_shape[-1] + key.v_shape[-1])
    zero, round_off = 4 * elements, (4 + 2) * elements
    return {Write.ADD_FLOAT: (), Write.FLOAT: (zero,), Write.ROUNDED: (zero, round_off)}[write]
