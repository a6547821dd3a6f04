"""Peer memory among real processes, on the CUDA driver. They share a GPU if there are too few."""

import os
from functools import partial

import pytest
import torch

import peer_rings
from oracle import draw
from peer_rings import forked_ranks
from ring_attention import Ring, attention
from ring_attention.local_ranks import take_gpu

pytestmark = pytest.mark.gpu

# As in `test_ring_gpu.py`, so that both use the same binaries.
LIKE = {"device": "cuda", "dtype": torch.bfloat16, "d": 64}
N = 613
# Processes that share a GPU take turns on it, so a call takes far longer among more of them.
CALLS = {2: 200, 3: 60, 8: 12}


def _take_gpu(rank, one_queue):
    if one_queue:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    take_gpu(rank)
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{not one_queue}")


@pytest.fixture(scope="module")
def expandable():
    """Processes whose allocator has expandable segments."""
    with forked_ranks(partial(_take_gpu, one_queue=False)) as pool:
        yield pool


@pytest.fixture(scope="module")
def one_queue():
    """Processes in each of which all streams share one hardware queue."""
    with forked_ranks(partial(_take_gpu, one_queue=True)) as pool:
        yield pool


@pytest.mark.parametrize("size", [2, 3, 8], scope="class")
class TestRingsOfSeveralSizes:
    def test_every_layout_strategy_and_mask(self, expandable, size):
        expandable.run(size, peer_rings.check_everything, N, LIKE, 7)

    def test_late_copies_and_late_kernels_change_nothing(self, expandable, size):
        expandable.run(size, peer_rings.check_delayed, N, LIKE)

    def test_one_rank_may_run_ahead(self, expandable, size):
        expandable.run(size, peer_rings.check_one_rank_running_ahead, N, LIKE)

    def test_many_calls_of_changing_shapes(self, expandable, size):
        calls = int(os.environ.get("RING_TEST_CALLS", CALLS[size]))
        arguments = calls, max(calls // 50, 3), 2000, LIKE
        expandable.run(size, peer_rings.check_many_calls, *arguments, deadline=120 + calls)


def test_the_whole_self_test(expandable):
    expandable.run(3, peer_rings.check_self_test, LIKE, peer_rings.WHOLE_SELF_TEST)


def _growth_beside_expandable_segments():
    peer_rings.check_growth_and_freeing(N, LIKE)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_slots_grow_are_reused_and_go_with_the_group(expandable):
    expandable.run(3, _growth_beside_expandable_segments)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_it_agrees_with_the_groups_own_transport_to_rounding(expandable, backend):
    check = peer_rings.check_against_the_groups_own_transport
    expandable.run(2, check, 16 * N, LIKE, backend=backend)


def _capture():
    with peer_rings.peer_group(LIKE) as group:
        ring = Ring(N, group, peer_memory=True)
        shards = [ring.shard(x) for x in draw(n=N, kv_heads=2, **LIKE)]
        first = attention(*shards, ring=ring)
        refusal = pytest.raises(RuntimeError, match="cannot be captured")
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"), refusal:
            attention(first + 1, *shards[1:], ring=ring)
        assert torch.equal(attention(*shards, ring=ring), first)


def test_a_cuda_graph_is_refused_and_the_group_goes_on(expandable):
    expandable.run(2, _capture)


def test_two_nodes_of_two_ranks(one_queue):
    one_queue.run(4, peer_rings.check_everything, N, LIKE, 7, node_size=2, backend="nccl")


def test_one_queue_holds_nothing_up(one_queue):
    one_queue.run(4, peer_rings.check_delayed, N, LIKE)


def test_beside_fsdp(one_queue):
    one_queue.run(2, peer_rings.check_beside_fsdp, N, LIKE, backend="nccl")


@pytest.mark.parametrize(
    ("how", "size", "pool"),
    [
        ("killed", 8, "expandable"),
        ("killed", 3, "one_queue"),
        ("killed", 2, "one_queue"),
        ("stalls", 3, "expandable"),
    ],
)
def test_the_others_raise_when_a_rank_is_lost_in_a_pass(request, how, size, pool):
    timeout = 3 if how == "stalls" else 30
    arguments = peer_rings.check_lost_rank, how, N, LIKE, timeout
    *waits, _ = request.getfixturevalue(pool).run(size, *arguments, last_dies=True)
    print(f"The others raised after {max(waits):.1f} s.")
    assert max(waits) < 4.5
