"""The backward pass by tiles of keys, whose dK and dV are sums in registers.

A chunk's queries are sorted by the tiles that they touch. Each tile then reads Q and dO of just
those queries, so a chunk is short enough for them to stay in the L2 cache.
"""

import torch
import triton
import triton.language as tl

from ring_kernels.triton.sparse import marks
from ring_kernels.triton.sparse.by_query import products
from ring_kernels.triton.sparse.chunks import Chunk, fitting
from ring_kernels.triton.sparse.marks import WORD, Inverse, is_marked
from ring_kernels.triton.sparse.operands import (
    ANY_VALUE,
    View,
    add_product,
    add_to_rows,
    capped,
    flip,
    is_kept,
    load_rows,
    new_sum,
    padded,
    row_addresses,
    view_of,
    weights_and_gradients,
)
from ring_kernels.triton.sparse.passes import Backward, mask_view, part_of
from ring_kernels.triton.sparse.tiles import Tile

_LARGE_BLOCK = 32
_CACHED_BYTES = 2**26  # Of one K/V head's Q and dO in a chunk.
_SLOT_BYTES = 64  # While the slots are sorted.
_SEGMENT_ROWS = 8192  # The most heads of queries that one program takes, unless the order is fixed.


def chunk_size(work: Backward) -> int:
    keys, sizes, tile = work.keys, work.sizes, _tile(work).rows
    slots = min(marks.slots_needed(keys, tile), triton.cdiv(keys.k.shape[1], tile))
    sorting = _SLOT_BYTES * keys.indices.shape[2] * slots
    most = fitting(sorting + 4 * work.q.shape[2] * max(sizes.d, sizes.dv))
    cached = _CACHED_BYTES // (sizes.group * (sizes.d + sizes.dv) * work.q.itemsize)
    return min(most, work.most_marked if work.walks else cached)


def differentiate(work: Backward, chunk: Chunk) -> None:
    own, sizes, tile = part_of(work.keys, chunk), work.sizes, _tile(work)
    (batch, _, selecting, _), (_, m, kv_heads, _) = own.indices.shape, own.k.shape
    tiles, deterministic = triton.cdiv(m, tile.rows), work.settings.deterministic
    marked = marks.mark(own, tile.rows, every_tile=tiles <= marks.slots_needed(own, tile.rows))
    longest = None if deterministic else triton.cdiv(_SEGMENT_ROWS, sizes.group)
    inverse = marks.invert(marked, batch * selecting * tiles, longest)

    # Adding a share of dQ for each large block costs less than passing the keys again.
    dq = None
    if sizes.block >= _LARGE_BLOCK and work.tiles.has_room_for_dq and not deterministic:
        dq = torch.zeros_like(work.dq[chunk], dtype=torch.float32)
    dk = work.sums.dk[chunk.batch]
    dv = dk if work.sums.dv is None else work.sums.dv[chunk.batch]
    key_gradients[len(inverse.cuts) - 1, kv_heads // selecting](
        Q=work.q[chunk].contiguous(),
        K=view_of(own.k),
        V=view_of(own.v),
        key_mask=mask_view(own),
        DOut=work.dout[chunk].contiguous(),
        Statistics=work.statistics[chunk],
        inverse=inverse,
        DK=view_of(dk),
        DV=view_of(dv),
        DQ=dq,
        m=m,
        selecting_heads=selecting,
        scale=work.scale,
        HEADS=work.q.shape[2],
        **work.arguments(tile) | {"SIZES": sizes._replace(main=padded(sizes.d), tail=0)},
    )
    if dq is None:
        work.find_dq(chunk, work.survey(own, work.dq_tile))
    else:
        work.dq[chunk] = dq


def _tile(work: Backward) -> Tile:
    shared = work.walks or work.sizes.block >= _LARGE_BLOCK
    return work.tiles.many_keys if shared else work.tiles.few_keys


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
        kept = is_kept(key_mask, batch, keys, kept)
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
        dv = add_product(dv, p.to(q.dtype), dout, MATH, TILE.flipped)
        dk = add_product(dk, ds, q, MATH, TILE.flipped)
        if DQ is not None:  # A masked key is zero, and so adds nothing.
            dq = add_product(None, ds.T, k, MATH) * scale
            add_to_rows(DQ + rows * SIZES.d, exists, dq, 0, SIZES.d)

    dk, dv = flip(dk, TILE.flipped) * scale, flip(dv, TILE.flipped)
    add_to_rows(row_addresses(DK, batch, keys, kv_head), kept, dk, 0, SIZES.d)
    tl.debug_barrier()  # A latent's dV goes to the same rows, and the order must be fixed.
    add_to_rows(row_addresses(DV, batch, keys, kv_head), kept, dv, 0, SIZES.dv)
