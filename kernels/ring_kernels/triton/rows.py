"""Packs a ring's messages and sums the gradients in them. `reference.py` is the specification."""

import functools
import math

import torch
import triton
import triton.language as tl

from ring_kernels import reference
from ring_kernels.contract import Rows
from ring_kernels.strides import ALIGNMENT, row_strides
from ring_kernels.tables import DeviceTable
from ring_kernels.triton import targets
from ring_kernels.triton.launches import BoundKernel

_TILE = 4096  # The elements that one program sums.
_STRIDES = [
    f"{x}_{side}" for x in ("source", "target", "carry") for side in ("batch", "row", "head")
]


def sum_rows(source: Rows, target: Rows, table: DeviceTable, carry: Rows | None) -> None:
    if any(x.stride(3) != 1 for x in (*source, *target, *(carry or ()))):
        reference.sum_rows(source, target, table, carry)
        return
    lines, rows = table.table.shape
    for x, into, carried in zip(source, target, carry or (None, None), strict=True):
        if rows and into.numel():
            carry_strides = row_strides(into if carried is None else carried)
            strides = row_strides(x) + row_strides(into) + carry_strides
            gpu = targets.target_of(x.device)
            kernel = _bind(x.device, gpu, into.shape, strides, rows, lines - 1)
            kernel.start({}, source=x, target=into, carry=carried, table=table.on(x.device))


@functools.lru_cache(maxsize=64)
def _bind(
    device: torch.device,
    gpu: targets.TritonTarget,
    shape: torch.Size,
    strides: tuple[int, ...],
    rows: int,
    sources: int,
) -> BoundKernel:
    """Strides count vectors, which proves the rows aligned without compiling a length in."""
    batch, _, heads, size = shape
    vector = math.gcd(ALIGNMENT // torch.float16.itemsize, size, *strides)
    columns = triton.next_power_of_2(size)
    return BoundKernel(
        sum_tile_of_rows,
        triton.cdiv(rows * batch * heads, _TILE // columns),
        device,
        gpu.is_nvidia,
        num_warps=8,
        rows=rows,
        sources=sources,
        batches=batch,
        heads=heads,
        **{name: stride // vector for name, stride in zip(_STRIDES, strides, strict=True)},
        VECTOR=vector,
        SIZE=size,
        ROWS=_TILE // columns,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["rows", "sources", "batches", "heads", *_STRIDES])
def sum_tile_of_rows(
    source: tl.tensor,
    target: tl.tensor,
    carry: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    source_batch: tl.tensor,
    source_row: tl.tensor,
    source_head: tl.tensor,
    target_batch: tl.tensor,
    target_row: tl.tensor,
    target_head: tl.tensor,
    carry_batch: tl.tensor,
    carry_row: tl.tensor,
    carry_head: tl.tensor,
    VECTOR: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row of the tile is one head of one batch row, for one of the table's `rows` columns."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, batch, entry = place % heads, place // heads % batches, place // heads // batches
    column, listed = tl.arange(0, COLUMNS)[None, :], entry < rows

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    source += (batch * source_batch + head * source_head) * VECTOR + column
    entries = table + entry
    for _ in tl.range(sources):
        entries += rows
        row = tl.load(entries, listed, other=-1).to(tl.int64)
        found = tl.load(source + row * source_row * VECTOR, (row >= 0) & (column < SIZE), other=0.0)
        sums += found.to(tl.float32)

    row, inside = tl.load(table + entry, listed).to(tl.int64), listed & (column < SIZE)
    if carry is not None:
        carry += (batch * carry_batch + row * carry_row + head * carry_head) * VECTOR + column
        sums += tl.load(carry, inside, other=0.0)
    target += (batch * target_batch + row * target_row + head * target_head) * VECTOR + column
    tl.store(target, sums, inside)
