"""The forward step: one program folds a block of keys into one tile of one head's queries."""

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
    acc = tl.zeros([ROWS, PADDED_DV], tl.float32)
    top = tl.full([ROWS], -INF, tl.float32)  # The largest logit so far.
    total = tl.zeros([ROWS], tl.float32)  # Of exp2(logit - top).
    for EDGE in tl.static_range(2):
        for index in tl.range(count_tiles(tiles, EDGE)):
            key = nth_tile(tiles, index, EDGE) * STEP
            keys = key + tl.arange(0, STEP)
            s = scores(q, load_tile(Ks, batch, key, head // GROUP), tanh_scale, MATH)
            if EDGE:
                s = tl.where(in_band(ranges, rows, n, keys), s, -INF)
            if key_mask is not None:
                s = tl.where(key_counts(key_mask, batch, keys, m)[None, :], s, -INF)

            new_top = tl.maximum(top, tl.max(s, 1) * logit_scale)
            shift = finite(new_top)
            p, decay = tl.exp2(s * logit_scale - shift[:, None]), tl.exp2(top - shift)
            top, total = new_top, total * decay + tl.sum(p, 1)
            v = load_tile(Vs, batch, key, head // GROUP)
            acc = tl.dot(p.to(v.dtype), v, acc * decay[:, None], input_precision=MATH.precision)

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
