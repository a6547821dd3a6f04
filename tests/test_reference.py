"""The reference backend on one device, against float64."""

import pytest
import torch

from cases import CASES, make_case
from oracle import check


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_every_option(name, dtype):
    tensors, options = make_case(name, 61, dtype=dtype, dv=24)
    check(*tensors, backend="reference", bucket_size=16, **options)
