"""The forward loop and the backward loop, which run any plan. One device is a ring of one.

Each turn of a loop posts one exchange, launches the kernel that hides it, and then waits. Buffers
come from the allocator on the kernels' stream, and are let go only after that wait.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.steps import Plan, Step
from ring_attention.runtime.head_split import HeadSplit
from ring_attention.runtime.traffic import Keys, Parts, Traffic, add, add_all
from ring_attention.transport import Transport
from ring_attention.transport.base import Wait
from ring_kernels.band import visible_pairs
from ring_kernels.contract import Backend, Block, Carry, Partial, Saved, Settings, accumulator_dtype

# An H100's multiprocessor computes about 150 FLOPs in the time that it copies a byte. So this many
# of its 132 finish a transfer in half the kernel's time, which leaves room for a late peer.
_SMS_PER_BYTE_PER_FLOP = 2 * 150 * 132
_NO_CARRY = Carry()
_NO_RANGE = nullcontext()


class Job(NamedTuple):
    """How one call runs."""

    plan: Plan
    busy: Sequence[int]  # The steps that launch a kernel, ascending.
    transport: Transport
    backend: Backend
    settings: Settings
    flops_per_pair: int  # Of the forward pass. 0 if transfers need no multiprocessors.
    split: HeadSplit | None

    @property
    def nbytes(self) -> int:
        """About how much memory the job holds on to, its plan included."""
        return self.plan.nbytes


def _agreed() -> None:
    """Stands for a ranks' check that is over, or off."""


