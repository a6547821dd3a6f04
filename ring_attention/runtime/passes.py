"""The forward and the backward pass: their results, and what their programs' launches do."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.program import Launch, Program
from ring_attention.planning.program_lowering import Programs
from ring_attention.runtime.carriers import GroupCarrier, PeerCarrier
from ring_attention.runtime.head_split import HeadSplit
from ring_attention.runtime.interpreter import run
from ring_attention.runtime.modifiers import Modifying
from ring_attention.runtime.workspace import KeyGradients, Keys
from ring_attention.transport.base import Transport
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_attention.transport.peer import PeerMemory
from ring_kernels.contract import (
    Backend,
    Backward,
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
)

_NO_CARRY, _NOTHING = Carry(), nullcontext()


class Job(NamedTuple):
    """How one kind of call runs."""

    programs: Programs
    transport: Transport
    backend: Backend
    settings: Settings
    split: HeadSplit | None
    out_dtype: torch.dtype  # In which the backend keeps the output.
    sum_dtype: torch.dtype
    modifying: Modifying | None = None
    peers: PeerMemory | None = None
    name: str = ""  # With `peers`: the same on all ranks, and for all calls that have this job.

    @property
    def ring_peers(self) -> PeerMemory | None:
        """`peers` if the ring has steps. Then even a rank with no message must keep count."""
        return self.peers if self.peers is not None and len(self.programs.plan.steps) > 1 else None

    def carrier(self, program: Program, own: Keys, await_check: Wait) -> GroupCarrier | PeerCarrier:
        if (peers := self.ring_peers) is None:
            return GroupCarrier(program, own, self.transport, await_check)
        return PeerCarrier(program, own, self.transport, await_check, peers)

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
    own, result = _own_keys(k, v, key_mask), _new_result(job, q, v)
    with _NOTHING if job.peers is None else job.peers.running(f"the forward pass {job.name}"):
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
    own = _own_keys(k, v, key_mask)
    with _NOTHING if job.peers is None else job.peers.running(f"the backward pass {job.name}"):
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
) -> tuple[Tensor, KeyGradients]:
    dq, dk, dv, _ = _backward(job.with_modifiers(first_head=first_head), saved, own, dtype, no_wait)
    return dq, KeyGradients(dk, dv)


def _own_keys(k: Tensor, v: Tensor, key_mask: Tensor | None) -> Keys:
    if key_mask is None:
        return Keys(k, v, None)
    keep = key_mask[:, :, None, None]  # A weight of zero would not silence a NaN in the padding.
    return Keys(torch.where(keep, k, 0), torch.where(keep, v, 0), key_mask)


def _new_result(job: Job, q: Tensor, v: Tensor) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty(batch, n, heads, v.shape[3], dtype=job.out_dtype)
    return Partial(out, q.new_empty(batch, heads, n, dtype=job.sum_dtype))


def _forward(
    job: Job, q: Tensor, own: Keys, sinks: Tensor | None, result: Partial, await_check: Wait
) -> None:
    program = job.programs.forward
    carry = _NO_CARRY if sinks is None else Carry(lse=result.lse.copy_(sinks[:, None]))
    if program.only_band is not None and job.modifying is None and job.ring_peers is None:
        job.backend.forward(q, Block(*own, program.only_band), job.settings, carry, result)
        await_check()
        return
    kernels = _ForwardKernels(job, q, carry, result)
    run(program, own, job.carrier(program, own, await_check), kernels.launch, None, job.modifying)
    if not program.launches:
        result.out.zero_()
        if sinks is None:
            result.lse.fill_(-math.inf)


def _backward(
    job: Job, saved: Saved, own: Keys, dtype: torch.dtype, await_check: Wait
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `backward`, with dK and dV in `dtype`."""
    program = job.programs.backward
    work = job.backend.Backward(saved, job.settings) if program.launches else None
    direct = job.modifying is None and job.ring_peers is None
    if work is not None and program.only_band is not None and direct:
        dk, dv = work.step(Block(*own, program.only_band), dtype, True)
        await_check()
        return work.finish(), dk, dv, work.delta
    dk, dv = result = KeyGradients(_empty_like(own.k, dtype), _empty_like(own.v, dtype))
    kernels = _BackwardKernels(work, result)
    carrier = job.carrier(program, own, await_check)
    run(program, own, carrier, kernels.launch, kernels.finish, job.modifying)
    if work is not None:
        return kernels.dq, dk, dv, work.delta
    # No query sees a key, so the output is zero.
    delta = torch.zeros_like(saved.lse) if saved.dlse is None else -saved.dlse
    return saved.q.new_zeros(saved.q.shape), dk, dv, delta


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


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
    """The backend's backward pass, and the dK and dV of own keys that it ends in."""

    dq: Tensor  # After the last launch.

    def __init__(self, work: Backward | None, result: KeyGradients) -> None:
        self.work, self.result = work, result

    def launch(self, launch: Launch, block: Block, sums: KeyGradients | None) -> None:
        assert self.work is not None
        if sums is None:
            assert isinstance(launch.keys, range)
            sums = self.result.cut(launch.keys)
        self.work.step(block, sums.dk.dtype, launch.last, Gradients(*sums, launch.add))
        if launch.last:  # Rounding dQ helps to hide the return of the last gradients.
            self.dq = self.work.finish()

    def finish(self, keys: range, sums: KeyGradients | None) -> None:
        dk, dv = self.result.cut(keys)
        if sums is None:
            dk.zero_()
            dv.zero_()
        else:
            dk.copy_(sums.dk)
            dv.copy_(sums.dv)
