"""The caches hit when shapes take turns, stay within their bytes, and may be shared by threads."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from oracle import dense, draw, error
from ring_attention import Ring, attention
from ring_attention.runtime import call_masks, jobs, passes
from ring_kernels.band import Band
from ring_kernels.cache import Cache
from support.stand_ins import run_threads

MIB = 2**20


@pytest.fixture(autouse=True)
def _empty_caches(monkeypatch):
    monkeypatch.setattr(call_masks, "_readings", Cache())
    for name in ("_jobs", "_plans"):
        monkeypatch.setattr(jobs, name, Cache())


@pytest.fixture
def no_kernels(monkeypatch):
    def forward(job, q, k, v, key_mask, sinks, await_check):
        await_check()
        return q, q

    monkeypatch.setattr(passes, "forward", forward)


def _ones(batch, length):
    return [torch.ones(1).expand(batch, length, 1, 1)] * 3


@pytest.mark.parametrize(("shapes", "shortest"), [(33, 128 * 1024), (500, 4096)])
def test_shapes_that_take_turns_are_planned_once(no_kernels, shapes, shortest):
    with mock.patch.object(jobs, "prepare", wraps=jobs.prepare) as prepare:
        for length in [*range(shortest, shortest + shapes)] * 2:
            attention(*_ones(1, length), causal=True)
    assert prepare.call_count == shapes


def _bytes_in_bands():
    gc.collect()
    return sum(x.ranges.nbytes for x in gc.get_objects() if type(x) is Band)


def test_packed_batches_do_not_pile_up(no_kernels):
    length, before = 128 * 1024, _bytes_in_bands()
    for batch in range(70):
        cuts = [[0, 1 + 8 * batch + row, length] for row in range(8)]
        attention(*_ones(8, length), causal=True, cu_seqlens=cuts)
    # Each plan has 8 MiB of bands, on which the kernels would hang three times as much.
    assert 8 * MIB <= _bytes_in_bands() - before <= 64 * MIB


def test_the_least_recently_used_go_first_and_a_few_stay_whatever_their_size():
    cache = Cache(budget=41 * MIB)
    for key in range(20):
        cache.put(key, key, MIB)
        cache.put(key, key, MIB)  # This replaces the entry, and is not charged again.
        assert cache.get(0) == 0
    assert [key for key in range(20) if cache.get(key) is not None] == [0, *range(11, 20)]
    for key in "abcde":
        cache.put(key, key, 1000 * MIB)
    assert [cache.get(key) for key in (0, *"abcde")] == [None, None, *"bcde"]


def test_threads_may_share_a_cache():
    cache, interval = Cache(budget=41 * MIB), sys.getswitchinterval()

    def work(first):
        for key in range(first, first + 2000):
            cache.put(key % 50, key % 50, MIB)
            assert cache.get(key * 7 % 50) in (None, key * 7 % 50)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(0, 40, 10)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(cache.get(key) is not None for key in range(50)) == 10


def test_threads_with_other_documents_of_one_shape_each_get_their_own():
    tensors = draw(n=8)

    def work(cut):
        exact, _ = dense(*tensors, cu_seqlens=[0, cut, 8])
        return max(error(attention(*tensors, cu_seqlens=[0, cut, 8]), exact) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(1, 8))) < 1e-5


def test_a_warm_call_neither_reads_nor_hashes_its_documents_again(no_kernels):
    cuts = torch.arange(1001)

    def on_rank(transport):
        rings = [(Ring(1000, transport, cu_seqlens=cuts), None), (Ring(1000, transport), cuts)]
        for ring, given in rings * 3:
            attention(*_ones(1, len(ring.positions)), ring=ring, cu_seqlens=given)

    def counting(module, name):
        return mock.patch.object(module, name, wraps=getattr(module, name))

    with (
        counting(call_masks, "read_documents") as read,
        counting(jobs, "Terms") as terms,
        counting(call_masks, "masks_of") as mask,
    ):
        run_threads(2, on_rank)
    assert (read.call_count, terms.call_count, mask.call_count) == (1, 4, 4)
