"""The fuzzer: a quick run, and proof that it neither misses faults nor invents them."""

import itertools
import json
import math
import random

import pytest
import torch
from click.testing import CliRunner

import fuzz
from cases import make_case
from oracle import dense, error, visible
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.runtime import preparation
from ring_kernels import reference, sparse_reference
from support.fuzz_cases import FuzzVariant, draw_case, draw_variant
from support.fuzz_selections import draw_sparse_case, draw_sparse_variant
from support.rounding import exact_results

CPU = torch.device("cpu")


def _cases(count, variant=None, longest=60):
    rng = random.Random(0)
    for _ in range(count):
        yield draw_case(rng, variant or draw_variant(rng, "reference", CPU), longest, CPU)


def _faults(cases):
    return [(case, fault) for case in cases if (fault := fuzz.judge(case, CPU).fault)]


def test_the_command_runs_and_replays():
    result = CliRunner().invoke(fuzz.main, "--device cpu --cases 60 --variants 20 --longest 60")
    assert result.exit_code == 0, result.output
    assert "reference: 60 cases, 0 failed" in result.output
    replay = json.dumps(next(_cases(1))._asdict())
    result = CliRunner().invoke(fuzz.main, ["--device", "cpu", "--replay", replay])
    assert (result.exit_code, result.output[:13]) == (0, "error / limit")


def test_it_draws_every_kind_of_schedule(monkeypatch):
    choices, choose = [], preparation.choose
    monkeypatch.setattr(
        preparation, "choose", lambda *x: (choices.append(choose(*x)), choices[-1])[1]
    )
    variant = FuzzVariant("reference", "float64", 4, 4, 2, True, False)
    assert not _faults(case for case in _cases(120, variant, longest=30) if case.cluster)
    schedules, models = zip(*choices, strict=True)
    cuts = {(x.by, 0 in x.sizes) for each in schedules if (x := each.backward) and x.sizes[1:]}
    assert cuts == {("heads", False), ("keys", False), ("keys", True)}
    assert any(x.share.halves > 1 for x in models)
    assert any(x.share.copies > 1 for x in models)
    assert any(x.width > 1 and x.machine.nodes for x in models)


def round_like_a_gpu(monkeypatch, dtype):
    """Make the reference round its weights, dS and the output that delta is taken from."""
    monkeypatch.setattr(reference, "output_dtype", lambda dtype: dtype)
    for name in ("_grouped_product", "_sum_over_group"):
        exact = getattr(reference, name)
        monkeypatch.setattr(
            reference, name, lambda x, *rest, f=exact: f(x.to(dtype).float(), *rest)
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_raises_no_alarm(monkeypatch, dtype):
    round_like_a_gpu(monkeypatch, getattr(torch, dtype))
    assert not _faults(_cases(30, FuzzVariant("reference", dtype, 16, 8, 2, True, False)))


def _leave_a_row_unwritten(forward):
    def faulty(q, block, settings, carry, result):
        before = result.out[:, -1].clone()
        forward(q, block, settings, carry, result)
        result.out[:, -1] = before

    return faulty


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("forward", _leave_a_row_unwritten),
        ("_sum_over_group", lambda f: lambda *args: f(*args) * 1.02),
        ("_hide", lambda f: lambda scores, hidden: f(scores, hidden & hidden.roll(1, -1))),
    ],
)
def test_faults_are_found(monkeypatch, name, spoil):
    monkeypatch.setattr(reference, name, spoil(getattr(reference, name)))
    assert (
        len(_faults(_cases(10, FuzzVariant("reference", "bfloat16", 16, 8, 2, False, False)))) >= 3
    )


def _sparse_cases(count):
    rng = random.Random(0)
    variants = (draw_sparse_variant(rng, "reference", CPU) for _ in range(10 * count))
    small = (x for x in variants if x.sizes.d * x.sizes.group <= 256)
    return [draw_sparse_case(rng, x, 40, CPU) for x in itertools.islice(small, count)]


def test_selections_on_every_kind_of_ring(monkeypatch):
    monkeypatch.setattr(sparse_reference, "_ELEMENTS", 2**14)
    cases = _sparse_cases(70)
    assert {x for case in cases if case.size > 1 for x in case.layouts} == {*LAYOUTS, "owners"}
    assert any(case.selection.get("always") and case.mask for case in cases)
    assert not _faults(cases)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (
            "_ranking",
            lambda f: lambda x: x.indices.shape[-1] - 1 - f(type(x)(*(y.flip(-1) for y in x))),
        ),
        ("_scores", lambda f: lambda *args: f(*args) * 1.05),
    ],
    ids=["the later key wins a tie", "wrong scores"],
)
def test_faults_over_selections_are_found(monkeypatch, name, spoil):
    monkeypatch.setattr(sparse_reference, name, spoil(getattr(sparse_reference, name)))
    assert any(fuzz.judge(case, CPU).fault for case in _sparse_cases(20))


def test_its_float64_is_the_oracles():
    (q, k, v), options = make_case("everything", 23, dtype=torch.float64)
    out, lse = dense(*(x.requires_grad_() for x in (q, k, v)), **options)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    grads = torch.autograd.grad((out, lse), (q, k, v), (dout, dlse))

    tensors = {
        name: x.transpose(1, 2) for name, x in (("q", q), ("k", k), ("v", v), ("dout", dout))
    }
    tensors |= {"dlse": dlse[..., None], "sinks": options["sinks"].view(1, -1, 1, 1)}
    mask = {name: options[name] for name in ("causal", "window", "cu_seqlens", "kv_cu_seqlens")}
    seen = visible(2, 23, 34, **mask) & options["key_mask"][:, None]
    exact = exact_results(tensors, seen[:, None], 1 / math.sqrt(16), options["softcap"])
    for name, x in zip(("out", "dq", "dk", "dv"), (out, *grads), strict=True):
        assert error(exact[name].value.transpose(1, 2), x) < 1e-12
