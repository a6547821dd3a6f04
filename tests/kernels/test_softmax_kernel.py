"""The head's softmax kernel: its results in the interpreter and on a GPU, and its builds."""

import itertools
import math
import sys
from unittest import mock

import pytest
import torch

import triton_interpreter
from oracle import error
from ring_attention.nn import softmax as specification
from ring_attention.nn import token_log_probs
from ring_attention.nn.softmax import Softmax

pytest.importorskip("triton")

from ring_kernels.triton import softmax_kernel
from support.triton_builds import GPUS, compiling_for

interpreted = triton_interpreter.interpreted
FORMS = [Softmax(*x) for x in itertools.product((1.0, 0.7), (None, 5.0), (False, True))]


def _rows(vocabulary, dtype, device):
    """Ordinary rows, and then: a likely label, a tie, words that cannot be, and a large offset."""
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(7, vocabulary, generator=random)
    labels = torch.tensor([0, vocabulary - 1, vocabulary // 2, 1, 2, vocabulary - 1, 3])
    logits[3, 1] = 24
    logits[4, [1, 2]] = 14
    logits[5, : vocabulary - 3] = -math.inf
    logits[6] += 1000
    return logits.to(device, dtype), labels.to(device), torch.randn(7, 5, generator=random)


def _as_exact_as_pytorch(dtype, vocabulary, device="cpu"):
    logits, labels, upstream = _rows(vocabulary, dtype, device)
    for softmax in FORMS:
        factors = upstream[:, : softmax.columns].to(device)
        ours, usual, true = logits.clone(), logits.clone(), logits.double()
        found = specification._score_in_kernel(ours, labels, softmax, factors)
        expected = specification._score_piece(usual, labels, softmax, factors)
        exact = specification._score_piece(true, labels, softmax, factors.double())
        assert torch.equal(found.isfinite(), exact.isfinite()), softmax
        for x, y, z in zip(
            *(x.nan_to_num(neginf=0).T for x in (found, expected, exact)), strict=True
        ):
            assert error(x, z) < 1.5 * error(y, z) + 1e-6, softmax
        for x, y, z in zip(ours[:6], usual[:6], true[:6], strict=True):  # Each row by itself.
            assert error(x, z) < 1.5 * error(y, z) + 1e-5, softmax
        assert error(ours, true) < 1.5 * error(usual, true) + 1e-6, softmax
        untouched = logits.clone()
        assert torch.equal(specification._score_in_kernel(untouched, labels, softmax, None), found)
        assert torch.equal(untouched, logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("vocabulary", [33, 2 * softmax_kernel.BLOCK + 5])
def test_it_is_as_exact_as_pytorch(interpreted, dtype, vocabulary):
    interpreted(_as_exact_as_pytorch, dtype, vocabulary)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [33, 50257, 151936])
def test_it_is_as_exact_as_pytorch_on_a_gpu(dtype, vocabulary):
    _as_exact_as_pytorch(dtype, vocabulary, "cuda")
    for form in itertools.product((False, True), repeat=3):
        device = torch.device("cuda")
        assert specification._passes_trial(device, dtype, vocabulary, specification._Form(*form))


def _not_a_number():
    logits, labels = torch.ones(4, 9), torch.tensor([0, 0, 0, 0])
    logits[0, 5], logits[1, 5], logits[2], logits[3, 0] = math.nan, math.inf, -math.inf, -math.inf
    arguments = labels, Softmax(1.0, None, False), torch.ones(4, 1)
    ours, usual = logits.clone(), logits.clone()
    found = specification._score_in_kernel(ours, *arguments)
    expected = specification._score_piece(usual, *arguments)
    torch.testing.assert_close((found, ours), (expected, usual), equal_nan=True)


def test_logits_that_are_not_finite_give_what_pytorch_gives(interpreted):
    interpreted(_not_a_number)


def _passes(function=token_log_probs, device="cpu", tokens=11, **options):
    random = torch.Generator().manual_seed(0)
    leaves = [torch.randn(size, generator=random) for size in ((tokens, 8), (40, 8), (40,))]
    hidden, weight, bias = leaves = [x.to(device).requires_grad_() for x in leaves]
    labels = torch.randint(40, (2 * tokens,), generator=random).to(device)[::2]
    found = function(hidden, weight, labels, bias=bias, chunk_size=4, **options)
    found = found.log_probs - 2 * found.entropy if options.get("statistics") else found
    return found.detach(), *torch.autograd.grad(found.sum(), leaves)


def _taking_the_kernel(takes=True):
    specification._passes_trial.cache_clear()
    return mock.patch.object(specification, "_suits_kernel", return_value=takes)


def _through_token_log_probs(device="cpu"):
    compiled = torch.compile(token_log_probs, backend="aot_eager")
    for function, options in [
        (token_log_probs, {}),
        (token_log_probs, {"reduction": "sum", "softcap": 3.0}),
        (token_log_probs, {"statistics": True, "temperature": 0.6, "scale": -2.0}),
        (compiled, {"reduction": "sum"}),
    ]:
        with _taking_the_kernel(False):
            expected = _passes(device=device, **options)
        spy = mock.patch.object(softmax_kernel, "score_rows", wraps=softmax_kernel.score_rows)
        with _taking_the_kernel(), spy as launches:
            assert max(map(error, _passes(function, device, **options), expected)) < 1e-6
        # Each pass has a trial and three chunks.
        assert launches.call_count == (4 if "reduction" in options else 8)


def test_token_log_probs_gives_the_same_with_it_and_under_torch_compile(interpreted):
    interpreted(_through_token_log_probs)


@pytest.mark.gpu
def test_token_log_probs_takes_it_on_a_gpu():
    assert specification._suits_kernel(torch.ones(2, 3, device="cuda"))
    _through_token_log_probs("cuda")


def _wrong(logits, labels, scale, softcap, upstream, found):
    found.copy_(
        specification._score_piece(logits, labels, Softmax(scale, softcap, False), upstream)
    )
    logits.mul_(1.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (mock.patch.dict(sys.modules, {softmax_kernel.__name__: None}), "ModuleNotFoundError"),
        (mock.patch.object(softmax_kernel, "score_rows", side_effect=RuntimeError("no cc")), "cc"),
        (mock.patch.object(softmax_kernel, "score_rows", _wrong), "not close"),
    ],
)
def test_pytorch_runs_in_place_of_a_kernel_that_fails_its_trial(fault, message):
    expected, state = _passes(reduction="sum"), torch.get_rng_state()
    with _taking_the_kernel(), fault, pytest.warns(RuntimeWarning, match=message) as caught:
        found = _passes(reduction="sum")
    assert len(caught) == 1
    assert all(map(torch.equal, found, expected))
    assert torch.equal(torch.get_rng_state(), state)


def test_fake_tensors_do_not_reach_it():
    with torch._subclasses.FakeTensorMode():
        assert not specification._suits_kernel(torch.empty(2, 3, device="cuda"))


def _launch(softmax, tokens=4, start=0):
    logits, labels = torch.empty(tokens, 151936, dtype=torch.bfloat16), torch.zeros(99).long()
    upstream = torch.empty(99, softmax.columns)[start : start + tokens]
    specification._score_in_kernel(logits, labels[start : start + tokens], softmax, upstream)


@pytest.mark.parametrize("gpu", GPUS)
def test_it_builds_for_each_gpu(gpu):
    with compiling_for(gpu) as launches:
        _launch(Softmax(1.0, None, False))
        _launch(Softmax(0.5, 30.0, True))
    assert [launch.programs for launch in launches] == [4, 4]
    for ptx in filter(None, (launch.binary.asm.get("ptx") for launch in launches)):
        assert "ld.global.v4.b32" in ptx
        assert "st.global.v4.b32" in ptx


def test_a_new_batch_or_temperature_compiles_nothing():
    with compiling_for("sm_90") as launches:
        for tokens, start, scale in ((4, 0, 1), (1, 3, 0.7), (16, 1, 2.0)):
            _launch(Softmax(scale, None, False), tokens, start)
    assert len({launch.binary.hash for launch in launches}) == 1
