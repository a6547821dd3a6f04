"""Seeded properties of bands and plans, against dense masks."""

import itertools
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oracle import mask_of, visible
from ring_attention import masks
from ring_attention.masks import band, make_mask
from ring_attention.masks.mask import consecutive_runs
from ring_attention.masks.rules import bind
from ring_attention.planning import demand
from ring_attention.planning.gather_plan import Gathered, GatherPlan, summing
from ring_attention.planning.layouts import LAYOUTS, deal, deal_for, join
from ring_attention.planning.machine import Machine
from ring_attention.planning.planner import HELD_SHARDS, Problem, choose, plan_rank
from ring_attention.planning.schedule import STRATEGIES, Load
from ring_attention.planning.workloads import draw_documents, shared_prompt
from ring_kernels.band import query_ranges
from rings import CHUNKS, chunked
from support.mask_recipes import draw_recipe


@st.composite
def problems(draw, sizes=range(1, 13)):
    """A mask, its dense form, and each rank's queries and keys."""
    size, n = draw(st.sampled_from(sizes)), draw(st.integers(0, 90))
    m = draw(st.just(n) | st.integers(0, 90))
    rows, count = draw(st.integers(1, 2)), draw(st.integers(0, 4))

    def documents(length):
        cuts = st.lists(st.integers(0, length), min_size=count, max_size=count)
        return tuple((0, *sorted(draw(cuts)), length) for _ in range(rows))

    def shards(length, boundaries):
        layout = draw(st.sampled_from([*LAYOUTS, "random"]))
        if layout == "random":
            generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
            layout = torch.randint(size, (length,), generator=generator)
        return deal(layout, length, size, boundaries)

    side = st.none() | st.integers(-10, 40)
    causal, window = draw(st.booleans()), (draw(side), draw(side))
    queries = documents(n)
    keys = queries if m == n and draw(st.booleans()) else documents(m)
    mask = make_mask(n, m, causal, window, queries, keys)
    return (
        mask,
        visible(rows, n, m, causal, window, queries, keys),
        shards(n, queries),
        shards(m, keys),
    )


@st.composite
def problems_of_many_bands(draw):
    """As `problems`, with masks from the constructors."""
    rng = random.Random(draw(st.integers(0, 10**6)))
    size, n = rng.choice((1, 2, 3, 4, 5, 8, 12, 20)), rng.randint(1, 90)
    pattern = mask_of(draw_recipe(rng, n, n, batch=2, parts=rng.randint(1, 4)))
    mask = _bound(pattern, n)
    owners = torch.tensor(rng.choices(range(size), k=n))
    queries, keys = (deal_for(rng.choice([*LAYOUTS, owners]), mask, size) for _ in range(2))
    return mask, visible(mask.rows, n, n, mask=pattern), queries, rng.choice((queries, keys))


def _bound(pattern, n):
    return bind(pattern._rule, make_mask(n, n, False, (None, None), None, None))


def _dense(ranges, keys):
    index = torch.arange(keys)
    return (ranges[:, 0, :, None] <= index) & (index < ranges[:, 1, :, None])


def _choose(mask, positions, kv_positions, strategy, head_split=1):
    load = Load(1, 24, 12, 128, 128, 2)
    problem = Problem(mask, positions, kv_positions, load, Machine(len(positions)))
    return choose(problem, strategy, head_split)


def _plans(mask, positions, kv_positions, strategy, head_split=1, member=0, direction="backward"):
    """The blocks of each group's `member`, by its rank."""
    choice = _choose(mask, positions, kv_positions, strategy, head_split)
    ranks = range(member, len(positions), head_split)
    return {rank: _blocks(choice, rank, direction) for rank in ranks}


def _blocks(choice, rank, direction):
    plan = plan_rank(choice, rank).plan
    if not isinstance(plan, GatherPlan):
        return plan.blocks
    numbers = dict.fromkeys(map(plan.number, choice.schedule.chunks(direction)))
    return [plan.blocks[number] for number in numbers]


def _cut(rows, span):
    assert 0 <= span.start < span.stop <= len(rows)
    return rows[span.start : span.stop]


def _copy(table, source, target):
    if table is not None:
        targets, sources = table.table.long()
        assert (target[targets] == -1).all()
        target[targets] = source[sources]


