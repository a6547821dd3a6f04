"""A selection on a fixed grid: for each query, one bit for each key of the tiles that it touches.

Blocks may begin anywhere, so this is the only form in which different queries can share a tile of
keys. Sorted by tile, it is the inverse of the selection: the queries of each tile.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ring_kernels.sparse_contract import Selected
from ring_kernels.triton.sparse.operands import ANY_VALUE, View, row_addresses, view_of

WORD = tl.constexpr(32)
_SORTED = 1024  # The slots of one program of `sort_slots`.
_NO_KEY = tl.constexpr(2**30)


class Marks(NamedTuple):
    """A slot is one query's share of one tile. Unused slots have no bit set."""

    words: Tensor  # Int32 `(batch, queries, 1 or kv_heads, slots, words of a tile)`.
    tiles: Tensor  # Each slot's tile. The tiles of all batch rows and heads are numbered in a row.


class Inverse(NamedTuple):
    """The slots of a `Marks` by tile, and within a tile by query. The unused ones come last."""

    words: Tensor
    queries: Tensor  # The queries of all batch rows are numbered in a row.
    tiles: Tensor
    cuts: Tensor  # A segment runs from one cut to the next. It lies in one tile, or is empty.


def slots_needed(keys: Selected, tile: int) -> int:
    """The most tiles that a query can touch, if none of its blocks shared one."""
    return keys.indices.shape[3] * (triton.cdiv(keys.block - 1, tile) + 1)


def mark(keys: Selected, tile: int, every_tile: bool) -> Marks:
    """With `every_tile`, slot `t` is tile `t`. Otherwise only the touched tiles have slots."""
    (batch, n, heads, count), tiles = keys.indices.shape, triton.cdiv(keys.k.shape[1], tile)
    # A single word would have the stride 1, which Triton 3.6 cannot compile in a nested tuple.
    shape = batch, n, heads, max(tiles, 2) if every_tile else slots_needed(keys, tile)
    marks = Marks(
        keys.indices.new_zeros(*shape, triton.cdiv(tile, WORD.value)),
        keys.indices.new_full(shape, batch * heads * tiles),
    )
    mark_blocks[n, heads, batch](
        *views_of_blocks(keys),
        *marks,
        count,
        tiles,
        shape[3],
        keys.block,
        tile,
        every_tile,
        **_steps(count),
    )
    return marks


def invert(marks: Marks, all_tiles: int, longest: int | None) -> Inverse:
    """`longest` bounds the slots of a segment, since all queries may select the same tile."""
    tiles, order = marks.tiles.flatten().sort(stable=True)
    arange = functools.partial(torch.arange, dtype=torch.int32, device=tiles.device)
    cuts = torch.searchsorted(tiles, arange(all_tiles + 1), out_int32=True)
    if longest is not None:
        cuts = torch.cat([cuts, arange(0, len(order), longest).minimum(cuts[-1])]).sort().values
    inverse = Inverse(torch.empty_like(marks.words), torch.empty_like(tiles), tiles, cuts)
    _, _, heads, slots, words = marks.words.shape
    sort_slots[triton.cdiv(len(order), _SORTED),](
        marks.words, order, inverse, len(order), heads * slots, words, _SORTED
    )
    return inverse


def spans(keys: Selected) -> Tensor:
    """Each query's first key, the end of its keys, and the end of the blocks that it uses."""
    batch, n, heads, count = keys.indices.shape
    found = keys.indices.new_empty(batch, n, heads, 3)
    measure_spans[n, heads, batch](*views_of_blocks(keys), view_of(found), count, **_steps(count))
    return found


def views_of_blocks(keys: Selected) -> tuple[View, View | None]:
    return view_of(keys.indices), None if keys.lengths is None else view_of(keys.lengths)


def _steps(count: int) -> dict[str, Any]:
    """How many of a query's `count` blocks its program takes at a time."""
    return {"STEP": 32, "num_warps": 1} if count <= 64 else {"STEP": 256, "num_warps": 4}