def forward(
    job: Job,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    await_check: Wait = _agreed,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of this rank's queries.

    `await_check` is called once, before anything is sent. It raises if the ranks disagree.
    """
    await_check()
    split = job.split
    if split is None:
        return _forward(job, q, _own_keys(k, v, key_mask), sinks)
    (q,), own = _to_heads(split, [q], k, v, key_mask)
    out, lse = _forward(job, q, own, None if sinks is None else split.own_heads(sinks))
    out, lse = split.to_tokens([out, lse.mT], [])
    return out, lse.mT.contiguous()


def backward(
    job: Job,
    saved: Saved,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    await_check: Wait = _agreed,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV and delta of this rank's tokens. `await_check` is as for `forward`."""
    await_check()
    split = job.split
    if split is None:
        return _backward(job, saved, _own_keys(k, v, key_mask))
    # Ranks may differ in whether their loss uses the log-sum-exp, but must trade alike.
    dlse = torch.zeros_like(saved.lse) if saved.dlse is None else saved.dlse
    by_query = [saved.q, saved.out, saved.lse.mT, saved.dout, dlse.mT]
    (q, out, lse, dout, dlse), own = _to_heads(split, by_query, k, v, key_mask)
    saved = Saved(q, out, lse.mT.contiguous(), dout, dlse.mT.contiguous())
    dq, dk, dv, delta = _backward(job, saved, own)
    dq, delta, dk, dv = split.to_tokens([dq, delta.mT], [dk, dv])
    return dq, dk, dv, delta.mT


def _forward(job: Job, q: Tensor, own: Keys, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, n, heads, _ = q.shape
    steps, busy, dtype = job.plan.steps, job.busy, q.dtype
    wide = accumulator_dtype(dtype)
    out = q.new_empty((batch, n, heads, own[1].shape[3]), dtype=job.backend.output_dtype(dtype))
    lse = q.new_empty((batch, heads, n), dtype=wide)
    running = out if len(busy) < 2 or out.dtype == wide else torch.empty_like(out, dtype=wide)
    carry = _NO_CARRY if sinks is None else Carry(lse=lse.copy_(sinks[:, None]))

    traffic = Traffic(job.transport, steps, own, "forward") if len(steps) > 1 else None
    keys, in_flight = own, 0
    for index, step in enumerate(steps):
        with _range("forward", index):
            if traffic:
                coming = traffic.fetch(index + 1)
                in_flight = traffic.post(index)
            if step.band is not None and busy:
                last = index == busy[-1]
                result = Partial(out if last else running, lse)
                block = _block(keys, step, _spare_sms(job, step, in_flight, 1))
                job.backend.forward(q, block, job.settings, carry, result)
                carry = carry if last else Carry(running, lse)
            if traffic:
                traffic.wait()
                keys = coming

    if not busy:
        out.zero_()
        if sinks is None:
            lse.fill_(-math.inf)
    return out, lse


def _backward(job: Job, saved: Saved, own: Keys) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    steps, busy, wide = job.plan.steps, job.busy, saved.lse.dtype
    last = 0 if 0 in busy else max(busy, default=0)  # The last kernel to run.
    traffic = Traffic(job.transport, steps, own, "backward")
    keys = traffic.fetch(1)
    traffic.post(1)
    work = job.backend.Backward(saved, job.settings) if busy else None
    traffic.wait()

    grads: Sequence[Tensor] = ()  # dK and dV of the block in hand.
    home: Parts = []  # Those of own keys that other ranks found.
    for index in (*range(1, len(steps)), 0):  # Own keys come last, and hide the final transfer.
        step, previous = steps[index], steps[index - 1]
        with _range("backward", index):
            coming = traffic.fetch(index + 1) if index else own
            relayed = traffic.relay(grads, step)
            home += traffic.return_home(grads, previous)
            in_flight = traffic.post(index)
            if work is not None and step.band is not None:
                final = index == 0 and not home  # Nothing will be added to these dK and dV.
                block = _block(keys, step, _spare_sms(job, step, in_flight, 2.5))
                grads = work.step(block, own[0].dtype if final else wide, index == last)
            else:
                grads = () if relayed else traffic.gradients(step.keys, zeroed=True)
            traffic.wait()

            if relayed:
                grads = add(relayed, grads, step.offset)
            if index and sum(part[0].shape[1] for part, _ in home) > steps[0].keys:
                home = [(traffic.merge(home), 0)]
            keys = coming

    dk, dv = (grad.to(own[0].dtype) for grad in add_all(grads, home))
    if work is not None:
        return work.finish(), dk, dv, work.delta
    delta = torch.zeros_like(saved.lse) if saved.dlse is None else -saved.dlse
    return saved.q.new_zeros(saved.q.shape), dk, dv, delta


def _spare_sms(job: Job, step: Step, in_flight: int, effort: float) -> int:
    """What a kernel of `effort` times the forward FLOPs leaves to a transfer of `in_flight` bytes.

    Four keep a link busy behind a long kernel. A short one gives up more, or the transfer would
    outlast it.
    """
    if not (in_flight and job.flops_per_pair):
        return 0
    assert step.band is not None
    flops = effort * job.flops_per_pair * step.band.memo(visible_pairs)
    return 4 * min(8, math.ceil(_SMS_PER_BYTE_PER_FLOP * in_flight / flops / 4))


def _block(keys: Keys, step: Step, spare_sms: int) -> Block:
    (k, v, key_mask), band = keys, step.band
    assert band is not None
    if band.keys != step.keys:
        read = slice(step.offset, step.offset + band.keys)
        k, v, key_mask = k[:, read], v[:, read], None if key_mask is None else key_mask[:, read]
    return Block(k, v, None if key_mask is None else key_mask.contiguous(), band, spare_sms)


def _own_keys(k: Tensor, v: Tensor, key_mask: Tensor | None) -> Keys:
    if key_mask is None:
        return k, v, None
    # A weight of zero would not silence a NaN in the padding.
    keep = key_mask[:, :, None, None]
    return torch.where(keep, k, 0), torch.where(keep, v, 0), key_mask


def _to_heads(
    split: HeadSplit, by_query: Sequence[Tensor], k: Tensor, v: Tensor, key_mask: Tensor | None
) -> tuple[list[Tensor], Keys]:
    if key_mask is None:
        *joined, k, v = split.to_heads(by_query, [k, v])
        return joined, (k, v, None)
    for_each = key_mask[:, :, None].expand(-1, -1, split.size)
    *joined, k, v, key_mask = split.to_heads(by_query, [k, v, for_each])
    return joined, _own_keys(k, v, key_mask[:, :, 0])


def _range(direction: str, index: int) -> AbstractContextManager[object]:
    if not torch.autograd._profiler_enabled():  # An idle range would cost as much as a launch.
        return _NO_RANGE
    return torch.profiler.record_function(f"ring_attention {direction} step {index}")
