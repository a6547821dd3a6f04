"""The reference backend on one device, against float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from cases import CASES, make_case
from oracle import check, dense, draw, error, results
from ring_attention import attention
from ring_attention.runtime import operators


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_every_option(name, dtype):
    tensors, options = make_case(name, 61, dtype=dtype, dv=24)
    check(*tensors, backend="reference", bucket_size=16, **options)


@pytest.mark.parametrize("name", ["causal", "padding", "everything"])
def test_the_bucket_size_never_changes_the_function(name):
    tensors, options = make_case(name, 19, dtype=torch.float64)
    for size in (1, 2, 7, 18, 19, 20, 2**40):
        check(*tensors, backend="reference", bucket_size=size, **options)


class _Watch(TorchDispatchMode):
    """Records every operation, and the tensors that it makes."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.largest = set(), set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inside = {operators.forward: operators._forward, operators.backward: operators._backward}
        if operator in inside:
            with self:
                return inside[operator](*args)
        result = operator(*args, **kwargs or {})
        self.operations.add(operator)
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.dtypes.add(x.dtype)
            self.largest = max(self.largest, x.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_it_needs_neither_fp64_nor_a_private_operator(dtype):
    """Apple's MPS lacks fp64, and any device may lack a private operator."""
    tensors, options = make_case("everything", 40, dtype=dtype)
    with _Watch() as watch:
        results(attention, *tensors, backend="reference", return_lse=True, **options)
    assert torch.ops.aten.tanh.default in watch.operations
    assert torch.float64 not in watch.dtypes
    # Having run on the CPU, none is CUDA's alone. Nor may any be a private, fused one.
    names = {op.__name__.split(".")[0] for op in watch.operations}
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    assert private <= {"_to_copy", "_unsafe_view", "_local_scalar_dense"}


def _cost(n, **options):
    """Products' FLOPs, the largest tensor, and the bytes saved for the backward pass."""
    q, k, v = (x.requires_grad_() for x in draw(1, n, 1, 4))
    saved = []
    with (
        FlopCounterMode(display=False) as counter,
        _Watch() as watch,
        torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x, lambda x: x
        ),
    ):
        attention(q, k, v, backend="reference", bucket_size=32, **options).sum().backward()
    return counter.get_total_flops(), watch.largest, sum(saved)


def test_buckets_outside_the_band_are_skipped():
    def pairs(**options):  # Of buckets, each of which takes seven products.
        return _cost(128, **options)[0] // (7 * 2 * 32 * 32 * 4)

    assert pairs() == 16
    assert pairs(causal=True) == 10
    assert pairs(window=(32, 0)) == 7
    assert pairs(cu_seqlens=[0, 64, 128]) == 8


def test_memory_is_linear_in_the_length():
    (_, *short), (_, *long) = _cost(256, window=(9, 9)), _cost(512, window=(9, 9))
    assert long == [2 * x for x in short]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_inputs_not_centred_on_zero(dtype):
    def fused(*tensors):
        out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors))
        return out.transpose(1, 2)

    def gradients(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(
            function(*leaves), leaves, draw(seed=1)[0].to(dtype).to(leaves[0])
        )

    tensors = [(x / 4 + 2).to(dtype) for x in draw()]
    exact = gradients(lambda *x: dense(*x)[0], [x.double() for x in tensors])
    ours, theirs = (list(map(error, gradients(f, tensors), exact)) for f in (attention, fused))
    assert all(x <= 1.01 * y for x, y in zip(ours, theirs, strict=True))
    assert max(ours) < torch.finfo(dtype).eps / 2


def test_autocast_is_as_for_pytorchs_attention():
    q, k, v = draw()
    with torch.autocast("cpu", torch.bfloat16):
        found = results(attention, q, k.bfloat16(), v, causal=True, return_lse=True)
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert [x.dtype for x in found.values()] == [
        getattr(torch, name) for name in ("bfloat16", "float32", "float32", "bfloat16", "float32")
    ]
    plain = check(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True)
    assert all(torch.equal(found[name].float(), x.float()) for name, x in plain.items())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_inputs_are_never_written(name, dtype):
    tensors, options = make_case(name, 9, dtype=dtype)
    leaves = [x.requires_grad_() for x in (*tensors, options.get("sinks")) if x is not None]
    outputs = attention(*tensors, bucket_size=4, return_lse=True, **options)
    upstream = [torch.ones_like(x) for x in outputs]
    torch.autograd.grad(outputs, leaves, upstream)
    fresh, fresh_options = make_case(name, 9, dtype=dtype)
    given, expected = (tree_leaves(x) for x in ((tensors, options), (fresh, fresh_options)))
    assert all(
        torch.equal(x, y) for x, y in zip(given, expected, strict=True) if torch.is_tensor(x)
    )
    assert all((x == 1).all() for x in upstream)
