"""The kernel benchmark's cases, shrunk: our call and its float64 answer mean the same."""

from dataclasses import replace

import pytest
import torch

import bench_kernels
from oracle import error
from support.kernel_cases import CASES, contender

SHRUNK = {
    "8k-dropout": {"batch": 2},
    "32k-window": {"window": 16},
    "32k-prompt": {"prompt": 32},
    "32k-first-keys": {"window": 16},
    "32k-blocks": {"block": 8},
    "32k-short-documents": {"documents": (0, 5, 40, 64)},
    "16k-causal-d192": {"dv": 4},
}


@pytest.mark.parametrize("name", SHRUNK)
def test_a_case_is_the_mask_that_its_answer_uses(name):
    shapes = {"length": 64, "heads": 4, "kv_heads": 2, "d": 8, "dtype": torch.float64}
    case = replace(CASES[name], **shapes, **SHRUNK[name])
    *qkv, dout = inputs = case.inputs("cpu")
    leaves = [x.clone().requires_grad_() for x in qkv]
    out = contender("reference", case, "cpu")(*leaves)
    found = out, *torch.autograd.grad(out, leaves, dout)
    for x, exact in zip(found, case.exact(inputs), strict=True):
        assert error(case.last_group(x), exact) < 1e-12


@pytest.mark.parametrize(("name", "spread"), [("32k-causal", 3), ("32k-spread9", 9)])
def test_logits_have_the_spread_that_a_case_states(name, spread):
    q, k, *_ = replace(CASES[name], length=256, heads=1, kv_heads=1).inputs("cpu")
    logits = q[0, :, 0].float() @ k[0, :, 0].float().T / 128**0.5
    assert float(logits.std()) == pytest.approx(spread, rel=0.03)


def test_a_case_is_compared_with_the_one_beside_it():
    def timed(seconds):
        return {"cuda": {x: {"seconds": seconds, "tflops": 1} for x in bench_kernels.PASSES}}

    rows = {"32k-window": timed(4), "32k-first-keys": timed(5), "32k-blocks": timed(1)}
    assert list(bench_kernels._comparisons(rows)) == [
        "cuda, 32k-first-keys over 32k-window: time 1.250 / 1.250, rate 1.000 / 1.000"
    ]
