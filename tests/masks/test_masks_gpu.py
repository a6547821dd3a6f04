"""Masks of several bands, dropout and ALiBi on a GPU. One dtype and head size keep kernels few."""

import pytest
import torch

from cases import MASK_CASES, make_case
from gpu_backends import require
from oracle import assert_matches, check, draw, error, expectations, mask_of, results
from ring_attention import Ring, attention, masks
from support.stand_ins import run_threads

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LIKE = {"device": DEVICE, "dtype": torch.bfloat16, "d": 128}


@pytest.fixture(params=["cuda", "cuda:sm_86", "cudnn", "triton"])
def backend(request):
    return require(request.param, 128)


def _case(name, n):
    tensors, options = make_case(name, n, **LIKE)
    options.pop("softcap", None)
    return tensors, options


@pytest.mark.parametrize("name", MASK_CASES)
def test_on_one_device(backend, name):
    tensors, options = _case(name, 1101)
    check(*tensors, backend=backend, **options)


def test_four_keys_that_thousands_of_queries_see(backend):
    """The CUDA backward kernel then cuts the one tile of keys into many pieces."""
    mask = mask_of(["&", ["causal"], ["|", ["window", 511, 0], ["first", 4]]])
    check(*draw(1, 6000, kv_heads=2, **LIKE), mask=mask, backend=backend)


def _check_in_a_ring(name, backend, **spread):
    tensors, options = _case(name, 1101)

    def on_rank(transport):
        ring = Ring(1101, transport, mask=options.get("mask"), **spread)

        def sharded(q, k, v, key_mask=None, **options):
            options["key_mask"] = None if key_mask is None else ring.shard(key_mask)
            shards = map(ring.shard, (q, k, v))
            out, lse = attention(*shards, ring=ring, backend=backend, return_lse=True, **options)
            return ring.unshard(out), ring.unshard(lse, dim=2)

        return results(sharded, *tensors, **options)

    ranks = run_threads(4, on_rank)  # Each has its own tokens' gradients, four times over.
    mean = {name: torch.stack([x[name].double() for x in ranks]).mean(0) for name in ranks[0]}
    assert_matches(mean, expectations(*tensors, **options))


@pytest.mark.parametrize("strategy", ["ring", "gather"])
@pytest.mark.parametrize("name", ["shared prompt", "forests with images"])
def test_in_a_ring(backend, name, strategy):
    _check_in_a_ring(name, backend, strategy=strategy)


def test_auto_finds_a_backend_for_dropout_and_alibi():
    tensors, options = _case("modified forests", 1101)
    check(*tensors, **options)
    _check_in_a_ring("modified forests", "auto", head_split=2)
    with pytest.raises(RuntimeError, match="backend='cuda' cannot run"):
        attention(*tensors, backend="cuda", **options)


def test_a_new_mask_and_a_seed_leave_the_host_free():
    q, k, v = (x.requires_grad_() for x in draw(n=1101, kv_heads=2, **LIKE))
    # The first round compiles. The second plans for a new tree.
    for mode, prompt in (("default", 500), ("error", 507)):
        mask = masks.tree([prompt, 300, 801 - prompt], [-1, 0, 0])
        torch.cuda.set_sync_debug_mode(mode)
        try:
            how = [{}, {"dropout": 0.1}, {"dropout": 0.1, "seed": prompt}]
            out = sum(attention(q, k, v, mask=mask, **options) for options in how)
            grads = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(grad.isfinite().all() and grad.any() for grad in grads)


def test_each_replay_of_a_cuda_graph_drops_other_weights():
    tensors, mask = draw(n=1101, kv_heads=2, **LIKE), masks.tree([500, 300, 301], [-1, 0, 0])
    attention(*tensors, mask=mask, dropout=0.1)
    graph, outs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = attention(*tensors, mask=mask, dropout=0.1)
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        outs.append(out.clone())
    assert torch.equal(outs[0], outs[2])
    assert 0.1 < error(outs[0], outs[1]) < 1
