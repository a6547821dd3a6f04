"""Fingerprints of GPU tensors: they are compared, and nothing ever waits for them."""

import pytest
import torch
import torch.distributed as dist

from ring_attention import Ring, attention, decode, nn
from slips import N, drawn, tokens

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 4_000_000_000  # About two seconds.


def _settle(ring):
    """A check that carries every fingerprint so far."""
    torch.cuda.synchronize()
    ring.agree("a test", {})


def _kinds(seed):
    x = drawn(seed).cuda()
    return [tokens(seed).cuda(), x > 0, x, x.bfloat16(), x.half().transpose(0, 2)]


def _compared():
    for same, differing in zip(_kinds(0), _kinds(dist.get_rank()), strict=True):
        (ring := Ring(N)).shard(same.cpu() if dist.get_rank() else same)  # Devices do not matter.
        _settle(ring)
        ring.shard(differing)
        with pytest.raises(ValueError, match="that they sharded: rank 1 had other values"):
            _settle(ring)


def test_gpu_tensors_of_every_kind_are_compared(nccl_ranks):
    nccl_ranks.leave()
    nccl_ranks.run(2, _compared)


def _one_gpu_is_behind():
    rank = dist.get_rank()
    same, differing = tokens(5).cuda(), tokens(6 + rank).cuda()
    for _ in range(2):  # Loading a kernel or pinning memory for the first time may wait.
        torch.cuda._sleep(1)
        (ring := Ring(N)).shard(same)
        _settle(ring)
    if rank == 1:
        torch.cuda._sleep(BUSY_CYCLES)
    ring.shard(differing)
    for _ in range(3):
        ring.agree("a test", {})  # It does not raise yet, and so it has not waited.
    assert rank == 0 or not torch.cuda.current_stream().query()
    with pytest.raises(ValueError, match="in an earlier call"):
        _settle(ring)
    _settle(ring)


def test_a_late_copy_is_not_waited_for_and_raises_later_on_all_ranks(nccl_ranks):
    nccl_ranks.run(2, _one_gpu_is_behind)


def _captured():
    ring, x = Ring(N), drawn(8).cuda()
    ring.expect_same("an input before the capture", x * dist.get_rank())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * x
        ring.expect_same("an input inside it", doubled)
        ring.agree("a test", {})
    graph.replay()
    assert torch.equal(doubled, 2 * x)
    with pytest.raises(ValueError, match="an input before the capture"):
        _settle(ring)


def test_a_capture_takes_and_reads_no_fingerprint(nccl_ranks):
    nccl_ranks.run(2, _captured)


def _warm_steps():
    torch.manual_seed(0)
    like = {"device": "cuda", "dtype": torch.bfloat16}
    layer, x = nn.SelfAttention(128, 2).to(**like), torch.randn(1, 512, 128).to(**like)
    labels, sinks = torch.randint(128, (1, 512)).cuda(), torch.zeros(2, device="cuda")
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            ring = Ring(512)
            loss = nn.cross_entropy(layer(ring.shard(x), ring=ring), ring.shard(labels))
            loss.backward()
            q = ring.shard(x.unflatten(2, (2, 64)))
            attention(q, q, q, causal=True, sinks=sinks, ring=ring)
            decode(x[:, :1].unflatten(2, (2, 64)), q, q, sinks=sinks)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    _settle(ring)
    return loss.item()


def test_a_warm_step_with_fingerprints_makes_no_synchronisation(nccl_ranks):
    nccl_ranks.leave()  # In a group's first checks, every layer leaves its fingerprints.
    first, second = nccl_ranks.run(2, _warm_steps, deadline=300)
    assert first == second > 0
