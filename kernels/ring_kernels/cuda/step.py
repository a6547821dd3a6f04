"""The step contract for any family of kernels: what is allocated, and what is launched."""

import torch
from torch import Tensor

from ring_kernels.cache import LaunchCache, current_stream
from ring_kernels.contract import (
    Block,
    Carry,
    Gradients,
    Partial,
    Rows,
    Saved,
    Settings,
    deliver,
    new_gradients,
)
from ring_kernels.cuda.driver import Context, context_of
from ring_kernels.cuda.family import (
    QUERY_TILE,
    WARP_ROWS,
    Family,
)
from ring_kernels.cuda.launches import BoundLaunch, LaunchKey, prepare_backward, prepare_forward
from ring_kernels.cuda.query_side import QuerySide, strided
from ring_kernels.cuda.rows import round_rows
from ring_kernels.cuda.structs import (
    BackwardArguments,
    Write,
)
from ring_kernels.strides import aligned, row_alignment

_FIRST_STAMP = 1  # A stamp of 0 marks a tile of dQ that nothing has written.
_FEW_GRADIENTS = 2**22  # For so many elements of dK, launches cost more than memory does.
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
        self._family, self._settings, self._q = family, settings, aligned(saved.q)
        self._context = context_of(saved.q.get_device())
        self._next_stamp, self._group = _FIRST_STAMP, 1
        self._begun: set[range | None] = set()  # The heads that have had a step.
        with self._context as context:
            self._queries = QuerySide(family, context, saved, settings)
        self.delta = self._queries.delta

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        q, all_heads, queries = block.of_heads(self._q), self._q.shape[2], self._queries
        first_head = 0 if block.heads is None else block.heads.start
        is_only = last and not self._begun and block.heads is None
        direct = into is not None and _writable(into.dk) and _writable(into.dv)
        write = Write.ROUNDED if dtype == q.dtype else Write.FLOAT
        if into is not None and direct and into.add:
            write = Write.ADD_FLOAT
        with self._context as context:
            key = _key(self._family, context, q, all_heads, block, self._settings, write)
            launch = _backward_launches.get(block.band, key)
            arguments, _copies = launch.fill(q, block)
            queries.lend(arguments, first_head)
            if launch.rounds_dq and is_only:
                arguments.rounded_dq = queries.dq().data_ptr()
            if queries.corrects and not is_only:
                queries.ask_for_centres(arguments, first_head, block.heads not in self._begun)
            self._begun.add(block.heads)
            self._group = q.shape[2] // block.k.shape[2]
            gradients = self._sum(launch, arguments, block, dtype, into, direct, write)
            if queries.corrects and is_only:  # This samples the keys, which may not last longer.
                queries.round_dq(self._group, arguments.centres.keys)
        return gradients

    def _sum(
        self,
        launch: BoundLaunch,
        arguments: BackwardArguments,
        block: Block,
        dtype: torch.dtype,
        into: Gradients | None,
        direct: bool,
        write: Write,
    ) -> tuple[Tensor, Tensor]:
        """Launch, and put dK and dV where `step` was asked to."""
        if self._settings.deterministic and arguments.heads_per_item < arguments.inputs.group:
            return self._step_in_shares(launch, arguments, block, dtype, into)
        # The launch may have to add where a store was asked for, and then needs fp32 zeros.
        needs_zeros = arguments.write != write
        if needs_zeros and write == Write.ROUNDED:
            if into is None and block.k.numel() <= _FEW_GRADIENTS:
                into = new_gradients(block, dtype)
            if into is not None:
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
        sums = self.delta.new_zeros(*block.k.shape[:3], first_value + -(-dv // 8) * 8)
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
            self.delta.new_empty(*x.shape[:3], shares, x.shape[3]) for x in (block.k, block.v)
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
        arguments.dk, arguments.dv = strided(dk), strided(dv)
        arguments.dout = self._family.describe(block.of_heads(self._queries.dout), QUERY_TILE)
        arguments.first_stamp = self._next_stamp
        self._next_stamp += -(-block.band.keys // QUERY_TILE)  # No tile of keys is smaller.
        self._clipped = launch.start(arguments, block.key_mask)  # `round_dq` may still read it.

    def finish(self) -> Tensor:
        if not self._queries.is_rounded:
            with self._context:
                self._queries.round_dq(self._group)
        return self._queries.dq()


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


def _writable(x: Tensor) -> bool:
    """Whether the rows of `x` are aligned for the widest stores that `GlobalRows` would use."""
    width = 2 if x.dtype == torch.float32 else 8
    return x.shape[-1] % width != 0 or row_alignment(x) >= width
