"""The step contract for any family of kernels: what is allocated, and what is launched."""

import functools

import torch
from torch import Tensor

from ring_kernels.cache import LaunchCache, current_stream
from ring_kernels.contract import (
    Block,
    Carry,
    Features,
    Gradients,
    Partial,
    Rows,
    Saved,
    Settings,
    deliver,
    new_gradients,
)
from ring_kernels.cuda.driver import Context, Kernel, context_of, stream_handle
from ring_kernels.cuda.family import (
    QUERY_TILE,
    WARP_ROWS,
    DqWrites,
    Family,
    padded_queries,
)
from ring_kernels.cuda.launches import BoundLaunch, LaunchKey, prepare_backward, prepare_forward
from ring_kernels.cuda.rows import round_rows
from ring_kernels.cuda.structs import (
    BackwardArguments,
    DqSums,
    RoundingArguments,
    StatisticsArguments,
    Struct,
    Write,
)
from ring_kernels.strides import aligned, row_alignment

_FIRST_STAMP = 1  # A stamp of 0 marks a tile of dQ that nothing has written.
_forward_launches = LaunchCache(prepare_forward)
_backward_launches = LaunchCache(prepare_backward)


def forward(
    family: Family, q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial
) -> None:
    write = Write.ROUNDED if result.out.dtype == q.dtype else Write.FLOAT
    all_heads, q, out = q.shape[2], block.of_heads(q), block.of_heads(result.out)
    with context_of(q.get_device()) as context:
        key = _key(family, context, q, all_heads, block, settings, write)
        launch = _forward_launches.get(block.band, key)
        arguments, _copies = launch.fill(q, block)
        arguments.out, arguments.lse = out.data_ptr(), _address(result.lse, block, 1)
        if launch.stages_out:
            arguments.staged_out = family.describe(out, WARP_ROWS)
        if carry.out is not None:
            arguments.carry = _address(carry.out, block, 2)
        arguments.carries_lse = carry.lse is not None
        if launch.partial_floats:
            partials = result.lse.new_empty(launch.partial_floats)
            arguments.partials = partials.data_ptr()
        launch.start(arguments, block.key_mask)


