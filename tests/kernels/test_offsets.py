"""dQ where the keys share an offset, and results where the logits are huge, against float64."""

import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import rings
import triton_interpreter
from gpu_backends import require
from oracle import dense, error
from ring_attention import Ring, attention
from ring_attention.runtime import operators
from support.offset_inputs import shifted, uniform
from support.stand_ins import run_threads

interpreted = triton_interpreter.interpreted
GPU_BACKENDS = ["cuda", "cuda:long", "cuda:sm_80", "triton"]


class Where(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    n: int
    d: int = 64

    def limit(self, in_bf16):
        return in_bf16 * torch.finfo(self.dtype).eps / torch.finfo(torch.bfloat16).eps

    @property
    def documents(self):
        return 0, 1, 6, 37, self.n // 3, self.n // 3 + 2, self.n - 70, self.n


INTERPRETER = Where("triton", "cpu", torch.float16, 130, 32)


def on_gpu(backend, d=64):
    return Where(require(backend), "cuda", torch.bfloat16, 1000, d)


def options_of(name, where):
    keys = torch.arange(where.n, device=where.device)
    return {
        "full": {},
        "causal": {"causal": True},
        "window": {"window": (where.n // 11, 0)},
        "documents": {"causal": True, "cu_seqlens": where.documents},
        "whole documents": {"cu_seqlens": where.documents},
        "sinks": {
            "causal": True,
            "sinks": keys.new_tensor([-math.inf, -3, 0, 3], dtype=torch.float),
        },
        "softcap": {"causal": True, "softcap": 30.0},
        "tight softcap": {"causal": True, "softcap": 4.0},
        "padding": {"causal": True, "key_mask": ((keys > 0.8 * where.n) & (keys % 4 > 0))[None]},
        "dropout": {"causal": True, "dropout": 0.2, "seed": 1},
    }[name]


def gradient(attend, inputs, dlse=None):
    q, k, v, dout = inputs
    q = q.detach().requires_grad_()
    out, lse = attend(q, k, v)
    loss = (out * dout).sum() + (0 if dlse is None else (lse * dlse).sum())
    return torch.autograd.grad(loss, q)[0]


def dq_error(where, inputs, options, ring=None, dlse=None):
    """`ring` has the arguments of a `Ring` of four ranks."""
    inputs = q, k, v, dout = [x.to(where.device, where.dtype) for x in inputs]
    exact = gradient(lambda *x: dense(*x, **options), [x.double() for x in inputs], dlse)
    how = {**options, "backend": where.backend, "return_lse": True}
    if (keep := options.get("key_mask")) is not None:
        k, v = (x.where(keep[..., None, None], math.nan) for x in (k, v))
    if ring is None:
        return error(gradient(lambda *x: attention(*x, **how), (q, k, v, dout), dlse), exact)

    def rank(transport):
        own = Ring(where.n, transport, **ring)
        mine = how | {"ring": own, "key_mask": None if keep is None else own.shard(keep)}
        return gradient(
            lambda *x: attention(*map(own.shard, x), **mine),
            (q, k, v, own.shard(dout)),
            None if dlse is None else own.shard(dlse, dim=2),
        )

    return error(sum(run_threads(4, rank)), exact)


def check_offsets(where, name, ring=None, values=(0, 8)):
    options = options_of(name, where)
    for offset in values:
        inputs = shifted(options.get("cu_seqlens", (0, where.n)), where.d, 8, offset)
        found = dq_error(where, inputs, options, ring)
        assert found < where.limit(0.04 if offset else 0.005), (name, ring)


def check_the_gradient_of_the_lse(where, ring=None):
    """A row of dS then sums to that gradient, and the offset truly belongs in dQ."""
    dlse = 0.01 * torch.randn(1, 4, where.n, generator=torch.Generator().manual_seed(0))
    inputs, options = shifted((0, where.n), where.d, 8), options_of("sinks", where)
    assert dq_error(where, inputs, options, ring, dlse.to(where.device)) < where.limit(0.005)


def check_centred_keys_lose_nothing(where, name):
    for value_offset in (0, 8):
        inputs, options = shifted((0, where.n), where.d, 0, value_offset), options_of(name, where)
        with mock.patch.object(operators, "Totals", return_value=None):
            uncorrected = dq_error(where, inputs, options)
        assert dq_error(where, inputs, options) < 1.01 * uncorrected


def check_a_neighbours_offset_does_not_reach_a_document(where):
    inputs, options = shifted((0, where.n), where.d, 8), {"cu_seqlens": (0, 75, where.n)}
    inputs.k[:, :75] = 3000
    inputs.dout[:, :75] = 0
    assert dq_error(where, inputs, options) < where.limit(0.005)


RINGS = {
    "striped ring": {"layout": "striped", "strategy": "ring"},
    "zigzag ring": {"layout": "zigzag", "strategy": "ring"},
    "gather": {"layout": "contiguous", "strategy": "gather"},
    "head split": {"layout": "zigzag", "head_split": 2},
}


@pytest.mark.parametrize("name", ["sinks", "tight softcap", "padding", "dropout"])
def test_in_tritons_interpreter(interpreted, name):
    interpreted(check_offsets, INTERPRETER, name, None, [0])


def test_on_a_ring_in_tritons_interpreter(interpreted):
    short = INTERPRETER._replace(n=120)
    interpreted(check_offsets, short, "documents", RINGS["striped ring"], [8])
    interpreted(check_the_gradient_of_the_lse, short._replace(n=40), RINGS["head split"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_on_one_gpu(backend):
    where = on_gpu(backend)
    names = "full", "causal", "window", "documents", "whole documents", "sinks", "padding"
    for name in (*names, "softcap", "tight softcap", *["dropout"] * (backend == "triton")):
        check_offsets(where, name)
    assert dq_error(where, uniform(where.n, where.d), {"causal": True}) < 0.02
    check_the_gradient_of_the_lse(where)
    check_a_neighbours_offset_does_not_reach_a_document(where)
    for name in ("causal", "window", "documents"):
        check_centred_keys_lose_nothing(where, name)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [72, 128, 256])
@pytest.mark.parametrize("backend", GPU_BACKENDS[:3])
def test_each_head_size_sums_its_rows(backend, d):
    check_offsets(on_gpu(backend, d), "causal")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "cuda:sm_80", "triton"])
def test_on_a_ring(backend):
    where = on_gpu(backend)
    with rings.chunked("heads"):
        check_offsets(where, "documents", RINGS["gather"])
    for ring in RINGS.values():
        for name in ("causal", "documents", "padding", "softcap"):
            check_offsets(where, name, ring)
        check_the_gradient_of_the_lse(where, ring)


def check_huge_logits(where, size, ring=None):
    """Each row's weight lies on one key, and in every other row all logits are negative."""
    q, k, v, dout = shifted((0, where.n), where.d, 0)
    q[:, ::2, :, 0], q[:, 1::2, :, 0], k[..., 0] = -8, 0, 8
    gain = min(math.sqrt(size), 2.0**12)
    inputs = [x.to(where.device, where.dtype) for x in (gain * q, gain * k, v, dout)]
    options = {"causal": True, "scale": size / gain**2 / where.d**0.5}

    def results(attend, q, k, v, dout):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))

    def rank(transport):
        own = Ring(where.n, transport, **ring)

        def attend(*qkv):
            return own.unshard(
                attention(*map(own.shard, qkv), ring=own, backend=where.backend, **options)
            )

        return results(attend, *inputs)

    exact = results(lambda *x: dense(*x, **options)[0], *(x.double() for x in inputs))
    if ring is None:
        found = results(lambda *x: attention(*x, backend=where.backend, **options), *inputs)
    else:
        found = [
            sum(x.float() for x in shares) / 4 for shares in zip(*run_threads(4, rank), strict=True)
        ]
    out, dq, dk, dv = found
    assert error(out, exact[0]) < where.limit(0.004)
    assert error(dv, exact[3]) < where.limit(0.005)
    # Both are truly zero. A weight that still had a slope would give them this size.
    natural = size / gain
    assert max(dq.abs().max(), dk.abs().max()) < 1e-3 * natural


@pytest.mark.parametrize("size", [1e11])
def test_huge_logits_in_tritons_interpreter(interpreted, size):
    interpreted(check_huge_logits, INTERPRETER, size)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_huge_logits(backend):
    where = on_gpu(backend)._replace(n=500)
    for size in (1e9, 1e12, 1e20):
        check_huge_logits(where, size)
        check_huge_logits(where, size, RINGS["striped ring"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_equal_huge_logits_share_their_row(backend):
    where = on_gpu(backend)
    q, k, v, _ = (x.to(where.device, where.dtype) for x in shifted((0, 500), where.d, 0))
    k = k[:, :1].expand_as(k)
    found = attention(q, k, v, scale=1e10, backend=backend)
    assert error(found, v.double().mean(1, True).repeat_interleave(2, 2).expand_as(q)) < 0.003
