"""Real rings of processes on gloo, against float64."""

import pytest
import torch

from cases import CASES, make_case
from oracle import check_ring
from ring_attention import Ring


def _every_case(layout):
    for name in CASES:
        (q, k, v), options = make_case(name, 37, dtype=torch.float64)
        ring = Ring(q.shape[1], layout=layout)
        kv_ring = None if k.shape[1] == q.shape[1] else Ring(k.shape[1], layout=layout)
        check_ring(ring, q, k, v, kv_ring=kv_ring, bucket_size=8, **options)


@pytest.mark.parametrize("layout", ["contiguous", "striped", "zigzag"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_option_in_every_layout(ranks, size, layout):
    ranks.run(size, _every_case, layout)