def _is_gather(plans):
    return isinstance(next(iter(plans.values()))[0], Gathered)


def _deliver(plans, kv_positions):
    """Carry out the transfers on the keys' positions: for each block, its keys on every rank."""
    own = dict(zip(plans, kv_positions, strict=True))
    by_block = [dict(zip(plans, x, strict=True)) for x in zip(*plans.values(), strict=True)]
    if _is_gather(plans):
        return [_gather(blocks, own) for blocks in by_block]
    found = [own]
    for steps in by_block[1:]:
        leaving = {rank: step.kv_out for rank, step in steps.items() if step.kv_out}
        mail = {(rank, x.peer): _cut(found[-1][rank], x.span) for rank, x in leaving.items()}
        found.append({rank: torch.arange(0) for rank in plans})
        for rank, step in steps.items():
            if step.kv_in:
                found[-1][rank] = mail.pop((step.kv_in.peer, rank))
            assert len(found[-1][rank]) == step.keys
        assert not mail
    return found


def _gather(blocks, own):
    slots, mail = {rank: torch.full((x.key_rows,), -1) for rank, x in blocks.items()}, {}
    for rank, block in blocks.items():
        _copy(block.filling, own[rank], slots[rank])
        assert len({peer for peer, _ in block.serves}) == len(block.serves)
        mail |= {(rank, peer): _cut(slots[rank], span) for peer, span in block.serves}
    for rank, block in blocks.items():
        for peer, span in block.fetches:
            assert (_cut(slots[rank], span) == -1).all()
            assert len(mail[peer, rank]) == len(span)
            _cut(slots[rank], span).copy_(mail.pop((peer, rank)))
        _copy(block.copying_in, slots[rank], slots[rank])
        assert (slots[rank] >= 0).all()
    assert not mail
    return {
        rank: _cut(own[rank], block.in_place) if block.in_place else slots[rank][: block.keys]
        for rank, block in blocks.items()
    }


def _readers(block):
    """How many queries see each key of `block`."""
    counts = torch.zeros(block.keys, dtype=torch.int64)
    for seen, start, _ in block.parts:
        counts[start : start + seen.keys] += _dense(seen.ranges, seen.keys).sum((0, 1))
    return counts


def _gradients(plans):
    """Carry out the backward pass, with each key's number of readers in place of its gradient."""
    return (_gathered_gradients if _is_gather(plans) else _ring_gradients)(plans)


def _gathered_gradients(plans):
    slots, mail, totals = {}, {}, []
    for rank, blocks in plans.items():
        for index, block in enumerate(blocks):
            slot = slots[rank, index] = torch.full((block.gradient_rows,), -1)
            slot[: block.keys] = _readers(block)
            _copy(block.copying_out, slot, slot)
            mail |= {(index, rank, peer): _cut(slot, span) for peer, span in block.fetches}
    for rank, blocks in plans.items():
        for index, block in enumerate(blocks):
            for peer, span in block.returns:
                _cut(slots[rank, index], span).copy_(mail.pop((index, peer, rank)))
        rows = torch.cat([*(slots[rank, index] for index in range(len(blocks))), torch.tensor([0])])
        assert (rows >= 0).all()
        targets, *lines = summing(blocks).table.long()
        assert torch.equal(targets, torch.arange(blocks[0].own_keys))
        totals.append(sum((rows[line] for line in lines), torch.zeros_like(targets)))
    assert not mail
    return totals


def _ring_gradients(plans):
    totals, mail = {rank: _readers(steps[0]) for rank, steps in plans.items()}, {}
    for index in range(1, len(next(iter(plans.values())))):
        for rank, steps in plans.items():
            step, grads = steps[index], _readers(steps[index])
            if step.grad_in:
                assert step.grad_in.span == range(step.keys)
                grads += mail.pop((index - 2, step.grad_in.peer, rank))
            if step.keys:
                assert step.grad_out.span == range(step.keys)
                mail[index, rank, step.grad_out.peer] = grads
        for rank, steps in plans.items():
            if home := steps[index].grad_home:
                _cut(totals[rank], home.span).add_(mail.pop((index, home.peer, rank)))
    assert not mail
    return list(totals.values())


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 200)), max_size=8), st.integers(0, 8))
def test_runs_are_found_wherever_positions_jump(gaps_and_lengths, most):
    bounds = list(itertools.accumulate(itertools.chain(*gaps_and_lengths)))
    runs = list(map(range, bounds[::2], bounds[1::2]))
    positions = torch.tensor(list(itertools.chain(*runs)), dtype=torch.int64)
    assert consecutive_runs(positions, most) == (runs if len(runs) <= most else None)


