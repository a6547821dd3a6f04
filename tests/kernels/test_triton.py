"""The Triton backend without a GPU: its results in the interpreter, and its builds for each GPU."""

import pytest
import torch

import interpreter
from cases import CASES, make_case
from oracle import check, dense, draw, error
from ring_attention import Ring, attention
from support.stand_ins import run_threads

pytest.importorskip("triton")

from triton_targets import compiling_for, run_step, shared_memory_over

interpreted = interpreter.interpreted


def _check_case(name, dtype, n, d, dv):
    tensors, options = make_case(name, n, dtype=dtype, d=d, dv=dv)
    check(*tensors, backend="triton", **options)


@pytest.mark.parametrize("name", CASES)
def test_every_option(interpreted, name):
    interpreted(_check_case, name, torch.float32, 70, 20, 8)


@pytest.mark.parametrize(
    ("name", "n", "d", "dv"), [("causal", 200, 111, 1), ("everything", 150, 1, 24)]
)
def test_fp16_and_odd_head_sizes(interpreted, name, n, d, dv):
    interpreted(_check_case, name, torch.float16, n, d, dv)


def _check_ring():
    (q, k, v), options = make_case("sinks", 90, batch=1)
    sinks = options.pop("sinks")
    upstream = draw(1, 90, seed=3)[0]

    def rank(transport):
        ring = Ring(90, transport, layout="striped", strategy="ring")
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attention(
            *map(ring.shard, leaves), sinks=sinks, ring=ring, backend="triton", **options
        )
        return torch.autograd.grad(out, leaves, ring.shard(upstream))

    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    exact = torch.autograd.grad(
        dense(*leaves, sinks=sinks, **options)[0], leaves, upstream.double()
    )
    for shares, ref in zip(zip(*run_threads(3, rank), strict=True), exact, strict=True):
        assert error(sum(shares), ref) < 1e-5


def test_steps_of_a_ring_accumulate(interpreted):
    interpreted(_check_ring)


def _check_steep_logits():
    q, k, v = draw(1, 40, 1, 16, m=160)
    q[..., 0] = torch.linspace(-4, 4, 40)[:, None]
    k[..., 0] = (torch.arange(160) // 32 - 2)[:, None] * 60.0
    for key_mask in (None, (torch.arange(160) // 40 != 0)[None] | (torch.arange(160) == 0)):
        out = attention(q, k, v, key_mask=key_mask, backend="triton")
        assert error(out, dense(q.double(), k.double(), v.double(), key_mask=key_mask)[0]) < 1e-5


def test_logits_far_above_the_first_tiles_do_not_overflow(interpreted):
    interpreted(_check_steep_logits)


def _refusal(dtype):
    with pytest.raises(RuntimeError) as caught:
        attention(*draw(dtype=dtype), backend="triton")
    return str(caught.value)


def test_what_it_cannot_do_is_refused(interpreted):
    assert "not on a GPU" in _refusal(torch.float32)
    assert "float64" in _refusal(torch.float64)
    assert "miscomputes bfloat16" in interpreted(_refusal, torch.bfloat16)


# Each GPU with every option on, and with a row of the table that is tight there.
BUILDS = [
    ("sm_80", torch.bfloat16, 128),
    ("sm_86", torch.float32, 256),
    ("sm_90", torch.bfloat16, 256),
    ("sm_100", torch.float16, 64),
    ("gfx942", torch.bfloat16, 256),
    ("gfx1100", torch.float16, 8),
]


@pytest.mark.parametrize(("target", "dtype", "d"), BUILDS, ids=str)
def test_compiles_within_shared_memory(target, dtype, d):
    assert not shared_memory_over(target, dtype, d)


def test_a_new_length_compiles_nothing():
    with compiling_for("sm_90") as binaries:
        for n in (256, 1, 17, 1000):
            run_step(torch.bfloat16, 16, n, masked=True)
    assert len(binaries) == 16
    assert len({binary.hash for binary in binaries}) == 4
