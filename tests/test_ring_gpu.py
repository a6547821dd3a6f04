"""Rings on a GPU. One dtype and head size, and no softcap, keep the kernels to compile few."""

import itertools

import pytest
import torch

from ring_attention import Ring
from ring_kernels.choice import BACKENDS, refusal
from rings import (
    LAYOUTS,
    STRATEGIES,
    check_cases,
    check_delayed,
    check_no_synchronisation,
    check_sampled_rows,
)
from support import ring_measures as measure
from support.stand_ins import Emulated

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LIKE = {"device": DEVICE, "dtype": torch.bfloat16, "d": 64}
MASKS = ("full", "causal", "window", "holes", "documents", "everything")
N = 613


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def backend(request):
    if reason := refusal(request.param, torch.device(DEVICE, 0), torch.bfloat16, 64, False):
        pytest.skip(reason)
    return request.param


def _bench(backend, heads, kv_heads):
    return measure.Bench(heads, kv_heads, 64, torch.bfloat16, torch.device(DEVICE), backend, 0.0)


def _half_of_everything(backend, half):
    """Rings of two sizes share out every mask in every layout and strategy."""
    how = {"backend": backend, "drop": ["softcap"]}
    for turn, (strategy, layout) in enumerate(itertools.product(STRATEGIES, LAYOUTS)):
        check_cases(MASKS[(turn + half) % 2 :: 2], layout, N, LIKE, strategy=strategy, **how)
    check_cases(MASKS[half::2], "balanced", N, LIKE, head_split=2, **how)


def test_nccl_ring_of_two(nccl_ranks, backend):
    nccl_ranks.run(2, _half_of_everything, backend, 0, deadline=240)


def test_nccl_ring_of_four(nccl_ranks, backend):
    nccl_ranks.run(4, _half_of_everything, backend, 1, deadline=240)


def test_late_transfers_and_late_kernels_change_nothing(nccl_ranks, backend):
    nccl_ranks.run(4, check_delayed, N, LIKE, backend)


def test_nothing_synchronises_the_host(nccl_ranks, backend):
    nccl_ranks.run(4, check_no_synchronisation, N, LIKE, backend)


def _first_exchange_between_two_ranks_only():
    group = torch.distributed.new_group()
    ring = Ring(4 * N, group, layout="contiguous", cu_seqlens=[0, 2 * N, 3 * N, 4 * N])
    q = torch.ones(1, N, 4, 64, device=DEVICE, dtype=torch.bfloat16)
    out, *_ = _bench("auto", 4, 2).step([q, q[:, :, :2], q[:, :, :2], q], ring=ring)
    assert torch.allclose(out, q, atol=0.01)


def test_a_new_group_works_when_some_ranks_have_nothing_to_send(nccl_ranks):
    nccl_ranks.run(4, _first_exchange_between_two_ranks_only)


def test_gloo_carries_cuda_tensors(ranks):
    for spread in ({"strategy": "ring"}, {"strategy": "gather"}, {"head_split": 2}):
        ranks.run(2, check_cases, ["holes"], "zigzag", N, LIKE, **spread)


@pytest.mark.parametrize("gain", [1, 3])
def test_error_does_not_grow_with_the_ring(backend, gain):
    torch.manual_seed(0)
    bench = _bench(backend, 4, 2)
    q, k, v, dout = bench.tensors(8192)
    tensors = [gain * q, gain * k, v, dout]
    alone, *rings = (measure.errors(bench, tensors, size, "ring") for size in (1, 2, 8, 32))
    for ring in rings:
        assert all(0 < x <= 1.1 * limit for x, limit in zip(ring, alone, strict=True))


@pytest.fixture
def backward_on_this_thread():
    """Autograd's own thread may still hold the gradients just after `grad` has returned them."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def test_memory_grows_with_neither_ranks_nor_steps(backend, backward_on_this_thread):
    bench, tokens = _bench(backend, 16, 16), 4096
    every_key = measure.Case(tokens, "striped")
    peaks = [measure.peak_bytes(bench, every_key, size) for size in (2, 4, 8)]
    assert max(peaks) <= 1.15 * min(peaks)
    # On two ranks zigzag needs less still, since half of one block never travels.
    assert all(
        measure.peak_bytes(bench, measure.Case(tokens), s) <= 1.01 * max(peaks) for s in (2, 4, 8)
    )

    tensors, transport, held = bench.tensors(tokens), Emulated(1, 4, bench.noise(tokens)), []
    for _ in range(20):
        bench.step(tensors, ring=Ring(4 * tokens, transport))
        held.append(torch.cuda.memory_allocated())
    assert max(held[1:]) <= held[0]


def test_a_million_tokens():
    check_sampled_rows(2**20, 8, DEVICE)
