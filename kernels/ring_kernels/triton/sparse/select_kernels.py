"""An indexer's kernels: the ranks of a few queries' keys, and the best of each row of ranks.

A rank is an int32 that is ordered as its fp32 score is. `HIDDEN` lies below them all.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ring_kernels.triton.primitives import count_tiles, nth_tile
from ring_kernels.triton.sparse.operands import ANY_VALUE, View, is_kept, load_rows, row_addresses

HIDDEN = tl.constexpr(-(2**31))
FAN = tl.constexpr(8)  # The ranks under one of `largest_of_runs`.
_STEP = tl.constexpr(1024)  # The ranks that `keep_best` loads at a time.


class Indexer(NamedTuple):
    """What `rank_keys` is compiled for."""

    d: int
    padded_d: int
    summed: int  # The heads whose sum is one score.
    group: int  # The heads of Q for each head of K.
    at_once: int  # The heads of one product, a power of two. They all read one head of K.
    relu: bool
    block: int


class Queries(NamedTuple):
    """A program's queries. Their heads are loaded a few at a time, each head's rows together."""

    Q: View
    Weights: View | None
    batch: tl.tensor
    first: tl.tensor
    first_head: tl.tensor
    n: tl.tensor


@triton.jit
def rank_of(score: tl.tensor) -> tl.tensor:
    """Negating a sign and magnitude gives -0.0 the rank of 0.0, and nothing that of `HIDDEN`."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | HIDDEN, rank).to(tl.float32, bitcast=True)


