"""What is particular to Hopper's sparse kernels: their shapes, their lists and their top-k."""

import math

import pytest
import torch

from ring_kernels import sparse_choice, sparse_reference
from ring_kernels.band import Band
from ring_kernels.cuda import indexer, latents
from ring_kernels.cuda.sparse_launch import cannot_run
from ring_kernels.sparse_contract import Candidates, Scoring, SparseFeatures
from sparse_checks import Attending, selecting

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
BF16 = torch.bfloat16


def _latent(d, group, **options):
    return SparseFeatures(BF16, d, 512, group, latent=True, **options)


ATTENDING = {
    "many items for each block": Attending(_latent(576, 64), 1, 500, 400, 200),
    "many tiles": Attending(_latent(512, 128), 1, 9, 3000, 2100),
    "one key": Attending(_latent(576, 32), 1, 400, 50, 1),
    "masked blocks": Attending(_latent(512, 64, block=16, key_mask=True), 1, 150, 100, 21),
    "two latents of ragged groups": Attending(_latent(576, 80), 2, 40, 300, 129, per_head=True),
    "two latents, one selection": Attending(_latent(512, 40), 2, 40, 300, 64),
}
SELECTING = {
    "many items": selecting(BF16, 128, 64, Scoring(40), 1500, 3000, weighted=True, key_mask=True),
    "32 heads": selecting(BF16, 128, 32, Scoring(2048), 50, 20_000, weighted=True),
    "odd sizes": selecting(torch.float16, 72, 11, Scoring(1, relu=False), 77, 2500),
}


@pytest.fixture(autouse=True)
def _hopper():
    if reason := cannot_run(GPU, BF16):
        pytest.skip(reason)


def test_auto_takes_these_kernels_unless_it_must_be_deterministic():
    features = _latent(576, 128)
    assert sparse_choice.choose_sparse("auto", GPU, features) is latents
    assert sparse_choice.choose_selector("auto", GPU, SELECTING["32 heads"].features) is indexer
    ordered = sparse_choice.choose_sparse("auto", GPU, features._replace(deterministic=True))
    assert ordered not in (latents, sparse_reference)


@pytest.mark.parametrize("name", ATTENDING)
def test_attention_matches_float64(name):
    ATTENDING[name].check(latents, GPU)


def test_keys_that_a_query_does_not_select_never_reach_it():
    case = ATTENDING["many items for each block"]
    q, keys, *rest = case.inputs(GPU)
    keys.indices[keys.indices == 0] = -1  # The gaps in a list point at row 0.
    clean = case.results(latents, q, keys, *rest)
    keys.k[:, 0] = math.nan
    found = case.results(latents, q, keys, *rest)
    assert torch.equal(found["out"], clean["out"])
    assert found["dq"].isfinite().all()
    assert found["dk"].isfinite().all()
    assert not found["dk"][:, 0].any()


def test_logits_that_keep_rising_move_the_row_max():
    case = ATTENDING["many tiles"]
    q, keys, sinks, *rest = case.inputs(GPU)
    q[..., 0], keys.k[..., 0] = 64, torch.linspace(-60, 60, keys.k.shape[1], device=GPU)[:, None]
    found = case.results(latents, q, keys, sinks, *rest)["out"]
    wide = keys._replace(k=keys.k.double(), v=keys.v.double())
    exact = case.results(sparse_reference, q.double(), wide, *(x.double() for x in (sinks, *rest)))
    assert (found - exact["out"]).norm() < 6e-3 * exact["out"].norm()


@pytest.mark.parametrize("name", SELECTING)
def test_selection_is_exact_wherever_a_query_stands(name):
    SELECTING[name].check(indexer, GPU)
    SELECTING[name].check_any_place(indexer, GPU)


def test_scores_that_are_not_finite_select_visible_keys():
    selecting(BF16, 128, 32, Scoring(30), 40, 2500, key_mask=True).check_not_finite(indexer, GPU)


def _all_of(k, queries):
    ranges = torch.tensor([0, k.shape[1]], dtype=torch.int32)[None, :, None].repeat(1, 1, queries)
    return Candidates(k, None, Band(ranges, k.shape[1]))


def test_a_score_has_the_same_bits_wherever_its_key_stands():
    q, k = (torch.randn(1, *x, 128, device=GPU, dtype=BF16) for x in ((9, 64), (500, 1)))
    weights, order = torch.randn(1, 9, 64, device=GPU), torch.randperm(500, device=GPU)
    scores = indexer.select(q, weights, _all_of(k, 9), Scoring(500)).scores
    moved = indexer.select(q, weights, _all_of(k[:, order], 9), Scoring(500)).scores
    assert torch.equal(moved, scores[..., order])


@pytest.mark.parametrize("top_k", [1, 100, 2048])
def test_scores_that_rise_fall_or_tie(top_k):
    """Each query has scores of another kind, so their lists fill at different times."""
    key = torch.arange(30_000, device=GPU)
    k = torch.zeros(1, len(key), 1, 128, device=GPU, dtype=BF16)
    k[0, :, 0, 0], k[0, :, 0, 1], k[0, :, 0, 2] = key // 128, key % 128, key % 2
    k[0, :, 0, 3] = 1
    kinds = {  # A query's first columns, and its weight.
        "rising": ([128, 1, 0, 0], 1.0),
        "falling": ([128, 1, 0, 0], -1.0),
        "rising in steps": ([1, 0, 0, 0], 1.0),
        "a saw": ([0, 1, 0, 0], 1.0),
        "all equal": ([0, 0, 0, 1], 3.0),
        "all zero": ([0, 0, 0, 0], -1.0),
    }
    q = torch.zeros(1, len(kinds) + 1, 64, 128, device=GPU, dtype=BF16)
    weights = torch.zeros(q.shape[:3], device=GPU)
    for query, (columns, weight) in enumerate(kinds.values()):
        q[0, query, 5, :4], weights[0, query, 5] = torch.tensor(columns), weight
    # The last query's products underflow to -0.0 at odd keys, and are 0.0 at even ones.
    q[0, -1, :, 2], weights[0, -1] = 2.0**-100, -(2.0**-100)

    keys = _all_of(k, q.shape[1])
    found = indexer.select(q, weights, keys, Scoring(top_k)).indices
    assert torch.equal(found, sparse_reference.select(q, weights, keys, Scoring(top_k)).indices)
    assert torch.equal(found[0, -1, 0], key[:top_k].int())


def test_selecting_takes_about_the_memory_of_its_result():
    q, k = (torch.randn(1, *x, 128, device=GPU, dtype=BF16) for x in ((4096, 64), (2**16, 1)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    chosen = indexer.select(q, None, _all_of(k, 4096), Scoring(2048))
    assert torch.cuda.max_memory_allocated() - before < 1.7 * sum(x.nbytes for x in chosen)


def test_a_graph_replays_all_three_kernels():
    attending, choosing = ATTENDING["many items for each block"], SELECTING["many items"]
    inputs, index_inputs = attending.inputs(GPU), choosing.inputs(GPU)

    def run():
        chosen = indexer.select(*index_inputs, choosing.features.scoring)
        return attending.results(latents, *inputs) | {"indices": chosen.indices}

    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    for _ in range(2):
        for x in found.values():
            x.zero_()
        graph.replay()
        assert all(torch.equal(found[name], expected[name]) for name in ("out", "lse", "indices"))
        for name in ("dq", "dk"):
            assert (found[name] - expected[name]).norm() < 2e-3 * expected[name].norm()
