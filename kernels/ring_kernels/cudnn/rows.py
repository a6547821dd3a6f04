"""Two small kernels around cuDNN's, for which PyTorch would make several passes over the output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ring_kernels.contract import Carry, Partial
from ring_kernels.strides import aligned

_ROWS = 16  # Of one program. A row is one head of one query.


def merge(share: Partial, carry: Carry, result: Partial, first_head: int) -> None:
    """Write `carry` merged with `share` to `result`.

    `share` has some of the heads, perhaps padded, and the queries once for each part of the keys.
    """
    (batch, copied, heads, padded_dv), (_, n, all_heads, dv) = share.out.shape, result.out.shape
    count = batch * n * heads
    _merge[(triton.cdiv(count, _ROWS),)](
        *share,
        *carry,
        *result,
        count,
        n,
        copied // n,
        heads,
        first_head,
        all_heads,
        DV=dv,
        PADDED_DV=padded_dv,
        ROWS=_ROWS,
        COLUMNS=triton.next_power_of_2(dv),
    )


def products(out: Tensor, dout: Tensor) -> Tensor:
    """`sum(dout * out, -1)`, as fp32 `(batch, heads, queries)`."""
    (batch, n, heads, dv), out, dout = out.shape, aligned(out), aligned(dout)
    sums = out.new_empty(batch, heads, n, dtype=torch.float32)
    _products[(triton.cdiv(sums.numel(), _ROWS),)](
        out,
        out.stride()[:3],
        dout,
        dout.stride()[:3],
        sums,
        sums.numel(),
        n,
        heads,
        DV=dv,
        ROWS=_ROWS,
        COLUMNS=triton.next_power_of_2(dv),
    )
    return sums


@triton.jit(do_not_specialize=["count", "n", "parts", "heads", "first_head", "all_heads"])
def _merge(
    share_out: tl.tensor,
    share_lse: tl.tensor,
    carry_out: tl.tensor,
    carry_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    all_heads: tl.tensor,
    DV: tl.constexpr,
    PADDED_DV: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    token, head, is_row = rows // heads, rows % heads, rows < count
    batch, query = token // n, token % n
    inside = is_row[:, None] & (columns < DV)
    entries = (token * all_heads + first_head + head)[:, None] * DV + columns
    statistics = (batch * all_heads + first_head + head) * n + query

    merged = tl.zeros([ROWS, COLUMNS], tl.float32)
    merged_lse = tl.full([ROWS], float("-inf"), tl.float32)
    if carry_lse is not None:
        merged_lse = tl.load(carry_lse + statistics, is_row)
    if carry_out is not None:
        merged = tl.load(carry_out + entries, inside)
    for part in range(parts):
        own_rows = ((batch * parts + part) * n + query) * heads + head
        own = tl.load(share_out + own_rows[:, None] * PADDED_DV + columns, inside).to(tl.float32)
        own_lse = tl.load(share_lse + ((batch * heads + head) * parts + part) * n + query, is_row)
        top = tl.maximum(merged_lse, own_lse)
        origin = tl.where(top == float("-inf"), 0.0, top)
        weight, own_weight = tl.exp(merged_lse - origin), tl.exp(own_lse - origin)
        total = tl.where(top == float("-inf"), 1.0, weight + own_weight)
        merged = merged * (weight / total)[:, None] + own * (own_weight / total)[:, None]
        merged_lse = top + tl.log(total)
    tl.store(out + entries, merged, inside)
    tl.debug_barrier()  # Several warps may read a row's log-sum-exp, which is written in place.
    tl.store(lse + statistics, merged_lse, is_row)


@triton.jit(do_not_specialize=["count", "n", "heads"])
def _products(
    out: tl.tensor,
    out_strides: tl.tuple,
    dout: tl.tensor,
    dout_strides: tl.tuple,
    sums: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    heads: tl.tensor,
    DV: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    batch, head, query = rows // n // heads, rows // n % heads, rows % n
    inside = (rows < count)[:, None] & (columns < DV)
    out += batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
    dout += batch * dout_strides[0] + query * dout_strides[1] + head * dout_strides[2]
    left = tl.load(out[:, None] + columns, inside, other=0.0).to(tl.float32)
    right = tl.load(dout[:, None] + columns, inside, other=0.0).to(tl.float32)
    tl.store(sums + rows, tl.sum(left * right, 1), rows < count)
