"""The step contract around kernels that carry nothing and write 16 bits.

Each step's share of a result is therefore rounded once, and the shares are summed in fp32. The
errors of independent shares add up to about one rounding of their sum, however many there are.
"""

import functools
import math

import torch
from torch import Tensor

from ring_kernels.contract import (
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
    new_gradients,
)
from ring_kernels.cudnn import rows
from ring_kernels.cudnn.key_parts import count_parts, in_parts
from ring_kernels.cudnn.operands import Form, fits, form_of
from ring_kernels.cudnn.plans import plan_for


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    q = block.of_heads(q)
    form, band, parts = form_of(q, block, settings), block.band, count_parts(q, block.band)
    if parts > 1:
        q, band = q.repeat(1, parts, 1, 1), band.memo(in_parts, parts)
    share = Partial(block.of_heads(result.out), block.of_heads(result.lse, 1))
    is_whole = parts == 1 and carry.out is None and carry.lse is None
    direct = is_whole and _can_write(share.out, q.dtype, form.dv)
    if not direct:
        batch, n, heads, _ = q.shape
        share = Partial(q.new_empty(batch, n, heads, form.dv), share.lse.new_empty(batch, heads, n))
    with torch.accelerator.device_index(q.device.index):
        q, (k, v) = form.queries(q), form.keys(block)
        plan_for(band, q, k, v).forward(q, k, v, share, form.scale)
        if form.mask_factor:
            share.lse.masked_fill_(share.lse < form.least_lse, -math.inf)
        if not direct:
            rows.merge(share, carry, result, 0 if block.heads is None else block.heads.start)


class Backward:
    def __init__(self, saved: Saved, settings: Settings) -> None:
        self._saved, self._settings = saved, settings
        self._fitted: dict[Form, Saved] = {}
        self._begun: set[range | None] = set()  # The heads that have had a step.
        self._dq: dict[torch.dtype, Tensor] = {}  # The result, and the fp32 sums between steps.

    @functools.cached_property
    def delta(self) -> Tensor:
        out, dout, dlse = self._saved.out, self._saved.dout, self._saved.dlse
        with torch.accelerator.device_index(out.device.index):
            products = rows.products(out, dout)
        return products if dlse is None else products.sub_(dlse)

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        form = form_of(block.of_heads(self._saved.q), block, self._settings)
        saved, (k, v) = self._saved_for(form, block), form.keys(block)
        dk, dv, add = new_gradients(block, dtype) if into is None else into
        dq = self._dq_of(block, k.dtype if last else torch.float32)
        begun = block.heads in self._begun
        self._begun.add(block.heads)

        def target(x: Tensor, size: int, must_change: bool) -> Tensor:
            direct = not must_change and _can_write(x, k.dtype, size)
            return x if direct else k.new_empty(*x.shape[:3], size)

        shares = dq_share, dk_share, dv_share = (
            target(dq, form.d, begun),
            target(dk, form.d, add),
            target(dv, form.dv, add),
        )
        with torch.accelerator.device_index(k.device.index):
            plan = plan_for(block.band, saved.q, k, v)
            plan.backward(saved, k, v, shares, form.scale, self._settings.deterministic)
        for share, x in ((dk_share, dk), (dv_share, dv)):
            if share is not x:
                (x.add_ if add else x.copy_)(share[..., : x.shape[3]])
        if begun:
            sums = self._dq_of(block, torch.float32)
            torch.add(sums, dq_share[..., : dq.shape[3]], alpha=form.shrink, out=dq)
            return dk, dv
        if dq_share is not dq:
            dq.copy_(dq_share[..., : dq.shape[3]])
        if form.shrink != 1:
            dq.mul_(form.shrink)
        return dk, dv

    def finish(self) -> Tensor:
        dq = self._dq[self._saved.q.dtype]
        self._dq, self._fitted = {dq.dtype: dq}, {}  # That frees the sums and the copies.
        return dq

    def _saved_for(self, form: Form, block: Block) -> Saved:
        """The queries' side is fitted once for all steps."""
        if form not in self._fitted:
            self._fitted[form] = form.saved(self._saved)
        whole = self._fitted[form]
        q, out, dout = map(block.of_heads, (whole.q, whole.out, whole.dout))
        dlse = None if whole.dlse is None else block.of_heads(whole.dlse, 1)
        return Saved(q, out, block.of_heads(whole.lse, 1), dout, dlse)

    def _dq_of(self, block: Block, dtype: torch.dtype) -> Tensor:
        if dtype not in self._dq:
            self._dq[dtype] = self._saved.q.new_empty(self._saved.q.shape, dtype=dtype)
        return block.of_heads(self._dq[dtype])


def _can_write(x: Tensor, dtype: torch.dtype, size: int) -> bool:
    return x.dtype == dtype and fits(x, size)
