"""The launches of `sum_rows.cu`, which packs a ring's messages and sums the gradients in them."""

import functools
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels import reference
from ring_kernels.cache import current_stream
from ring_kernels.contract import Features, Rows
from ring_kernels.cuda.compiler import Variant
from ring_kernels.cuda.driver import Context, Kernel, context_of, stream_handle
from ring_kernels.cuda.family import Family
from ring_kernels.cuda.structs import SumRowsArguments
from ring_kernels.strides import ALIGNMENT
from ring_kernels.tables import DeviceTable

_VECTOR = 8  # The elements that a thread loads at once.
_THREADS, _ROWS_PER_THREAD = 256, 4  # `kThreads` and `kRowsPerThread`.


class _Sizes(NamedTuple):
    dtype: torch.dtype  # That of the rows which are not fp32.
    k_shape: torch.Size  # Its number of rows does not count.
    dv: int
    rows: int
    sources: int
    wide: bool = False  # Whether the target is fp32.


class _Launch(NamedTuple):
    """A launch with its addresses left blank, which serves all layers."""

    kernel: Kernel
    blocks: int
    arguments: SumRowsArguments


def sum_rows(
    family: Family, source: Rows, target: Rows, table: DeviceTable, carry: Rows | None
) -> None:
    (lines, rows), (k, v) = table.table.shape, source
    sizes = _Sizes(k.dtype, k.shape, v.shape[3], rows, lines - 1, target.k.dtype == torch.float32)
    with context_of(k.get_device()) as context:
        if not _start(family, context, sizes, (source, target, carry), table.on(k.device)):
            reference.sum_rows(source, target, table, carry)


def round_rows(family: Family, context: Context, sums: Rows, target: Rows) -> None:
    """Round all of the fp32 `sums` to `target`, in one launch. The caller is in `context`."""
    k, v = target
    sizes = _Sizes(k.dtype, k.shape, v.shape[3], k.shape[1], sources=0)
    if not _start(family, context, sizes, (None, target, sums), None):
        k.copy_(sums.k)
        v.copy_(sums.v)


def _start(
    family: Family,
    context: Context,
    sizes: _Sizes,
    pairs: tuple[Rows | None, Rows | None, Rows | None],
    table: Tensor | None,
) -> bool:
    """Launch on a source, a target and a carry, if their rows consist of aligned vectors."""
    launch = _bind(family, context, sizes, *[x and (x.k.stride(), x.v.stride()) for x in pairs])
    if launch is None:
        return False
    arguments = SumRowsArguments.from_buffer_copy(launch.arguments)
    for rows, pair in zip(
        pairs, (arguments.source, arguments.target, arguments.carry), strict=True
    ):
        if rows is not None:
            k, v = pair.k.data, pair.v.data = rows.k.data_ptr(), rows.v.data_ptr()
            if (k | v) % ALIGNMENT:
                return False
    arguments.table = None if table is None else table.data_ptr()
    launch.kernel.launch(launch.blocks, stream_handle(current_stream(context.index)), arguments)
    return True


@functools.lru_cache(maxsize=64)
def _bind(
    family: Family, context: Context, sizes: _Sizes, *strides: tuple[tuple[int, ...], ...] | None
) -> _Launch | None:
    dtype, (batch, _, heads, d), dv, rows, sources, wide = sizes
    for *outer, inner in chain(*filter(None, strides)):
        if inner != 1 or any(x % _VECTOR for x in (*outer, d, dv)):
            return None
    pairs = (tuple((None, x[:3]) for x in pair or ()) for pair in strides)
    name = "copy_rows" if sources == 1 and strides[-1] is None and not wide else "sum_rows"
    threads = -(-rows // _ROWS_PER_THREAD) * batch * heads * (d + dv) // _VECTOR
    return _Launch(
        context.kernel(_variant(family, name, Features(dtype, d, dv))),
        -(-threads // _THREADS),
        SumRowsArguments(*pairs, None, rows, sources, batch, heads, wide),
    )


@functools.cache
def _variant(family: Family, name: str, features: Features) -> Variant:
    return family.row_kernel(features, name)
