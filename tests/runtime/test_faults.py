"""Faults that other attention libraries have had, on rings of threads and on every backend."""

import collections
import gc
import math
import multiprocessing
import os
import random
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from oracle import assert_matches, draw, error, expectations, upstream_gradients
from ring_attention import Ring, attention
from ring_kernels.choice import BACKENDS, choose, unsupported_reason
from ring_kernels.contract import Features
from support.stand_ins import run_threads

GPU = {"device": "cuda", "dtype": torch.bfloat16, "d": 64, "kv_heads": 2}
EVERYWHERE = [
    pytest.param(name, {})
    if name == "reference"
    else pytest.param(name, GPU, marks=pytest.mark.gpu)
    for name in BACKENDS
]


def _need(backend, like):
    device = torch.device("cuda", 0)
    if like and (reason := unsupported_reason(backend, device, Features(like["dtype"], 64, 64))):
        pytest.skip(reason)


def _in_ring(backends, q, k, v, key_mask=None, **options):
    """`results` of whole tensors on a ring of threads, with a backend for each rank."""
    dout, dlse = upstream_gradients(q.new_empty(*q.shape[:3], v.shape[3]), q[..., 0].mT.float())

    def on_rank(transport):
        ring = Ring(q.shape[1], transport, strategy="ring")
        leaves = [ring.shard(x).requires_grad_() for x in (q, k, v)]
        mask = None if key_mask is None else ring.shard(key_mask)
        how = {"ring": ring, "backend": backends[ring.rank], "return_lse": True}
        out, lse = attention(*leaves, key_mask=mask, **how, **options)
        grads = torch.autograd.grad((out, lse), leaves, (ring.shard(dout), ring.shard(dlse, 2)))
        return ring.positions, out.detach(), lse.detach().mT, *grads

    positions, *shards = zip(*run_threads(len(backends), on_rank), strict=True)
    order = torch.cat(positions).argsort().to(q.device)
    out, lse, dq, dk, dv = (torch.cat(parts, dim=1)[:, order] for parts in shards)
    return {"out": out, "lse": lse.mT, "dq": dq, "dk": dk, "dv": dv}


def _key_mask(n, device):
    index = torch.arange(n, device=device)
    return torch.stack([(index >= n // 3) & (index % 5 > 0), index < n // 2])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("backend", "like"), EVERYWHERE)
def test_padding_is_inert(backend, like, size):
    _need(backend, like)
    q, k, v = draw(n=300, **like)
    options = {"causal": True, "key_mask": _key_mask(300, q.device)}
    hidden = ~options["key_mask"][:, :, None, None]
    clean, expected = (
        _in_ring([backend] * size, q, k, v, **options),
        expectations(q, k, v, **options),
    )
    for junk in (math.nan, math.inf, -math.inf):
        dirty = k.masked_fill(hidden, junk), v.masked_fill(hidden, junk)
        found = _in_ring([backend] * size, q, *dirty, **options)
        assert_matches(found, expected)
        # These backends add up dQ in an order that varies.
        exact = found.keys() - ({"dq", "dk", "dv"} if backend in ("cuda", "cudnn") else set())
        assert all(torch.equal(found[name], clean[name]) for name in exact)
        assert not any((found[name] * hidden).any() for name in ("dk", "dv"))


@pytest.mark.parametrize("softcap", [1, 5, 50])
def test_softcap_comes_before_the_mask(softcap):
    q, k, v = draw(n=128, d=64)
    q, k, options = 4 * q, 4 * k, {"causal": True, "key_mask": _key_mask(128, "cpu")}
    backends = ["reference"] * 2
    found = _in_ring(backends, q, k, v, softcap=softcap, **options)
    assert_matches(found, expectations(q, k, v, softcap=softcap, **options))
    assert error(found["out"], _in_ring(backends, q, k, v, **options)["out"]) > 0.01

    unseen = (~options["key_mask"] | (torch.arange(128) >= 50))[:, :, None, None]
    changed = _in_ring(backends, q, k + 9 * unseen, v - 9 * unseen, softcap=softcap, **options)
    assert torch.equal(changed["out"][:, :50], found["out"][:, :50])
    assert not torch.equal(changed["out"][:, 50:], found["out"][:, 50:])


def _check_mixed_backends(names, n, like):
    assert len(set(names)) > 1
    q, k, v = draw(n=n, **like)
    expected = expectations(q, k, v, causal=True)
    assert_matches(_in_ring([*names, *names], q, k, v, causal=True), expected)

    # Each rank's forward steps now take the backends in turn, so each step carries on from the
    # output and log-sum-exp that another backend left.
    modules = [
        choose(name, q.device, Features(q.dtype, q.shape[-1], q.shape[-1])) for name in names
    ]
    forwards = [module.forward for module in modules]
    steps_by_rank = collections.Counter()

    def forward_in_turn(*args, **kwargs):
        rank = threading.get_ident()
        steps_by_rank[rank] += 1
        return forwards[steps_by_rank[rank] % len(forwards)](*args, **kwargs)

    with mock.patch.object(modules[0], "forward", forward_in_turn):
        assert_matches(_in_ring(names[:1] * 4, q, k, v, causal=True), expected)
    assert list(steps_by_rank.values()) == [4] * 4


def test_backends_may_differ_between_ranks_and_between_steps(monkeypatch):
    """Without a GPU, the second backend is Triton's interpreter, which needs a fresh process."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        like = {"batch": 1, "heads": 2, "kv_heads": 1}
        pool.submit(_check_mixed_backends, ["triton", "reference"], 50, like).result()


@pytest.mark.gpu
def test_gpu_backends_may_differ_between_ranks_and_between_steps():
    device, features = torch.device("cuda", 0), Features(GPU["dtype"], GPU["d"], GPU["d"])
    names = [name for name in BACKENDS if not unsupported_reason(name, device, features)]
    if len(names) < 2:
        pytest.skip("only the reference backend runs on this GPU")
    _check_mixed_backends(names, 400, GPU)


def _memory(on_gpu):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    found = {"objects": len(gc.get_objects()), "resident": pages * os.sysconf("SC_PAGE_SIZE")}
    if on_gpu:
        torch.cuda.synchronize()
        found["gpu"] = torch.cuda.memory_allocated()
    return found


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize("like", [{"d": 4}, pytest.param(GPU, marks=pytest.mark.gpu)])
def test_steps_of_changing_lengths_leave_nothing_behind(like):
    longest, count = (600, 1000) if "device" in like else (100, 200)
    whole = draw(1, longest, **like)

    def steps(transport, times):
        rng = random.Random(times)
        for _ in range(times):
            n = rng.randint(1, longest)
            ring = Ring(n, transport, cu_seqlens=[0, rng.randint(0, n), n], layout="zigzag")
            leaves = [ring.shard(x[:, :n]).requires_grad_() for x in whole]
            out = attention(*leaves, causal=True, ring=ring)
            torch.autograd.grad(out, leaves, out)

    run_threads(2, lambda transport: steps(transport, count // 10))
    before = _memory(whole[0].is_cuda)
    run_threads(2, lambda transport: steps(transport, count))
    grown = {name: x - before[name] for name, x in _memory(whole[0].is_cuda).items()}
    print(f"Growth over {count} steps: {grown}")
    assert grown["objects"] < count // 2
    assert grown["resident"] < 2**24
    assert grown.get("gpu", 0) <= 0