@triton.jit
def load_blocks(
    indices: View, lengths: View, places: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The first key and the end of these blocks of this program's query. None begins at -1."""
    query, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    exists = (places >= 0) & (places < count)
    first = tl.load(row_addresses(indices, batch, query, head) + places, exists, other=-1)
    if lengths is None:
        return first, first + 1
    else:
        length = tl.load(row_addresses(lengths, batch, query, head) + places, exists, other=0)
        return first, first + length


@triton.jit(do_not_specialize=ANY_VALUE)
def measure_spans(
    indices: View, lengths: View, found: View, count: tl.tensor, STEP: tl.constexpr
) -> None:
    lowest = tl.full([STEP], _NO_KEY, tl.int32)
    highest, used = tl.zeros_like(lowest), tl.zeros_like(lowest)
    for place in range(0, count, STEP):
        places = place + tl.arange(0, STEP)
        first, end = load_blocks(indices, lengths, places, count)
        lowest = tl.where(first < 0, lowest, tl.minimum(lowest, first))
        highest, used = tl.maximum(highest, end), tl.where(first < 0, used, places + 1)
    to = row_addresses(found, tl.program_id(2), tl.program_id(0), tl.program_id(1))
    tl.store(to, tl.min(lowest))
    tl.store(to + 1, tl.max(highest))
    tl.store(to + 2, tl.max(used))


@triton.jit(do_not_specialize=ANY_VALUE)
def mark_blocks(
    indices: View,
    lengths: View,
    words: tl.tensor,
    slot_tiles: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    EVERY_TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program marks one query's blocks. Neighbours that touch the same tile share its slot."""
    BITS: tl.constexpr = min(TILE, WORD)
    query, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    own = (batch * tl.num_programs(0) + query) * tl.num_programs(1) + head
    first_slot, first_tile = own.to(tl.int64) * slots, (batch * tl.num_programs(1) + head) * tiles
    taken = 0
    for place in range(0, count, STEP):
        places = place + tl.arange(0, STEP)
        first, end = load_blocks(indices, lengths, places, count)
        slot_less_tile = tl.zeros_like(first)
        if not EVERY_TILE:
            before, before_end = load_blocks(indices, lengths, places - 1, count)
            shares = (before >= 0) & ((before_end - 1) // TILE == first // TILE)
            last = (end - 1) // TILE
            new = tl.where(first < 0, 0, last - first // TILE + 1 - shares.to(tl.int32))
            slot_less_tile = taken + tl.cumsum(new, 0) - 1 - last
            taken += tl.sum(new)
        for step in range((BLOCK + BITS - 2) // BITS + 1):
            key = (first // BITS + step) * BITS
            low, high = tl.maximum(first - key, 0), tl.minimum(end - key, BITS)
            touched = (first >= 0) & (low < high)
            bits = ((tl.full([], 1, tl.int64) << tl.maximum(high - low, 0)) - 1) << low
            slot = first_slot + slot_less_tile + key // TILE
            word = words + slot * (TILE // BITS) + key % TILE // BITS
            tl.atomic_or(word, bits.to(tl.int32), touched, "relaxed")
            tl.store(slot_tiles + slot, first_tile + key // TILE, touched)


@triton.jit(do_not_specialize=ANY_VALUE)
def sort_slots(
    words: tl.tensor,
    order: tl.tensor,
    inverse: Inverse,
    count: tl.tensor,
    slots: tl.tensor,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the words and the queries of `count` slots in this `order`. A query has `slots`."""
    places, own = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.arange(0, WORDS)[None, :]
    exists = places < count
    slot = tl.load(order + places, exists).to(tl.int32)
    tl.store(inverse.queries + places, slot // slots, exists)
    found = tl.load(words + slot[:, None] * WORDS + own, exists[:, None])
    tl.store(inverse.words + places[:, None] * WORDS + own, found, exists[:, None])


@triton.jit
def is_marked(words: tl.tensor, exists: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`(slots, TILE)` booleans, from the address of each slot's first word."""
    keys = tl.arange(0, TILE)[None, :]
    word = tl.load(words, exists, other=0)[:, None]
    for index in tl.static_range(1, TILE // WORD):
        word = tl.where(keys < index * WORD, word, tl.load(words + index, exists, other=0)[:, None])
    return word & (1 << keys % WORD) != 0
