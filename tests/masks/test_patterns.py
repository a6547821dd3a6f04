"""Masks as values, against dense masks that are written from the docs."""

import copy
import gc
import pickle
import random
import time
import weakref

import pytest
import torch

from ring_attention import masks
from ring_attention.masks import WindowMask, make_mask
from ring_attention.masks.pattern import rule_of
from ring_attention.masks.rules import bind
from support.mask_recipes import build_mask, dense_mask, draw_recipe


def _drawn(seed):
    rng = random.Random(seed)
    n = rng.randint(1, 40)
    m = rng.choice((n, n, n, rng.randint(0, 40)))
    recipe = draw_recipe(rng, n, m, batch=3, parts=rng.randint(1, 5))
    ahead = torch.arange(m) - torch.arange(n)[:, None] - (m - n)
    return build_mask(recipe), dense_mask(recipe, ahead[None])


def _bound(mask, n, m=None):
    return bind(mask._rule, make_mask(n, n if m is None else m, False, (None, None), None, None))


def _is_one_band(dense):
    """Each row is one interval or none, and some band has them all."""
    for rows in dense.tolist():
        start = end = 0
        for row in rows:
            keys = [j for j, seen in enumerate(row) if seen] or None
            bounds = (keys[0], keys[-1] + 1) if keys else (end, end)
            if bounds[0] < start or bounds[1] < end or sum(row) != bounds[1] - bounds[0]:
                return False
            start, end = bounds
    return True


@pytest.mark.parametrize("first_seed", range(0, 500, 250))
def test_a_mask_is_disjoint_bands_and_one_if_it_can_be(first_seed):
    counts = set()
    for seed in range(first_seed, first_seed + 250):
        mask, dense = _drawn(seed)
        _, n, m = dense.shape
        bound = _bound(mask, n, m)
        bands = bound.intervals(torch.arange(n)).unflatten(0, (bound.band_count, -1))
        start, end = bands[:, :, 0, :, None], bands[:, :, 1, :, None]
        assert (bands.diff() >= 0).all(), seed
        assert ((start >= 0) & (start <= end) & (end <= m)).all(), seed
        times = ((start <= torch.arange(m)) & (torch.arange(m) < end)).sum(0)
        assert (times == dense).all(), seed
        assert (mask.dense(n, m) == dense).all(), seed
        assert (bound.band_count == 1) == _is_one_band(dense), seed
        counts.add(bound.band_count)
    assert counts >= {1, 2, 3}


