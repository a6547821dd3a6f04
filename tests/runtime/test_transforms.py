"""Ways of calling that bypass plain autograd: each is right or refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from oracle import dense, draw, error
from ring_attention import attention
from ring_kernels import reference


@pytest.mark.parametrize("which", range(3))
def test_forward_mode_is_refused(which):
    tensors = draw(n=8)

    def attend(x):
        return attention(*tensors[:which], x, *tensors[which + 1 :])

    x = tensors[which]
    with pytest.raises(TypeError, match="forward-mode"):
        torch.func.jvp(attend, (x,), (x,))
    with forward_ad.dual_level():
        assert error(attend(x), dense(*tensors)[0]) < 1e-5
        with pytest.raises(TypeError, match="forward-mode"):
            attend(forward_ad.make_dual(x, x))


def test_a_gradient_transform_is_refused():
    q, k, v = draw(n=8)
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda q: attention(q, k, v).sum())(q)


def test_a_transform_leaves_the_cached_plan_usable():
    tensors = draw(n=43)
    exact, _ = dense(*tensors, window=(7, 5))
    for attend in (torch.func.functionalize(attention), attention):
        assert error(attend(*tensors, window=(7, 5)), exact) < 1e-5


def test_a_backend_never_meets_a_wrapper_without_memory(monkeypatch):
    kinds, forward = [], reference.forward

    def watched(q, block, *rest):
        kinds.append(type(block.key_mask))
        forward(q, block, *rest)

    monkeypatch.setattr(reference, "forward", watched)
    attention(*draw(n=8), key_mask=AsyncCollectiveTensor(torch.ones(2, 8, dtype=torch.bool)))
    assert kinds == [torch.Tensor]


@pytest.mark.parametrize("option", [{"softcap": 3e38}, {"softcap": 1e-20}, {"scale": -1e-46}])
def test_numbers_that_fp32_kernels_would_turn_into_nan_are_refused(option):
    with pytest.raises(ValueError, match="from 1e-15 to 1e15"):
        attention(*draw(n=8), **option)


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_follow_new_documents():
    q, k, v = draw(1, 512, 4, 128, kv_heads=2, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(
        lambda q, bounds: attention(q * 2, k, v, cu_seqlens=bounds) * 2, mode="reduce-overhead"
    )
    for cut in (100, 200, 300, 400):
        bounds = torch.tensor([0, cut, 512])
        assert torch.equal(compiled(q, bounds), attention(q * 2, k, v, cu_seqlens=bounds) * 2)
