"""The forward step: one program folds a block of keys into one tile of one head's queries.

It is an online softmax. For each row it keeps `row_max`, a logit near the largest; `row_sum`, the
sum of `exp2(logit - row_max)`; and `acc`, the values summed with those weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ring_kernels.triton.modifiers import Alibi, Dropout, unless_dropped, with_alibi
from ring_kernels.triton.primitives import (
    ANY_ALIGNMENT,
    ANY_VALUE,
    INF,
    LOG2_E,
    count_tiles,
    find_tiles,
    finite,
    in_band,
    in_registers,
    is_kept,
    load_tile,
    next_item,
    nth_tile,
    scores,
    tile_offsets,
)

# A fused multiply-add takes the rounded row max off an unrounded logit. From this size on, the
# difference would soon leave a weight's range. Such a row's scale is rounded up to a power of two,
# whose products are exact. Its scores lie too far apart in fp32 for that to change its weights.
HUGE_LOGIT = tl.constexpr(2.0**24)


class Operands(NamedTuple):
    """What a program's loops read."""

    q: tl.tensor
    K: tl.tuple
    V: tl.tuple
    key_mask: tl.tensor
    ranges: tl.tensor
    batch: tl.tensor
    kv_head: tl.tensor
    rows: tl.tensor
    n: tl.tensor
    m: tl.tensor
    logit_scale: tl.tensor
    tanh_scale: tl.tensor
    head: tl.tensor
    heads: tl.tensor
    dropout: Dropout
    alibi: Alibi


@triton.jit
def scale_under(row_max: tl.tensor, logit_scale: tl.tensor) -> tl.tensor:
    """The scale of the scores of each row."""
    scale = tl.zeros_like(row_max) + logit_scale
    exact = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(
        tl.float32, bitcast=True
    )
    return tl.where(tl.abs(row_max) < HUGE_LOGIT, scale, exact)


@triton.jit
def as_row_max(score: tl.tensor, logit_scale: tl.tensor) -> tl.tensor:
    return score * scale_under(score * logit_scale, logit_scale)