@given(problems())
def test_a_band_is_the_dense_mask_between_two_shards(problem):
    mask, dense, positions, kv_positions = problem
    queries, keys = positions[0], kv_positions[-1]
    seen = band(mask.intervals(queries), keys)
    assert (seen.ranges.diff() >= 0).all()
    assert (seen.ranges[:, 0] <= seen.ranges[:, 1]).all()
    assert torch.equal(_dense(seen.ranges, len(keys)), dense[:, queries][:, :, keys])
    assert torch.equal(_dense(query_ranges(seen), len(queries)).mT, dense[:, queries][:, :, keys])


@settings(max_examples=200)
@given(problems(), st.sampled_from(["ring", "gather"]))
def test_a_plan_covers_each_visible_pair_once(problem, strategy):
    _check_plans(*problem, strategy)


@settings(max_examples=100)
@given(problems() | problems_of_many_bands(), st.sampled_from(CHUNKS[1:]), st.booleans())
def test_so_do_chunks_of_keys(problem, by, forward):
    with chunked(by):
        _check_plans(*problem, "gather", direction="forward" if forward else "backward")


@settings(max_examples=120)
@given(problems_of_many_bands(), st.sampled_from(STRATEGIES))
def test_a_plan_of_many_bands_covers_each_visible_pair_once(problem, strategy):
    _check_plans(*problem, strategy)


@settings(max_examples=40)
@given(problems(sizes=(4, 6, 12)), st.sampled_from(STRATEGIES), st.data())
def test_each_member_of_a_head_split_has_a_ring_of_its_own(problem, strategy, data):
    width = data.draw(st.sampled_from([w for w in (2, 3, 4) if len(problem[2]) % w == 0]))
    _check_plans(*problem, strategy, width, data.draw(st.integers(0, width - 1)))


@settings(max_examples=30)
@given(problems(sizes=range(17, 36)), st.sampled_from(STRATEGIES), st.sampled_from([0, 128]))
def test_large_rings_agree_whether_or_not_their_reads_are_listed(problem, strategy, listed):
    with mock.patch.object(demand, "_READS_A_RANK", listed):
        _check_plans(*problem, strategy)


def _check_plans(mask, dense, positions, kv_positions, strategy, width=1, member=0, **which):
    plans = _plans(mask, positions, kv_positions, strategy, width, member, **which)
    shards = join(kv_positions, width)
    positions, kv_positions = list(join(positions, width)), list(shards)
    held = _deliver(plans, kv_positions)
    covered = torch.zeros(dense.shape, dtype=torch.int64)
    for queries, (rank, blocks) in zip(positions, plans.items(), strict=True):
        for block, by_rank in zip(blocks, held, strict=True):
            assert _is_gather(plans) or block.keys <= max(shards.counts)
            assert len(block.parts) <= mask.band_count
            assert all(0 <= part.start < part.span.stop <= block.keys for part in block.parts)
            named = torch.cat([torch.arange(0), *(shards.positions(*cut) for cut in block.cuts)])
            assert torch.equal(named.sort().values if shards.interleaved else named, by_rank[rank])
            for seen, start, estimate in block.parts:
                keys = by_rank[rank][start:][: seen.keys]
                pairs = _dense(seen.ranges, seen.keys)
                assert pairs.any()
                assert estimate == pytest.approx(int(pairs.sum()) / len(pairs))
                assert (seen.ranges.diff() >= 0).all()
                covered[:, queries[:, None], keys] += pairs
    assert torch.equal(covered, dense.long())
    for total, own in zip(_gradients(plans), kv_positions, strict=True):
        assert torch.equal(total, dense.sum((0, 1))[own])


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "balanced"])
@pytest.mark.parametrize("window", [None, 9, 70])
@pytest.mark.parametrize("boundaries", [(0, 240), (0, 7, 100, 101, 130, 240)])
def test_only_keys_that_are_read_move(layout, window, boundaries):
    positions = deal(layout, 240, 6, (boundaries,))
    mask = make_mask(240, 240, True, (window, None), (boundaries,), None)
    dense = visible(1, 240, 240, True, (window, None), boundaries)[0]
    read = torch.stack([dense[held].any(0) for held in positions])

    blocks = _deliver(_plans(mask, positions, positions, "gather"), positions)
    for rank in range(6):
        held = torch.cat([step[rank] for step in blocks])
        assert len(held) <= read[rank].sum() * 17 / 16  # A few may join two spans.

    blocks = _deliver(_plans(mask, positions, positions, "ring"), positions)
    for hop, rank in itertools.product(range(1, len(blocks)), range(6)):
        block, later = blocks[hop][rank], [(rank + ahead) % 6 for ahead in range(6 - hop)]
        assert not len(block) or read[later].any(0)[block[[0, -1]]].all()


