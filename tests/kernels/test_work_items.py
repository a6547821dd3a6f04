"""How the CUDA backward kernel's work items are sized and ordered, which needs no GPU."""

import heapq

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_kernels.band import Band, query_ranges, tile_spans
from ring_kernels.cuda.work_items import backward_order, choose_backward_items, rising_order
from test_band import bands

WORKERS, ROWS = 132, 128


def causal(*lengths, window=2**30):
    """Documents of these lengths."""
    ends = torch.arange(1, sum(lengths) + 1)
    lengths = torch.tensor(lengths)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths).maximum(ends - window)
    return Band(torch.stack([starts, ends])[None].int(), len(ends))


@given(bands(), *[st.integers(1, 7)] * 4)
def test_every_tile_is_swept_once_by_every_head(band, rows, kv_heads, group, workers):
    batch, tiles = len(band.ranges), -(-band.keys // rows)
    heads, section, period, _ = choose_backward_items(
        band, rows, batch * kv_heads * group, group, workers
    )
    assert group % heads == 0
    assert period > 0
    shares = kv_heads * group // heads
    order = backward_order(band, rows, batch, shares, workers, section)
    assert sorted(order.tolist()) == list(range(batch * shares * tiles))


@given(bands(), *[st.integers(1, 7)] * 4)
def test_an_ordered_item_is_drawn_after_the_one_that_it_waits_for(
    band, rows, kv_heads, group, workers
):
    batch, tiles = len(band.ranges), -(-band.keys // rows)
    items = choose_backward_items(
        band, rows, batch * kv_heads * group, group, workers, ordered=True
    )
    shares = kv_heads * group // items.heads
    order = rising_order(band, rows, batch, shares, workers, items.section)
    assert sorted(order.tolist()) == list(range(batch * shares * tiles))
    assert (order.argsort().view(-1, tiles).diff() > 0).all()


@pytest.mark.parametrize("band", [causal(32768), causal(32768, window=4096), causal(*[4096] * 8)])
def test_with_tiles_to_spare_a_head_group_needs_no_fp32_copy_of_dk_and_dv(band):
    assert choose_backward_items(band, ROWS, 32, 4, WORKERS).heads == 4


def test_the_first_wave_starts_from_the_query_that_all_items_share():
    index = torch.arange(4096)
    earlier_shard = Band(torch.stack([index, torch.full_like(index, 4096)])[None].int(), 4096)
    for band, rises in ((causal(4096), False), (earlier_shard, True)):
        items = choose_backward_items(band, ROWS, 32, 4, WORKERS)
        assert (items.section > 0, items.rises_first) == (True, rises)


def test_with_too_few_tiles_every_block_still_gets_one():
    heads = choose_backward_items(causal(2048), ROWS, 32, 4, WORKERS).heads
    assert 2048 // ROWS * 32 // heads >= WORKERS


def test_a_documents_tiles_stay_together():
    order = backward_order(causal(2, 3), rows=1, batch=1, heads=2, workers=1, section=0).tolist()
    for document in ([0, 1], [2, 3, 4], [5, 6], [7, 8, 9]):
        places = [order.index(tile) for tile in document]
        assert max(places) - min(places) == len(document) - 1


@pytest.mark.parametrize(
    ("band", "batch"), [(causal(2048), 8), (causal(2048), 2), (causal(900, 9000, 3000), 2)]
)
def test_blocks_end_at_nearly_the_same_time(band, batch):
    [start], [end] = tile_spans(query_ranges(band), ROWS)
    order = backward_order(band, ROWS, batch, 8, WORKERS, section=0)
    busy = [0] * WORKERS
    for cost in (end - start)[order % len(end)].tolist():
        heapq.heapreplace(busy, busy[0] + cost)
    assert max(busy) < 1.07 * sum(busy) / WORKERS
