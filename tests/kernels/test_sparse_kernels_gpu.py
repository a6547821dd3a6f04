"""Every GPU backend's sparse kernels, in the shapes of the models and in odd ones."""

import pytest
import torch

from oracle import error
from ring_kernels import sparse_choice
from ring_kernels.sparse_contract import Scoring, SelectFeatures, SparseFeatures
from sparse_checks import Attending, selecting

pytestmark = pytest.mark.gpu

# Triton must take every case. Another backend skips those that it declines.
BACKENDS = ["cuda", "triton"]
GPU = torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

QWEN = SparseFeatures(BF16, 256, 256, group=12, block=4)
MINIMAX = SparseFeatures(BF16, 128, 128, group=16, block=128)
DEEPSEEK = SparseFeatures(BF16, 576, 512, group=128, latent=True)
ATTENDING = {
    "fine blocks": Attending(QWEN, 2, 300, 4000, 70),
    "fine blocks of few keys": Attending(QWEN, 2, 500, 150, 70),
    "few keys, deterministic": Attending(QWEN._replace(deterministic=True), 2, 500, 150, 70),
    "few keys, narrow heads": Attending(
        SparseFeatures(FP16, 72, 40, 5, 3, softcap=True, key_mask=True), 2, 200, 150, 70, True
    ),
    "large blocks": Attending(MINIMAX, 4, 700, 100, 4, per_head=True),
    "large blocks, deterministic": Attending(
        MINIMAX._replace(deterministic=True, key_mask=True), 2, 300, 100, 4
    ),
    "latent of 576": Attending(DEEPSEEK, 1, 100, 3000, 300),
    "latent of 512, deterministic": Attending(
        SparseFeatures(BF16, 512, 512, 64, 16, True, deterministic=True), 1, 100, 200, 21
    ),
    "latent of 160": Attending(SparseFeatures(FP16, 160, 128, 32, latent=True), 1, 99, 3000, 300),
    "one tile of keys": Attending(SparseFeatures(BF16, 160, 128, 16, 3, True), 2, 6, 6, 5),
    "odd sizes": Attending(
        SparseFeatures(FP32, 20, 9, 3, 5, softcap=True, key_mask=True), 2, 77, 900, 13, True
    ),
}
SELECTING = {
    "64 heads": selecting(BF16, 128, 64, Scoring(2048), 70, 40_000, weighted=True),
    "4 heads of 256": selecting(BF16, 256, 4, Scoring(512), 300, 70_000, key_mask=True),
    "large blocks": selecting(BF16, 128, 4, Scoring(16, False, 128, True), 1500, 20_000),
    "odd sizes": selecting(FP32, 20, 6, Scoring(5, block=3), 77, 900, 2, weighted=True),
}


def _kernels(backend, features):
    reason = sparse_choice.unsupported_reason(backend, GPU, features)
    if reason and backend != "triton" and "trial" not in reason:
        pytest.skip(reason)
    selects = isinstance(features, SelectFeatures)
    choose = sparse_choice.choose_selector if selects else sparse_choice.choose_sparse
    return choose(backend, GPU, features)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.mark.parametrize("name", ATTENDING)
def test_attention_matches_float64_and_never_waits(backend, name):
    case = ATTENDING[name]
    kernels = _kernels(backend, case.features)
    case.check(kernels, GPU)
    inputs = case.inputs(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.results(kernels, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["fine blocks", "fine blocks of few keys"])
def test_huge_logits_attend_to_the_best_key(backend, name):
    case = ATTENDING[name]
    q, keys, *rest = case.inputs(GPU)
    found = case.results(_kernels(backend, case.features), q * 2.0**40, keys, *rest)
    exact = case.exact(q * 2.0**40, keys, *rest)
    assert all(found[name].isfinite().all() for name in found if name != "lse")
    # Rounding may swap the best two keys of a few rows.
    assert error(found["out"], exact["out"]) < 0.05
    assert error(found["dv"], exact["dv"]) < 0.05


@pytest.mark.parametrize("name", SELECTING)
def test_selection_is_exact_wherever_a_query_stands(backend, name):
    case = SELECTING[name]
    kernels = _kernels(backend, case.features)
    case.check(kernels, GPU)
    case.check_any_place(kernels, GPU)


@pytest.mark.parametrize("name", ["large blocks", "odd sizes"])
def test_scores_that_are_not_finite_select_visible_keys(backend, name):
    case = SELECTING[name]
    case.check_not_finite(_kernels(backend, case.features), GPU)