@pytest.mark.parametrize(
    "pattern",
    [
        masks.tree(*shared_prompt(100, 7, 240)),
        masks.tree([30, 25, 25, 25, 15, 40, 20, 20, 40], [-1, 0, 0, 0, -1, 4, 5, 5, 4]),
        masks.causal() & (masks.window(9, 0) | masks.first(4)),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "balanced"])
def test_many_bands_gather_only_keys_that_are_read(pattern, layout):
    mask, dense = _bound(pattern, 240), pattern.dense(240)
    positions = deal_for(layout, mask, 6)
    blocks = _deliver(_plans(mask, positions, positions, "gather"), positions)
    for rank, queries in enumerate(positions):
        assert sum(len(step[rank]) for step in blocks) <= dense[queries].any(0).sum() * 17 / 16


@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_a_small_window_moves_only_the_window(strategy):
    positions = deal("contiguous", 8000, 8)
    mask = make_mask(8000, 8000, True, (300, None), None, None)
    plans = _plans(mask, positions, positions, strategy)
    assert [sum(x.keys for x in blocks) for blocks in plans.values()] == [1000] + [1300] * 7


def test_causal_zigzag_gathers_one_band_in_place_and_sends_gradients_home_once_a_chain():
    positions = deal("zigzag", 800, 8)
    mask = make_mask(800, 800, True, (None, None), None, None)
    for (block,) in _plans(mask, positions, positions, "gather").values():
        assert (len(block.parts), block.copying_in) == (1, None)
        assert block.key_rows <= block.keys + 100  # Own keys are packed once for all readers.
    for steps in _plans(mask, positions, positions, "ring").values():
        assert [step.grad_home is not None for step in steps] == [False] * 6 + [True, True]


@pytest.mark.parametrize(("size", "kind"), [(64, "short"), (64, "long"), (64, None), (256, None)])
def test_a_gathers_chunks_stay_small_in_a_large_ring(size, kind):
    n = 1024 * size
    documents = None if kind is None else (tuple(draw_documents(kind, n, seed=0)),)
    mask = make_mask(n, n, True, (None, None), documents, None)
    positions = deal("auto", n, size, documents)
    choice = _choose(mask, positions, positions, "gather")
    share = max(chunk.heads.fraction for chunk in choice.schedule.chunks("backward"))
    for rank in range(0, size, size // 8):
        blocks = _blocks(choice, rank, "backward")
        assert share * max(block.keys for block in blocks) <= HELD_SHARDS * 1024
        assert sum(len(block.fetches) for block in blocks) <= 8 * size


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "striped"])
def test_a_large_causal_ring_has_a_few_bands_of_its_own_queries(layout):
    n, size = 2**20, 256
    mask, positions = make_mask(n, n, True, (None, None), None, None), deal(layout, n, size)
    plan = plan_rank(_choose(mask, positions, positions, "ring"), 100).plan
    assert len(plan.blocks) == size
    bands = {part.band for step in plan.blocks for part in step.parts}
    assert len(bands) <= 4  # Own keys, earlier and later owners, and zigzag's middle run.
    assert sum(seen.ranges.nbytes for seen in bands) <= plan.nbytes < n
