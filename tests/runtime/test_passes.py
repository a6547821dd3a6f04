"""The two loops on stand-in transports: large rings, overlap, bytes, memory and error."""

import gc
import weakref

import pytest
import torch

from cases import make_case
from oracle import assert_matches, draw, expectations, results
from ring_attention import Ring, attention
from ring_attention.planning import planner
from ring_kernels import reference
from rings import STRATEGIES, check_sampled_rows
from support import ring_measures as measure
from support.stand_ins import Emulated, Exchange, run_threads

CPU = measure.Bench(4, 2, 16, torch.bfloat16, torch.device("cpu"), "auto", 0.01)


@pytest.mark.parametrize(
    ("name", "layout", "spread"),
    [
        ("causal", "zigzag", {"strategy": "gather"}),
        ("holes", "contiguous", {"strategy": "gather"}),
        ("documents", "balanced", {"strategy": "ring"}),
        ("window", "zigzag", {"strategy": "ring", "head_split": 2}),
    ],
)
def test_a_ring_of_more_shards_than_one_step_gathers(name, layout, spread):
    tensors, options = make_case(name, 83, dtype=torch.float64)

    def on_rank(transport):
        ring = Ring(83, transport, layout=layout, cu_seqlens=options.get("cu_seqlens"), **spread)

        def sharded(q, k, v, key_mask=None, **options):
            key_mask = None if key_mask is None else ring.shard(key_mask)
            shards = map(ring.shard, (q, k, v))
            out, lse = attention(*shards, key_mask=key_mask, ring=ring, return_lse=True, **options)
            return ring.unshard(out), ring.unshard(lse, dim=2)

        return results(sharded, *tensors, **options)

    ranks = run_threads(20, on_rank)
    mean = {name: torch.stack([found[name] for found in ranks]).mean(0) for name in ranks[0]}
    assert_matches(mean, expectations(*tensors, **options))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_bytes_follow_the_window_and_the_kv_heads(kv_heads, strategy):
    tensors = draw(1, 96, heads=8, kv_heads=kv_heads, d=24, dv=16, dtype=torch.bfloat16)

    def on_rank(transport):
        ring = Ring(96, transport, layout="contiguous", strategy=strategy)
        leaves = [ring.shard(x).requires_grad_() for x in tensors]
        attention(*leaves, window=(5, 0), ring=ring).sum().backward()
        return transport.bytes_sent

    numbers = 5 * kv_heads * (24 + 16)  # They go on in bf16 in each pass, and come back in fp32.
    assert run_threads(3, on_rank) == [4 * numbers, 8 * numbers, 4 * numbers]


def test_transfers_surround_the_kernels_that_hide_them(monkeypatch):
    events = []

    class OnDevice(Emulated):
        def open(self, device):
            return True

        def exchange(self, sends, receives):
            wait = super().exchange(sends, receives)
            if not sends and not receives:
                return wait
            events.append("(")
            return lambda: (events.append(")"), wait())

    def logged(function):
        def run(*args):
            events.append("s" if args[1].spare_sms else "k")  # Of the block.
            return function(*args)

        return run

    step = logged(reference.Backward.step)
    monkeypatch.setattr(reference.Backward, "step", step)
    monkeypatch.setattr(reference, "forward", logged(reference.forward))
    ring = Ring(64, OnDevice(1, 4, CPU.noise(16)), strategy="ring")
    with torch.autograd.profiler.profile() as profile:
        CPU.step(CPU.tensors(16), ring=ring)
    assert "".join(events) == "(s)(s)(s)k" + "()(s)(s)(s)(s)"
    ranges = {f"ring_attention {way} step {i}" for way in ("forward", "backward") for i in range(4)}
    assert ranges <= {event.name for event in profile.function_events}


def test_layers_share_a_plan_that_dies_with_its_ring(monkeypatch):
    bands, make_plan = [], planner.make_plan

    def watched(*args):
        plan = make_plan(*args)
        bands.append(weakref.ref(plan.steps[0].band))
        return plan

    monkeypatch.setattr(planner, "make_plan", watched)
    ring = Ring(64, Emulated(1, 4, CPU.noise(16)))
    for scale in (0.1, 0.1, 0.2):
        CPU.step(CPU.tensors(16), ring=ring, scale=scale)
    assert len(bands) == 1
    del ring
    gc.collect()
    assert bands[0]() is None


def test_error_does_not_grow_with_the_ring():
    torch.manual_seed(0)
    tensors = CPU.tensors(128)
    alone, ring = (measure.errors(CPU, tensors, size, "ring") for size in (1, 32))
    assert all(0 < x <= 1.1 * limit for x, limit in zip(ring, alone, strict=True))


# Gathering reaches its bound once a full step has a full one on either side.
@pytest.mark.parametrize(("strategy", "sizes"), [("ring", (4, 24)), ("gather", (33, 65))])
def test_memory_does_not_grow_with_the_ring(strategy, sizes):
    wide = CPU._replace(head_size=256)
    few, many = (measure.peak_bytes(wide, measure.Case(8), size, strategy) for size in sizes)
    assert 0 < many <= 1.1 * few


def test_sampled_rows():
    check_sampled_rows(1024, 4, "cpu", rows=8)


def test_the_critical_path_counts_waiting_for_a_slower_rank():
    def exchange(senders, receivers):
        return Exchange(senders, receivers, None, None, None)

    # Rank 1 needs what rank 0 posts at 5, which takes 2 to arrive; then it works for 4 more.
    turns = [[(5, 1, 0), (0, 0, 0)], [(0, 1, 2), (1, 3, 0)]]
    logs = [[exchange(set(), {1}), exchange(set(), set())]]
    logs.append([exchange({0}, set()), exchange(set(), set())])
    assert measure.critical_path([[measure.Turn(*t) for t in row] for row in turns], logs) == 11
