"""Rings on a GPU. One dtype and head size, and no softcap, keep the kernels to compile few."""

import itertools
import math
from contextlib import closing
from unittest import mock

import pytest
import torch

from gpu_backends import require_for
from oracle import check_ring, draw
from ring_attention import Ring, attention
from ring_attention.planning import cost, ring_program
from ring_kernels.choice import BACKENDS
from rings import (
    CHUNKS,
    LAYOUTS,
    STRATEGIES,
    check_cases,
    check_delayed,
    check_no_synchronisation,
    check_sampled_rows,
    chunked,
    in_halves,
    in_nodes_of,
)
from support import ring_measures as measure
from support.emulation import Emulated

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LIKE = {"device": DEVICE, "dtype": torch.bfloat16, "d": 64}
MASKS = ("full", "causal", "window", "holes", "documents", "everything")
N = 613


@pytest.fixture(params=[*(x for x in BACKENDS if x != "reference"), "cuda:sm_86", "cuda:long"])
def backend(request):
    usual = ("ring_of_two", "synchronises", "error_does_not_grow")
    return require_for(request, any(part in request.node.name for part in usual))


def _bench(backend, heads, kv_heads):
    return measure.Bench(heads, kv_heads, 64, torch.bfloat16, torch.device(DEVICE), backend, 0.0)


def _half_of_everything(backend, half):
    """Rings of two sizes share out every mask in every layout and strategy."""
    how = {"backend": backend, "drop": ["softcap"]}
    for turn, (strategy, layout) in enumerate(itertools.product(STRATEGIES, LAYOUTS)):
        check_cases(MASKS[(turn + half) % 2 :: 2], layout, N, LIKE, strategy=strategy, **how)
    for by, name in zip(
        CHUNKS, itertools.cycle(("everything", "documents", "forests with images"))
    ):
        with chunked(by):
            check_cases([name], LAYOUTS[1 + half], N, LIKE, strategy="gather", **how)
    check_cases(MASKS[half::2], "balanced", N, LIKE, head_split=2, **how)
    many_bands = ["forests with images", "first keys"]
    check_cases(many_bands, "auto", N, LIKE, strategy=STRATEGIES[half], **how)
    with in_halves():
        check_cases(["holes", "everything"], "zigzag", N, LIKE, head_split=2, **how)
        check_cases(["holes"], "zigzag", N, {**LIKE, "kv_heads": 4}, head_split=2, **how)


def test_nccl_ring_of_two(nccl_ranks, backend):
    nccl_ranks.run(2, _half_of_everything, backend, 0, deadline=240)


def test_nccl_ring_of_four(nccl_ranks, backend):
    nccl_ranks.run(4, _half_of_everything, backend, 1, deadline=240)


def test_late_transfers_and_late_kernels_change_nothing(nccl_ranks, backend):
    nccl_ranks.run(4, check_delayed, N, LIKE, backend)


def test_nothing_synchronises_the_host(nccl_ranks, backend):
    nccl_ranks.run(4, check_no_synchronisation, N, LIKE, backend)


def _in_nodes(backend, node_size):
    """Ranks that share a GPU count as different nodes, so this gives their group larger ones."""
    group = torch.distributed.new_group()
    how = {"backend": backend, "group": group}
    with in_nodes_of(node_size):
        with mock.patch.object(ring_program, "work_beside", lambda kernels, *_: kernels / 3):
            check_cases(
                ["causal", "holes"], "zigzag", N, LIKE, strategy="ring", head_split=1, **how
            )
        for most in (0, math.inf):  # NCCL must take its SMs, or every launch spares them.
            with chunked("heads"), mock.patch.object(cost, "MOST_SPARING", most):
                check_cases(["holes"], "zigzag", N, LIKE, strategy="gather", head_split=1, **how)
        for width in ("auto", 2, 4):
            check_cases(["documents"], "balanced", N, LIKE, head_split=width, **how)
    torch.distributed.destroy_process_group(group)


@pytest.mark.parametrize("node_size", [2, 4])
def test_nodes_with_communicators_of_their_own_and_launches_that_spare_sms(
    nccl_ranks, backend, node_size
):
    nccl_ranks.run(4, _in_nodes, backend, node_size)


def _twice_deterministically():
    ring = Ring(N, cu_seqlens=[0, 400, N], strategy="gather", head_split=1)
    *leaves, dout = (
        ring.shard(x).requires_grad_() for x in [*draw(n=N, **LIKE), draw(n=N, **LIKE)[0]]
    )
    found = []
    with chunked("heads"):
        for _ in range(5):
            out = attention(*leaves, causal=True, ring=ring, deterministic=True)
            found.append([out, *torch.autograd.grad(out, leaves, dout)])
    assert all(torch.equal(x, y) for rerun in found for x, y in zip(rerun, found[0], strict=True))


def test_a_deterministic_gather_gives_the_same_bits_again(nccl_ranks):
    nccl_ranks.run(4, _twice_deterministically)


