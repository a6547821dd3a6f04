"""The backward step. dQ and dK/dV have a kernel each, so no atomics are needed and reruns agree."""

import triton
import triton.language as tl

from ring_kernels.triton.key_centres import (
    FIELDS,
    ROUNDING_ERRORS,
    SLOPES,
    SUM,
    load_means,
    note_centres,
)
from ring_kernels.triton.modifiers import Alibi, Dropout, unless_dropped, with_alibi
from ring_kernels.triton.primitives import (
    ANY_ALIGNMENT,
    ANY_VALUE,
    INF,
    LOG2_E,
    count_tiles,
    find_tiles,
    in_band,
    in_registers,
    is_kept,
    load_tile,
    next_item,
    nth_tile,
    scores,
    tile_offsets,
)

# A huge log-sum-exp is rounded so coarsely that the largest weight could be 0 or overflow. So it is
# lowered by more than all roundings, and weights are cut off at 1.
HUGE_LSE = tl.constexpr(2.0**23)
ROUNDINGS = tl.constexpr(2.0**-19)
ONES = tl.constexpr(16)  # The columns of the product that sums the rows of dS.


@triton.jit(do_not_specialize=["n", "heads"])
def row_statistics(
    Out: tl.tensor,
    DOut: tl.tensor,
    bases: tl.tuple,
    lse: tl.tensor,
    dlse: tl.tensor,
    true_dlse: tl.tensor,
    sinks: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    has_huge: tl.tensor,
    carried: tl.tensor,
    n: tl.tensor,
    padded_n: tl.tensor,
    heads: tl.tensor,
    DV: tl.constexpr,
) -> None:
    """Each query's delta, and the shift that turns its logits into probabilities."""
    ROWS: tl.constexpr = Out.block_shape[2]
    unit, first = (
        tl.program_id(0) // (padded_n // ROWS),
        tl.program_id(0) % (padded_n // ROWS) * ROWS,
    )
    rows = first + tl.arange(0, ROWS)
    out = load_tile((Out, bases[0], DV), unit // heads, first, unit % heads).to(tl.float32)
    dout = load_tile((DOut, bases[1], DV), unit // heads, first, unit % heads).to(tl.float32)
    delta = tl.sum(out * dout, 1)
    unit = unit.to(tl.int64)
    if dlse is not None:
        delta -= tl.load(dlse + unit * n + rows, rows < n, other=0.0)
    logit = tl.load(lse + unit * n + rows, rows < n, other=-INF)
    lowered = logit * tl.where(logit < 0, 1 + ROUNDINGS, 1 - ROUNDINGS)
    shift = tl.where(tl.abs(logit) < HUGE_LSE, logit, lowered) * LOG2_E
    tl.store(shifts + unit * padded_n + rows, tl.where(logit == -INF, INF, shift))
    tl.store(has_huge + 0 * rows, 1, (tl.abs(logit) >= HUGE_LSE) & (logit != -INF))
    tl.store(deltas + unit * padded_n + rows, delta)
    if carried is not None:
        total = tl.zeros_like(delta)  # What the row of dS should sum to.
        if true_dlse is not None:
            total += tl.load(true_dlse + unit * n + rows, rows < n, other=0.0)
        of_sink = tl.zeros_like(delta)
        if sinks is not None:
            sink = tl.load(sinks + unit % heads)
            of_sink = tl.where(sink < logit, tl.exp(sink - logit), 1.0)
            total += delta * of_sink
        tl.store(carried + (unit * FIELDS + SLOPES) * padded_n + rows, 1 - of_sink)
        tl.store(
            carried + (unit * FIELDS + SUM) * padded_n + rows, tl.where(logit == -INF, 0, -total)
        )


@triton.jit
def all_edges_if(has_huge: tl.tensor, tiles: tl.tuple) -> tuple[tl.tensor, ...]:
    """Only edges cut their weights off, so a pass with huge logits has no inner tiles."""
    begin, inner_begin, inner_end, end = tiles
    return begin, inner_begin, tl.where(tl.load(has_huge) != 0, inner_begin, inner_end), end


@triton.jit
def probabilities(
    s: tl.tensor, logit_scale: tl.tensor, shift: tl.tensor, EDGE: tl.constexpr
) -> tl.tensor:
    p = tl.exp2(s * logit_scale - shift)
    return tl.minimum(p, 1.0, tl.PropagateNan.ALL) if EDGE else p


@triton.jit
def load_statistic(x: tl.tensor, base: tl.tensor, unit: tl.tensor, query: tl.tensor) -> tl.tensor:
    """A tile of the shifts or the deltas. `x` and `base` are as for `load_tile`."""
    QUERIES: tl.constexpr = x.block_shape[1]
    if base is None:
        return x.load([unit, query]).reshape(QUERIES)
    else:
        first = (unit * x.strides[0] + query) // QUERIES * QUERIES  # This proves it aligned.
        return tl.load(base + first + tl.arange(0, QUERIES))


@triton.jit
def carry_on(x: tl.tensor, at: tl.tensor, is_set: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """`x` plus what earlier steps left `at` these addresses. It is left there for later ones."""
    x += tl.load(at, is_set, 0.0)
    if not LAST:
        tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
        tl.store(at, x)
    return x


@triton.jit
def score_gradients(
    s: tl.tensor, p: tl.tensor, dp: tl.tensor, delta: tl.tensor, tanh_scale: tl.tensor
) -> tl.tensor:
    """The gradient of `q . k`, less the factor `scale`, which is applied once at the end."""
    ds = p * (dp - delta)
    if tanh_scale is not None:
        ds *= 1 - s * s
    return ds


@triton.jit(
    do_not_specialize=[*ANY_VALUE, "carries", "in_place"],
    do_not_specialize_on_alignment=ANY_ALIGNMENT,
)
def query_gradients(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOut: tl.tensor,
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
    Shifts: tl.tensor,
    Deltas: tl.tensor,
    has_huge: tl.tensor,
    scale: tl.tensor,
    carry: tl.tensor,
    dq: tl.tensor,
    sampled: tl.tensor,
    means: tl.tensor,
    carried: tl.tensor,
    carries: tl.tensor,
    in_place: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    MATH: tl.constexpr,
    HOLD: tl.constexpr,
) -> None:
    """One program holds a tile of one head's queries, and the keys stream past.

    `sampled` is K's address. It, `means` and `carried` are for `key_centres.py`, or `None`.
    """
    LAST: tl.constexpr = dq.dtype.element_ty == Q.dtype
    ROWS: tl.constexpr = Q.block_shape[2]
    COLUMNS: tl.constexpr = K.block_shape[2]
    PADDED_D: tl.constexpr = Q.block_shape[3]
    Qs, Ks, Vs, DOuts = (Q, bases[0], D), (K, bases[1], D), (V, bases[2], DV), (DOut, bases[3], DV)
    batch, head, first = next_item(order, n, heads, ROWS)
    rows = first + tl.arange(0, ROWS)
    ranges += batch.to(tl.int64) * band_stride
    tiles = all_edges_if(has_huge, find_tiles(ranges, first, n, ROWS, COLUMNS))
    if (tiles[0] == tiles[3]) & (in_place != 0):
        return

    if carried is not None:
        padded_n = Shifts.strides[0]
        carried += (batch * all_heads + head).to(tl.int64) * FIELDS * padded_n
        means += ((batch.to(tl.int64) * n + rows) * all_heads + head) * D
        has_centre = note_centres(
            means,
            carried + rows,
            padded_n,
            carries,
            (K, sampled, D),
            key_mask,
            ranges,
            batch,
            head // GROUP,
            first,
            rows,
            n,
            m,
            LAST,
        )

    q, dout = load_tile(Qs, batch, first, head), load_tile(DOuts, batch, first, head)
    if HOLD:
        q, dout = in_registers(q, rows, n), in_registers(dout, rows, n)
    shift = load_statistic(Shifts, bases[4], batch * all_heads + head, first)[:, None]
    delta = load_statistic(Deltas, bases[5], batch * all_heads + head, first)[:, None]
    dropout = Dropout(query_words, key_words, threshold)
    alibi = Alibi(slopes, slopes_stride, aligned, aligned_stride, key_positions)
    acc = tl.zeros([ROWS, PADDED_D], tl.float32)
    by_dot = tl.zeros([ROWS, ONES], tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    rounding_errors, mean_slope = row_sum, row_sum
    for EDGE in tl.static_range(2):
        for index in tl.range(count_tiles(tiles, EDGE)):
            key = nth_tile(tiles, index, EDGE) * COLUMNS
            keys = key + tl.arange(0, COLUMNS)
            k, v = (
                load_tile(Ks, batch, key, head // GROUP),
                load_tile(Vs, batch, key, head // GROUP),
            )
            s = scores(q, k, tanh_scale, MATH)
            dp = tl.dot(dout, v.T, input_precision=MATH.precision)
            i, j = rows[:, None], keys[None, :]
            biased = with_alibi(s, alibi, batch, head, i, j, n, m, logit_scale)
            p = probabilities(biased, logit_scale, shift, EDGE)
            if EDGE:
                p = tl.where(in_band(ranges, rows, n, keys), p, 0.0)
            if key_mask is not None:
                p = tl.where(is_kept(key_mask, batch, keys, m)[None, :], p, 0.0)
            if threshold is not None:
                dp *= unless_dropped(gain, dropout, batch * heads + head, i, j, n, MATH)
            ds = score_gradients(s, p, dp, delta, tanh_scale)
            rounded = ds.to(k.dtype)
            acc = tl.dot(rounded, k, acc, input_precision=MATH.precision)
            if carried is not None and tanh_scale is not None:
                row_sum += tl.sum(p * (dp - delta), 1)
                rounding_errors += tl.sum(rounded.to(tl.float32) - ds, 1)
                mean_slope += tl.sum(p * (1 - s * s), 1)
            elif carried is not None and (EDGE or PADDED_D > 128):
                # A product would need more registers here. With one, Triton 3.6's binary for masked
                # keys of 192 gives garbage on Hopper.
                row_sum += tl.sum(rounded.to(tl.float32), 1)
            elif carried is not None:
                by_dot = tl.dot(rounded, tl.full([COLUMNS, ONES], 1, k.dtype), by_dot)

        if not EDGE:
            row_sum += tl.sum(by_dot, 1) / ONES
    offsets, exists = tile_offsets(batch, rows, head, n, all_heads, D, PADDED_D)
    if carried is not None:
        remainder = carry_on(row_sum, carried + SUM * padded_n + rows, True, LAST)
        if tanh_scale is not None:
            errors_at, slopes_at = ROUNDING_ERRORS * padded_n + rows, SLOPES * padded_n + rows
            remainder *= carry_on(mean_slope, carried + slopes_at, carries != 0, LAST)
            remainder += carry_on(rounding_errors, carried + errors_at, carries != 0, LAST)
        else:
            remainder *= tl.load(carried + SLOPES * padded_n + rows)
        if LAST:
            acc -= remainder[:, None] * load_means(means, has_centre, Ks)
            tl.debug_barrier()  # dQ overwrites the centres.
    acc *= scale
    if carries:
        acc += tl.load(carry + offsets, exists)
        tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
    tl.store(dq + offsets, acc.to(dq.dtype.element_ty), exists)


@triton.jit
def write_rows(
    x: tl.tensor,
    to: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    SIZE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Store or add the first `SIZE` columns of the rows of `x` that exist, at `to + starts`."""
    columns = tl.arange(0, x.shape[1])[None, :]
    addresses, mask = to + starts[:, None] + columns, exists[:, None] & (columns < SIZE)
    if ADD:
        x += tl.load(addresses, mask)
        tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
    tl.store(addresses, x.to(to.dtype.element_ty), mask)


@triton.jit(
    do_not_specialize=[
        *ANY_VALUE,
        *("dk_batch", "dk_token", "dk_head", "dv_batch", "dv_token", "dv_head"),
    ],
    do_not_specialize_on_alignment=ANY_ALIGNMENT,
)
def key_gradients(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOut: tl.tensor,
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
    Shifts: tl.tensor,
    Deltas: tl.tensor,
    has_huge: tl.tensor,
    scale: tl.tensor,
    dk: tl.tensor,
    dk_batch: tl.tensor,
    dk_token: tl.tensor,
    dk_head: tl.tensor,
    dv: tl.tensor,
    dv_batch: tl.tensor,
    dv_token: tl.tensor,
    dv_head: tl.tensor,
    DK_VECTOR: tl.constexpr,
    DV_VECTOR: tl.constexpr,
    ADD: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program holds a tile of one head's keys, and its group's queries stream past.

    Scores are transposed, keys by queries, so that they feed both sums without another transpose.
    If `dk` or `dv` is `None`, the compiler drops all that only its sum needs.
    """
    ROWS: tl.constexpr = K.block_shape[2]
    COLUMNS: tl.constexpr = Q.block_shape[2]
    PADDED_D: tl.constexpr = K.block_shape[3]
    PADDED_DV: tl.constexpr = V.block_shape[3]
    Qs, Ks, Vs, DOuts = (Q, bases[0], D), (K, bases[1], D), (V, bases[2], DV), (DOut, bases[3], DV)
    kv_heads = heads // GROUP
    batch, kv_head, first = next_item(order, m, kv_heads, ROWS)
    rows = first + tl.arange(0, ROWS)
    ranges += batch.to(tl.int64) * band_stride
    tiles = all_edges_if(has_huge, find_tiles(ranges, first, m, ROWS, COLUMNS))
    if ADD:  # noqa: SIM102 (Triton decides this when it compiles, and the next when it runs.)
        if tiles[0] == tiles[3]:
            return

    k, v = load_tile(Ks, batch, first, kv_head), load_tile(Vs, batch, first, kv_head)
    dropout = Dropout(query_words, key_words, threshold)
    alibi = Alibi(slopes, slopes_stride, aligned, aligned_stride, key_positions)
    dk_acc = tl.zeros([ROWS, PADDED_D], tl.float32)
    dv_acc = tl.zeros([ROWS, PADDED_DV], tl.float32)
    for EDGE in tl.static_range(2):
        count = count_tiles(tiles, EDGE)
        for index in tl.range(count * GROUP):
            # Going from last to first lets all programs share their reads of Q under a causal mask.
            query = nth_tile(tiles, count - 1 - index // GROUP, EDGE) * COLUMNS
            queries = query + tl.arange(0, COLUMNS)
            head = kv_head * GROUP + index % GROUP
            q, dout = load_tile(Qs, batch, query, head), load_tile(DOuts, batch, query, head)
            shift = load_statistic(Shifts, bases[4], batch * all_heads + head, query)
            delta = load_statistic(Deltas, bases[5], batch * all_heads + head, query)

            s = scores(k, q, tanh_scale, MATH)
            dp = tl.dot(v, dout.T, input_precision=MATH.precision)
            i, j = queries[None, :], rows[:, None]
            biased = with_alibi(s, alibi, batch, head, i, j, n, m, logit_scale)
            p = probabilities(biased, logit_scale, shift[None, :], EDGE)
            if EDGE:
                p = tl.where(in_band(ranges, rows, m, queries), p, 0.0)
            weights = p
            if threshold is not None:
                factors = unless_dropped(gain, dropout, batch * heads + head, i, j, n, MATH)
                weights, dp = p * factors, dp * factors
            dv_acc = tl.dot(weights.to(q.dtype), dout, dv_acc, input_precision=MATH.precision)
            ds = score_gradients(s, p, dp, delta[None, :], tanh_scale)
            dk_acc = tl.dot(ds.to(q.dtype), q, dk_acc, input_precision=MATH.precision)

    if key_mask is not None:  # No row reads another, so masked keys are simply dropped here.
        kept = is_kept(key_mask, batch, rows, m)[:, None]
        dk_acc, dv_acc = tl.where(kept, dk_acc, 0.0), tl.where(kept, dv_acc, 0.0)
    batch, keys, kv_head = batch.to(tl.int64), rows.to(tl.int64), kv_head.to(tl.int64)
    if dk is not None:
        starts = (batch * dk_batch + keys * dk_token + kv_head * dk_head) * DK_VECTOR
        write_rows(dk_acc * scale, dk, starts, rows < m, D, ADD)
    if dv is not None:
        starts = (batch * dv_batch + keys * dv_token + kv_head * dv_head) * DV_VECTOR
        write_rows(dv_acc, dv, starts, rows < m, DV, ADD)
