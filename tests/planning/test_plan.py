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
from ring_attention.planning.cost import make_load
from ring_attention.planning.layouts import LAYOUTS, deal, deal_for, join
from ring_attention.planning.planner import plan_rank
from ring_attention.planning.schedule import GATHER_SHARDS, STRATEGIES
from ring_attention.planning.steps import Step
from ring_attention.planning.workloads import draw_documents, shared_prompt
from ring_kernels.band import query_ranges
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


def _plan(mask, positions, kv_positions, rank, strategy, head_split=1):
    load = make_load(1, 32, 8, 128, 128, 2)
    options = {"rank": rank, "head_split": head_split, "strategy": strategy, "load": load}
    return plan_rank(mask, positions, kv_positions, **options)


def _plans(mask, positions, kv_positions, strategy, head_split=1, member=0):
    """The steps of each group's `member`, with peers renumbered as groups."""

    def renumbered(messages):
        assert all(message.peer % head_split == member for message in messages)
        return [message._replace(peer=message.peer // head_split) for message in messages]

    def in_groups(step):
        names = "kv_out", "kv_in", "grad_out", "grad_home"
        step = step._replace(**{name: renumbered(getattr(step, name)) for name in names})
        return step._replace(grad_in=renumbered([step.grad_in])[0]) if step.grad_in else step

    ranks = range(member, len(positions), head_split)
    plans = [_plan(mask, positions, kv_positions, rank, strategy, head_split) for rank in ranks]
    assert len({plan.strategy for plan in plans}) == 1
    return [list(map(in_groups, plan.steps)) for plan in plans]


def _cut(block, message):
    assert all(0 <= span.start < span.stop <= len(block) for span in message.spans)
    assert all(a.stop != b.start for a, b in itertools.pairwise(message.spans))
    return torch.cat([block[span.start : span.stop] for span in message.spans])


def _tile(messages, keys):
    spans = [span for message in messages for span in message.spans]
    return len(spans) == len(messages) and [*itertools.chain(*spans)] == [*range(keys)]


def _deliver(plans, kv_positions):
    """Carry out the transfers on the keys' positions: for each step, every rank's block."""
    blocks = [kv_positions]
    for steps in list(zip(*plans, strict=True))[1:]:
        mail = {}
        for rank, step in enumerate(steps):
            for message in step.kv_out:
                mail[rank, message.peer] = _cut(blocks[-1 if step.relayed else 0][rank], message)
        blocks.append([])
        for rank, step in enumerate(steps):
            assert _tile(step.kv_in, step.keys)
            arrived = [mail.pop((message.peer, rank)) for message in step.kv_in]
            blocks[-1].append(torch.cat([torch.arange(0), *arrived]))
        assert not mail
    return blocks


def _check_exchanges(plans):
    """In each backward exchange, a peer has at most one message each way, of an agreed length."""
    count, idle = len(plans[0]), Step(0)
    for index in range(count + 1):
        sends, receives = [], []
        for rank, steps in enumerate(plans):
            coming = steps[index + 1] if index + 1 < count else idle
            done = steps[index - 1] if index > 1 else idle
            running = [coming.grad_in] if coming.grad_in else []
            sends += [(rank, m.peer, m.keys) for m in (*coming.kv_out, *done.grad_out)]
            receives += [(m.peer, rank, m.keys) for m in (*coming.kv_in, *running, *done.grad_home)]
        assert sorted(sends) == sorted(receives)
        assert len({(sender, peer) for sender, peer, _ in sends if sender != peer}) == len(sends)


def _gradients(plans):
    """Carry out the backward pass, with each key's number of readers in place of its gradient."""
    totals = [torch.zeros(steps[0].keys, dtype=torch.int64) for steps in plans]
    mail = {}
    for index, steps in enumerate(zip(*plans, strict=True)):
        for rank, step in enumerate(steps):
            grads = totals[rank] if index == 0 else torch.zeros(step.keys, dtype=torch.int64)
            if step.grad_in:
                assert step.grad_in.spans == (range(step.keys),)
                grads = mail.pop((index - 2, step.grad_in.peer, rank))
            for seen, start, _ in step.parts:
                grads[start : start + seen.keys] += _dense(seen.ranges, seen.keys).sum((0, 1))
            assert _tile(step.grad_out, step.keys if index else 0)
            mail |= {(index, rank, m.peer): _cut(grads, m) for m in step.grad_out}
        for rank, step in enumerate(steps):
            for message in step.grad_home:
                keys = _cut(torch.arange(len(totals[rank])), message)
                totals[rank][keys] += mail.pop((index, message.peer, rank))
    assert not mail
    return totals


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


def _check_plans(mask, dense, positions, kv_positions, strategy, head_split=1, member=0):
    plans = _plans(mask, positions, kv_positions, strategy, head_split, member)
    positions, kv_positions = (list(join(x, head_split)) for x in (positions, kv_positions))
    _check_exchanges(plans)
    blocks = _deliver(plans, kv_positions)
    covered = torch.zeros(dense.shape, dtype=torch.int64)
    shard = max(map(len, kv_positions))
    for rank, steps in enumerate(plans):
        if mask.band_count == 1:
            assert [part.span for part in steps[0].parts] in ([], [range(steps[0].keys)])
            pairs = (pair for step in steps for pair in itertools.pairwise(step.parts))
            assert all(a.span.stop <= b.start for a, b in pairs)
        for index, step in enumerate(steps):
            assert step.keys <= shard * (1 if strategy == "ring" else GATHER_SHARDS)
            assert sum(message.keys for message in step.kv_out) <= shard * GATHER_SHARDS
            assert all(0 <= part.start < part.span.stop <= step.keys for part in step.parts)
            for seen, start, estimate in step.parts:
                keys = blocks[index][rank][start:][: seen.keys]
                pairs = _dense(seen.ranges, seen.keys)
                assert pairs.any()
                assert estimate == pytest.approx(int(pairs.sum()) / len(pairs))
                assert (seen.ranges.diff() >= 0).all()
                covered[:, positions[rank][:, None], keys] += pairs
    assert torch.equal(covered, dense.long())
    for total, held in zip(_gradients(plans), kv_positions, strict=True):
        assert torch.equal(total, dense.sum((0, 1))[held])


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
    assert [[step.keys for step in steps[1:]] for steps in plans] == [[0]] + [[300]] * 7


def test_causal_zigzag_gathers_one_band_and_sends_gradients_home_once_a_chain():
    positions = deal("zigzag", 800, 8)
    mask = make_mask(800, 800, True, (None, None), None, None)
    for steps in _plans(mask, positions, positions, "gather"):
        assert [len(step.parts) for step in steps] == [1, 1]
        assert all(len(message.spans) == 1 for message in steps[1].kv_out)
    for steps in _plans(mask, positions, positions, "ring"):
        assert [len(step.grad_home) for step in steps] == [0] * 6 + [1, 1]


def test_sparse_reads_are_gathered_in_few_steps_of_bounded_size():
    n, size = 8192 * 64, 64
    documents = (tuple(draw_documents("short", n, seed=0)),)
    mask, positions = (
        make_mask(n, n, True, (None, None), documents, None),
        deal("auto", n, size, documents),
    )
    plans = _plans(mask, positions, positions, "gather")
    _check_exchanges(plans)
    assert 2 < len(plans[0]) < 1 + 63 / GATHER_SHARDS
    for step in itertools.chain(*plans):
        assert max(step.keys, sum(m.keys for m in step.kv_out)) <= 8192 * GATHER_SHARDS


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "striped"])
def test_a_large_causal_ring_has_a_few_bands_of_its_own_queries(layout):
    n, size = 2**20, 256
    mask, positions = make_mask(n, n, True, (None, None), None, None), deal(layout, n, size)
    plan = _plan(mask, positions, positions, 100, "ring")
    assert len(plan.steps) == size
    bands = {part.band for step in plan.steps for part in step.parts}
    assert len(bands) <= 4  # Own keys, earlier and later owners, and zigzag's middle run.
    assert sum(seen.ranges.nbytes for seen in bands) <= plan.nbytes < n
