"""How the CUDA backend splits its last work items, and on a GPU that the splits add up."""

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
from ring_kernels.cuda import work_items
from ring_kernels.cuda.stream_k import Prices, Split, split_items, split_order

prices = st.builds(
    Prices, st.floats(0, 3), st.integers(1, 4), st.sampled_from([0, 1]), st.floats(0, 3)
)
items = st.lists(st.sampled_from([0, 1, 5, 40, 41, 200]), min_size=1, max_size=30)


def finish_time(iterations, workers, start):
    ends = [0] * workers
    for cost in filter(None, iterations):
        heapq.heapreplace(ends, ends[0] + start + cost)
    return max(ends)


def entries(split):
    """Each entry of the order, with its `Split`."""
    order, splits = split.on(torch.device("cpu"))
    records = splits.view(len(order), -1).tolist()
    return [(name, Split(*record)) for name, record in zip(order.tolist(), records, strict=True)]


def lengths(iterations, workers, prices):
    """The iterations of each entry of the list that the blocks draw from."""
    split = split_order(torch.arange(len(iterations)), torch.tensor(iterations), workers, prices)
    if split is None:
        return iterations
    return [part.take or iterations[item] - part.skip for item, part in entries(split)]


@given(items, st.integers(1, 12), prices, st.integers(0, 50))
def test_splits_take_every_iteration_once_even_if_a_key_mask_changes_the_count(
    iterations, workers, prices, change
):
    names = 100 + torch.arange(len(iterations))
    split = split_order(names, torch.tensor(iterations), workers, prices)
    if split is None:
        return
    by_item = defaultdict(list)
    for name, part in entries(split):
        by_item[name].append(part)
    assert sorted(by_item) == names.tolist()
    slots = []
    for name, splits in by_item.items():
        for count in (iterations[name - 100], change):
            taken = [t for p in splits for t in range(count)[p.skip :][: p.take or None]]
            assert taken == list(range(count))
        if len(splits) == 1:
            assert not any(splits[0])
            continue
        first = splits[0].slot
        assert [p[2:] for p in splits] == [
            (len(splits), first, first + i) for i in range(len(splits))
        ]
        slots += [p.slot for p in splits]
    assert sorted(slots) == list(range(split.slots))


@given(items, st.integers(1, 12), prices)
def test_a_split_list_ends_sooner(iterations, workers, prices):
    drawn = lengths(iterations, workers, prices)
    after, before = (finish_time(x, workers, prices.start) for x in (drawn, iterations))
    assert drawn == iterations or after + prices.launch < before


@given(items, st.integers(1, 12), prices)
def test_the_simulation_is_skipped_only_where_it_would_split_nothing(iterations, workers, prices):
    is_split = lengths(iterations, workers, prices) != iterations
    assert is_split == bool(split_items(iterations, workers, prices))


@pytest.mark.parametrize("workers", range(100, 133))
def test_no_number_of_blocks_leaves_a_round_nearly_idle(workers):
    iterations, prices = [512] * 256, work_items.BACKWARD_PRICES
    found = finish_time(lengths(iterations, workers, prices), workers, prices.start)
    assert found < 1.05 * sum(iterations) / workers


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture
def cheap_splits(monkeypatch):
    """Makes small calls split their items. Returns a list that collects the results."""
    require("cuda")
    free, record = Prices(start=0, least=1, launch=0), []

    def split_for_free(order, iterations, workers, prices):
        record.append(split_order(order, iterations, 2 * len(order), free))
        return record[-1]

    monkeypatch.setattr(work_items, "split_order", split_for_free)
    return record


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "kv_heads", "n"), [(128, 1, 1403), (64, 4, 1404)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "shorter"), [("cuda", 200), ("cuda:long", 0)])
def test_split_items_add_up(cheap_splits, backend, shorter, name, d, kv_heads, n):
    n += 2 * list(CASES).index(name) - shorter  # A new length has a band with nothing planned yet.
    tensors, options = make_case(
        name, n, d=d, kv_heads=kv_heads, device="cuda", dtype=torch.bfloat16
    )
    check(*tensors, backend=require(backend), **options)
    assert len(cheap_splits) == 1 + is_hopper()
    assert all(cheap_splits) or name not in ("full", "causal", "padding", "holes")


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "longer"), [("cuda:sm_80", 0), ("cuda:sm_86", 2)])
@pytest.mark.parametrize(("name", "d", "n"), [("causal", 128, 1501), ("holes", 64, 1502)])
def test_the_sm80_kernels_split_only_their_backward_items(
    cheap_splits, backend, longer, name, d, n
):
    n += longer
    tensors, options = make_case(name, n, d=d, kv_heads=1, device="cuda", dtype=torch.bfloat16)
    attention(*tensors, backend=require(backend, d), **options)
    cheap_splits.clear()  # These binaries' trial may have run just now.
    check(*tensors, backend=backend, **options)
    [split] = cheap_splits
    assert split


@pytest.mark.gpu
def test_splits_of_backward_items_agree_on_which_stores_dq(cheap_splits):
    tensors, options = make_case("causal", 1601, kv_heads=1, device="cuda", dtype=torch.bfloat16)
    check(*tensors, backend="cuda", **options)
    assert cheap_splits[-1]


@pytest.mark.gpu
def test_split_kv_gives_the_same_bits_every_time(cheap_splits):
    if not is_hopper():
        pytest.skip("only Hopper's forward kernel has split-KV")
    tensors, options = make_case(
        "causal", 5003, d=128, kv_heads=1, device="cuda", dtype=torch.bfloat16
    )
    first, *rest = (attention(*tensors, backend="cuda", **options) for _ in range(200))
    assert cheap_splits[0]
    assert all(torch.equal(first, out) for out in rest)
