"""Skipping the tests of a GPU backend that cannot run here."""

import os

import pytest
import torch

from ring_kernels.choice import unsupported_reason
from ring_kernels.contract import Features
from support.long_forms import pair_short_bands

TUNED = [(64, 64), (128, 128), (192, 128), (256, 256)]  # Hopper has tiles for each `(d, dv)`.


def require(backend, head_size=64):
    """Returns `backend`, or skips the test. Wrong kernels must not pass for absent ones."""
    features = Features(torch.bfloat16, head_size, head_size)
    if reason := unsupported_reason(backend, torch.device("cuda", 0), features):
        assert "trial" not in reason, reason
        pytest.skip(reason)
    pair_short_bands()
    return backend


def require_for(request, usual=True):
    """`require` of a fixture's parameter, for the test that made this `request`.

    cuDNN compiles for some ten seconds for each dtype, head size and head group. So it takes only
    the `usual` tests, in bf16 with two heads of 128 to a group, unless RING_TEST_CUDNN=all.
    """
    backend, given = require(request.param), request.node.callspec.params
    found = given.get("like", {}) | given
    shapes = {"dtype": torch.bfloat16, "d": 128, "dv": 128, "kv_heads": 2}
    usual &= all(found.get(key, value) == value for key, value in shapes.items())
    usual &= given.get("name") not in ("one kv head", "more keys")
    if backend == "cudnn" and not usual and os.environ.get("RING_TEST_CUDNN") != "all":
        pytest.skip("cuDNN takes this test with RING_TEST_CUDNN=all")
    return backend


def within_reach(backend, options):
    """`options`, without the softcap if `backend` has none."""
    return {key: x for key, x in options.items() if (backend, key) != ("cudnn", "softcap")}
