"""The backward pass for many heads on single keys: two kernels, with P and dS kept between them.

The heads of one query are a tile's rows. Both kernels take a slice of the head size at a time, so
that a latent of 576 needs no wider tiles than any other head.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ring_kernels.triton.sparse.by_query import Keys, find_place, gathered_keys, own_rows
from ring_kernels.triton.sparse.chunks import Chunk, fitting
from ring_kernels.triton.sparse.operands import (
    ANY_VALUE,
    View,
    add_product,
    add_to_rows,
    capped,
    is_kept,
    load_rows,
    padded,
    row_addresses,
    store_rows,
    view_of,
    weights_and_gradients,
)
from ring_kernels.triton.sparse.passes import Backward, part_of

_SORTING_BYTES = 64  # For each share, in a deterministic pass.


def chunk_size(work: Backward) -> int:
    sizes, per_key = work.sizes, 2 * work.sizes.group * work.q.itemsize
    if work.settings.deterministic:
        shares = triton.cdiv(sizes.group, work.tiles.scatter.rows)
        per_key += shares * (4 * max(sizes.d, sizes.dv) + _SORTING_BYTES)
    return fitting(work.keys.k.shape[2] * _columns(work) * per_key)


def differentiate(work: Backward, chunk: Chunk) -> None:
    own, tile, columns = part_of(work.keys, chunk), work.tiles.weights, _columns(work)
    q = work.q[chunk]
    shared = {
        "Q": view_of(q),
        "DOut": view_of(work.dout[chunk]),
        "Weights": view_of(q.new_empty(*q.shape[:3], columns)),
        "Gradients": view_of(q.new_empty(*q.shape[:3], columns)),
        "columns": columns,
        **work.survey(own, tile).arguments(),
    }
    programs, kv_heads, batch = work.grid(own, tile)
    keep_weights[programs * columns // tile.columns, kv_heads, batch](
        Statistics=view_of(work.statistics[chunk]),
        LATENT=own.latent,
        **shared,
        **work.arguments(tile),
    )
    dk, dv = work.sums
    if dv is None:
        _scatter(work, chunk, dk[chunk.batch], shared)
    else:
        _scatter(work, chunk, dk[chunk.batch], shared | {"Weights": None})
        _scatter(work, chunk, dv[chunk.batch], shared | {"Gradients": None})


def _columns(work: Backward) -> int:
    """Of a query's P and dS."""
    tile = work.tiles.weights.columns
    return triton.cdiv(work.keys.indices.shape[3] * work.sizes.block, tile) * tile


def _scatter(work: Backward, chunk: Chunk, sums: Tensor, shared: dict[str, Any]) -> None:
    tile, size = work.tiles.scatter, sums.shape[3]
    tile = tile._replace(width=min(padded(size), tile.width))
    programs, kv_heads, batch = work.grid(part_of(work.keys, chunk), tile)
    to, targets = sums, None
    if work.settings.deterministic:
        # Unused shares are zero. They are spread out, since those of one row are added in turn.
        shares = batch * kv_heads * programs * _columns(work)
        targets = torch.arange(shares, device=sums.device) % sums.shape[:3].numel()
        to = sums.new_zeros(1, shares, 1, size)
    scatter_gradients[programs, kv_heads, batch * triton.cdiv(size, tile.width)](
        DQ=view_of(work.dq[chunk]),
        Sums=view_of(to),
        targets=targets,
        scale=work.scale,
        SIZE=size,
        **shared,
        **work.constants(tile),
    )
    if targets is not None:  # On a GPU, this sorts the targets and adds in that order.
        sums.view(-1, size).index_put_((targets,), to.view(-1, size), accumulate=True)


