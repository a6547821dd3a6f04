"""The tables that backends derive from a band, against dense masks."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_kernels.band import (
    Band,
    clip,
    key_ranges,
    query_ranges,
    schedule,
    section_size,
    visible_pairs,
)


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


@given(bands(), st.integers(0, 20), st.integers(0, 20))
def test_clipping_drops_exactly_the_padding(band, first, stop):
    keys = torch.arange(band.keys).expand(len(band.ranges), -1)
    key_mask = (first <= keys) & (keys < stop)
    clipped = dense(clip(band, key_mask).ranges, band.keys)
    assert torch.equal(clipped, dense(band.ranges, band.keys) & key_mask[:, None])


@given(
    bands(), st.sampled_from([key_ranges, query_ranges]), *[st.integers(1, 7)] * 3, st.booleans()
)
def test_a_schedule_runs_every_tile_once(band, side, tile, heads, workers, in_sections):
    batch, _, length = side(band).shape
    tiles = -(-length // tile)
    section = section_size(tiles, batch * heads, workers) if in_sections else 1
    order = schedule(band, side, tile, batch, heads, workers, section)
    assert sorted(order.tolist()) == list(range(batch * heads * tiles))


def test_a_schedule_takes_heads_in_turn_and_ends_on_the_cheapest_tiles():
    causal = Band(torch.tensor([[[0, 0, 0], [1, 2, 3]]], dtype=torch.int32), 3)
    order = schedule(causal, key_ranges, tile=1, batch=1, heads=4, workers=3)
    assert order.tolist() == [2, 1, 0, 5, 4, 3, 8, 11, 7, 10, 6, 9]
