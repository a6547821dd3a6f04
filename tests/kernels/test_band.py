"""The tables that backends derive from a band, against dense masks."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_kernels.band import (
    Band,
    clip,
    key_ranges,
    query_ranges,
    tile_spans,
    visible_pairs,
)
from ring_kernels.tile_order import section_size, tile_order


@st.composite
def bands(draw):
    rows, queries, keys = (draw(st.integers(1, most)) for most in (3, 20, 20))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**20)))
    ranges = torch.randint(keys + 1, (rows, 2, queries), generator=generator, dtype=torch.int32)
    return Band(ranges.sort(-1).values.sort(1).values, keys)


def dense(ranges, columns):
    index = torch.arange(columns)
    return (ranges[:, 0, :, None] <= index) & (index < ranges[:, 1, :, None])


@given(bands())
def test_the_transpose_and_the_count(band):
    mask = dense(band.ranges, band.keys)
    assert torch.equal(dense(query_ranges(band), mask.shape[1]), mask.mT)
    assert visible_pairs(band) == int(mask.sum()) / len(mask)


@given(bands(), st.integers(1, 25))
def test_a_tile_spans_the_ranges_of_all_its_rows(band, tile):
    start, end = tile_spans(band.ranges, tile)
    tiles = band.ranges.split(tile, dim=-1)
    assert start.T.tolist() == [rows[:, 0].amin(-1).tolist() for rows in tiles]
    assert end.T.tolist() == [rows[:, 1].amax(-1).tolist() for rows in tiles]


@given(bands(), st.integers(0, 20), st.integers(0, 20))
def test_clipping_drops_exactly_the_padding(band, first, stop):
    keys = torch.arange(band.keys).expand(len(band.ranges), -1)
    key_mask = (first <= keys) & (keys < stop)
    clipped = dense(clip(band, key_mask).ranges, band.keys)
    assert torch.equal(clipped, dense(band.ranges, band.keys) & key_mask[:, None])


@given(
    bands(), st.sampled_from([key_ranges, query_ranges]), *[st.integers(1, 7)] * 3, st.booleans()
)
def test_an_order_has_every_tile_once(band, side, tile, heads, workers, in_sections):
    batch, _, length = side(band).shape
    tiles = -(-length // tile)
    section = section_size(tiles, batch * heads, workers) if in_sections else 1
    order = tile_order(band, side, tile, batch, heads, workers, section)
    assert sorted(order.tolist()) == list(range(batch * heads * tiles))


def test_cheap_tiles_keep_their_order_only_where_enough_work_follows():
    dear = [[0, 1, 2, 2, 9], [1, 4, 4, 9, 12]]  # The costs are 1, 3, 2, 7 and 3.
    slight = [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]]

    def order(*rows):
        band = Band(torch.tensor(rows, dtype=torch.int32), 12)
        return tile_order(band, key_ranges, 1, batch=2, heads=1, workers=2, cheap=3).tolist()

    assert order(dear, dear) == [3, 0, 1, 2, 4, 8, 6, 9, 7, 5]
    assert order(dear, slight) == [3, 1, 4, 2, 0, 5, 6, 7, 8, 9]


@given(st.integers(2, 9), st.integers(1, 6), st.integers(1, 9))
def test_each_heads_costly_tiles_come_before_its_cheap_ones(tiles, heads, workers):
    ends = torch.arange(1, tiles + 1, dtype=torch.int32)
    causal = Band(torch.stack([0 * ends, ends])[None], tiles)
    order = tile_order(causal, key_ranges, 1, 1, heads, workers)
    for head in range(heads):
        assert (order[order // tiles == head] % tiles).tolist() == list(range(tiles))[::-1]