@triton.jit(do_not_specialize=ANY_VALUE)
def keep_weights(
    Q: View,
    keys: Keys,
    DOut: View,
    Statistics: View,
    Weights: View,
    Gradients: View,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
    LATENT: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program writes one tile of a query's P and dS, whose rows have so many `columns`."""
    WIDTH: tl.constexpr = TILE.width
    tiles, batch = columns // TILE.columns, tl.program_id(2)
    place = find_place(keys, tl.program_id(0) // tiles, batch, n, SIZES, TILE)
    tile = tl.program_id(0) % tiles
    if tile >= place.end:
        return
    rows, exists = gathered_keys(
        keys, batch, place.query, place.kv_head, tile, count, SIZES.block, TILE.columns
    )
    q, douts = own_rows(Q, place), own_rows(DOut, place)
    k = row_addresses(keys.K, batch, rows, place.kv_head)
    v = row_addresses(keys.V, batch, rows, place.kv_head)
    s = tl.full([TILE.rows, TILE.columns], 0.0, tl.float32)
    dp = tl.zeros_like(s)
    for first in tl.range(0, SIZES.dv, WIDTH):
        values = load_rows(v, exists, first, WIDTH, SIZES.d if LATENT else SIZES.dv).T
        dp = add_product(dp, load_rows(douts, place.exists, first, WIDTH, SIZES.dv), values, MATH)
        if LATENT:
            s = add_product(s, load_rows(q, place.exists, first, WIDTH, SIZES.d), values, MATH)
    # Of a latent, the first loop has already passed these columns.
    PASSED: tl.constexpr = (SIZES.dv + WIDTH - 1) // WIDTH * WIDTH if LATENT else 0
    for first in tl.range(PASSED, SIZES.d, WIDTH):
        part = load_rows(q, place.exists, first, WIDTH, SIZES.d)
        s = add_product(s, part, load_rows(k, exists, first, WIDTH, SIZES.d).T, MATH)

    if keys.key_mask is not None:
        exists = is_kept(keys.key_mask, batch, rows, exists)
    shift = tl.load(own_rows(Statistics, place), place.exists, other=0.0)[:, None]
    delta = tl.load(own_rows(Statistics, place) + 1, place.exists, other=0.0)[:, None]
    s = capped(s, tanh_scale, MATH)
    p, ds = weights_and_gradients(s, dp, exists[None, :], shift, delta, logit_scale, tanh_scale)
    store_rows(own_rows(Weights, place), place.exists, p, tile * TILE.columns, columns)
    store_rows(own_rows(Gradients, place), place.exists, ds, tile * TILE.columns, columns)


@triton.jit(do_not_specialize=ANY_VALUE)
def scatter_gradients(
    Q: View,
    keys: Keys,
    DOut: View,
    Weights: View,
    Gradients: View,
    DQ: View,
    Sums: View,
    targets: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program adds `dS.T @ Q + P.T @ dO` of one query to `WIDTH` columns of its keys' sums.

    Either term is left out if its `Gradients` or `Weights` is `None`. With `Gradients`, it also
    writes those columns of dQ. With `targets`, nothing is added: the program writes `columns` rows
    of its own in `Sums`, and where each of them belongs.
    """
    WIDTH: tl.constexpr = TILE.width
    PARTS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    batch, first = tl.program_id(2) // PARTS, tl.program_id(2) % PARTS * WIDTH
    place = find_place(keys, tl.program_id(0), batch, n, SIZES, TILE)
    if Gradients is not None:
        q = load_rows(own_rows(Q, place), place.exists, first, WIDTH, SIZES.d)
        dq = tl.zeros(q.shape, tl.float32)
    if Weights is not None:
        dout = load_rows(own_rows(DOut, place), place.exists, first, WIDTH, SIZES.dv)
    for tile in tl.range(place.end):
        rows, exists = gathered_keys(
            keys, batch, place.query, place.kv_head, tile, count, SIZES.block, TILE.columns
        )
        column = tile * TILE.columns
        share = tl.full([TILE.columns, WIDTH], 0.0, tl.float32)
        if Gradients is not None:
            ds = load_rows(own_rows(Gradients, place), place.exists, column, TILE.columns, columns)
            share = add_product(None, ds.T, q, MATH) * scale
            k = row_addresses(keys.K, batch, rows, place.kv_head)
            dq = add_product(dq, ds, load_rows(k, exists, first, WIDTH, SIZES.d), MATH)
        if Weights is not None:
            p = load_rows(own_rows(Weights, place), place.exists, column, TILE.columns, columns)
            share = add_product(share, p.T, dout, MATH)
        if targets is None:
            add_to_rows(row_addresses(Sums, batch, rows, place.kv_head), exists, share, first, SIZE)
        else:
            unit = batch.to(tl.int64) * tl.num_programs(1) + place.kv_head
            own = (unit * tl.num_programs(0) + tl.program_id(0)) * columns + column
            own += tl.arange(0, TILE.columns)
            store_rows(Sums.base + own * SIZE, exists, share, first, SIZE)
            target = (batch.to(tl.int64) * m + rows) * tl.num_programs(1) + place.kv_head
            tl.store(targets + own, target, exists & (first == 0))
    if Gradients is not None:
        store_rows(own_rows(DQ, place), place.exists, dq * scale, first, SIZES.d)
