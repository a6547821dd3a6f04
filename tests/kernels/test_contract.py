"""The step contract as such, on every backend, against dense float64 attention."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch

import triton_interpreter
from gpu_backends import require
from ring_kernels.band import Band
from ring_kernels.choice import STAND_INS, choose
from ring_kernels.contract import (
    Block,
    Carry,
    Features,
    Gradients,
    Partial,
    Rows,
    Saved,
    Settings,
    Totals,
)
from ring_kernels.tables import DeviceTable

interpreted = triton_interpreter.interpreted
SETTINGS = Settings(0.2)


class ContractCase(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    n: int
    d: int
    dv: int
    heads: int = 4
    kv_heads: int = 2
    masked: bool = False
    spare_sms: int = 0


class Problem:
    """Two batch rows under a sliding window, with the keys in two blocks that travel packed."""

    def __init__(self, case):
        self.case, n = case, case.n
        self.kernels = choose(case.backend, torch.device(case.device), Features(case.dtype, 64, 64))
        torch.manual_seed(0)
        like = {"device": case.device, "dtype": case.dtype}
        self.q, self.dout = (torch.randn(2, n, case.heads, d, **like) for d in (case.d, case.dv))
        keep = torch.ones(n, 2, dtype=torch.bool, device=case.device).T  # Key-major.
        if case.masked:
            keep[0, : n // 5], keep[1, -n // 3 :], keep[:, 5::7] = False, False, False
        k, v = self.packed(n, case.dtype, 0)
        for x in (k, v):
            x.normal_().mul_(keep[..., None, None])

        # No query sees the last quarter of the keys, and the first queries see none at all.
        ends = (torch.arange(n) - n // 4).clamp(min=0)
        ranges = torch.stack([(ends - n // 2).clamp(min=0), ends])[None].int()
        self.parts = slice(0, n // 3), slice(n // 3, n)
        self.blocks = [
            Block(
                k[:, part],
                v[:, part],
                keep[:, part] if case.masked else None,
                Band(ranges.clamp(part.start, part.stop) - part.start, part.stop - part.start),
                case.spare_sms,
            )
            for part in self.parts
        ]
        index = torch.arange(n)
        seen = (ranges[0, 0, :, None] <= index) & (index < ranges[0, 1, :, None])
        self.solve(k, v, seen.to(case.device) & keep[:, None, None])

    def solve(self, k, v, seen):
        leaves = [x.double().requires_grad_() for x in (self.q, k, v)]
        group = self.case.heads // self.case.kv_heads
        k, v = (x.repeat_interleave(group, 2) for x in leaves[1:])
        scores = torch.einsum("bnhd,bmhd->bhnm", leaves[0], k) * SETTINGS.scale
        weights = scores.exp() * seen
        out = torch.einsum("bhnm,bmhd->bnhd", weights / (weights.sum(-1, True) + 1e-30), v)
        self.out, self.lse = out.detach(), weights.detach().sum(-1).log()
        self.dq, self.dk, self.dv = torch.autograd.grad(out, leaves, self.dout.double())

    def packed(self, keys, dtype, fill, offset=0):
        """Views for K and V of one token-first buffer, whose rows have padding on both sides."""
        case = self.case
        shape = keys, 2, case.kv_heads, offset + case.d + case.dv + 8
        self.buffer = torch.full(shape, fill, dtype=dtype, device=case.device)
        return self.buffer.transpose(0, 1)[..., offset:-8].split([case.d, case.dv], -1)

    def backward(self):
        out = self.out.to(self.kernels.output_dtype(self.case.dtype)).contiguous()
        saved = Saved(self.q, out, self.lse.float().contiguous(), self.dout, None, Totals())
        return self.kernels.Backward(saved, SETTINGS)

    def assert_close(self, found, exact):
        limit = 1e-5 if self.case.dtype == torch.float32 else torch.finfo(self.case.dtype).eps
        assert (found - exact).norm() < limit * exact.norm()


def a_carry_merges_in_place_or_into_the_inputs_dtype(problem):
    first, second = problem.blocks
    for dtype in (None, problem.case.dtype):
        running = Partial(
            *(torch.full(x.shape, math.nan).to(x.device) for x in (problem.out, problem.lse))
        )
        problem.kernels.forward(problem.q, first, SETTINGS, Carry(), running)
        out = running.out if dtype is None else torch.full_like(running.out, math.nan, dtype=dtype)
        result = Partial(out, running.lse)
        problem.kernels.forward(problem.q, second, SETTINGS, Carry(*running), result)
        problem.assert_close(result.out, problem.out)
        torch.testing.assert_close(result.lse, problem.lse.float(), atol=1e-3, rtol=0)


def steps_return_their_dtype_and_the_last_completes_dq(problem):
    backward, dtypes = problem.backward(), (torch.float32, problem.case.dtype)
    for block, part, dtype in zip(problem.blocks, problem.parts, dtypes, strict=True):
        found = backward.step(block, dtype, last=block is problem.blocks[-1])
        for x, exact in zip(found, (problem.dk, problem.dv), strict=True):
            assert x.dtype == dtype
            assert x.is_contiguous()
            problem.assert_close(x, exact[:, part])
    dq = backward.finish()
    assert dq.dtype == problem.case.dtype
    problem.assert_close(dq, problem.dq)
    problem.assert_close(backward.delta, (problem.out * problem.dout).sum(-1).mT)


def into_is_overwritten_or_added_to_and_nothing_beside_it(problem):
    modes = [(torch.float32, True, 0), (torch.float32, False, 0), (problem.case.dtype, False, 0)]
    for dtype, add, offset in (*modes, (torch.float32, True, 1), (problem.case.dtype, False, 1)):
        backward = problem.backward()
        dk, dv = problem.packed(problem.case.n, dtype, 3 if add else math.nan, offset)
        for block, part in zip(problem.blocks, problem.parts, strict=True):
            into = Gradients(dk[:, part], dv[:, part], add)
            found = backward.step(block, dtype, block is problem.blocks[-1], into)
            assert found[0] is into.dk
            assert found[1] is into.dv
        problem.assert_close(dk - 3 * add, problem.dk)
        problem.assert_close(dv - 3 * add, problem.dv)
        problem.assert_close(backward.finish(), problem.dq)
        beside = torch.cat([problem.buffer[..., :offset], problem.buffer[..., -8:]], -1)
        assert (beside == 3 if add else beside.isnan()).all()


def a_step_serves_only_its_own_heads(problem):
    case, kernels = problem.case, problem.kernels
    group, backward = case.heads // case.kv_heads, problem.backward()
    running = Partial(
        *(torch.full(x.shape, math.nan).to(x.device) for x in (problem.out, problem.lse))
    )
    result = Partial(torch.full_like(running.out, math.nan, dtype=case.dtype), running.lse)
    for kv_head in reversed(range(case.kv_heads)):
        own, heads = slice(kv_head, kv_head + 1), range(kv_head * group, (kv_head + 1) * group)
        first, second = blocks = [
            x._replace(k=x.k[:, :, own], v=x.v[:, :, own], heads=heads) for x in problem.blocks
        ]
        kernels.forward(problem.q, first, SETTINGS, Carry(), running)
        kernels.forward(problem.q, second, SETTINGS, Carry(*running), result)
        assert result.out[:, :, : heads.start].isnan().all()
        assert result.lse[:, : heads.start].isnan().all()
        for block, part in zip(blocks, problem.parts, strict=True):
            found = backward.step(block, case.dtype, last=block is second)
            for x, exact in zip(found, (problem.dk, problem.dv), strict=True):
                problem.assert_close(x, exact[:, part, own])
    problem.assert_close(result.out, problem.out)
    torch.testing.assert_close(result.lse, problem.lse.float(), atol=1e-3, rtol=0)
    problem.assert_close(backward.finish(), problem.dq)


def rows_are_summed_in_fp32_and_no_other_is_touched(problem):
    n, dtype = problem.case.n, problem.case.dtype
    source = Rows(*(x.normal_() for x in problem.packed(n + 1, dtype, 0)))
    carry = Rows(*(x.normal_() for x in problem.packed(n, torch.float32, 0)))
    for x in source:  # The table's -1 stands for these zeros, and no row names the NaN.
        x[:, 0], x[:, n] = math.nan, 0
    targets, lines = torch.randperm(n)[: n // 2], torch.randint(1, n, (5, n // 2))
    gaps = lines.masked_fill(torch.rand(lines.shape) < 0.4, -1)
    for rows, carried, kind in itertools.product(
        (lines[:0], lines[:1], gaps[:1], gaps), (None, carry), (dtype, torch.float32)
    ):
        target = Rows(*problem.packed(n, kind, 3))
        table = DeviceTable(torch.cat([targets[None], rows]))
        problem.kernels.sum_rows(Rows(*(x[:, :n] for x in source)), target, table, carried)
        for index, found in enumerate(target):
            sums = sum(
                (source[index][:, x].float() for x in rows),
                torch.zeros_like(carry[index])[:, targets],
            )
            sums = sums if carried is None else sums + carry[index][:, targets]
            assert torch.equal(found[:, targets], sums.to(kind))
        assert (problem.buffer != 3).flatten(1).any(1).sum() == len(targets)
        assert (problem.buffer[..., -8:] == 3).all()


PROMISES = [
    a_step_serves_only_its_own_heads,
    rows_are_summed_in_fp32_and_no_other_is_touched,
    a_carry_merges_in_place_or_into_the_inputs_dtype,
    steps_return_their_dtype_and_the_last_completes_dq,
    into_is_overwritten_or_added_to_and_nothing_beside_it,
]
GPU_SHAPES = [
    {"n": 1500, "d": 128, "dv": 128, "heads": 8},
    {"n": 1500, "d": 128, "dv": 128, "heads": 8, "masked": True, "spare_sms": 118},
    {"n": 2000, "d": 64, "dv": 64, "spare_sms": 28},
    {"n": 700, "d": 192, "dv": 128, "kv_heads": 4, "masked": True, "spare_sms": 10**6},
    {"n": 6000, "d": 128, "dv": 128, "heads": 1, "kv_heads": 1},  # Its items are split.
    {"n": 333, "d": 21, "dv": 10, "spare_sms": 3},
]


def check(promise, case):
    promise(Problem(case))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("promise", PROMISES)
def test_the_reference(promise, masked):
    check(
        promise,
        ContractCase("reference", "cpu", torch.bfloat16, 90, 16, 8, masked=masked, spare_sms=4),
    )


@pytest.mark.parametrize(("d", "masked"), [(16, False), (5, True)])
@pytest.mark.parametrize("promise", PROMISES)
def test_tritons_interpreter(interpreted, promise, d, masked):
    case = ContractCase(
        "triton", "cpu", torch.float16, 100, d, 8, 2, 2 - masked, masked, spare_sms=4
    )
    interpreted(check, promise, case)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=lambda shape: "-".join(map(str, shape.values())))
@pytest.mark.parametrize("backend", ["cuda", *STAND_INS, "triton"])
@pytest.mark.parametrize("promise", PROMISES)
def test_on_a_gpu(promise, backend, shape):
    require(backend)
    check(promise, ContractCase(backend, "cuda:0", torch.bfloat16, **shape))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", GPU_SHAPES[:3], ids=["plain", "masked", "narrow"])
@pytest.mark.parametrize("promise", PROMISES)
def test_on_cudnn(promise, shape):
    """These shapes need no kernel that other tests do not compile."""
    check(promise, ContractCase(require("cudnn"), "cuda:0", torch.bfloat16, **shape | {"heads": 4}))
