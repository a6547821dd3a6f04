"""Binds all of a persistent kernel's launch that does not depend on the addresses of tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_kernels.band import Band, band_stride, key_ranges, query_ranges
from ring_kernels.contract import Block, Settings
from ring_kernels.cuda.driver import Context, stream_handle, tensor_map
from ring_kernels.cuda.key_mask import Clipper
from ring_kernels.cuda.sm90.argument_structs import (
    BackwardArguments,
    ForwardArguments,
    Inputs,
    Write,
)
from ring_kernels.cuda.sm90.sweeps import choose_sweeps, sweep_order
from ring_kernels.cuda.sm90.variants import (
    ARCHITECTURE,
    QUERY_TILE,
    Features,
    MainKernel,
    backward_kernel,
    forward_kernel,
    padded_queries,
)
from ring_kernels.strides import aligned
from ring_kernels.tile_order import tile_order


class LaunchKey(NamedTuple):
    """All that a launch depends on, but for its band and its tensors' addresses and strides."""

    context: Context
    stream: int
    dtype: torch.dtype
    q_shape: torch.Size
    v_shape: torch.Size
    settings: Settings
    masked: bool
    spare_sms: int
    write: Write  # What the caller asks for.

    @property
    def features(self) -> Features:
        capped = self.settings.softcap is not None
        bfloat16 = self.dtype == torch.bfloat16
        return Features(bfloat16, self.q_shape[-1], self.v_shape[-1], capped, self.masked)

    @property
    def multiprocessors(self) -> int:
        return max(2, self.context.multiprocessors - self.spare_sms)  # A cluster needs two.


class Launch:
    """A kernel, its grid, and its arguments with the tensors of a step left blank."""

    def __init__(
        self,
        band: Band,
        key: LaunchKey,
        main: MainKernel,
        order: Tensor,
        arguments: ForwardArguments | BackwardArguments,
    ) -> None:
        context, (batch, n, heads, _), (_, m, kv_heads, _) = key.context, key.q_shape, key.v_shape
        by_key = isinstance(arguments, BackwardArguments)
        ranges = band.table(context.device, query_ranges if by_key else key_ranges)
        counter = context.counter(key.stream)
        self._kernel, self._stream = context.kernel(main.variant), stream_handle(key.stream)
        self._blocks = min(len(order), key.multiprocessors // main.cluster) * main.cluster
        self._keys_per_copy = main.keys_per_copy
        self._clipper = None
        if key.masked:
            self._clipper = Clipper(
                context, ARCHITECTURE, ranges, batch=batch, n=n, m=m, by_key=by_key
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
        )
        self._arguments = arguments
        self._tables = [ranges, order, counter]  # The arguments point into these.

    def new_arguments(self) -> Any:
        """A copy of the arguments for one step to fill in, so that threads can share a launch."""
        return type(self._arguments).from_buffer_copy(self._arguments)

    def start(self, arguments: Any, q: Tensor, block: Block) -> None:
        """Fill in aligned `q` and `block`, and launch."""
        k, v, inputs = aligned(block.k), aligned(block.v), arguments.inputs
        inputs.q = tensor_map(q, QUERY_TILE)
        inputs.k = tensor_map(k, self._keys_per_copy)
        inputs.v = tensor_map(v, self._keys_per_copy)
        if self._clipper is not None and block.key_mask is not None:
            clipped = self._clipper.start(block.key_mask, self._stream)
            inputs.ranges, inputs.key_mask = clipped.ranges, clipped.key_mask
        self._kernel.launch(self._blocks, self._stream, arguments)


def prepare_forward(band: Band, key: LaunchKey) -> Launch:
    (batch, _, heads, _), kv_heads = key.q_shape, key.v_shape[2]
    main = forward_kernel(key.features, heads // kv_heads)
    workers = key.multiprocessors // main.cluster
    recipe = tile_order, key_ranges, main.rows, batch, heads // main.heads, workers
    order = band.table(key.context.device, *recipe)
    return Launch(band, key, main, order, ForwardArguments(write=key.write))


def prepare_backward(band: Band, key: LaunchKey) -> Launch:
    """The launch adds to dK and dV, whatever was asked, if several works share a tile of them."""
    (batch, n, heads, _), kv_heads = key.q_shape, key.v_shape[2]
    main, group, workers = backward_kernel(key.features), heads // kv_heads, key.multiprocessors
    sweeps = band.memo(choose_sweeps, main.rows, batch * heads, group, workers)
    recipe = sweep_order, main.rows, batch, heads // sweeps.heads, workers, sweeps.section
    order = band.table(key.context.device, *recipe)
    arguments = BackwardArguments(
        padded_n=padded_queries(n),
        heads_per_work=sweeps.heads,
        period=sweeps.period,
        scale=key.settings.scale,
        write=Write.ADD_FLOAT if sweeps.heads < group else key.write,
    )
    return Launch(band, key, main, order, arguments)
