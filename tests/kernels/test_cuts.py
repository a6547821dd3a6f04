"""How the CUDA backend cuts its last works, and on a GPU that the pieces add up."""

import heapq
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cases import CASES, make_case
from gpu_backends import require
from oracle import check
from ring_attention import attention
from ring_kernels.cuda import work_lists
from ring_kernels.cuda.cuts import Cut, Prices, cut_order, cut_works

prices = st.builds(
    Prices, st.floats(0, 3), st.integers(1, 4), st.sampled_from([0, 1]), st.floats(0, 3)
)
works = st.lists(st.sampled_from([0, 1, 5, 40, 41, 200]), min_size=1, max_size=30)


def finish_time(turns, workers, start):
    ends = [0] * workers
    for cost in filter(None, turns):
        heapq.heapreplace(ends, ends[0] + start + cost)
    return max(ends)


@given(works, st.integers(1, 12), prices, st.integers(0, 50))
def test_pieces_take_every_turn_once_even_if_a_key_mask_changes_the_count(
    turns, workers, prices, change
):
    names = 100 + torch.arange(len(turns))
    cut = cut_order(names, torch.tensor(turns), workers, prices)
    if cut is None:
        return
    by_work = defaultdict(list)
    for name, record in zip(cut.order.table.tolist(), cut.cuts.table.tolist(), strict=True):
        by_work[name].append(Cut(*record))
    assert sorted(by_work) == names.tolist()
    slots = []
    for name, pieces in by_work.items():
        for count in (turns[name - 100], change):
            taken = [t for p in pieces for t in range(count)[p.skip :][: p.take or None]]
            assert taken == list(range(count))
        if len(pieces) == 1:
            assert not any(pieces[0])
            continue
        first = pieces[0].slot
        assert [p[2:] for p in pieces] == [
            (len(pieces), first, first + i) for i in range(len(pieces))
        ]
        slots += [p.slot for p in pieces]
    assert sorted(slots) == list(range(cut.slots))


@given(works, st.integers(1, 12), prices)
def test_a_cut_list_ends_sooner(turns, workers, prices):
    whole, pieces = cut_works(turns, workers, prices)
    after = finish_time(turns[:whole] + [p.turns for p in pieces], workers, prices.start)
    before = finish_time(turns, workers, prices.start)
    assert after + prices.launch < before if pieces else after == before


@pytest.mark.parametrize("workers", range(100, 133))
def test_no_number_of_blocks_leaves_a_round_nearly_idle(workers):
    turns, prices = [512] * 256, work_lists.BACKWARD_PRICES
    whole, pieces = cut_works(turns, workers, prices)
    found = finish_time(turns[:whole] + [p.turns for p in pieces], workers, prices.start)
    assert found < 1.05 * sum(turns) / workers


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture
def cheap_cuts(monkeypatch):
    """Makes small calls cut their works. Returns a list that collects the results."""
    require("cuda")
    free, record = Prices(start=0, least=1, launch=0), []

    def cut_for_free(order, turns, workers, prices):
        record.append(cut_order(order, turns, 2 * len(order), free))
        return record[-1]

    monkeypatch.setattr(work_lists, "cut_order", cut_for_free)
    return record


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "kv_heads", "n"), [(128, 1, 1403), (64, 4, 1404)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "shorter"), [("cuda", 200), ("cuda:long", 0)])
def test_cut_works_add_up(cheap_cuts, backend, shorter, name, d, kv_heads, n):
    n += 2 * list(CASES).index(name) - shorter  # A new length has a band with nothing planned yet.
    tensors, options = make_case(
        name, n, d=d, kv_heads=kv_heads, device="cuda", dtype=torch.bfloat16
    )
    check(*tensors, backend=require(backend), **options)
    assert len(cheap_cuts) == 1 + is_hopper()
    assert all(cheap_cuts) or name not in ("full", "causal", "padding", "holes")


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "longer"), [("cuda:sm_80", 0), ("cuda:sm_86", 2)])
@pytest.mark.parametrize(("name", "d", "n"), [("causal", 128, 1501), ("holes", 64, 1502)])
def test_the_sm80_kernels_cut_only_their_sweeps(cheap_cuts, backend, longer, name, d, n):
    n += longer
    tensors, options = make_case(name, n, d=d, kv_heads=1, device="cuda", dtype=torch.bfloat16)
    attention(*tensors, backend=require(backend, d), **options)
    cheap_cuts.clear()  # These binaries' trial may have run just now.
    check(*tensors, backend=backend, **options)
    [cut] = cheap_cuts
    assert cut


@pytest.mark.gpu
def test_pieces_of_sweeps_agree_on_which_stores_dq(cheap_cuts):
    tensors, options = make_case("causal", 1601, kv_heads=1, device="cuda", dtype=torch.bfloat16)
    check(*tensors, backend="cuda", **options)
    assert cheap_cuts[-1]


@pytest.mark.gpu
def test_split_kv_gives_the_same_bits_every_time(cheap_cuts):
    if not is_hopper():
        pytest.skip("only Hopper's forward kernel has split-KV")
    tensors, options = make_case(
        "causal", 5003, d=128, kv_heads=1, device="cuda", dtype=torch.bfloat16
    )
    first, *rest = (attention(*tensors, backend="cuda", **options) for _ in range(200))
    assert cheap_cuts[0]
    assert all(torch.equal(first, out) for out in rest)
