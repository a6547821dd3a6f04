"""The kernels whose programs hold queries while keys stream past: the forward pass, and dQ.

A row of a tile is one head of one query. There are two ways to reach the keys. A program that
gathers holds heads of a single query, and loads just that query's keys. One that walks holds
several queries, passes every tile of keys in their span, and hides those that are not marked.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ring_kernels.triton.primitives import INF, LOG2_E, finite
from ring_kernels.triton.sparse.marks import WORD, is_marked
from ring_kernels.triton.sparse.operands import (
    ANY_VALUE,
    View,
    add_product,
    capped,
    flip,
    is_kept,
    load_rows,
    row_addresses,
    split_by_columns,
    store_rows,
    weights_and_gradients,
)


class Keys(NamedTuple):
    """A `Selected`, as the kernels take it."""

    K: View
    V: View
    key_mask: View | None
    indices: View
    lengths: View | None
    spans: View  # From `marks.spans`.
    marks: View | None  # The words of `Marks`, for a walk.


class Kept(NamedTuple):
    """P and dS of a walk, and the first key and the end of the keys that each program passed.

    The first two are `(batch, kv_heads, programs, tiles, rows, columns)`, `in_thread_order`.
    """

    weights: Any
    gradients: Any
    bounds: Any


class Place(NamedTuple):
    """A program's rows, and its tiles of keys."""

    batch: tl.tensor
    kv_head: tl.tensor
    query: tl.tensor  # One for each row in a walk, and otherwise a scalar.
    heads: tl.tensor
    exists: tl.tensor
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def last_first() -> tl.tensor:
    """This program's number. Later queries tend to have more keys, so they go first."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def find_place(
    keys: Keys,
    index: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> Place:
    """That of program `index`, on the head of K that the grid's second side gives."""
    kv_head = tl.program_id(1)
    if keys.marks is None:
        SHARES: tl.constexpr = (SIZES.group + TILE.rows - 1) // TILE.rows
        query, members = index // SHARES, index % SHARES * TILE.rows + tl.arange(0, TILE.rows)
        exists = members < SIZES.group
        blocks = tl.load(row_addresses(keys.spans, batch, query, kv_head) + 2)
        begin, end = 0, blocks * SIZES.block
    else:
        rows = index * TILE.rows + tl.arange(0, TILE.rows)
        query, members = rows // SIZES.group, rows % SIZES.group
        exists = query < n
        spans = row_addresses(keys.spans, batch, query, kv_head)
        end = tl.max(tl.load(spans + 1, exists, other=0))
        begin = tl.min(tl.load(spans, exists, other=end)) // TILE.columns
    heads = kv_head * SIZES.group + members
    return Place(batch, kv_head, query, heads, exists, begin, tl.cdiv(end, TILE.columns))


@triton.jit
def own_rows(x: View, place: Place) -> tl.tensor:
    return row_addresses(x, place.batch, place.query, place.heads)


