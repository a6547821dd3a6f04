"""The forward step: one program folds a block of keys into one tile of one head's queries.

For each row it keeps `top`, a logit; `total`, the sum of `exp2(logit - top)`; and `acc`, the values
summed with those weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ring_kernels.triton.steps import (
    INF,
    LOG2_E,
    count_tiles,
    find_tiles,
    finite,
    in_band,
    in_registers,
    key_counts,
    load_tile,
    next_work,
    nth_tile,
    scores,
    tile_offsets,
)


class Work(NamedTuple):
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


@triton.jit
def masked_scores(w: Work, tile: tl.tensor, EDGE: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = w.K[0].block_shape[2]
    keys = tile * STEP + tl.arange(0, STEP)
    s = scores(w.q, load_tile(w.K, w.batch, tile * STEP, w.kv_head), w.tanh_scale, MATH)
    if EDGE:
        s = tl.where(in_band(w.ranges, w.rows, w.n, keys), s, -INF)
    if w.key_mask is not None:
        s = tl.where(key_counts(w.key_mask, w.batch, keys, w.m)[None, :], s, -INF)
    return s


@triton.jit
def add_values(
    acc: tl.tensor, p: tl.tensor, w: Work, tile: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    v = load_tile(w.V, w.batch, tile * p.shape[1], w.kv_head)
    return tl.dot(p.to(v.dtype), v, acc, input_precision=MATH.precision)


@triton.jit
def fold_online(
    acc: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    w: Work,
    tiles: tl.tuple,
    EDGE: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Fold the edges or the inner tiles, raising `top` to each tile's largest logit."""
    for index in tl.range(count_tiles(tiles, EDGE)):
        tile = nth_tile(tiles, index, EDGE)
        s = masked_scores(w, tile, EDGE, MATH)
        new_top = tl.maximum(top, tl.max(s, 1) * w.logit_scale)
        shift = finite(new_top)
        p, decay = tl.exp2(s * w.logit_scale - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * decay + tl.sum(p, 1)
        acc = add_values(acc * decay[:, None], p, w, tile, MATH)
    return acc, top, total


@triton.jit
def fold_optimistically(w: Work, tiles: tl.tuple, MATH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Fold the inner tiles under one `top`, guessed from the first, with no rescaling.

    Weights far above 1 lose nothing in a type with fp32's range. If a row's sum nears the end of
    it, the tiles are folded again under its true largest logit; the other rows keep their bits.
    """
    _, begin, end, _ = tiles
    top = largest_logits(w, begin, tl.minimum(begin + 1, end), MATH)
    acc, total = fold_under(top, w, begin, end, MATH)
    safe = (total < 2.0**60) & (top > -INF)
    if tl.min(safe.to(tl.int32)) == 0:
        top = tl.where(safe, top, largest_logits(w, begin, end, MATH))
        acc, total = fold_under(top, w, begin, end, MATH)
    return acc, top, total


@triton.jit
def largest_logits(w: Work, begin: tl.tensor, end: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    largest = tl.full([w.q.shape[0]], -INF, tl.float32)
    for tile in tl.range(begin, end, num_stages=1):
        largest = tl.maximum(largest, tl.max(masked_scores(w, tile, False, MATH), 1))
    return largest * w.logit_scale


@triton.jit
def fold_under(
    top: tl.tensor, w: Work, begin: tl.tensor, end: tl.tensor, MATH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    PADDED_DV: tl.constexpr = w.V[0].block_shape[3]
    acc = tl.zeros([w.q.shape[0], PADDED_DV], tl.float32)
    total, shift = tl.zeros_like(top), finite(top)[:, None]
    for tile in tl.range(begin, end):
        p = tl.exp2(masked_scores(w, tile, False, MATH) * w.logit_scale - shift)
        total += tl.sum(p, 1)
        acc = add_values(acc, p, w, tile, MATH)
    return acc, total


@triton.jit(
    do_not_specialize=["n", "m", "heads", "band_stride", "carries_out", "carries_lse", "in_place"],
    do_not_specialize_on_alignment=["key_mask"],
)
def fold_keys(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    bases: tl.tuple,
    key_mask: tl.tensor,
    ranges: tl.tensor,
    schedule: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    heads: tl.tensor,
    band_stride: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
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
    STEP: tl.constexpr = K.block_shape[2]
    PADDED_DV: tl.constexpr = V.block_shape[3]
    Qs, Ks, Vs = (Q, bases[0], D), (K, bases[1], D), (V, bases[2], DV)
    batch, head, first = next_work(schedule, n, heads, ROWS)
    rows = first + tl.arange(0, ROWS)
    ranges += batch.to(tl.int64) * band_stride
    tiles = find_tiles(ranges, first, n, ROWS, STEP)
    if (tiles[0] == tiles[3]) & (in_place != 0):
        return

    q = load_tile(Qs, batch, first, head)
    if HOLD:
        q = in_registers(q, rows, n)
    work = Work(
        q, Ks, Vs, key_mask, ranges, batch, head // GROUP, rows, n, m, logit_scale, tanh_scale
    )
    if q.dtype == tl.float16:
        top = tl.full([ROWS], -INF, tl.float32)
        acc, total = tl.zeros([ROWS, PADDED_DV], tl.float32), tl.zeros([ROWS], tl.float32)
        acc, top, total = fold_online(acc, top, total, work, tiles, False, MATH)
    else:
        acc, top, total = fold_optimistically(work, tiles, MATH)
    acc, top, total = fold_online(acc, top, total, work, tiles, True, MATH)

    # Merge with the carry, which counts as one more logit.
    lse += (batch * heads + head).to(tl.int64) * n + rows
    old = tl.load(lse, (rows < n) & (carries_lse != 0), other=-INF) * LOG2_E
    new_top = tl.maximum(top, old)
    share, old_share = tl.exp2(top - finite(new_top)), tl.exp2(old - finite(new_top))
    total = total * share + old_share
    total = tl.where(total == 0, 1.0, total)
    acc *= (share / total)[:, None]
    offsets, exists = tile_offsets(batch, rows, head, n, heads, DV, PADDED_DV)
    if carries_out:
        acc += tl.load(carry + offsets, exists) * (old_share / total)[:, None]
    tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
    tl.store(out + offsets, acc.to(out.dtype.element_ty), exists)
    tl.store(lse, (new_top + tl.log2(total)) / LOG2_E, rows < n)
