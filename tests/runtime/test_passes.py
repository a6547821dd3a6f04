"""The two passes on stand-in transports: large rings, overlap, bytes, memory and error."""

import gc
import weakref

import pytest
import torch

from cases import make_case
from oracle import assert_matches, draw, expectations, results
from ring_attention import Ring, attention
from ring_attention.planning import ring_program
from ring_attention.planning.machine import Gpu, Links, Machine, machine_of
from ring_attention.runtime import preparation
from ring_kernels import reference
from rings import STRATEGIES, check_sampled_rows, chunked, in_halves
from support import ring_measures as measure
from support.emulation import Emulated
from support.stand_ins import Threaded, run_threads

CPU = measure.Bench(4, 2, 16, torch.bfloat16, torch.device("cpu"), "auto", 0.01)


@pytest.mark.parametrize(
    ("name", "layout", "spread"),
    [
        ("causal", "zigzag", {"strategy": "gather"}),
        ("holes", "contiguous", {"strategy": "gather"}),
        ("documents", "balanced", {"strategy": "ring"}),
        ("window", "zigzag", {"strategy": "ring", "head_split": 2}),
        ("modified forests", "zigzag", {"strategy": "gather"}),
    ],
)
def test_a_ring_of_more_shards_than_one_chunk_holds(name, layout, spread):
    _check_on_threads(20, name, layout, spread)