@triton.jit
def share_of(logit: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """`exp2(logit - largest)`, even if a product that gave `logit` is fused with that."""
    return tl.where(logit == finite(largest), 1.0, tl.exp2(logit - finite(largest)))


@triton.jit
def masked_scores(
    ops: Operands, tile: tl.tensor, EDGE: tl.constexpr, MATH: tl.constexpr
) -> tl.tensor:
    COLUMNS: tl.constexpr = ops.K[0].block_shape[2]
    keys = tile * COLUMNS + tl.arange(0, COLUMNS)
    s = scores(
        ops.q, load_tile(ops.K, ops.batch, tile * COLUMNS, ops.kv_head), ops.tanh_scale, MATH
    )
    s = with_alibi(
        s,
        ops.alibi,
        ops.batch,
        ops.head,
        ops.rows[:, None],
        keys[None, :],
        ops.n,
        ops.m,
        ops.logit_scale,
    )
    if EDGE:
        s = tl.where(in_band(ops.ranges, ops.rows, ops.n, keys), s, -INF)
    if ops.key_mask is not None:
        s = tl.where(is_kept(ops.key_mask, ops.batch, keys, ops.m)[None, :], s, -INF)
    return s


@triton.jit
def add_values(
    acc: tl.tensor, p: tl.tensor, ops: Operands, tile: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    if ops.dropout.threshold is not None:
        keys, unit = tl.arange(0, p.shape[1]) + tile * p.shape[1], ops.batch * ops.heads + ops.head
        p = unless_dropped(p, ops.dropout, unit, ops.rows[:, None], keys[None, :], ops.n, MATH)
    v = load_tile(ops.V, ops.batch, tile * p.shape[1], ops.kv_head)
    return tl.dot(p.to(v.dtype), v, acc, input_precision=MATH.precision)


@triton.jit
def fold_online(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    ops: Operands,
    tiles: tl.tuple,
    EDGE: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Fold the edges or the inner tiles, raising `row_max` to each tile's largest logit."""
    for index in tl.range(count_tiles(tiles, EDGE)):
        tile = nth_tile(tiles, index, EDGE)
        s = masked_scores(ops, tile, EDGE, MATH)
        new_max = tl.maximum(row_max, as_row_max(tl.max(s, 1), ops.logit_scale))
        scale, shift = scale_under(new_max, ops.logit_scale), finite(new_max)
        p, decay = tl.exp2(s * scale[:, None] - shift[:, None]), tl.exp2(row_max - shift)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(p, 1)
        acc = add_values(acc * decay[:, None], p, ops, tile, MATH)
    return acc, row_max, row_sum


@triton.jit
def fold_optimistically(
    ops: Operands, tiles: tl.tuple, MATH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Fold the inner tiles under one `row_max`, guessed from the first, with no rescaling.

    Weights far above 1 lose nothing in a type with fp32's range. If a row's sum nears the end of
    it, the tiles are folded again under its true largest logit; the other rows keep their bits.
    """
    _, begin, end, _ = tiles
    row_max = largest_logits(ops, begin, tl.minimum(begin + 1, end), MATH)
    acc, row_sum = fold_under(row_max, ops.logit_scale, ops, begin, end, MATH)
    safe = (row_sum < 2.0**60) & (tl.abs(row_max) < HUGE_LOGIT)
    if tl.min(safe.to(tl.int32)) == 0:
        row_max = tl.where(safe, row_max, largest_logits(ops, begin, end, MATH))
        scale = scale_under(row_max, ops.logit_scale)[:, None]
        acc, row_sum = fold_under(row_max, scale, ops, begin, end, MATH)
    return acc, row_max, row_sum


@triton.jit
def largest_logits(
    ops: Operands, begin: tl.tensor, end: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    largest = tl.full([ops.q.shape[0]], -INF, tl.float32)
    for tile in tl.range(begin, end, num_stages=1):
        largest = tl.maximum(largest, tl.max(masked_scores(ops, tile, False, MATH), 1))
    return as_row_max(largest, ops.logit_scale)


@triton.jit
def fold_under(
    row_max: tl.tensor,
    scale: tl.tensor,
    ops: Operands,
    begin: tl.tensor,
    end: tl.tensor,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    PADDED_DV: tl.constexpr = ops.V[0].block_shape[3]
    acc = tl.zeros([ops.q.shape[0], PADDED_DV], tl.float32)
    row_sum, shift = tl.zeros_like(row_max), finite(row_max)[:, None]
    for tile in tl.range(begin, end):
        p = tl.exp2(masked_scores(ops, tile, False, MATH) * scale - shift)
        row_sum += tl.sum(p, 1)
        acc = add_values(acc, p, ops, tile, MATH)
    return acc, row_sum


@triton.jit(
    do_not_specialize=[*ANY_VALUE, "carries_out", "carries_lse", "in_place"],
    do_not_specialize_on_alignment=ANY_ALIGNMENT,
)
def fold_keys(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    bases: tl.tuple,
    key_mask: tl.tensor,
    ranges: tl.tensor,
    order: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    band_stride: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
    query_words: tl.tensor,
    key_words: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    slopes: tl.tensor,
    slopes_stride: tl.tensor,
    aligned: tl.tensor,
    aligned_stride: tl.tensor,
    key_positions: tl.tensor,
    carry: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    carries_out: tl.tensor,
    carries_lse: tl.tensor,
    in_place: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    MATH: tl.constexpr,
    HOLD: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = Q.block_shape[2]
    COLUMNS: tl.constexpr = K.block_shape[2]
    PADDED_DV: tl.constexpr = V.block_shape[3]
    Qs, Ks, Vs = (Q, bases[0], D), (K, bases[1], D), (V, bases[2], DV)
    batch, head, first = next_item(order, n, heads, ROWS)
    rows = first + tl.arange(0, ROWS)
    ranges += batch.to(tl.int64) * band_stride
    tiles = find_tiles(ranges, first, n, ROWS, COLUMNS)
    if (tiles[0] == tiles[3]) & (in_place != 0):
        return

    q = load_tile(Qs, batch, first, head)
    if HOLD:
        q = in_registers(q, rows, n)
    dropout = Dropout(query_words, key_words, threshold)
    alibi = Alibi(slopes, slopes_stride, aligned, aligned_stride, key_positions)
    operands = Operands(
        q,
        Ks,
        Vs,
        key_mask,
        ranges,
        batch,
        head // GROUP,
        rows,
        n,
        m,
        logit_scale,
        tanh_scale,
        head,
        heads,
        dropout,
        alibi,
    )
    # No guess of the row max holds in fp16's range, nor while ALiBi raises it from tile to tile.
    if q.dtype == tl.float16 or slopes is not None:
        row_max = tl.full([ROWS], -INF, tl.float32)
        acc, row_sum = tl.zeros([ROWS, PADDED_DV], tl.float32), tl.zeros([ROWS], tl.float32)
        acc, row_max, row_sum = fold_online(acc, row_max, row_sum, operands, tiles, False, MATH)
    else:
        acc, row_max, row_sum = fold_optimistically(operands, tiles, MATH)
    acc, row_max, row_sum = fold_online(acc, row_max, row_sum, operands, tiles, True, MATH)

    # Merge the carry in, as if it were one more logit.
    lse += (batch * all_heads + head).to(tl.int64) * n + rows
    old = tl.load(lse, (rows < n) & (carries_lse != 0), other=-INF) * LOG2_E
    true_max = row_max / scale_under(row_max, logit_scale) * logit_scale
    row_max = tl.where(tl.abs(row_max) < HUGE_LOGIT, row_max, true_max)
    new_max = tl.maximum(row_max, old)
    share, old_share = share_of(row_max, new_max), share_of(old, new_max)
    row_sum = row_sum * share + old_share
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if gain is not None:
        share *= gain
    acc *= (share / row_sum)[:, None]
    offsets, exists = tile_offsets(batch, rows, head, n, all_heads, DV, PADDED_DV)
    if carries_out:
        acc += tl.load(carry + offsets, exists) * (old_share / row_sum)[:, None]
    tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
    tl.store(out + offsets, acc.to(out.dtype.element_ty), exists)
    tl.store(lse, (new_max + tl.log2(row_sum)) / LOG2_E, rows < n)
