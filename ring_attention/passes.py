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

from ring_attention.heads import HeadSplit
from ring_attention.plan import Piece, Plan, Step
from ring_attention.transport import LostPeerError, Transport, Wait
from ring_kernels.contract import Backend, Block, Carry, Partial, Saved, Settings, accumulator_dtype

Keys = tuple[Tensor, Tensor, Tensor | None]  # K, V and the key mask.
Parts = list[tuple[Sequence[Tensor], int]]  # dK and dV of runs of keys, and where each starts.
_NO_CARRY = Carry()
_NO_RANGE = nullcontext()


class Job(NamedTuple):
    """How one call runs."""

    plan: Plan
    busy: Sequence[int]  # The steps that launch a kernel, ascending.
    transport: Transport
    backend: Backend
    settings: Settings
    sharing: Settings  # For a kernel that runs beside a transfer.
    split: HeadSplit | None


def forward(
    job: Job, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of this rank's queries."""
    split = job.split
    if split is None:
        return _forward(job, q, _own_keys(k, v, key_mask), sinks)
    (q,), own = _to_heads(split, [q], k, v, key_mask)
    out, lse = _forward(job, q, own, None if sinks is None else split.own_heads(sinks))
    out, lse = split.to_tokens([out, lse.mT], [])
    return out, lse.mT.contiguous()


def backward(
    job: Job, saved: Saved, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV and delta of this rank's tokens."""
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

    traffic = _Traffic(job, own, "forward") if len(steps) > 1 else None
    keys, settings = own, job.settings
    for index, step in enumerate(steps):
        with _range("forward", index):
            if traffic:
                coming = traffic.fetch(index + 1)
                settings = job.sharing if traffic.post(index) else job.settings
            if step.band is not None and busy:
                last = index == busy[-1]
                result = Partial(out if last else running, lse)
                job.backend.forward(q, _block(keys, step), settings, carry, result)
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
    last = 0 if 0 in busy else max(busy, default=0)
    traffic = _Traffic(job, own, "backward")
    keys = traffic.fetch(1)
    traffic.post(1)
    talks = any(step.sends or step.receives for step in steps)
    work = job.backend.Backward(saved, job.sharing if talks else job.settings) if busy else None
    traffic.wait()

    grads: Sequence[Tensor] = ()  # dK and dV of the block in hand.
    home: Parts = []  # Those of own keys that other ranks found.
    for index in (*range(1, len(steps)), 0):  # Own keys come last, and hide the final transfer.
        step, previous = steps[index], steps[index - 1]
        with _range("backward", index):
            coming = traffic.fetch(index + 1) if index else own
            relayed = traffic.relay(grads, step)
            home += traffic.return_home(grads, previous)
            traffic.post(index)
            if work is not None and step.band is not None:
                dtype = wide if index or home else own[0].dtype
                grads = work.step(_block(keys, step), dtype, index == last)
            else:
                grads = () if relayed else traffic.gradients(step.keys, zeroed=True)
            traffic.wait()

            if relayed:
                grads = _add(relayed, grads, step.offset)
            if index and sum(part[0].shape[1] for part, _ in home) > steps[0].keys:
                home = [(traffic.merge(home), 0)]
            keys = coming

    dk, dv = (grad.to(own[0].dtype) for grad in _add_all(grads, home))
    if work is not None:
        return work.finish(), dk, dv, work.delta
    delta = torch.zeros_like(saved.lse) if saved.dlse is None else -saved.dlse
    return saved.q.new_zeros(saved.q.shape), dk, dv, delta


class _Traffic:
    """The messages of one pass, collected into one exchange a step.

    On the wire a block is `(keys, batch, kv_heads, d + dv)`, and its key mask `(keys, batch)`, so
    that any run of keys is one contiguous message.
    """

    def __init__(self, job: Job, own: Keys, direction: str) -> None:
        self._job, self._own, self._direction = job, own, direction
        self._index = 0  # The step of the exchange in flight.
        self._source: Sequence[Tensor] = ()  # The block that the next fetch sends from.
        self._sends: list[tuple[int, Tensor]] = []
        self._receives: list[tuple[int, Tensor]] = []
        self._wait: Wait | None = None

    def fetch(self, index: int) -> Keys:
        """Queue the transfers of step `index`'s keys. After the last step come own keys again."""
        steps, (k, v, key_mask) = self._job.plan.steps, self._own
        if index == len(steps):
            return self._own
        step = steps[index]
        batch, _, heads, d = k.shape
        if step.sends and not step.relayed and not self._source:
            packed = torch.cat([k.transpose(0, 1), v.transpose(0, 1)], dim=3).contiguous()
            self._source = [packed] if key_mask is None else [packed, key_mask.T.contiguous()]
        block = [k.new_empty((step.keys, batch, heads, d + v.shape[3]))]
        if key_mask is not None:
            block.append(key_mask.new_empty((step.keys, batch)))
        self._sends += _messages(self._source, step.sends, dim=0)
        self._receives += _messages(block, step.receives, dim=0)
        if index + 1 < len(steps) and steps[index + 1].relayed:
            self._source = block
        k, v = block[0].transpose(0, 1).tensor_split([d], dim=3)
        return k, v, None if key_mask is None else block[1].T

    def relay(self, grads: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        """Queue `grads` to follow their block. Returns what earlier ranks found for `step`'s."""
        if not step.relayed:
            return ()
        arriving = self.gradients(step.keys)
        self._sends += _messages(grads, step.sends, dim=1)
        self._receives += _messages(arriving, step.receives, dim=1)
        return arriving

    def return_home(self, grads: Sequence[Tensor], step: Step) -> Parts:
        """Queue what is finished of `step`'s `grads`. Returns those of own keys."""
        self._sends += _messages(grads, step.returns, dim=1)
        arriving = []
        for peer, start, stop in step.returned:
            buffers = self.gradients(stop - start)
            self._receives += [(peer, x) for x in buffers]
            arriving.append((buffers, start))
        return arriving

    def gradients(self, keys: int, zeroed: bool = False) -> Sequence[Tensor]:
        """New fp32 dK and dV for `keys` keys."""
        k, v, _ = self._own
        make, wide = k.new_zeros if zeroed else k.new_empty, accumulator_dtype(k.dtype)
        return [make((x.shape[0], keys, *x.shape[2:]), dtype=wide) for x in (k, v)]

    def merge(self, parts: Parts) -> Sequence[Tensor]:
        """`parts` as one dK and dV of all own keys, which bounds their memory."""
        keys = self._job.plan.steps[0].keys
        whole = parts[0][0][0].shape[1] == keys
        return _add_all(parts.pop(0)[0] if whole else self.gradients(keys, zeroed=True), parts)

    def post(self, index: int) -> bool:
        """Start what is queued for step `index`. Returns whether that was anything."""
        sends, receives, self._sends, self._receives = self._sends, self._receives, [], []
        self._index = index
        try:
            self._wait = self._job.transport.exchange(sends, receives)
        except LostPeerError as error:
            raise self._located(error) from error.__cause__
        return bool(sends or receives)

    def wait(self) -> None:
        """Make later work wait for what was posted."""
        assert self._wait is not None
        try:
            self._wait()
        except LostPeerError as error:
            raise self._located(error) from error.__cause__
        self._wait = None  # It holds on to the buffers.

    def _located(self, error: LostPeerError) -> LostPeerError:
        return LostPeerError(f"At step {self._index} of the {self._direction} pass: {error}")


def _messages(
    tensors: Sequence[Tensor], pieces: Sequence[Piece], dim: int
) -> list[tuple[int, Tensor]]:
    return [(peer, _span(x, dim, a, b - a)) for peer, a, b in pieces for x in tensors]


def _span(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x if x.shape[dim] == length else x.narrow(dim, start, length)


def _add(totals: Sequence[Tensor], parts: Sequence[Tensor], offset: int) -> Sequence[Tensor]:
    for total, part in zip(totals, parts, strict=False):  # There may be no parts.
        _span(total, 1, offset, part.shape[1]).add_(part)
    return totals


def _add_all(totals: Sequence[Tensor], parts: Parts) -> Sequence[Tensor]:
    """Add up `parts`, letting go of each."""
    while parts:
        _add(totals, *parts.pop())
    return totals


def _block(keys: Keys, step: Step) -> Block:
    (k, v, key_mask), band = keys, step.band
    assert band is not None
    if band.keys != step.keys:
        read = slice(step.offset, step.offset + band.keys)
        k, v, key_mask = k[:, read], v[:, read], None if key_mask is None else key_mask[:, read]
    return Block(k, v, None if key_mask is None else key_mask.contiguous(), band)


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