@triton.jit
def gathered_keys(
    keys: Keys,
    batch: tl.tensor,
    query: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The rows of K in this tile of the query's blocks, laid end to end, and which exist."""
    if BLOCK % COLUMNS == 0:
        blocks = tile // (BLOCK // COLUMNS)
        offsets = tile % (BLOCK // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    else:
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        blocks, offsets = columns // BLOCK, columns % BLOCK
    listed = blocks < count
    first = tl.load(row_addresses(keys.indices, batch, query, kv_head) + blocks, listed, other=-1)
    if keys.lengths is None:
        return first, first >= 0
    else:
        lengths = row_addresses(keys.lengths, batch, query, kv_head)
        return first + offsets, offsets < tl.load(lengths + blocks, listed, other=0)


@triton.jit
def load_parts(addresses: tl.tensor, exists: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The main part of rows of Q or K, and any tail."""
    main = load_rows(addresses, exists, 0, SIZES.main, SIZES.d)
    if SIZES.tail > 0:
        return main, load_rows(addresses, exists, SIZES.main, SIZES.tail, SIZES.d)
    else:
        return (main,)


@triton.jit
def load_keys(
    keys: Keys,
    KTiles: tl.tensor,
    VTiles: tl.tensor,
    place: Place,
    tile: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's K in parts, its V, and which of its keys each row sees.

    `KTiles` and `VTiles` are descriptors for a walk with TMA, and otherwise `None`.
    """
    batch, kv_head = place.batch, place.kv_head
    if keys.marks is None:
        rows, exists = gathered_keys(
            keys, batch, place.query, kv_head, tile, count, SIZES.block, TILE.columns
        )
        seen = exists[None, :]
    else:
        rows = tile * TILE.columns + tl.arange(0, TILE.columns)
        exists = rows < m
        words = row_addresses(keys.marks, batch, place.query, kv_head)
        seen = is_marked(words + tile * tl.cdiv(TILE.columns, WORD), place.exists, TILE.columns)
    if keys.key_mask is not None:
        seen &= is_kept(keys.key_mask, batch, rows, exists)[None, :]
    corner = [batch, kv_head, tile * TILE.columns, 0]
    if KTiles is None:
        k = load_parts(row_addresses(keys.K, batch, rows, kv_head), exists, SIZES)
    else:
        k = (KTiles.load(corner).reshape(TILE.columns, SIZES.main),)
    if SIZES.v_is_main:
        v = k[0]
    elif VTiles is not None:
        v = VTiles.load(corner).reshape(TILE.columns, SIZES.padded_dv)
    else:
        values = row_addresses(keys.V, batch, rows, kv_head)
        v = load_rows(values, exists, 0, SIZES.padded_dv, SIZES.dv)
    return k, v, seen


@triton.jit
def products(
    a: tl.tuple, b: tl.tuple, m: tl.tensor, TILE: tl.constexpr, MATH: tl.constexpr
) -> tl.tensor:
    """`a @ b.T`, of rows in parts."""
    total = add_product(None, a[0], b[0].T, MATH, TILE.flipped)
    if len(a) > 1:
        total = split_by_columns(total, m, TILE.split)
        total = add_product(total, a[1], b[1].T, MATH, TILE.flipped)
    return flip(split_by_columns(total, m, TILE.split), TILE.flipped)


@triton.jit(do_not_specialize=ANY_VALUE)
def attend(
    Q: View,
    keys: Keys,
    KTiles: tl.tensor,
    VTiles: tl.tensor,
    sinks: tl.tensor,
    Out: View,
    Lse: View,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """An online softmax. `row_max` is a score, so the largest weight is 1 at any magnitude."""
    place = find_place(keys, last_first(), tl.program_id(2), n, SIZES, TILE)
    q = load_parts(own_rows(Q, place), place.exists, SIZES)
    row_max, row_sum = tl.full([TILE.rows], -INF, tl.float32), tl.full([TILE.rows], 0.0, tl.float32)
    acc = tl.full([TILE.rows, SIZES.padded_dv], 0.0, tl.float32)
    for tile in tl.range(place.begin, place.end):
        k, v, seen = load_keys(keys, KTiles, VTiles, place, tile, m, count, SIZES, TILE)
        s = tl.where(seen, capped(products(q, k, m, TILE, MATH), tanh_scale, MATH), -INF)
        new_max = tl.maximum(row_max, tl.max(s, 1))
        shift = finite(new_max)
        p = tl.exp2((s - shift[:, None]) * logit_scale)
        decay = tl.exp2((row_max - shift) * logit_scale)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(p, 1)
        acc = add_product(acc * decay[:, None], p.to(v.dtype), v, MATH)

    largest, share = row_max * logit_scale, tl.full([TILE.rows], 1.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + place.heads, place.exists, other=0.0) * LOG2_E
        share = tl.where(sink > largest, tl.exp2(largest - sink), 1.0)
        sink_share = tl.where(sink > largest, 1.0, tl.exp2(sink - finite(largest)))
        largest, row_sum = tl.maximum(largest, sink), row_sum * share + sink_share
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    out = acc * (share / row_sum)[:, None]
    store_rows(own_rows(Out, place), place.exists, out, 0, SIZES.dv)
    tl.store(own_rows(Lse, place), (largest + tl.log2(row_sum)) / LOG2_E, place.exists)


@triton.jit(do_not_specialize=ANY_VALUE)
def row_statistics(
    Out: View,
    DOut: View,
    Lse: View,
    DLse: View,
    Statistics: View,
    n: tl.tensor,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For each head of each query, the shift that turns its logits into weights, and its delta."""
    rows, batch = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    query, heads = rows // HEADS, rows % HEADS
    exists = query < n
    out = load_rows(row_addresses(Out, batch, query, heads), exists, 0, SIZES.padded_dv, SIZES.dv)
    dout = load_rows(row_addresses(DOut, batch, query, heads), exists, 0, SIZES.padded_dv, SIZES.dv)
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(row_addresses(DLse, batch, query, heads), exists)
    shift = finite(tl.load(row_addresses(Lse, batch, query, heads), exists) * LOG2_E)
    # A huge log-sum-exp is rounded so coarsely that the largest weight could come out as zero.
    shift -= tl.where(tl.abs(shift) < 2.0**23, 0.0, tl.abs(shift) * 2.0**-19)
    to = row_addresses(Statistics, batch, query, heads)
    tl.store(to, shift, exists)
    tl.store(to + 1, delta, exists)


@triton.jit
def in_thread_order(x: tl.tensor) -> tl.tensor:
    """A tile of 32 columns, reordered so that each thread can store its share of a product whole.

    A thread has two of every eight columns, in two rows that lie eight apart. In any other order,
    the tile would pass through shared memory, which has no room for it.
    """
    return x.reshape(x.shape[0] // 16, 2, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5).reshape(x.shape)


@triton.jit(do_not_specialize=ANY_VALUE)
def query_gradients(
    Q: View,
    keys: Keys,
    KTiles: tl.tensor,
    VTiles: tl.tensor,
    DOut: View,
    Statistics: View,
    DQ: View,
    kept: Kept,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
    scale: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """dQ, as a sum in registers. Unless `kept` is `None`, P and dS are written there too."""
    place = find_place(keys, last_first(), tl.program_id(2), n, SIZES, TILE)
    q = load_parts(own_rows(Q, place), place.exists, SIZES)
    dout = load_rows(own_rows(DOut, place), place.exists, 0, SIZES.padded_dv, SIZES.dv)
    shift = tl.load(own_rows(Statistics, place), place.exists, other=0.0)[:, None]
    delta = tl.load(own_rows(Statistics, place) + 1, place.exists, other=0.0)[:, None]
    dq = tl.full([TILE.rows, SIZES.main], 0.0, tl.float32)
    if SIZES.tail > 0:
        dq_tail = tl.full([TILE.rows, SIZES.tail], 0.0, tl.float32)
    if kept is not None:
        unit = (place.batch * tl.num_programs(1) + place.kv_head).to(tl.int64)
        program = unit * tl.num_programs(0) + last_first()
        tl.store(kept.bounds + 2 * program, place.begin * TILE.columns)
        tl.store(kept.bounds + 2 * program + 1, place.end * TILE.columns)
    for tile in tl.range(place.begin, place.end):
        k, v, seen = load_keys(keys, KTiles, VTiles, place, tile, m, count, SIZES, TILE)
        s = capped(products(q, k, m, TILE, MATH), tanh_scale, MATH)
        dp = products((dout,), (v,), m, TILE, MATH)
        p, ds = weights_and_gradients(s, dp, seen, shift, delta, logit_scale, tanh_scale)
        ds = ds.to(v.dtype)
        dq = add_product(dq, ds, k[0], MATH)
        if SIZES.tail > 0:
            dq_tail = add_product(dq_tail, ds, k[1], MATH)
        if kept is not None:
            first = (program * tl.cdiv(m, TILE.columns) + tile) * TILE.rows * TILE.columns
            offsets = tl.arange(0, TILE.rows)[:, None] * TILE.columns + tl.arange(0, TILE.columns)
            tl.store(kept.weights + first + offsets, in_thread_order(p.to(ds.dtype)))
            tl.store(kept.gradients + first + offsets, in_thread_order(ds))

    to = own_rows(DQ, place)
    store_rows(to, place.exists, dq * scale, 0, SIZES.d)
    if SIZES.tail > 0:
        store_rows(to, place.exists, dq_tail * scale, SIZES.main, SIZES.d)
