"""Deterministic backward passes on a GPU: right, bit-identical, and never stuck."""

import pytest
import torch

from cases import make_case
from gpu_backends import TUNED, require
from oracle import check, draw
from ring_attention import Ring, attention
from support.stand_ins import run_threads

pytestmark = pytest.mark.gpu

BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    require("cuda")


def rerun(tensors, **options):
    """A function that runs the same backward pass again."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = attention(*leaves, **options)
    dout = torch.randn_like(out)
    return lambda: torch.cat(
        [x.flatten() for x in torch.autograd.grad(out, leaves, dout, retain_graph=True)]
    )


@pytest.mark.parametrize(("d", "dv"), TUNED)
@pytest.mark.parametrize("multiprocessors", [2, 16, None])
def test_gradients_are_right_however_few_blocks_run(hopper, monkeypatch, multiprocessors, d, dv):
    from ring_kernels.cuda.driver import context_of

    if multiprocessors:
        monkeypatch.setattr(context_of(0), "multiprocessors", multiprocessors)
    n = 1000 + (multiprocessors or 0)  # A new length gets new launches.
    for name in ("full", "causal", "window", "documents", "padding", "everything"):
        tensors, options = make_case(name, n, d=d, dv=dv, **BF16)
        check(*tensors, backend="cuda", deterministic=True, **options)


@pytest.mark.parametrize(("d", "dv"), TUNED)
@pytest.mark.parametrize("kv_heads", [1, 8])
def test_200_backward_passes_are_bit_identical_beside_other_work(hopper, kv_heads, d, dv):
    """The other stream's products take multiprocessors, so blocks start late and in any order."""
    tensors = draw(1, 3000, 16, d, dv=dv, kv_heads=kv_heads, **BF16)
    backward = rerun(tensors, causal=True, backend="cuda", deterministic=True)
    first, other, square = backward(), torch.cuda.Stream(), torch.randn(2048, 2048, **BF16)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for run in range(200):
        with torch.cuda.stream(other):
            for rows in range(run % 4):
                torch.mm(square[: 2048 >> rows], square)
        differences += (backward() != first).sum()
    assert first.any()
    assert not differences


@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_so_are_those_of_a_ring(hopper, strategy):
    tensors = draw(1, 6000, 16, 128, kv_heads=4, **BF16)

    def on_rank(group):
        ring = Ring(6000, group=group, strategy=strategy)
        options = {"causal": True, "ring": ring, "backend": "cuda", "deterministic": True}
        backward = rerun([ring.shard(x) for x in tensors], **options)
        first, *rest = (backward() for _ in range(20))
        return bool(first.any()) and all(torch.equal(first, x) for x in rest)

    assert all(run_threads(3, on_rank))


def test_without_the_option_reruns_do_differ(hopper):
    """So the comparison above can fail."""
    backward = rerun(draw(1, 3000, 16, 128, kv_heads=8, **BF16), causal=True, backend="cuda")
    first = backward()
    assert not all(torch.equal(first, backward()) for _ in range(50))


@pytest.mark.parametrize("backend", ["auto", "cudnn", "triton"])
def test_pytorchs_deterministic_mode_implies_the_option(backend):
    if backend == "cudnn":
        require(backend)
    torch.use_deterministic_algorithms(True)
    try:
        backward = rerun(draw(2, 3000, 16, 128, kv_heads=8, **BF16), causal=True, backend=backend)
        first = backward()
        assert all(torch.equal(first, backward()) for _ in range(20))
    finally:
        torch.use_deterministic_algorithms(False)
