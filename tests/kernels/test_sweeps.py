"""How the CUDA backward kernel's work is cut up and ordered, which needs no GPU."""

import heapq

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_kernels.band import Band, query_ranges, tile_spans
from test_band import bands

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build")

from ring_kernels.cuda.sweeps import choose_sweeps, sweep_order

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
    heads, section, period = choose_sweeps(band, rows, batch * kv_heads * group, group, workers)
    assert group % heads == 0
    assert period > 0
    shares = kv_heads * group // heads
    order = sweep_order(band, rows, batch, shares, workers, section)
    assert sorted(order.tolist()) == list(range(batch * shares * tiles))


@pytest.mark.parametrize(
    ("band", "batch", "heads", "in_waves"),
    [
        (causal(32768), 1, 4, True),
        (causal(2048), 8, 4, False),
        (causal(2048), 2, 4, True),  # Two waves: each block takes a long and a short sweep.
        (causal(2048), 1, 2, True),  # Too few tiles to go round.
        (causal(32768, window=4096), 1, 4, False),
        (causal(*[4096] * 8), 1, 4, False),
        (causal(65536, 65536), 1, 1, False),  # Blocks would be too far apart.
    ],
)
def test_a_head_group_stays_together_where_that_pays(band, batch, heads, in_waves):
    sweeps = choose_sweeps(band, ROWS, 32 * batch, 4, WORKERS)
    assert (sweeps.heads, sweeps.section > 0) == (heads, in_waves)


def test_a_documents_tiles_stay_together_and_long_documents_go_first():
    order = sweep_order(causal(2, 3), rows=1, batch=1, heads=2, workers=1, section=0)
    assert order.tolist() == [2, 3, 4, 7, 8, 9, 0, 1, 5, 6]


@pytest.mark.parametrize(
    ("band", "batch"), [(causal(2048), 8), (causal(2048), 2), (causal(900, 9000, 3000), 2)]
)
def test_blocks_end_at_nearly_the_same_time(band, batch):
    start, end = tile_spans(query_ranges(band), ROWS)[0]
    order = sweep_order(band, ROWS, batch, 8, WORKERS, section=0)
    busy = [0] * WORKERS
    for cost in (end - start)[order % len(end)].tolist():
        heapq.heapreplace(busy, busy[0] + cost)
    assert max(busy) < 1.07 * sum(busy) / WORKERS
