"""The forward and the backward pass: their results, and what their programs' launches do."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.program import Launch, Program
from ring_attention.planning.program_lowering import Programs
from ring_attention.runtime.head_split import HeadSplit
from ring_attention.runtime.interpreter import run
from ring_attention.runtime.workspace import KeyGradients, Keys
from ring_attention.transport.base import Transport, Wait, no_wait
from ring_kernels.contract import (
    Backend,
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
    accumulator_dtype,
)

_NO_CARRY = Carry()


class Job(NamedTuple):
    """How one kind of call runs."""

    programs: Programs
    transport: Transport
    backend: Backend
    settings: Settings
    split: HeadSplit | None

    @property
    def nbytes(self) -> int:
        """About how much memory the job holds on to, its plan included."""
        return self.programs.plan.nbytes


def forward(
    job: Job,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    await_check: Wait = no_wait,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of this rank's queries.

    `await_check` is called once, before anything is sent. It raises if the ranks disagree.
    """
    own = _own_keys(k, v, key_mask)
    if job.split is None:
        out, lse = _forward(job, q, own, sinks, await_check)
    else:
        out, lse = result = _new_result(job, q, v)
        job.split.forward(partial(_forward, job), q, own, sinks, result, await_check)
    return out, lse


def backward(
    job: Job,
    saved: Saved,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    await_check: Wait = no_wait,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV and delta of this rank's tokens. `await_check` is as for `forward`."""
    own = _own_keys(k, v, key_mask)
    if job.split is None:
        kernels = _backward(job, saved, own, k.dtype, await_check)
        return kernels.dq(), *kernels.key_gradients(), kernels.delta()

    def run_chunk(saved: Saved, own: Keys, dtype: torch.dtype) -> tuple[Tensor, KeyGradients]:
        kernels = _backward(job, saved, own, dtype)
        return kernels.dq(), kernels.key_gradients()

    delta = job.backend.Backward(saved, job.settings).delta if saved.q.numel() else saved.lse
    dq, (dk, dv) = job.split.backward(run_chunk, saved, delta, own, await_check)
    return dq, dk, dv, delta


def _own_keys(k: Tensor, v: Tensor, key_mask: Tensor | None) -> Keys:
    if key_mask is None:
        return Keys(k, v, None)
    keep = key_mask[:, :, None, None]  # A weight of zero would not silence a NaN in the padding.
    return Keys(torch.where(keep, k, 0), torch.where(keep, v, 0), key_mask)


def _new_result(job: Job, q: Tensor, v: Tensor) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty((batch, n, heads, v.shape[3]), dtype=job.backend.output_dtype(q.dtype))
    return Partial(out, q.new_empty((batch, heads, n), dtype=accumulator_dtype(q.dtype)))


def _forward(
    job: Job, q: Tensor, own: Keys, sinks: Tensor | None, await_check: Wait = no_wait
) -> Partial:
    program, result = job.programs.forward, _new_result(job, q, own.v)
    carry = _NO_CARRY if sinks is None else Carry(lse=result.lse.copy_(sinks[:, None]))
    run(program, own, job.transport, await_check, _ForwardKernels(job, q, carry, result).launch)
    if not program.launches:
        result.out.zero_()
        if sinks is None:
            result.lse.fill_(-math.inf)
    return result


def _backward(
    job: Job, saved: Saved, own: Keys, dtype: torch.dtype, await_check: Wait = no_wait
) -> "_BackwardKernels":
    program = job.programs.backward
    kernels = _BackwardKernels(job, program, saved, own, dtype)
    run(program, own, job.transport, await_check, kernels.launch, kernels.round)
    return kernels


class _ForwardKernels:
    """The online softmax across launches: each goes on from the fp32 result of the one before."""

    def __init__(self, job: Job, q: Tensor, carry: Carry, result: Partial) -> None:
        self._job, self._q, self._carry, self._result = job, q, carry, result

    def launch(self, launch: Launch, block: Block, sums: KeyGradients | None) -> None:
        carry, result = self._carry, self._result
        if not launch.last:
            out, lse = result
            running = carry.out
            if running is None:
                running = out if out.dtype == lse.dtype else torch.empty_like(out, dtype=lse.dtype)
            result, self._carry = Partial(running, lse), Carry(running, lse)
        self._job.backend.forward(self._q, block, self._job.settings, carry, result)


class _BackwardKernels:
    """The backend's backward pass, and dK and dV of own keys in `dtype`."""

    def __init__(
        self, job: Job, program: Program, saved: Saved, own: Keys, dtype: torch.dtype
    ) -> None:
        self._saved, self._own, self._dtype = saved, own, dtype
        self._work = job.backend.Backward(saved, job.settings) if program.launches else None
        self._result: KeyGradients | None = None

    def launch(self, launch: Launch, block: Block, sums: KeyGradients | None) -> None:
        assert self._work is not None
        if sums is None:
            assert isinstance(launch.keys, range)
            sums = self.key_gradients().cut(launch.keys)
        self._work.step(block, sums.dk.dtype, launch.last, Gradients(*sums, launch.add))

    def round(self, keys: range, sums: KeyGradients | None) -> None:
        for index, result in enumerate(self.key_gradients().cut(keys)):
            if sums is None:
                result.zero_()
            else:
                result.copy_(sums[index])

    def key_gradients(self) -> KeyGradients:
        if self._result is None:
            k, v, dtype = self._own.k, self._own.v, self._dtype
            dk, dv = k.new_empty(k.shape, dtype=dtype), v.new_empty(v.shape, dtype=dtype)
            self._result = KeyGradients(dk, dv)
        return self._result

    def dq(self) -> Tensor:
        q = self._saved.q
        return q.new_zeros(q.shape) if self._work is None else self._work.finish()

    def delta(self) -> Tensor:
        if self._work is not None:
            return self._work.delta
        dlse = self._saved.dlse  # No query sees a key, so the output is zero.
        return torch.zeros_like(self._saved.lse) if dlse is None else -dlse
