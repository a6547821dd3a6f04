"""The backend over cuDNN, on the CPU, against a stand-in for cuDNN's calls."""

import gc
import math
import random
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import fake_cudnn
import test_contract
import triton_interpreter
from cases import CASES, MASK_CASES, make_case
from fake_cudnn import BLACKWELL, HOPPER, MaskPlan
from oracle import check, dense, draw, error, results
from ring_attention import Ring, attention, decode
from ring_kernels import cudnn, trial
from ring_kernels.cache import Cache
from ring_kernels.contract import Carry, Features, Partial
from ring_kernels.cudnn import key_parts
from support import ring_measures as measure
from support.fuzz_cases import FuzzVariant, draw_case
from support.fuzz_run import run_case

interpreted = triton_interpreter.interpreted

CPU = torch.device("cpu")
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    fake_cudnn.serve_the_cpu(monkeypatch, getattr(request, "param", BLACKWELL))
    yield
    fake_cudnn.forget()


on_both = pytest.mark.parametrize("gpu", [HOPPER, BLACKWELL], indirect=True, ids=["sm90", "sm100"])


@pytest.mark.parametrize("like", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", [*CASES, *MASK_CASES])
def test_every_option_but_the_softcap(name, like):
    tensors, options = make_case(name, 90, **like)
    options.pop("softcap", None)
    check(*tensors, backend="cudnn", **options)


@pytest.mark.parametrize("name", ["full", "padding", "sinks", "documents by row"])
def test_few_tiles_of_queries_see_their_keys_in_parts(monkeypatch, name):
    monkeypatch.setattr(key_parts, "LEAST_KEYS", 24)
    monkeypatch.setattr(key_parts, "_TILE", 8)
    tensors, options = make_case(name, 201, **BF16)
    with mock.patch("ring_kernels.cudnn.rows.merge", wraps=fake_cudnn.merge) as merge:
        check(*tensors, backend="cudnn", **options)
    assert merge.call_args.args[0].out.shape[1] >= 2 * 201


@pytest.mark.parametrize(("d", "masked"), [(16, False), (5, True)])
@pytest.mark.parametrize("promise", test_contract.PROMISES)
def test_the_contract(promise, d, masked):
    case = test_contract.ContractCase("cudnn", "cpu", torch.bfloat16, 90, d, 8, masked=masked)
    test_contract.check(promise, case)


@on_both
@pytest.mark.parametrize("name", ["causal", "holes"])
@pytest.mark.parametrize(("d", "dv"), [(1, 3), (111, 40), (128, 128), (192, 128), (40, 200)])
def test_head_sizes_are_padded_to_cudnns(d, dv, name):
    for kv_heads in (2, 4):
        tensors, options = make_case(name, 70, d=d, dv=dv, kv_heads=kv_heads, **BF16)
        check(*tensors, backend="cudnn", **options)


@on_both
@pytest.mark.parametrize(
    "variant",
    [
        ("bfloat16", 16, 16, 2, False),
        ("float16", 24, 8, 3, True),
        ("bfloat16", 200, 136, 1, True),
    ],
    ids=str,
)
def test_the_fuzzers_rings_masks_and_strides(variant):
    rng = random.Random(str(variant))
    for _ in range(12):
        case = draw_case(rng, FuzzVariant("cudnn", *variant, capped=False), 60, CPU)
        assert max(run_case(case, CPU).values()) <= 1, case


@pytest.mark.parametrize("like", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("scale", [1e-15, 1e-7, 0.25, 1e15])
def test_a_masked_key_has_no_weight_at_any_scale_or_beside_low_logits(scale, like):
    """All real keys are alike here, so their weights are exact even among huge logits."""
    q, _, v = draw(2, 40, 2, 16, **like)
    q, k = q.abs() * 10, torch.full_like(v, -10)
    keep = torch.stack([torch.arange(40) % 3 == 1, torch.zeros(40, dtype=torch.bool)])
    options = {"key_mask": keep, "scale": scale, "causal": True}
    out, lse = attention(q, k, v, backend="cudnn", return_lse=True, **options)
    exact, exact_lse = dense(q.double(), k.double(), v.double(), **options)
    assert error(out, exact) < torch.finfo(q.dtype).eps
    assert error(lse, exact_lse) < 1e-5


def test_gradients_follow_queries_that_were_shrunk_for_the_key_mask():
    (q, k, v), options = make_case("forests with images", 90, **FP16)
    check(q * 200, k * 200, v, backend="cudnn", scale=1e-5, **options)
    check(q * 200, k * 200, v, backend="cudnn", scale=1e-5, key_mask=options["key_mask"])


@pytest.mark.parametrize("gain", [0, 1e-25, 1])
def test_blackwells_widest_heads_take_a_gradient_of_the_log_sum_exp(gain):
    def weighed(function, **how):
        def run(*tensors):
            out, lse = function(*tensors, causal=True, **how)
            return out * gain, lse * (gain or 1)

        return run

    tensors = draw(1, 50, 2, 256, **BF16)
    found = results(weighed(attention, backend="cudnn", return_lse=True), *tensors)
    exact = results(weighed(dense), *(x.double() for x in tensors))
    for name in ("dq", "dk"):
        assert error(found[name] / (gain or 1), exact[name] / (gain or 1)) < 5e-3
    assert error(found["dv"] / (gain or 1), exact["dv"] / (gain or 1)) < 5e-3


@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_error_does_not_grow_with_the_ring(strategy):
    torch.manual_seed(0)
    bench = measure.Bench(2, 1, 16, torch.bfloat16, CPU, "cudnn", 0.0)
    tensors = bench.tensors(512)
    alone, few, many = (measure.errors(bench, tensors, size, strategy) for size in (1, 16, 40))
    assert all(0 < x <= 1.1 * limit for x, limit in zip(many, few, strict=True))
    assert all(x <= 2**0.5 * limit for x, limit in zip(many, alone, strict=True))


def _both_passes(ring, seed):
    (q, k, v), keep = draw(n=ring.seq_len, seed=seed, **BF16), torch.rand(2, ring.seq_len) > 0.2
    results(attention, q, k, v, ring=ring, key_mask=keep, backend="cudnn", return_lse=True)


def test_one_plan_serves_both_passes_and_any_key_mask_and_goes_with_its_ring():
    MaskPlan.alive.clear()
    ring, made = Ring(50, cu_seqlens=[0, 21, 50]), MaskPlan.made
    for seed in range(3):
        _both_passes(ring, seed)
    assert (MaskPlan.made, len(MaskPlan.alive)) == (made + 1, 1)
    del ring
    gc.collect()
    assert not MaskPlan.alive


def test_plans_stay_within_their_budget(monkeypatch):
    from ring_kernels.cudnn.plans import __dict__ as plans

    MaskPlan.alive.clear()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: MaskPlan.made * 2**20)
    monkeypatch.setitem(plans, "_plans", Cache(budget=13 * 2**20, always_kept=1))
    rings = [Ring(50, cu_seqlens=[0, cut, 50]) for cut in range(1, 9)]
    for ring in rings:
        _both_passes(ring, 0)
    gc.collect()
    assert len(MaskPlan.alive) == 3


@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        ({"dtype": torch.float32}, {}, "bfloat16 and float16, not torch.float32"),
        (BF16, {"softcap": 5, "dropout": 0.1}, "no softcap and no dropout"),
        ({**BF16, "d": 264}, {}, "256, not 264"),
        ({**BF16, "d": 256}, {"key_mask": torch.ones(2, 64, dtype=torch.bool)}, "one more column"),
        ({**FP16, "d": 200}, {}, "bfloat16 only"),
    ],
)
def test_it_refuses_what_it_cannot_do(shapes, options, reason):
    with pytest.raises(RuntimeError, match=f"backend='cudnn' cannot run this call: .*{reason}"):
        attention(*draw(**shapes), backend="cudnn", **options)


