"""Seeded properties of layouts, and of the values that hold them."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_attention.planning.layouts import LAYOUTS, deal, join
from ring_attention.planning.workloads import DOCUMENTS, draw_documents


@st.composite
def dealt(draw):
    size, length = draw(st.integers(1, 12)), draw(st.integers(0, 150))
    layout = draw(st.sampled_from([*LAYOUTS, "random", "blocks"]))
    if layout in ("random", "blocks"):
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        owners = torch.randint(size, (length,), generator=generator)
        layout = owners if layout == "random" else owners[torch.arange(length) // 9]
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=4)))
    return deal(layout, length, size, ((0, *cuts, length),))


@given(st.integers(1, 9), st.integers(0, 100))
def test_named_layouts_deal_as_documented(size, length):
    tokens = torch.arange(length)
    chunks = tokens.tensor_split(2 * size)
    expected = {
        "contiguous": tokens.tensor_split(size),
        "striped": [tokens[rank::size] for rank in range(size)],
        "zigzag": [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(size)],
    }
    for layout, shards in expected.items():
        assert [x.tolist() for x in deal(layout, length, size)] == [x.tolist() for x in shards]


@given(st.sampled_from(LAYOUTS), st.integers(1, 37), st.integers(0, 2000), st.data())
def test_a_layout_deals_each_token_once(layout, size, length, data):
    for n in (length, length - length % (2 * size)):
        cuts = sorted(data.draw(st.lists(st.integers(0, n), max_size=6)))
        positions = list(deal(layout, n, size, ((0, *cuts, n),)))
        assert torch.equal(torch.cat(positions).sort().values, torch.arange(n))
        assert len(positions) == size
        assert all((held.diff() > 0).all() for held in positions)
    assert {len(held) for held in positions} == {n // size}


@given(dealt(), st.data())
def test_shards_answer_as_their_tensors_would(shards, data):
    width = data.draw(st.sampled_from([w for w in range(1, 13) if len(shards) % w == 0]))
    groups, length = join(shards, width), sum(shards.counts)
    for rank, held in enumerate(x.tolist() for x in groups):
        assert held == sorted(torch.cat(shards[rank * width : (rank + 1) * width]).tolist())
        assert groups.counts[rank] == len(held)
        assert [groups.position(rank, i) for i in range(len(held))] == held
        before = [sum(p < bound for p in held) for bound in range(length + 1)]
        assert [groups.before(rank, bound) for bound in range(length + 1)] == before
        assert set(held) <= set(itertools.chain(*groups.cover(rank)))
        start, stop = sorted(data.draw(st.integers(0, len(held))) for _ in range(2))
        assert groups.positions(rank, range(start, stop)).tolist() == held[start:stop]


@given(dealt())
def test_shards_are_a_value(shards):
    twin = pickle.loads(pickle.dumps(shards))
    shards[-1].add_(1)
    assert (shards, hash(shards)) == (twin, hash(twin))
    assert torch.equal(shards[-1], twin[len(twin) - 1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_named_layout_is_far_smaller_than_its_sequence(layout):
    assert len(pickle.dumps(deal(layout, 2**30, 64, ((0, 2**28, 2**30),)))) < 100 * 64


@pytest.mark.parametrize("kind", DOCUMENTS)
@pytest.mark.parametrize(("size", "draws", "excess"), [(8, 40, 0.05), (50, 5, 0.08)])
def test_balanced_work_is_even(kind, size, draws, excess):
    for seed in range(draws):
        boundaries = draw_documents(kind, 8192 * size, seed)
        cost = torch.cat([torch.arange(b - a) + 1 for a, b in itertools.pairwise(boundaries)])
        positions = deal("auto", 8192 * size, size, (tuple(boundaries),))
        work = torch.stack([cost[held].sum() for held in positions]).double()
        assert (work / work.mean() - 1).abs().max() <= excess


def test_short_documents_stay_whole_but_for_one_at_each_end_of_a_run():
    boundaries = (0, *range(1000, 20001, 1000), 52000, *range(53000, 64001, 1000))
    owners = torch.empty(64000, dtype=torch.int64)
    for rank, held in enumerate(deal("balanced", 64000, 8, (boundaries,))):
        assert len(held) == 8000
        owners[held] = rank
    short = torch.cat([owners[:20000], owners[52000:]]).view(-1, 1000)
    assert (short != short[:, :1]).any(1).sum() <= 8


@pytest.mark.parametrize("seed", range(3))
def test_a_node_holds_a_few_runs_with_its_share_of_the_work(seed):
    boundaries = draw_documents("short", 8192 * 64, seed)
    cost = torch.cat([torch.arange(b - a) + 1 for a, b in itertools.pairwise(boundaries)])
    nodes = deal("auto", 8192 * 64, 64, (tuple(boundaries),)).joined(8)
    work = torch.stack([cost[held].sum() for held in nodes]).double()
    assert (work / work.mean() - 1).abs().max() <= 0.02
    assert sum(map(len, nodes.runs)) <= 8 * 4
