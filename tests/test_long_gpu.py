"""Sequences so long that offsets in bytes pass 32 bits."""

import pytest
import torch

from ring_attention import attention


@pytest.mark.gpu
def test_the_end_of_half_a_million_tokens_matches_that_end_alone():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    torch.manual_seed(0)
    like = {"device": "cuda", "dtype": torch.bfloat16}
    whole = [torch.randn(1, 2**19 + 1024, heads, 128, **like) for heads in (16, 8, 8, 16)]

    def last_rows(q, k, v, upstream):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attention(*leaves, causal=True, window=(255, 0))
        return [x[:, -512:].float() for x in (out, *torch.autograd.grad(out, leaves, upstream))]

    expected = last_rows(*(x[:, -1024:].clone() for x in whole))
    for x, reference in zip(last_rows(*whole), expected, strict=True):
        assert (x - reference).norm() < 1e-2 * reference.norm()
