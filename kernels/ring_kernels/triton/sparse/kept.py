"""The backward pass of a walk that keeps P and dS, so that dK and dV are plain matrix products.

With wide heads, the sums of a tile of keys leave too little room to compute its scores again
quickly. P and dS have a column for every key, so this form is only for few keys.
"""

import torch
import triton
import triton.language as tl

from ring_kernels.triton.sparse.by_query import Kept
from ring_kernels.triton.sparse.chunks import Chunk, chunks, fitting
from ring_kernels.triton.sparse.operands import (
    ANY_VALUE,
    View,
    add_product,
    add_to_rows,
    load_rows,
    padded,
    row_addresses,
    view_of,
)
from ring_kernels.triton.sparse.passes import Backward, Surveyed, part_of

_SEGMENT = 32  # The programs of the walk whose rows one program of `sum_kept` takes.
_STEP = tl.constexpr(128)


def suits(work: Backward) -> bool:
    return work.tiles.kept is not None and work.is_worth_walking(work.keys.k.shape[1])


def chunk_size(work: Backward) -> int:
    return work.most_marked


def differentiate(work: Backward, chunk: Chunk) -> None:
    """The parts whose P and dS fit are so short that the host must do little for each."""
    surveyed = work.survey(part_of(work.keys, chunk), work.dq_tile)
    batch, n, _, _ = surveyed.spans.shape
    for part in chunks(batch, n, _part_size(work)):
        _differentiate_part(work, part.of(chunk), surveyed.part(part))


def _part_size(work: Backward) -> int:
    """The walk's programs take about equally long, so they should fill whole waves."""
    heads, widest = work.q.shape[2], max(work.keys.k.shape[1], work.sizes.d, work.sizes.dv)
    most = fitting(2 * heads * widest * work.q.itemsize)
    wave = work.target.multiprocessors * work.dq_tile.rows // heads
    return round(most / wave) * wave if most >= wave > 0 else most


def _differentiate_part(work: Backward, chunk: Chunk, surveyed: Surveyed) -> None:
    own, walk, tile = surveyed.keys, work.dq_tile, work.tiles.kept
    assert tile is not None
    (programs, kv_heads, batch), m = work.grid(own, walk), own.k.shape[1]
    shape = batch, kv_heads, programs, triton.cdiv(m, walk.columns), walk.rows, walk.columns
    bounds = work.q.new_empty(*shape[:3], 2, dtype=torch.int32)
    kept = Kept(work.q.new_empty(shape), work.q.new_empty(shape), bounds)
    work.find_dq(chunk, surveyed, kept)

    segment = programs if work.settings.deterministic else _SEGMENT
    dk, dv = work.sums
    for x, factors, sums, scale in (
        (work.q, kept.gradients, dk, work.scale),
        (work.dout, kept.weights, dk if dv is None else dv, 1.0),
    ):
        sum_kept[triton.cdiv(m, tile.rows) * triton.cdiv(programs, segment), kv_heads, batch](
            X=x[chunk].contiguous(),
            factors=factors,
            bounds=bounds,
            Sums=view_of(sums[chunk.batch]),
            n=own.indices.shape[1],
            m=m,
            segment=segment,
            scale=scale,
            HEADS=x.shape[2],
            SIZE=x.shape[3],
            PADDED=padded(x.shape[3]),
            WALK=walk,
            **work.constants(tile),
        )


@triton.jit
def touching(
    bounds: tl.tensor, first: tl.tensor, stop: tl.tensor, key: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The range of the walk's programs, from `first` to `stop`, that passed some of these keys."""
    begin, end = stop, first
    for step in range(first, stop, _STEP):
        programs = step + tl.arange(0, _STEP)
        low = tl.load(bounds + 2 * programs, programs < stop, other=0)
        high = tl.load(bounds + 2 * programs + 1, programs < stop, other=0)
        touches = (low < key + KEYS) & (key < high)
        begin = tl.minimum(begin, tl.min(tl.where(touches, programs, stop)))
        end = tl.maximum(end, tl.max(tl.where(touches, programs + 1, first)))
    return begin, end


@triton.jit(do_not_specialize=[*ANY_VALUE, "segment"])
def sum_kept(
    X: tl.tensor,
    factors: tl.tensor,
    bounds: tl.tensor,
    Sums: View,
    n: tl.tensor,
    m: tl.tensor,
    segment: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WALK: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program adds `factors.T @ X` to a tile of keys, for a `segment` of the walk's programs.

    `X` is contiguous, and has fewer than 2^31 elements.
    """
    AREA: tl.constexpr = WALK.rows * WALK.columns
    tiles, programs = tl.cdiv(m, TILE.rows), tl.cdiv(n * SIZES.group, WALK.rows)
    key, first = tl.program_id(0) % tiles * TILE.rows, tl.program_id(0) // tiles * segment
    kv_head, batch = tl.program_id(1), tl.program_id(2)
    before = (batch * tl.num_programs(1) + kv_head).to(tl.int64) * programs
    bounds += 2 * before
    begin, end = touching(bounds, first, tl.minimum(first + segment, programs), key, TILE.rows)
    if begin >= end:
        return

    places = key + tl.arange(0, TILE.rows)
    offsets = places // WALK.columns * AREA + places % WALK.columns
    X += ((batch * n) * HEADS + kv_head * SIZES.group) * SIZE
    everywhere = tl.full([TILE.columns], True, tl.int1)
    total = tl.full([TILE.rows, PADDED], 0.0, tl.float32)
    for row in tl.range(begin * WALK.rows, end * WALK.rows, TILE.columns):
        program, inside = row // WALK.rows, row % WALK.rows + tl.arange(0, TILE.columns)
        # Rounding says that the bounds are whole tiles, which allows vector loads.
        low = tl.load(bounds + 2 * program) // WALK.columns * WALK.columns
        high = tl.load(bounds + 2 * program + 1) // WALK.columns * WALK.columns
        own = factors + (before + program) * tl.cdiv(m, WALK.columns) * AREA
        written = ((places >= low) & (places < high))[None, :]
        found = tl.load(own + inside[:, None] * WALK.columns + offsets[None, :], written, other=0.0)
        # This and the keys below undo `in_thread_order`.
        order = inside.to(tl.uint32)
        half, run = order // (WALK.rows // 2), order % (WALK.rows // 2) // 8
        rows = tl.cast(program, tl.uint32) * WALK.rows + run * 16 + half * 8 + order % 8
        rows = tl.minimum(rows, (n * SIZES.group - 1).to(tl.uint32))  # Past the end, P is zero.
        rows = (rows // SIZES.group * HEADS + rows % SIZES.group).to(tl.int32)
        x = load_rows(X + rows * SIZE, everywhere, 0, PADDED, SIZE)
        total = add_product(total, found.T, x, MATH)
    keys = places // 32 * 32 + places % 8 // 2 * 8 + places % 32 // 8 * 2 + places % 2
    add_to_rows(row_addresses(Sums, batch, keys, kv_head), keys < m, total * scale, 0, SIZE)