def test_it_refuses_to_decode():
    with pytest.raises(RuntimeError, match=r"decode\(\) has for every token"):
        decode(*draw(n=1, m=9, **BF16), backend="cudnn")


@pytest.mark.parametrize("features", [(128, 128, False, True), (256, 256)], ids=str)
def test_the_trial_passes_it_and_fails_a_wrong_kernel(monkeypatch, features):
    features = Features(torch.bfloat16, *features)
    assert trial._fault(cudnn, CPU, features) is None
    monkeypatch.setattr(MaskPlan, "logits", lambda *x, right=MaskPlan.logits: right(*x) * 1.1)
    assert "differs from the reference" in trial._fault(cudnn, CPU, features)


def _small_kernels(dv, parts):
    from ring_kernels.cudnn import rows

    torch.manual_seed(0)
    share = Partial(torch.randn(2, 7 * parts, 2, 16).half(), torch.randn(2, 2, 7 * parts) * 3)
    earlier = Partial(torch.randn(2, 7, 5, dv), torch.randn(2, 5, 7) * 30)
    share.out[:, :2], share.lse[..., :2] = 0, -math.inf
    earlier.out[:, 1:3], earlier.lse[..., 1:3] = 0, -math.inf
    for carried in range(3):
        for dtype in (torch.float32, torch.float16):
            found, expected = (Partial(*(x.clone() for x in earlier)) for _ in range(2))
            ends = []
            for merge, (out, lse) in ((rows.merge, found), (fake_cudnn.merge, expected)):
                carry = Carry(out if carried == 2 else None, lse if carried else None)
                ends.append(Partial(out.to(dtype), lse))
                merge(share, carry, ends[-1], 2)
            torch.testing.assert_close(*ends)
    out, dout = torch.randn(2, 7, 3, dv).half(), torch.randn(7, 1, 3, 24).half()
    dout = dout.transpose(0, 1)[..., :dv].expand_as(out)
    torch.testing.assert_close(rows.products(out, dout), fake_cudnn.products(out, dout))


@pytest.mark.parametrize(("dv", "parts"), [(5, 1), (16, 3)])
def test_the_small_kernels_in_tritons_interpreter(interpreted, dv, parts):
    interpreted(_small_kernels, dv, parts)