class Backward:
    def __init__(self, family: Family, saved: Saved, settings: Settings) -> None:
        self._q, self._dout, self._settings = aligned(saved.q), aligned(saved.dout), settings
        self._family, self._context = family, context_of(saved.q.get_device())
        batch, n, heads, d = saved.q.shape
        capped, padded_n = settings.softcap is not None, padded_queries(n)
        self._features = Features(saved.q.dtype, d, saved.out.shape[-1], capped)
        self._row_blocks = batch * heads * padded_n // QUERY_TILE
        self._statistics = saved.lse.new_empty(batch, heads, padded_n, 4)
        self._sums = saved.lse.new_empty(batch, heads, padded_n, -(-d // 8) * 8)
        self._dq_sums = DqSums(data=self._sums.data_ptr(), n=n, padded_n=padded_n, heads=heads)
        self._next_stamp = _FIRST_STAMP
        if family.dq_writes(settings) != DqWrites.ADD_TO_ZEROS:
            tiles = padded_n // QUERY_TILE
            self._stamps = saved.lse.new_empty(batch, heads, tiles, dtype=torch.int32)
            self._dq_sums.stamps = self._stamps.data_ptr()
        self.delta = saved.lse.new_empty(batch, heads, n)

        out = aligned(saved.out)
        dlse = None if saved.dlse is None else saved.dlse.contiguous()
        arguments = StatisticsArguments(
            dq_sums=self._dq_sums,
            out=_strided(out),
            dout=_strided(self._dout),
            lse=saved.lse.data_ptr(),
            dlse=None if dlse is None else dlse.data_ptr(),
            statistics=self._statistics.data_ptr(),
            deltas=self.delta.data_ptr(),
            logit_scale=settings.base_two_scales()[0],
        )
        with self._context:
            self._launch_by_rows("row_statistics", arguments)

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        q, all_heads = block.of_heads(self._q), self._q.shape[2]
        direct = into is not None and _writable(into.dk) and _writable(into.dv)
        write = Write.ROUNDED if dtype == q.dtype else Write.FLOAT
        if into is not None and direct and into.add:
            write = Write.ADD_FLOAT
        with self._context as context:
            key = _key(self._family, context, q, all_heads, block, self._settings, write)
            launch = _backward_launches.get(block.band, key)
            arguments, _copies = launch.fill(q, block)
            is_only = last and self._next_stamp == _FIRST_STAMP and block.heads is None
            if launch.rounds_dq and is_only:
                arguments.rounded_dq = self._dq.data_ptr()
            if self._settings.deterministic and arguments.heads_per_item < arguments.inputs.group:
                return self._step_in_shares(launch, arguments, block, dtype, into)
            # The launch may have to add where a store was asked for, and then needs fp32 zeros.
            needs_zeros = arguments.write != write
            if needs_zeros and into is not None and write == Write.ROUNDED:
                return self._step_through_sums(launch, arguments, block, into)
            sum_dtype = torch.float32 if needs_zeros else dtype
            direct = direct and sum_dtype == dtype
            dk, dv, _ = into if into is not None and direct else new_gradients(block, sum_dtype)
            if needs_zeros:
                dk.zero_()
                dv.zero_()
            self._start(launch, arguments, block, dk, dv)
        if into is not None and not direct:
            return deliver(dk, dv, into)
        if sum_dtype != dtype:
            dk = dk.to(dtype)  # Round one at a time, so that the first fp32 copy is freed early.
            dv = dv.to(dtype)
        return dk, dv

    def _step_through_sums(
        self, launch: BoundLaunch, arguments: BackwardArguments, block: Block, into: Gradients
    ) -> tuple[Tensor, Tensor]:
        """A gather's small launches come this way, so one kernel clears, and one rounds."""
        d, dv = block.k.shape[3], block.v.shape[3]
        first_value = -(-d // 8) * 8
        sums = self._sums.new_zeros(*block.k.shape[:3], first_value + -(-dv // 8) * 8)
        found = Rows(sums.narrow(3, 0, d), sums.narrow(3, first_value, dv))
        self._start(launch, arguments, block, *found)
        round_rows(self._family, self._context, found, Rows(into.dk, into.dv))
        return into.dk, into.dv

    def _step_in_shares(
        self,
        launch: BoundLaunch,
        arguments: BackwardArguments,
        block: Block,
        dtype: torch.dtype,
        into: Gradients | None,
    ) -> tuple[Tensor, Tensor]:
        """The work items that share a K/V head each store a head of their own, which are summed."""
        shares = arguments.inputs.group // arguments.heads_per_item
        dk, dv = (
            self._sums.new_empty(*x.shape[:3], shares, x.shape[3]) for x in (block.k, block.v)
        )
        self._start(launch, arguments, block, dk.flatten(2, 3), dv.flatten(2, 3))
        dk = dk.sum(3)
        dv = dv.sum(3)
        return (dk.to(dtype), dv.to(dtype)) if into is None else deliver(dk, dv, into)

    def _start(
        self,
        launch: BoundLaunch,
        arguments: BackwardArguments,
        block: Block,
        dk: Tensor,
        dv: Tensor,
    ) -> None:
        arguments.dk, arguments.dv = _strided(dk), _strided(dv)
        arguments.dout = self._family.describe(block.of_heads(self._dout), QUERY_TILE)
        arguments.statistics = _address(self._statistics, block, 1)
        arguments.dq = _address(self._sums, block, 1)
        if self._dq_sums.stamps:
            arguments.stamps = _address(self._stamps, block, 1)
        arguments.first_stamp = self._next_stamp
        self._next_stamp += -(-block.band.keys // QUERY_TILE)  # No tile of keys is smaller.
        launch.start(arguments, block.key_mask)

    def finish(self) -> Tensor:
        dq, scale = self._dq, self._settings.scale
        arguments = RoundingArguments(dq_sums=self._dq_sums, dq=dq.data_ptr(), scale=scale)
        with self._context:
            self._launch_by_rows("round_dq", arguments)
        return dq

    @functools.cached_property
    def _dq(self) -> Tensor:
        """It is made as late as possible: when a kernel is about to write it."""
        return torch.empty_like(self._q, memory_format=torch.contiguous_format)

    def _launch_by_rows(self, name: str, arguments: Struct) -> None:
        stream = stream_handle(current_stream(self._context.index))
        _load_row_kernel(self._family, self._context, self._features, name).launch(
            self._row_blocks, stream, arguments
        )


@functools.cache
def _load_row_kernel(family: Family, context: Context, features: Features, name: str) -> Kernel:
    return context.kernel(family.row_kernel(features, name))


def _key(
    family: Family,
    context: Context,
    q: Tensor,
    all_heads: int,
    block: Block,
    settings: Settings,
    write: Write,
) -> LaunchKey:
    stream, masked = current_stream(context.index), block.key_mask is not None
    return LaunchKey(
        family,
        context,
        stream,
        q.dtype,
        q.shape,
        block.v.shape,
        settings,
        masked,
        block.spare_sms,
        all_heads,
        write,
    )


def _address(x: Tensor, block: Block, dim: int) -> int:
    """Where the part of `x` begins that `block.of_heads` would give, without making that view."""
    if block.heads is None:
        return x.data_ptr()
    return x.data_ptr() + block.heads.start * x.stride(dim) * x.itemsize


def _strided(x: Tensor) -> tuple[int, tuple[int, ...]]:
    """`x` as a `Gradient` or a `StridedInput`: its data, and the strides of its rows."""
    return x.data_ptr(), x.stride()[:3]


def _writable(x: Tensor) -> bool:
    """Whether the rows of `x` are aligned for the widest stores that `GlobalRows` would use."""
    width = 2 if x.dtype == torch.float32 else 8
    return x.shape[-1] % width != 0 or row_alignment(x) >= width
