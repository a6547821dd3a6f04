"""The forward loop and the backward loop. One device is a ring of one."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.plan import Plan
from ring_attention.transport import Transport
from ring_kernels.contract import Backend, Block, Carry, Partial, Saved, Settings, accumulator_dtype


class Job(NamedTuple):
    """How one call runs."""

    plan: Plan
    transport: Transport
    backend: Backend
    settings: Settings


def forward(
    job: Job, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, sinks: Tensor | None
) -> Partial:
    """Fold every block of keys into this rank's queries."""
    batch, n, heads, _ = q.shape
    wide = accumulator_dtype(q.dtype)
    out = q.new_empty((batch, n, heads, v.shape[-1]), dtype=job.backend.output_dtype(q.dtype))
    lse = q.new_empty((batch, heads, n), dtype=wide)
    carry = Carry() if sinks is None else Carry(lse=lse.copy_(sinks[:, None]))

    busy = [hop for hop, step in enumerate(job.plan) if step.band is not None and batch]
    running = out if len(busy) < 2 or out.dtype == wide else torch.empty_like(out, dtype=wide)
    for hop, block in enumerate(_circulate(job, _own_block(k, v, key_mask))):
        if hop in busy:
            result = Partial(out if hop == busy[-1] else running, lse)
            job.backend.forward(q, _visible(block, job, hop), job.settings, carry, result)
            carry = Carry(running, lse)

    if not busy:
        out.zero_()
        if sinks is None:
            lse.fill_(-math.inf)
    return Partial(out, lse)


def backward(
    job: Job, saved: Saved, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV and delta. fp32 dK and dV follow their block, one step behind, to its owner."""
    size = job.transport.size
    dtype = k.dtype if size == 1 else saved.lse.dtype
    hops = [*range(1, size), 0]  # This rank's own block comes last, and hides the final transfer.
    busy = [hop for hop in hops if job.plan[hop].band is not None and len(k)]
    work = job.backend.Backward(saved, job.settings) if busy else None

    own = _own_block(k, v, key_mask)
    blocks = _circulate(job, own)
    next(blocks)
    arriving = None
    for hop in hops:
        block = next(blocks) if hop else own
        if work is not None and hop in busy:
            grads: Sequence[Tensor] = work.step(_visible(block, job, hop), dtype, hop == busy[-1])
        else:
            grads = [x.new_zeros(x.shape, dtype=dtype) for x in block[:2]]
        if arriving is not None:
            for grad, earlier in zip(grads, arriving(), strict=True):
                grad += earlier
        if hop:
            arriving = _shift(job, grads, hop)

    dk, dv = (grad.to(k.dtype) for grad in grads)
    if work is not None:
        return work.finish(), dk, dv, work.delta
    delta = torch.zeros_like(saved.lse) if saved.dlse is None else -saved.dlse
    return saved.q.new_zeros(saved.q.shape), dk, dv, delta


def _own_block(k: Tensor, v: Tensor, key_mask: Tensor | None) -> Sequence[Tensor]:
    if key_mask is None:
        return k, v
    # A weight of zero would not silence a NaN in the padding.
    keep = key_mask[:, :, None, None]
    return torch.where(keep, k, 0), torch.where(keep, v, 0), key_mask.contiguous()


def _visible(block: Sequence[Tensor], job: Job, hop: int) -> Block:
    band = job.plan[hop].band
    assert band is not None
    return Block(block[0], block[1], block[2] if len(block) > 2 else None, band)


def _circulate(job: Job, block: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Each rank's block in turn, the next one under way while the caller works."""
    for hop in range(job.transport.size - 1):
        arriving = _shift(job, block, hop)
        yield block
        block = arriving()
    yield block


def _shift(job: Job, tensors: Sequence[Tensor], hop: int) -> Callable[[], Sequence[Tensor]]:
    """Pass `tensors` on. The result waits for those that the previous rank holds at `hop`."""
    rank, size = job.transport.rank, job.transport.size
    keys = job.plan[(hop + 1) % size].keys
    buffers = [x.new_empty((len(x), keys, *x.shape[2:])) for x in tensors]
    wait = job.transport.exchange(
        [((rank + 1) % size, x) for x in tensors], [((rank - 1) % size, x) for x in buffers]
    )

    def arrived() -> Sequence[Tensor]:
        wait()
        return buffers

    return arrived
