"""The queries' side of a backward pass: its workspace, and the launches of `backward_rows.cu`."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.cache import current_stream
from ring_kernels.contract import Features, Saved, Settings, Totals
from ring_kernels.cuda.driver import Context, Kernel, stream_handle
from ring_kernels.cuda.family import QUERY_TILE, DqWrites, Family, padded_queries
from ring_kernels.cuda.structs import (
    BackwardArguments,
    DqSums,
    RoundingArguments,
    SeenKeys,
    StatisticsArguments,
)
from ring_kernels.strides import aligned

CENTRE_BYTES = 8704  # The size of `StoredCentres` in `key_centres.cuh`.
_PANEL = 64  # The columns of dQ that have a centre of their own.
_LEAST_ROUNDING_BLOCKS = 2048  # Enough to fill a GPU several times.
ORDERED_SLOTS = 8  # `kOrderedSlots`.
_NO_TOTALS = Totals()
_tokens = itertools.count(0xFF900000)  # As floats these are NaN, which memory seldom holds.


class Parts(NamedTuple):
    """A number of bytes, or an address, for each part of the workspace."""

    dq: int
    statistics: int
    row_sums: int
    stamps: int


def tile_bytes(features: Features, slots: int) -> Parts:
    """What each tile of dQ takes."""
    row_sums = slots * (3 if features.softcap else 1)  # As in `RowSums`.
    floats = -(-features.d // 8) * 8, 4, row_sums
    dq, statistics, sums = (4 * QUERY_TILE * x for x in floats)
    return Parts(dq, statistics, sums, stamps=4)


class _Layout(NamedTuple):
    """All that the passes of one shape have in common."""

    row_statistics: Kernel
    round_dq: Kernel
    tiles: int
    centres: int  # Those of one K/V head.
    per_head: Parts
    starts: Parts
    floats: int  # The size of the workspace. Its last word is the `Signal` of huge logits.
    has_stamps: bool
    blank: StatisticsArguments


@functools.lru_cache(maxsize=64)
def _lay_out(
    family: Family,
    context: Context,
    dtype: torch.dtype,
    q_shape: torch.Size,
    dv: int,
    settings: Settings,
) -> _Layout:
    batch, n, heads, d = q_shape
    features, padded_n = Features(dtype, d, dv, settings.softcap is not None), padded_queries(n)
    slots = ORDERED_SLOTS if settings.deterministic else 1
    per_head = Parts(*(padded_n // QUERY_TILE * x for x in tile_bytes(features, slots)))
    *starts, end = itertools.accumulate((batch * heads * x for x in per_head), initial=0)
    return _Layout(
        row_statistics=context.kernel(family.row_kernel(features, "row_statistics")),
        round_dq=context.kernel(family.row_kernel(features, "round_dq")),
        tiles=batch * heads * padded_n // QUERY_TILE,
        centres=batch * padded_n // QUERY_TILE * -(-d // _PANEL),
        per_head=per_head,
        starts=Parts(*starts),
        floats=end // 4 + 1,
        has_stamps=family.dq_writes(settings) != DqWrites.ADD_TO_ZEROS,
        blank=StatisticsArguments(
            dq_sums=DqSums(slots=slots, n=n, padded_n=padded_n, heads=heads),
            logit_scale=settings.base_two_scales()[0],
        ),
    )


class QuerySide:
    """Finds each query's statistics at once, and later rounds dQ. Use it inside its `context`."""

    def __init__(self, family: Family, context: Context, saved: Saved, settings: Settings) -> None:
        q, out, lse, dout = saved.q, aligned(saved.out), saved.lse, aligned(saved.dout)
        self._layout = layout = _lay_out(family, context, q.dtype, q.shape, out.shape[3], settings)
        self._q, self._scale, self._index = q, settings.scale, context.index
        self._workspace = lse.new_empty(layout.floats)
        self._centres: Tensor | None = None  # Those of a pass of several steps, by K/V head.
        self._dq: Tensor | None = None
        self.dout, self.delta = dout, torch.empty_like(lse)
        self.corrects, self.is_rounded = saved.totals is not None, False

        arguments = StatisticsArguments.from_buffer_copy(layout.blank)
        self._base = base = self._workspace.data_ptr()
        self._sums = sums = arguments.dq_sums
        sums.data, sums.row_sums = base + layout.starts.dq, base + layout.starts.row_sums
        if layout.has_stamps:
            sums.stamps = base + layout.starts.stamps
        arguments.statistics = base + layout.starts.statistics
        self._signal = arguments.huge_logits = base + 4 * (layout.floats - 1), next(_tokens)
        arguments.out, arguments.dout = strided(out), strided(dout)
        arguments.lse, arguments.deltas = lse.data_ptr(), self.delta.data_ptr()
        totals = saved.totals or _NO_TOTALS
        if saved.dlse is not None:
            dlse = saved.dlse.contiguous()
            arguments.dlse = dlse.data_ptr()
        if totals.dlse is not None:
            true_dlse = totals.dlse.contiguous()
            arguments.true_dlse = true_dlse.data_ptr()
        self._lse, self._sinks = lse, totals.sinks
        if totals.sinks is not None:
            arguments.sinks = totals.sinks.data_ptr()
        layout.row_statistics.launch(layout.tiles, self._stream(), arguments)

    def lend(self, arguments: BackwardArguments, first_head: int) -> None:
        """Point a step at the workspace of the heads from `first_head`."""
        base, starts, sizes = self._base, self._layout.starts, self._layout.per_head
        arguments.dq = base + starts.dq + first_head * sizes.dq
        arguments.statistics = base + starts.statistics + first_head * sizes.statistics
        arguments.row_sums = base + starts.row_sums + first_head * sizes.row_sums
        arguments.huge_logits = self._signal
        if self._layout.has_stamps:
            arguments.stamps = base + starts.stamps + first_head * sizes.stamps

    def ask_for_centres(
        self, arguments: BackwardArguments, first_head: int, is_first: bool
    ) -> None:
        """Let a step sample its keys, if it is not the only one."""
        (batch, _, all_heads, _), per_head = self._q.shape, self._layout.centres
        inputs, centres = arguments.inputs, arguments.centres
        if self._centres is None:
            size = all_heads // inputs.group * per_head * CENTRE_BYTES
            self._centres = self._workspace.new_empty(size, dtype=torch.uint8)
        skipped = first_head // inputs.group * per_head
        centres.stored = self._centres.data_ptr() + skipped * CENTRE_BYTES
        centres.units = inputs.heads // inputs.group * per_head
        centres.batch, centres.is_first = batch, is_first

    def dq(self) -> Tensor:
        """The result. It is made as late as possible: when a kernel is about to write it."""
        if self._dq is None:
            self._dq = torch.empty_like(self._q, memory_format=torch.contiguous_format)
        return self._dq

    def round_dq(self, group: int, keys: SeenKeys | None = None) -> None:
        """`keys` are those of the pass's only step."""
        blocks = self._layout.centres * self._sums.heads
        arguments = RoundingArguments(self._sums, self.dq().data_ptr())
        if self._sinks is not None:
            arguments.lse, arguments.sinks = self._lse.data_ptr(), self._sinks.data_ptr()
        if keys is not None:
            arguments.keys = keys
        elif self._centres is not None:
            arguments.stored = self._centres.data_ptr()
        arguments.batch, arguments.group, arguments.scale = self._q.shape[0], group, self._scale
        heads = _largest_divisor(group, min(group, blocks // _LEAST_ROUNDING_BLOCKS))
        arguments.heads_per_block = heads
        self._layout.round_dq.launch(blocks // heads, self._stream(), arguments)
        self.is_rounded = True

    def _stream(self) -> object:
        return stream_handle(current_stream(self._index))


def strided(x: Tensor) -> tuple[int, tuple[int, ...]]:
    """`x` as a `Gradient` or a `StridedInput`: its data, and the strides of its rows."""
    return x.data_ptr(), x.stride()[:3]


@functools.cache
def _largest_divisor(number: int, most: int) -> int:
    return max(x for x in range(1, max(1, most) + 1) if number % x == 0)
