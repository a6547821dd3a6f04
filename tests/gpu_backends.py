"""Skipping the tests of a GPU backend that cannot run here."""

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
