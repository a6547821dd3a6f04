"""`nn.token_log_probs` against whole logits in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from oracle import error
from ring_attention.nn import token_log_probs
from token_scores import whole_scores

OPTIONS = [{}, {"scale": 0.7}, {"softcap": 2.0}, {"scale": 1.5, "softcap": 3.0, "temperature": 0.6}]


def _inputs(dtype=torch.float64, device="cpu", shape=(2, 19), width=16, vocabulary=33):
    generator = torch.Generator().manual_seed(0)
    sizes = (*shape, width), (vocabulary, width), (vocabulary,)
    head = [torch.randn(size, generator=generator) * 2 / width**0.25 for size in sizes]
    labels = torch.randint(vocabulary, shape, generator=generator)
    labels[torch.rand(shape, generator=generator) < 0.3] = -100
    return [x.to(device, dtype) for x in head], labels.to(device)


def _logits(hidden, weight, bias, scale=1.0, softcap=None, temperature=1.0, **_):
    logits = F.linear(hidden, weight, bias).to(torch.promote_types(weight.dtype, torch.float32))
    logits = scale * logits if softcap is None else softcap * (scale * logits / softcap).tanh()
    return logits / temperature


def _whole(hidden, weight, labels, bias, reduction="none", **options):
    logits = _logits(hidden, weight, bias, **options)
    return -F.cross_entropy(logits.movedim(-1, 1), labels, reduction=reduction)


def _whole_statistics(hidden, weight, labels, bias, **options):
    return whole_scores(_logits(hidden, weight, bias, **options), labels)


def _with_statistics(function, head, labels, **options):
    """Each field, and then the gradients of a loss on both that are differentiable."""
    hidden, weight, bias = leaves = [x.detach().requires_grad_() for x in head]
    found = function(hidden, weight, labels, bias=bias, statistics=True, **options)
    upstream = torch.randn(2, *labels.shape, generator=torch.Generator().manual_seed(1))
    loss = (torch.stack(found[:2]) * upstream.to(labels.device)).sum()
    return *(x.detach().double() for x in found), *torch.autograd.grad(loss, leaves)


def _passes(function, head, labels, **options):
    hidden, weight, bias = leaves = [x.detach().requires_grad_() for x in head]
    found = function(hidden, weight, labels, bias=bias, **options)
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(1))
    return found.detach(), *torch.autograd.grad(found, leaves, upstream.to(found))


@pytest.mark.parametrize("options", OPTIONS)
def test_matches_whole_logits(options):
    head, labels = _inputs()
    for reduction, size in itertools.product(("none", "sum"), (None, 1, 11)):
        settings = {**options, "reduction": reduction, "chunk_size": size}
        found, expected = (_passes(f, head, labels, **settings) for f in (token_log_probs, _whole))
        assert max(map(error, found, expected)) < 1e-12


@pytest.mark.parametrize("options", OPTIONS)
def test_statistics_match_whole_logits(options):
    head, labels = _inputs()
    expected = _with_statistics(_whole_statistics, head, labels, **options)
    for size in (None, 11):
        found = _with_statistics(token_log_probs, head, labels, chunk_size=size, **options)
        assert max(map(error, found, expected)) < 1e-12
    scores = token_log_probs(head[0].requires_grad_(), head[1], labels, statistics=True)
    assert [x.requires_grad for x in scores] == [True, True, False, False, False]
    assert scores.is_top1.dtype == torch.bool


def test_words_whose_logits_are_minus_infinity_count_as_absent():
    (hidden, weight, bias), labels = _inputs()
    labels, bias[30:] = labels.clamp(max=29), -torch.inf
    found = _with_statistics(token_log_probs, [hidden, weight, bias], labels)
    expected = _with_statistics(_whole_statistics, [hidden, weight[:30], bias[:30]], labels)
    assert found[2][labels >= 0].isneginf().all()  # The mean of the logits.
    assert max(error(found[i][:30], expected[i]) for i in (0, 1, 3, 4, 5, 6, 7)) < 1e-12
    assert not found[6][30:].any()


def _as_accurate_as_whole_logits(dtype, device, chunk_size, **sizes):
    head, labels = _inputs(dtype, device, **sizes)
    for options, reduction in itertools.product(OPTIONS, ("none", "sum")):
        settings = {**options, "reduction": reduction, "chunk_size": chunk_size}
        exact = _passes(_whole, [x.double() for x in head], labels, **settings)
        found, usual = (_passes(f, head, labels, **settings) for f in (token_log_probs, _whole))
        assert [x.dtype for x in found] == [torch.float32, dtype, dtype, dtype]
        for ours, theirs, true in zip(found, usual, exact, strict=True):
            assert error(ours, true) < 1.5 * error(theirs, true) + 1e-6, settings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_as_accurate_as_whole_logits(dtype):
    _as_accurate_as_whole_logits(dtype, "cpu", 9, shape=(2, 200), vocabulary=200)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_as_accurate_as_whole_logits_on_a_gpu(dtype):
    _as_accurate_as_whole_logits(dtype, "cuda", 500, shape=(2, 1500), width=256, vocabulary=5001)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_memory_is_that_of_a_chunk(reduction):
    head, labels = _inputs(torch.bfloat16, "cuda", (1, 32768), 64, 65536)  # 4 GiB of logits.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _passes(token_log_probs, head, labels, reduction=reduction)
    assert torch.cuda.max_memory_allocated() - before < 2 * 2**30


@pytest.mark.parametrize(("reduction", "products"), [("none", 4), ("sum", 3)])
def test_pays_only_for_labelled_tokens(reduction, products):
    head, labels = _inputs()
    with FlopCounterMode(display=False) as counter:
        _passes(token_log_probs, head, labels, reduction=reduction)
    assert counter.get_total_flops() == products * 2 * (labels >= 0).sum() * head[1].numel()


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("length", [0, 5])
def test_without_labels_all_gradients_are_zero(reduction, length):
    head, labels = _inputs(shape=(2, length))
    found = _passes(token_log_probs, head, labels * 0 + 7, ignore_index=7, reduction=reduction)
    assert [x.shape for x in found[1:]] == [x.shape for x in head]
    assert not any(x.any() for x in found)


def test_follows_autocast_and_takes_a_frozen_head():
    (hidden, weight, _), labels = _inputs(torch.float32)
    expected = token_log_probs(hidden.bfloat16(), weight.bfloat16(), labels)
    with torch.autocast("cpu", torch.bfloat16):
        found = token_log_probs(hidden.requires_grad_(), weight, labels)
    found.sum().backward()
    assert found.equal(expected)
    assert hidden.grad.dtype == torch.float32
    assert hidden.grad[labels >= 0].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.zeros(2, 18).long()}, "one label for each token"),
        ({"labels": torch.zeros(2, 19)}, "as integers"),
        ({"labels": torch.full((2, 19), 33)}, "A label is 33"),
        ({"labels": torch.full((2, 19), -1)}, "A label is -1"),
        ({"weight": torch.zeros(16, 33).double()}, r"\(vocabulary, width\)"),
        ({"weight": torch.zeros(33, 16)}, "one floating dtype"),
        ({"bias": torch.zeros(1).double()}, r"Pass \(33,\)"),
        ({"scale": torch.ones(())}, "as floats"),
        ({"scale": torch.inf}, "finite"),
        ({"softcap": 0.0}, "positive"),
        ({"temperature": 0}, "1.0 for tokens that were decoded greedily"),
        ({"temperature": torch.ones(())}, "Pass a float"),
        ({"statistics": ["entropy"]}, "Pass True"),
        ({"statistics": True, "reduction": "sum"}, "for each token"),
        ({"reduction": "mean"}, "divide the sum"),
        ({"chunk_size": 0}, "positive integer"),
    ],
)
def test_refuses_bad_input(changes, message):
    (hidden, weight, _), labels = _inputs()
    with pytest.raises((TypeError, ValueError), match=message):
        token_log_probs(**{"hidden": hidden, "weight": weight, "labels": labels} | changes)
