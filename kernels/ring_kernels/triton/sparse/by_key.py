"""dK and dV, in two ways: summed for each tile of keys, or scattered from each query.

The first reads a query's Q and dO once for each tile that it touches, and the second adds one fp32
row for each of its keys. So the first suits blocks, and the second many heads on single keys.
"""

import triton
import triton.language as tl

from ring_kernels.triton.sparse.by_query import Keys, find_place, gathered_keys, own_rows, products
from ring_kernels.triton.sparse.marks import WORD, Inverse, is_marked
from ring_kernels.triton.sparse.operands import (
    ANY_VALUE,
    View,
    add_product,
    add_to_rows,
    capped,
    flip,
    load_rows,
    new_sum,
    row_addresses,
    store_rows,
    weights_and_gradients,
)


@triton.jit(do_not_specialize=[*ANY_VALUE, "selecting_heads"])
def key_gradients(
    Q: tl.tensor,
    K: View,
    V: View,
    key_mask: View,
    DOut: tl.tensor,
    Statistics: tl.tensor,
    inverse: Inverse,
    DK: View,
    DV: View,
    DQ: tl.tensor,
    m: tl.tensor,
    selecting_heads: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program holds a tile of keys, and the heads of a segment's queries stream past.

    Scores are keys by queries. Unless `DQ` is `None`, each query's share of dQ is added to it.
    The queries' tensors are contiguous, and have fewer than 2^31 elements.
    """
    KEYS: tl.constexpr = TILE.rows
    begin = tl.load(inverse.cuts + tl.program_id(0))
    length = (tl.load(inverse.cuts + tl.program_id(0) + 1) - begin) * SIZES.group
    if length == 0:
        return
    tile, tiles = tl.load(inverse.tiles + begin), tl.cdiv(m, KEYS)
    batch = tile // tiles // selecting_heads
    kv_head = tile // tiles % selecting_heads + tl.program_id(1)
    keys = tile % tiles * KEYS + tl.arange(0, KEYS)
    kept = keys < m
    if key_mask is not None:
        kept &= tl.load(row_addresses(key_mask, batch, keys, kv_head), kept, other=0) != 0
    k = load_rows(row_addresses(K, batch, keys, kv_head), kept, 0, SIZES.main, SIZES.d)
    v = load_rows(row_addresses(V, batch, keys, kv_head), kept, 0, SIZES.padded_dv, SIZES.dv)

    dk, dv = new_sum(KEYS, SIZES.main, TILE.flipped), new_sum(KEYS, SIZES.padded_dv, TILE.flipped)
    queries, words = inverse.queries + begin, inverse.words + begin * tl.cdiv(KEYS, WORD)
    everywhere = tl.full([TILE.columns], True, tl.int1)
    for first in tl.range(0, length, TILE.columns):
        columns = first + tl.arange(0, TILE.columns)
        exists = columns < length
        # Columns past the end repeat the last one, so that their loads need no mask.
        places = tl.minimum(columns, length - 1).to(tl.uint32)
        slots, members = (places // SIZES.group).to(tl.int32), (places % SIZES.group).to(tl.int32)
        rows = tl.load(queries + slots) * HEADS + kv_head * SIZES.group + members
        q = load_rows(Q + rows * SIZES.d, everywhere, 0, SIZES.main, SIZES.d)
        dout = load_rows(DOut + rows * SIZES.dv, everywhere, 0, SIZES.padded_dv, SIZES.dv)
        shift, delta = tl.split(tl.load(Statistics + 2 * rows[:, None] + tl.arange(0, 2)[None, :]))
        shift, delta = shift[None, :], delta[None, :]
        seen = is_marked(words + slots * tl.cdiv(KEYS, WORD), exists, KEYS).T

        s = capped(products((k,), (q,), m, TILE, MATH), tanh_scale, MATH)
        dp = products((v,), (dout,), m, TILE, MATH)
        p, ds = weights_and_gradients(s, dp, seen, shift, delta, logit_scale, tanh_scale)
        ds = ds.to(q.dtype)
        dv = add_product(dv, p.to(q.dtype), dout, TILE.flipped, MATH)
        dk = add_product(dk, ds, q, TILE.flipped, MATH)
        if DQ is not None:  # A masked key is zero, and so adds nothing.
            dq = add_product(None, ds.T, k, False, MATH) * scale
            add_to_rows(DQ + rows * SIZES.d, exists, dq, 0, SIZES.d)

    dk, dv = flip(dk, TILE.flipped) * scale, flip(dv, TILE.flipped)
    add_to_rows(row_addresses(DK, batch, keys, kv_head), kept, dk, 0, SIZES.d)
    add_to_rows(row_addresses(DV, batch, keys, kv_head), kept, dv, 0, SIZES.dv)


@triton.jit(do_not_specialize=["n", "m", "count"])
def scatter_gradients(
    Q: View,
    keys: Keys,
    DOut: View,
    Weights: View,
    Gradients: View,
    Sums: View,
    targets: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program adds `dS.T @ Q + P.T @ dO` of one query to `WIDTH` columns of its keys' sums.

    Either term is left out if its `Gradients` or `Weights` is `None`. With `targets`, nothing is
    added: the program writes `slots` rows of its own in `Sums`, and where each of them belongs.
    """
    PARTS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    batch, first = tl.program_id(2) // PARTS, tl.program_id(2) % PARTS * WIDTH
    place = find_place(keys, batch, n, SIZES, TILE)
    if Gradients is not None:
        q = load_rows(own_rows(Q, place), place.exists, first, WIDTH, SIZES.d)
    if Weights is not None:
        dout = load_rows(own_rows(DOut, place), place.exists, first, WIDTH, SIZES.dv)
    for tile in tl.range(place.end):
        rows, exists = gathered_keys(
            keys, batch, place.query, place.kv_head, tile, count, SIZES.block, TILE.columns
        )
        column = tile * TILE.columns
        share = tl.full([TILE.columns, WIDTH], 0.0, tl.float32)
        if Gradients is not None:
            ds = load_rows(own_rows(Gradients, place), place.exists, column, TILE.columns, slots)
            share = add_product(None, ds.T, q, False, MATH) * scale
        if Weights is not None:
            p = load_rows(own_rows(Weights, place), place.exists, column, TILE.columns, slots)
            share = add_product(share, p.T, dout, False, MATH)
        if targets is None:
            add_to_rows(row_addresses(Sums, batch, rows, place.kv_head), exists, share, first, SIZE)
        else:
            unit = batch.to(tl.int64) * tl.num_programs(1) + place.kv_head
            own = (unit * tl.num_programs(0) + tl.program_id(0)) * slots + column
            own += tl.arange(0, TILE.columns)
            store_rows(Sums.base + own * SIZE, exists, share, first, SIZE)
            target = (batch.to(tl.int64) * m + rows) * tl.num_programs(1) + place.kv_head
            tl.store(targets + own, target, exists & (first == 0))