@pytest.mark.parametrize(
    ("name", "size", "kv_heads", "halves"),
    [
        ("everything", 4, 4, 2),  # Half of the K/V heads at a time, on a ring of two groups.
        ("sinks", 2, 2, 2),  # Half of the query heads at a time, on the same K/V head.
        ("everything", 2, 2, 2),
        ("modified everything", 4, 4, 2),
        ("modified forests", 2, 2, 2),
        ("holes", 4, 2, 1),  # That head would go round the ring twice.
    ],
)
def test_a_head_split_in_halves(monkeypatch, name, size, kv_heads, halves):
    heads, forward = set(), reference.forward
    monkeypatch.setattr(reference, "forward", lambda q, *x: (heads.add(q.shape[2]), forward(q, *x)))
    with in_halves():
        _check_on_threads(
            size, name, "zigzag", {"head_split": 2, "strategy": "ring"}, kv_heads=kv_heads
        )
    assert heads == {2 // halves}


@pytest.mark.parametrize(
    ("name", "layout"),
    [("everything", "zigzag"), ("sinks", "contiguous"), ("modified forests", "zigzag")],
)
def test_launches_that_spare_sms_only_for_their_first_keys(monkeypatch, name, layout):
    monkeypatch.setattr(Threaded, "open", lambda self, *_, **__: Machine(self.size))
    monkeypatch.setattr(ring_program, "work_beside", lambda kernels, *_: kernels / 3)
    spared, forward = [], reference.forward

    def watched(q, block, *rest):
        spared.append(block.spare_sms)
        forward(q, block, *rest)

    monkeypatch.setattr(reference, "forward", watched)
    _check_on_threads(4, name, layout, {"strategy": "ring"})
    assert 0 < sum(map(bool, spared)) <= spared.count(0)


@pytest.mark.parametrize(
    ("size", "name", "layout", "by", "spread"),
    [
        (8, "causal", "zigzag", "heads", {}),
        (9, "modified everything", "zigzag", "peers", {}),
        (4, "modified everything", "balanced", "own", {}),
        (5, "modified forests", "zigzag", "mixed", {}),
        (6, "modified forests", "contiguous", "keys", {}),
        (8, "holes", "zigzag", "keys", {"head_split": 2}),
    ],
)
def test_a_gather_in_chunks_beside_nccl(monkeypatch, size, name, layout, by, spread):
    slow = Gpu().scaled(1e-5)  # Some launches then spare SMs, and others do not.
    monkeypatch.setattr(Threaded, "open", lambda self, *_, **__: Machine(self.size, gpu=slow))
    with chunked(by):
        _check_on_threads(size, name, layout, {"strategy": "gather", **spread})


def test_auto_splits_the_heads_within_nodes_and_says_so(monkeypatch):
    nodes = machine_of(rank // 4 for rank in range(8))._replace(links=Links(network=1e6))
    monkeypatch.setattr(Threaded, "open", lambda self, *_, **__: nodes)
    for kv_heads, widths in ((4, {4}), (2, {2, 4})):  # Each rank then sends one head.
        rings = _check_on_threads(8, "documents", "balanced", {}, kv_heads=kv_heads)
        (width,) = {x.head_split for ring in rings for x in ring.schedules}
        assert width in widths


def _check_on_threads(size, name, layout, spread, **shapes):
    tensors, options = make_case(name, 83, dtype=torch.float64, **shapes)
    m, rings = tensors[1].shape[1], []

    def on_rank(transport):
        ring = Ring(83, transport, layout=layout, cu_seqlens=options.get("cu_seqlens"), **spread)
        rings.append(ring)
        kv_ring = ring if m == 83 else Ring(m, transport, layout=layout)

        def sharded(q, k, v, key_mask=None, **options):
            options["key_mask"] = None if key_mask is None else kv_ring.shard(key_mask)
            shards = ring.shard(q), kv_ring.shard(k), kv_ring.shard(v)
            out, lse = attention(*shards, ring=ring, kv_ring=kv_ring, return_lse=True, **options)
            return ring.unshard(out), ring.unshard(lse, dim=2)

        return results(sharded, *tensors, **options)

    ranks = run_threads(size, on_rank)
    mean = {name: torch.stack([found[name] for found in ranks]).mean(0) for name in ranks[0]}
    assert_matches(mean, expectations(*tensors, **options))
    return rings


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_bytes_follow_the_window_and_the_kv_heads(kv_heads, strategy):
    tensors = draw(1, 96, heads=8, kv_heads=kv_heads, d=24, dv=16, dtype=torch.bfloat16)

    def on_rank(transport):
        ring = Ring(96, transport, layout="contiguous", strategy=strategy)
        leaves = [ring.shard(x).requires_grad_() for x in tensors]
        attention(*leaves, window=(5, 0), ring=ring).sum().backward()
        return transport.bytes_sent

    # They go on in bf16 in each pass. They come back in fp32 on a ring, and else in bf16.
    numbers, back = 5 * kv_heads * (24 + 16), 4 if strategy == "ring" else 2
    assert run_threads(3, on_rank) == [4 * numbers, (4 + back) * numbers, back * numbers]


def test_the_first_kernel_precedes_the_check_and_transfers_surround_the_others(monkeypatch):
    events = []

    def log(event, function):
        return lambda *args: (events.append(event), function(*args))[1]

    class OnDevice(Emulated):
        def open(self, device, within_nodes=False):
            return Machine(self.size)

        def announce(self, message):
            return log("check", super().announce(message))

        def exchange(self, *messages):
            events.append("post")
            return log("wait", super().exchange(*messages))

    monkeypatch.setattr(reference.Backward, "step", log("kernel", reference.Backward.step))
    monkeypatch.setattr(reference, "forward", log("kernel", reference.forward))
    call = measure.RingCase(16, strategy="ring").call(CPU, OnDevice(1, 4, CPU.loopback(16)))
    call()
    events.clear()
    with torch.autograd.profiler.profile() as profile:
        call()
    first, later = ["kernel", "check", "post", "wait"], ["post", "kernel", "wait"]
    assert events == [*first, *later * 2, "kernel", *first, *later * 4]
    ranges = {f"ring_attention {way} step {i}" for way in ("forward", "backward") for i in range(4)}
    assert ranges <= {event.name for event in profile.function_events}


def test_layers_share_a_plan_that_dies_with_its_ring(monkeypatch):
    bands, plan_rank = [], preparation.plan_rank

    def watched(*args, **options):
        programs = plan_rank(*args, **options)
        bands.append(weakref.ref(programs.plan.blocks[0].parts[0].band))
        return programs

    monkeypatch.setattr(preparation, "plan_rank", watched)
    ring = Ring(64, Emulated(1, 4, CPU.loopback(64)), layout="zigzag")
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


# Gathering reaches its bound once its chunks are many and full.
@pytest.mark.parametrize(("strategy", "sizes"), [("ring", (4, 24)), ("gather", (33, 65))])
def test_memory_does_not_grow_with_the_ring(strategy, sizes):
    wide = CPU._replace(head_size=256)
    few, many = (
        measure.peak_bytes(wide, measure.RingCase(8, strategy=strategy), size) for size in sizes
    )
    assert 0 < many <= 1.1 * few


def test_sampled_rows():
    check_sampled_rows(1024, 4, "cpu", rows=8)


def test_a_backend_is_told_how_many_keys_the_average_query_sees(monkeypatch):
    told, forward = [], reference.forward

    def record(q, block, settings, *rest):
        told.append(settings.keys_per_query)
        forward(q, block, settings, *rest)

    monkeypatch.setattr(reference, "forward", record)
    x = torch.ones(1, 1000, 1, 4)
    attention(x, x, x, causal=True)
    attention(x, x, x, window=(9, 0))
    assert told == pytest.approx([500, 10], rel=0.05)
