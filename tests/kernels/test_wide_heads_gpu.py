"""Head sizes above 256, which only the Triton backend takes, against float64."""

import pytest
import torch

from cases import make_case
from oracle import check, dense, draw, error
from ring_attention import Ring, attention
from support.stand_ins import run_threads

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "dtype", "d", "dv"),
    [("causal", torch.bfloat16, 512, 512), ("everything", torch.float16, 320, 264)],
)
def test_one_device(name, dtype, d, dv):
    tensors, options = make_case(name, 333, d=d, dv=dv, device="cuda", dtype=dtype)
    check(*tensors, backend="triton", **options)


def test_steps_of_a_ring_accumulate():
    tensors = draw(1, 333, 4, 512, kv_heads=2, device="cuda", dtype=torch.bfloat16)
    upstream = torch.randn_like(tensors[0])

    def rank(transport):
        ring = Ring(333, transport, layout="zigzag", strategy="ring")
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = attention(*map(ring.shard, leaves), causal=True, ring=ring, backend="triton")
        return torch.autograd.grad(out, leaves, ring.shard(upstream))

    leaves = [x.double().requires_grad_() for x in tensors]
    exact = torch.autograd.grad(dense(*leaves, causal=True)[0], leaves, upstream.double())
    for shares, ref in zip(zip(*run_threads(3, rank), strict=True), exact, strict=True):
        assert error(sum(shares), ref) < torch.finfo(torch.bfloat16).eps
