"""The forward and the backward pass: their results, and what their programs' launches do."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.planner import Programs
from ring_attention.planning.program import Launch, Program
from ring_attention.runtime.head_split import HeadSplit
from ring_attention.runtime.interpreter import Kernels, run
from ring_attention.runtime.modifiers import Modifying
from ring_attention.runtime.workspace import Keys, cut_rows
from ring_attention.torch_helpers import zero_masked
from ring_attention.transport.base import Network
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_kernels.contract import (
    Backend,
    Backward,
    Block,
    Carry,
    Gradients,
    Partial,
    Rows,
    Saved,
    Settings,
)

_NO_CARRY = Carry()


class Job(NamedTuple):
    """How one kind of call runs."""

    programs: Programs
    network: Network
    backend: Backend
    settings: Settings
    split: HeadSplit | None
    out_dtype: torch.dtype  # In which the backend keeps the output.
    sum_dtype: torch.dtype
    modifying: Modifying | None = None
    name: str = ""  # The same on all ranks, and for all calls that have this job.

    @property
    def nbytes(self) -> int:
        """About how much memory the job holds on to, its plan included."""
        places = 0 if self.modifying is None else self.modifying.places.nbytes
        return self.programs.plan.nbytes + places

    def with_modifiers(self, **fields: Any) -> "Job":
        """This job with these `fields` of `Modifying`, if it has dropout or ALiBi."""
        if self.modifying is None:
            return self
        return self._replace(modifying=self.modifying._replace(**fields))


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
    own, result = own_keys(k, v, key_mask), _new_result(job, q, v)
    with job.network.running(job.name, "forward"):
        if job.split is None:
            _forward(job, q, own, sinks, result, await_check)
        else:
            job.split.forward(partial(_forward_chunk, job), q, own, sinks, result, await_check)
    return result


def backward(
    job: Job,
    saved: Saved,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    await_check: Wait = no_wait,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV and delta of this rank's tokens. `await_check` is as for `forward`."""
    own = own_keys(k, v, key_mask)
    with job.network.running(job.name, "backward"):
        if job.split is None:
            return _backward(job, saved, own, k.dtype, await_check)
        delta = job.backend.Backward(saved, job.settings).delta if saved.q.numel() else saved.lse
        run_chunk = partial(_backward_chunk, job)
        dq, (dk, dv) = job.split.backward(run_chunk, saved, delta, own, await_check)
        return dq, dk, dv, delta


def _forward_chunk(
    job: Job, q: Tensor, own: Keys, sinks: Tensor | None, first_head: int
) -> Partial:
    found = _new_result(job, q, own.v)
    _forward(job.with_modifiers(first_head=first_head), q, own, sinks, found, no_wait)
    return found


def _backward_chunk(
    job: Job, saved: Saved, own: Keys, dtype: torch.dtype, first_head: int
) -> tuple[Tensor, Rows]:
    dq, dk, dv, _ = _backward(job.with_modifiers(first_head=first_head), saved, own, dtype, no_wait)
    return dq, Rows(dk, dv)


def own_keys(k: Tensor, v: Tensor, key_mask: Tensor | None) -> Keys:
    if key_mask is None:
        return Keys(k, v, None)
    return Keys(zero_masked(k, key_mask), zero_masked(v, key_mask), key_mask)


def _new_result(job: Job, q: Tensor, v: Tensor) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty(batch, n, heads, v.shape[3], dtype=job.out_dtype)
    return Partial(out, q.new_empty(batch, heads, n, dtype=job.sum_dtype))


def _forward(
    job: Job, q: Tensor, own: Keys, sinks: Tensor | None, result: Partial, await_check: Wait
) -> None:
    program = job.programs.forward
    carry = _NO_CARRY if sinks is None else Carry(lse=result.lse.copy_(sinks[:, None]))
    if program.only_band is not None and job.modifying is None:
        job.backend.forward(q, Block(*own, program.only_band), job.settings, carry, result)
        await_check()
        return
    _run(job, program, own, _ForwardKernels(job, q, carry.lse, result), await_check)
    if not program.launches:
        result.out.zero_()
        if sinks is None:
            result.lse.fill_(-math.inf)


def _backward(
    job: Job, saved: Saved, own: Keys, dtype: torch.dtype, await_check: Wait
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `backward`, with dK and dV in `dtype`."""
    program = job.programs.backward
    if program.only_band is not None and job.modifying is None:
        work = job.backend.Backward(saved, job.settings)
        dk, dv = work.step(Block(*own, program.only_band), dtype, True)
        await_check()
        return work.finish(), dk, dv, work.delta
    dk, dv = gradients = Rows(_empty_like(own.k, dtype), _empty_like(own.v, dtype))
    kernels = _BackwardKernels(job, saved, gradients)
    _run(job, program, own, kernels, await_check)
    if program.launches:
        return kernels.dq, dk, dv, kernels.delta
    # No query sees a key, so the output is zero.
    delta = torch.zeros_like(saved.lse) if saved.dlse is None else -saved.dlse
    return saved.q.new_zeros(saved.q.shape), dk, dv, delta


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _run(job: Job, program: Program, own: Keys, kernels: Kernels, await_check: Wait) -> None:
    workspace = job.network.workspace(program.traffic, await_check)
    run(program, own, workspace, job.backend, kernels, job.modifying)


class _ForwardKernels(Kernels):
    """The online softmax across launches: each goes on from the fp32 result of the one before."""

    def __init__(self, job: Job, q: Tensor, sinks: Tensor | None, result: Partial) -> None:
        self._job, self._q, self._result = job, q, result
        self._from_sinks = Carry(lse=sinks)
        self._running = result if result.out.dtype == result.lse.dtype else None

    def launch(self, launch: Launch, block: Block, sums: Rows | None) -> None:
        carry, result = self._from_sinks, self._result
        if not (launch.first and launch.last):
            if self._running is None:
                out, lse = result
                self._running = Partial(torch.empty_like(out, dtype=lse.dtype), lse)
            carry = carry if launch.first else Carry(*self._running)
            result = result if launch.last else self._running
        self._job.backend.forward(self._q, block, self._job.settings, carry, result)


class _BackwardKernels(Kernels):
    """The backend's backward pass, and the dK and dV of own keys that it ends in."""

    _work: Backward
    dq: Tensor  # These two are there once it has finished.
    delta: Tensor

    def __init__(self, job: Job, saved: Saved, gradients: Rows) -> None:
        self._job, self._saved, self.gradients = job, saved, gradients

    def start(self) -> None:
        self._work = self._job.backend.Backward(self._saved, self._job.settings)

    def launch(self, launch: Launch, block: Block, sums: Rows | None) -> None:
        if sums is None:
            assert isinstance(launch.keys, range)
            sums = cut_rows(*self.gradients, 1, launch.keys)
        self._work.step(block, sums.k.dtype, launch.last, Gradients(*sums, launch.add))

    def finish(self) -> None:
        self.dq, self.delta = self._work.finish(), self._work.delta