@triton.jit
def load_heads(
    queries: Queries, head: tl.tensor, end: tl.tensor, INDEXER: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Q and the weights of the heads from `head` on. Those from `end` on are zero."""
    rows = tl.arange(0, INDEXER.at_once * TILE.rows)
    tokens, heads = queries.first + rows % TILE.rows, head + rows // TILE.rows
    exists = (tokens < queries.n) & (heads < end)
    addresses = row_addresses(queries.Q, queries.batch, tokens, heads)
    q = load_rows(addresses, exists, 0, INDEXER.padded_d, INDEXER.d)
    if queries.Weights is None:
        return q, tl.full(rows.shape, 1.0, tl.float32)
    else:
        weights = row_addresses(queries.Weights, queries.batch, tokens, heads)
        return q, tl.load(weights, exists, other=0.0)


@triton.jit
def sum_of_heads(
    q: tl.tensor, weights: tl.tensor, k: tl.tensor, INDEXER: tl.constexpr, MATH: tl.constexpr
) -> tl.tensor:
    """`(queries, keys)` scores. Every query's heads are summed in the same order."""
    if INDEXER.at_once == 1:
        s = tl.dot(q, k.T, input_precision=MATH.precision)
        return (tl.maximum(s, 0.0) if INDEXER.relu else s) * weights[:, None]
    else:
        # With keys as the rows, a thread holds most of the heads that it sums.
        s = tl.dot(k, q.T, input_precision=MATH.precision)
        s = (tl.maximum(s, 0.0) if INDEXER.relu else s) * weights[None, :]
        return tl.sum(s.reshape(k.shape[0], INDEXER.at_once, q.shape[0] // INDEXER.at_once), 1).T


@triton.jit
def scores_in_turns(
    queries: Queries,
    K: View,
    keys: tl.tensor,
    exists: tl.tensor,
    INDEXER: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> tl.tensor:
    """The scores of more heads than one product takes."""
    RUN: tl.constexpr = min(INDEXER.group, INDEXER.summed)
    s = tl.full([TILE.rows, TILE.columns], 0.0, tl.float32)
    for run in tl.range(INDEXER.summed // RUN, num_stages=1):
        first = queries.first_head + run * RUN
        addresses = row_addresses(K, queries.batch, keys, first // INDEXER.group)
        k = load_rows(addresses, exists, 0, INDEXER.padded_d, INDEXER.d)
        for head in tl.range(0, RUN, INDEXER.at_once):
            q, weights = load_heads(queries, first + head, first + RUN, INDEXER, TILE)
            s += sum_of_heads(q, weights, k, INDEXER, MATH)
    return s


@triton.jit
def raise_ranks(ranks: tl.tensor, exists: tl.tensor, s: tl.tensor, seen: tl.tensor) -> None:
    largest = tl.max(tl.where(seen, rank_of(s), HIDDEN), 1)
    tl.atomic_max(ranks, largest, exists & (largest > HIDDEN), "relaxed")


@triton.jit
def raise_blocks(
    ranks: tl.tensor,
    exists: tl.tensor,
    s: tl.tensor,
    seen: tl.tensor,
    offsets: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Raise the ranks of the blocks that a tile touches.

    `offsets` has the tile's first key for each query, counted from its first block.
    """
    COLUMNS: tl.constexpr = s.shape[1]
    first = tl.maximum(offsets, 0) // BLOCK
    places = (offsets - first * BLOCK)[:, None] + tl.arange(0, COLUMNS)[None, :]
    for step in tl.static_range((COLUMNS + BLOCK - 2) // BLOCK + 1):
        inside = (places >= step * BLOCK) & (places < (step + 1) * BLOCK)
        raise_ranks(ranks + first + step, exists, s, seen & inside)


@triton.jit(do_not_specialize=[*ANY_VALUE, "share"])
def rank_keys(
    Q: View,
    K: View,
    Weights: View,
    key_mask: View,
    Starts: View,
    Ends: View,
    Firsts: View,
    Ranks: View,
    n: tl.tensor,
    m: tl.tensor,
    share: tl.tensor,
    SELECTING: tl.constexpr,
    INDEXER: tl.constexpr,
    TILE: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """One program ranks `share` tiles of keys for one tile of queries.

    Column 0 of a query's ranks is the key, or the block that begins at the key, in `Firsts`. Single
    keys' ranks are written from the tile's first start to its last end. Those of blocks are raised.
    """
    batch, selecting = tl.program_id(2) // SELECTING, tl.program_id(2) % SELECTING
    first_query = tl.program_id(0) * TILE.rows
    rows = first_query + tl.arange(0, TILE.rows)
    # Rows past the end repeat the last query's bounds.
    bounded = tl.minimum(rows, n - 1)
    start = tl.load(row_addresses(Starts, batch, bounded, selecting))
    end = tl.load(row_addresses(Ends, batch, bounded, selecting))
    firsts = tl.load(row_addresses(Firsts, batch, bounded, selecting))
    ranks = row_addresses(Ranks, batch, rows, selecting)
    origin = tl.min(firsts)
    begin = (tl.min(start) - origin) // TILE.columns + tl.program_id(1) * share
    stop = tl.minimum(begin + share, tl.cdiv(tl.max(end) - origin, TILE.columns))
    if begin >= stop:
        return
    # An inner tile lies in every query's band and in one of its blocks. Only blocks gain by that.
    HAS_INNER: tl.constexpr = INDEXER.block % TILE.columns == 0
    tiles = begin, stop, stop, stop
    if HAS_INNER:
        inner = tl.maximum(tl.cdiv(tl.max(start) - origin, TILE.columns), begin)
        inner = tl.where(tl.max(firsts) == origin, tl.minimum(inner, stop), stop)
        inner_stop = tl.minimum((tl.min(end) - origin) // TILE.columns, stop)
        tiles = begin, inner, tl.maximum(inner_stop, inner), stop

    queries = Queries(Q, Weights, batch, first_query, selecting * INDEXER.summed, n)
    HELD: tl.constexpr = INDEXER.summed <= min(INDEXER.at_once, INDEXER.group)
    if HELD:
        last_head = queries.first_head + INDEXER.summed
        q, weights = load_heads(queries, queries.first_head, last_head, INDEXER, TILE)
    for EDGE in tl.static_range(0 if HAS_INNER else 1, 2):
        for index in tl.range(count_tiles(tiles, EDGE)):
            column = (nth_tile(tiles, index, EDGE) if HAS_INNER else begin + index) * TILE.columns
            columns = column + tl.arange(0, TILE.columns)
            keys = origin + columns
            exists = (keys >= 0) & (keys < m)
            if HELD:
                addresses = row_addresses(K, batch, keys, queries.first_head // INDEXER.group)
                k = load_rows(addresses, exists, 0, INDEXER.padded_d, INDEXER.d)
                s = sum_of_heads(q, weights, k, INDEXER, MATH)
            else:
                s = scores_in_turns(queries, K, keys, exists, INDEXER, TILE, MATH)
            seen = (start[:, None] <= keys[None, :]) & (keys[None, :] < end[:, None])
            if key_mask is not None:
                kept = is_kept(key_mask, batch, keys, exists)
                seen &= kept[None, :]

            if INDEXER.block == 1:
                found = tl.where(seen, rank_of(s), HIDDEN)
                tl.store(ranks[:, None] + columns[None, :], found, (rows < n)[:, None])
            elif EDGE:
                raise_blocks(ranks, rows < n, s, seen, origin + column - firsts, INDEXER.block)
            elif key_mask is None:
                block = ranks + column // INDEXER.block
                tl.atomic_max(block, rank_of(tl.max(s, 1)), rows < n, "relaxed")
            else:
                raise_ranks(ranks + column // INDEXER.block, rows < n, s, kept[None, :])


@triton.jit
def load_ranks(ranks: tl.tensor, columns: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Ranks outside `bounds` were never written."""
    low, high = bounds
    return tl.load(ranks + columns, (columns >= low) & (columns < high), other=HIDDEN)


@triton.jit
def load_bounds(bounds: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tuple:
    """They are multiples of 16, which allows vector loads."""
    if bounds is None:
        return 0, width
    else:
        return tl.load(bounds + 2 * row) // 16 * 16, tl.cdiv(tl.load(bounds + 2 * row + 1), 16) * 16


@triton.jit
def largest_of_runs(
    ranks: tl.tensor,
    bounds: tl.tensor,
    largest: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
) -> None:
    """Write the maximum of every `FAN` ranks. A row has `width` ranks, and `runs` maxima."""
    row = tl.program_id(0).to(tl.int64)
    own = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    columns = own[:, None] * FAN + tl.arange(0, FAN)[None, :]
    found = load_ranks(ranks + row * width, columns, load_bounds(bounds, row, width))
    tl.store(largest + row * runs + own, tl.max(found, 1), own < runs)


class Row(NamedTuple):
    """The candidates of one selection: all ranks within `bounds`, or those of the listed `runs`."""

    ranks: tl.tensor
    runs: tl.tensor
    bounds: tl.tuple
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def load_candidates(row: Row, first: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The columns and the ranks of some candidates."""
    columns = first + tl.arange(0, COUNT)
    if row.runs is not None:
        run = tl.load(row.runs + columns // FAN, columns // FAN < row.end // FAN, other=-1)
        columns = run * FAN + tl.arange(0, COUNT) % FAN
    return columns, load_ranks(row.ranks, columns, row.bounds)


@triton.jit
def count_from(lowest: tl.tensor, row: Row, held: tl.tensor) -> tl.tensor:
    """How many candidates have at least this rank. The first are `held`, and any others loaded."""
    count = tl.sum((held >= lowest).to(tl.int32))
    for first in range(row.begin + held.shape[0], row.end, _STEP):
        count += tl.sum((load_candidates(row, first, _STEP)[1] >= lowest).to(tl.int32))
    return count


@triton.jit(do_not_specialize=ANY_VALUE)
def keep_best(
    ranks: tl.tensor,
    bounds: tl.tensor,
    runs: tl.tensor,
    best: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    HELD: tl.constexpr,
) -> None:
    """One program writes the columns of one row's `top_k` highest ranks, ascending, and then -1.

    Bisection finds a threshold. Of the ranks that equal it, the earliest are kept.
    """
    index = tl.program_id(0).to(tl.int64)
    ranks, best = ranks + index * width, best + index * top_k
    own = load_bounds(bounds, index, width)
    if runs is None:
        row = Row(ranks, None, own, own[0], own[1])
    else:
        row = Row(ranks, runs + index * top_k, own, 0, top_k * FAN)

    held = load_candidates(row, row.begin, HELD)[1]
    # Flipping the sign bit of `HIDDEN` gives 0, which is the middle of all ranks.
    threshold, count = tl.full([], HIDDEN, tl.int32), top_k + 1
    bit = tl.full([], 2**31, tl.uint32)
    while (bit != 0) & (count != top_k):
        raised = threshold ^ bit.to(tl.int32, bitcast=True)
        count = count_from(raised, row, held)
        threshold, bit = tl.where(count >= top_k, raised, threshold), bit >> 1
    higher = 0
    if threshold < 2**31 - 1:
        higher = count_from(threshold + 1, row, held)
    wanted = tl.where(threshold == HIDDEN, 0, top_k - higher)

    above, equal = 0, 0
    for first in range(row.begin, row.end, _STEP):
        columns, found = load_candidates(row, first, _STEP)
        # One scan counts both kinds, in the two halves of a word.
        flags = (found > threshold).to(tl.int32) | (found == threshold).to(tl.int32) << 16
        counts, total = tl.cumsum(flags, 0), tl.sum(flags)
        ties = equal + (counts >> 16)
        kept = (found > threshold) | ((found == threshold) & (ties <= wanted))
        places = above + (counts & 0xFFFF) + tl.minimum(ties, wanted) - 1
        tl.store(best + places, columns, kept)
        if scores is not None:
            tl.store(scores + index * top_k + places, score_of(found), kept)
        above, equal = above + (total & 0xFFFF), equal + (total >> 16)
    for first in range(above + tl.minimum(equal, wanted), top_k, _STEP):
        places = first + tl.arange(0, _STEP)
        tl.store(best + places, -1, places < top_k)