def _first_exchange_between_two_ranks_only():
    group = torch.distributed.new_group()
    ring = Ring(4 * N, group, layout="contiguous", cu_seqlens=[0, 2 * N, 3 * N, 4 * N])
    documents = [0, 2 * N, 3 * N, 4 * N]
    check_ring(ring, *draw(n=4 * N, kv_heads=2, **LIKE), causal=True, cu_seqlens=documents)
    torch.distributed.destroy_process_group(group)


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
    # cuDNN rounds each step's share, which costs any ring what one more rounding would.
    for ring in rings:
        most = 2**0.5 if backend == "cudnn" else 1.1
        assert all(0 < x <= most * limit for x, limit in zip(ring, alone, strict=True))
    if backend == "cudnn":
        assert all(x <= 1.1 * limit for x, limit in zip(rings[-1], rings[-2], strict=True))
    # A gather rounds each rank's share of dK and dV once, however many ranks there are. Under a
    # softmax so sharp that the last rounding is nearly all the error, that makes two like it.
    gathered, most = measure.errors(bench, tensors, 16, "gather"), 1.25 if gain == 1 else 2**0.5
    assert all(0 < x <= most * limit for x, limit in zip(gathered, alone, strict=True))


@pytest.fixture
def backward_on_this_thread():
    """Autograd's own thread may still hold the gradients just after `grad` has returned them."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def test_memory_grows_with_neither_ranks_nor_steps(backend, backward_on_this_thread):
    bench, tokens = _bench(backend, 16, 16), 4096
    for layout in ("striped", "zigzag"):
        case = measure.RingCase(tokens, layout, strategy="ring", head_split=1)
        four, *peaks = [measure.peak_bytes(bench, case, size) for size in (4, 8, 16)]
        assert max(four, *peaks) <= 1.15 * min(peaks)
        # A striped ring of four has not yet reached the bound: it needs one gradient slot fewer.
        assert layout == "striped" or max(peaks) <= 1.15 * four

    with closing(bench.loopback(tokens * measure.LOOPBACK_SHARDS)) as loopback:
        tensors, transport, held = bench.tensors(tokens), Emulated(1, 4, loopback), []
        for _ in range(20):
            bench.step(tensors, ring=Ring(4 * tokens, transport, layout="zigzag"))
            held.append(torch.cuda.memory_allocated())
    assert max(held[1:]) <= held[0]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_host_that_runs_ahead_reserves_no_more_memory(backend, strategy, backward_on_this_thread):
    bench = _bench(backend, 16, 16)
    with closing(bench.loopback(4096 * measure.LOOPBACK_SHARDS)) as loopback:
        call = measure.RingCase(4096, strategy=strategy).call(bench, Emulated(1, 4, loopback))
        for _ in range(2):
            call()
            torch.cuda.synchronize()
        reserved = torch.cuda.memory_reserved()
        torch.cuda._sleep(500_000_000)
        for _ in range(8):
            call()
        assert torch.cuda.memory_reserved() <= reserved


def transfers_beside_kernels(call):
    """For each NCCL kernel of `call`, how much of it ran while an attention kernel did."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(100_000_000)  # The host gets ahead, as it does in a model.
        call()
        torch.cuda.synchronize()
    on_gpu = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    transfers = [x.time_range for x in on_gpu if x.name.startswith("ncclDevKernel")]
    others = [x.time_range for x in on_gpu if "nccl" not in x.name and "spin" not in x.name]
    kernels = [x for x in others if x.elapsed_us() > 200]
    return [
        sum(max(min(x.end, k.end) - max(x.start, k.start), 0) for k in kernels) / x.elapsed_us()
        for x in transfers
    ]


@pytest.mark.parametrize(
    ("spread", "channels", "hidden"),
    [
        ({"strategy": "ring"}, 2, 7 + 9),
        ({"strategy": "gather"}, 4, 2 + 3),  # All but a pass's first fetch, and the last return.
        ({"head_split": 8}, 2, 2 + 2),  # A pass's first all-to-all and its last have no kernel.
    ],
)
def test_transfers_run_beside_the_kernels(backend, spread, channels, hidden):
    """With NCCL's usual clusters the CUDA backend fails this, and without priority Triton does."""
    bench = _bench(backend, 32, 8)._replace(head_size=128)
    with closing(bench.loopback(8192 * measure.LOOPBACK_SHARDS)) as loopback:
        # On all its channels, a message to oneself would be over before the next kernel starts.
        start = loopback.all_to_alls
        loopback.all_to_alls = lambda out, into, _, *rest: start(out, into, channels, *rest)
        call = measure.RingCase(8192, **spread).call(bench, Emulated(3, 8, loopback))
        runs = []
        for _ in range(5):  # Another process can interrupt a run, but cannot make one overlap.
            runs.append(transfers_beside_kernels(call))
            if sum(share > 0.7 for share in runs[-1]) >= hidden:
                return
        pytest.fail(f"Fewer than {hidden} transfers ran beside a kernel: {runs}")


def test_a_million_tokens():
    check_sampled_rows(2**20, 8, DEVICE)