def test_a_table_knows_its_pairs_and_the_keys_of_any_run():
    for seed in range(150):
        mask, dense = _drawn(seed)
        _, n, m = dense.shape
        table = _bound(mask, n, m)
        table = table.table() if isinstance(table, WindowMask) else table
        dense = dense.expand(table.rows, -1, -1) if m else dense
        assert table.pairs_before(torch.arange(n + 1)).diff().tolist() == dense.sum((0, 2)).tolist()
        run = range(n // 3, min(n // 3 + 9, n))
        listed = {key for (keys,) in table.keys_seen([run]) for span in keys for key in span}
        assert listed == set(dense[:, run].any(1).any(0).nonzero()[:, 0].tolist()), seed


def test_a_run_that_sees_many_islands_gets_a_few_that_hold_them_all():
    ids = torch.arange(100) % 2 - 1
    ((keys,),) = _bound(masks.blocks(ids), 100).keys_seen([range(100)])
    assert len(keys) == 9
    assert set(range(1, 100, 2)) <= {key for span in keys for key in span} < set(range(1, 100))


PROMPT = masks.tree([5, 2, 3, 2], [-1, 0, 0, 0])
IDS = [-1, 0, 0, 0, -1, -1, 1, 1, 0, 0, -1, -1]


@pytest.mark.parametrize(
    ("mask", "count"),
    [
        (masks.causal() | masks.blocks(IDS), 1),
        (masks.causal() | masks.first(5), 1),
        (masks.window(3, -2) | masks.window(0, 1) | masks.window(1, -1), 1),
        (PROMPT | masks.causal(), 1),
        (masks.tree([1] * 12, range(-1, 11)), 1),
        (masks.tree([4, 4, 4], [-1, -1, -1]), 1),
        (masks.causal() & (masks.window(3, 0) | masks.first(2)), 2),
        (PROMPT, 2),
        (PROMPT | masks.blocks(IDS), 2),
        (masks.tree([2] * 6, [-1, 0, 1, 1, 0, 4]), 3),
    ],
)
def test_the_number_of_bands(mask, count):
    assert mask.count_bands(12) == count


def test_what_keywords_can_say_is_planned_as_those_keywords():
    mask = masks.window(7, 3) & masks.documents([0, 4, 12]) & masks.causal()
    assert _bound(mask, 12) == make_mask(12, 12, True, (7, None), ((0, 4, 12),), None)


def test_the_size_of_a_table_ignores_the_length():
    n = 2**30
    mask = masks.tree([n // 2] + [n // 16] * 8, [-1] + [0] * 8)
    table = _bound(mask & (masks.window(4096, 0) | masks.first(4)), n)
    assert len(table.edges) < 100
    assert table.intervals(torch.tensor([n - 1])).flatten().tolist() == [0, 4, n - 4097, n]


def test_position_ids_count_along_each_path():
    mask = masks.tree([2, 1, 2, 0, 1, 1, 2], [-1, 0, 1, 1, 3, 0, -1])
    assert (mask & masks.window(1, 0)).position_ids.tolist() == [0, 1, 2, 3, 4, 3, 2, 0, 1]
    rows = masks.tree([[2, 1, 1], [1, 3]], [[-1, 0, 0], [-1, -1]])
    assert rows.position_ids.tolist() == [[0, 1, 2, 2], [0, 0, 1, 2]]
    assert torch.equal(rows.position_ids, rows.dense().sum(-1) - 1)
    assert not hasattr(masks.causal(), "position_ids")


def test_a_picture_shows_single_pairs_or_tiles():
    assert masks.tree([1, 1, 1], [-1, 0, 0]).picture() == "# . .\n# # .\n# . #"
    lines = (masks.causal() & (masks.window(2**16, 0) | masks.first(4))).picture(2**20).split("\n")
    assert len(lines) == 32
    assert lines[5].startswith("+ . . + # + .")
    assert masks.blocks([[0, 0], [0, -1]]).picture(row=1) == "# .\n. ."


def test_masks_are_values():
    ids = torch.tensor(IDS)
    mask = masks.causal() & (masks.blocks(ids) | PROMPT | masks.intervals([0] * 12, range(12)))
    dense = mask.dense()
    same = masks.intervals([0] * 12, range(12)) | (PROMPT | masks.blocks(ids.int()[None]))
    ids.zero_()
    for other in (same & masks.causal(), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert (other, hash(other)) == (mask, hash(mask))
        assert torch.equal(other.dense(), dense)
    assert len({_drawn(seed)[0] for seed in (1, 1, 2)}) == 2
    assert masks.blocks(IDS) != masks.blocks(ids)
    assert masks.first(1) | masks.causal() != masks.first(1) & masks.causal()
    assert repr(masks.causal() & (masks.first(4) | masks.window(9, 0))) == (
        "causal() & (first(4) | window(9, 0))"
    )


def test_a_rule_lives_as_long_as_any_alias_of_its_handle():
    alias = masks.first(12345)._handle.detach()
    gc.collect()
    rule = weakref.ref(rule_of(alias))
    assert rule().count == 12345
    del alias
    assert rule() is None


def test_the_rows_of_a_tree_may_share_their_lengths():
    mask = masks.tree([2, 1, 2], [[-1, 0, 0], [-1, 0, 1]])
    assert mask.position_ids.tolist() == [[0, 1, 2, 2, 3], [0, 1, 2, 3, 4]]


def _comb(teeth):
    mask = masks.window(0, 0)
    for offset in range(2, 2 * teeth, 2):
        mask |= masks.window(offset, -offset)
    return mask


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: masks.window(1.5, 0), TypeError, "left is 1.5"),
        (lambda: masks.first(-1), ValueError, "count is -1"),
        (lambda: masks.first(2.0), TypeError, "count is 2.0"),
        (lambda: masks.documents([[0, 3], [0, 4]]), ValueError, "ends at 4"),
        (lambda: masks.blocks([0.5]), TypeError, "ids has dtype"),
        (lambda: masks.blocks([True]), TypeError, "-1 is the id of no block"),
        (lambda: masks.blocks([[0], [0, 1]]), TypeError, "rows of one length"),
        (lambda: masks.blocks(torch.zeros(1, 2, 2).long()), ValueError, r"shape \(1, 2, 2\)"),
        (lambda: masks.tree([1, 1], [-1]), ValueError, "2 lengths and 1 parents"),
        (lambda: masks.tree([1, -1], [-1, 0]), ValueError, "length -1"),
        (lambda: masks.tree([1] * 4, [-1, 0, 0, 1]), ValueError, "3 has parent 1.*depth-first"),
        (lambda: masks.tree([1], [0]), ValueError, "0 has parent 0"),
        (lambda: masks.tree([[1], [2]], [-1]), ValueError, r"add up to \[1, 2\]"),
        (lambda: masks.tree([2**40], [-1]), ValueError, "sum of lengths"),
        (lambda: masks.intervals([0, 2, 1], [3] * 3), ValueError, "falls from 2 to 1 at query 2"),
        (lambda: masks.intervals([0, 0], [2, 1]), ValueError, "end falls"),
        (lambda: masks.intervals([0, 0], [2]), ValueError, "shapes"),
        (lambda: PROMPT & masks.blocks([0]), ValueError, "different batch rows x tokens"),
        (lambda: PROMPT.dense(11), ValueError, "covers 12 tokens.*11 queries"),
        (lambda: PROMPT.picture(row=1), ValueError, "row is 1"),
        (lambda: masks.causal().dense(), TypeError, "any length"),
        (lambda: masks.causal().dense(2**20), ValueError, "Use picture"),
        (lambda: masks.causal() and PROMPT, TypeError, "with & and |"),
        (lambda: masks.causal() & 1, TypeError, "unsupported operand"),
    ],
)  # fmt: skip
def test_bad_input_is_refused_with_its_cause(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


def test_too_many_bands_are_refused_quickly():
    assert _comb(masks.MAX_BANDS).count_bands(99) == masks.MAX_BANDS
    began = time.process_time()
    with pytest.raises(ValueError, match="takes 17 bands, and the limit is 16"):
        _comb(100).count_bands(2**20)
    with pytest.raises(ValueError, match="takes 5001 bands"):
        masks.tree([1] * 10_001, [-1, *(index // 2 * 2 for index in range(10_000))])
    assert time.process_time() - began < 3


def test_masks_of_no_tokens():
    for mask in (
        masks.blocks([]),
        masks.tree([], []),
        masks.intervals([], []),
        masks.documents([0, 0]),
    ):
        assert (mask | masks.first(1)).dense().shape == (0, 0)


def test_intervals_that_bend_at_every_query_take_no_intersection(monkeypatch):
    token = torch.arange(40)
    monkeypatch.setattr("ring_attention.masks.rules.intersect", None)  # That was most of the cost.
    mask = masks.intervals(token // 2, token + 3) & masks.causal()
    assert torch.equal(mask.dense(), (token >= token[:, None] // 2) & (token <= token[:, None]))


def test_operators_that_nest_too_deep_are_refused():
    mask = masks.causal()
    for count in range(50):
        mask = (mask | masks.first(count)) & masks.window(count + 9, None)
    assert pickle.loads(pickle.dumps(mask)).dense(4).all()
    with pytest.raises(ValueError, match="more than 100 deep"):
        mask | masks.first(99)
