"""The two passes of attention over a selection, a run of queries at a time."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.runtime import sinks as sink_logits
from ring_attention.runtime.call import Call
from ring_attention.runtime.call_masks import Masks
from ring_attention.runtime.jobs import shapes_of
from ring_attention.runtime.options import apply_sign, is_deterministic, kernel_settings
from ring_attention.runtime.passes import own_keys
from ring_attention.runtime.preparation import Rings
from ring_attention.runtime.sparse.absorption import Projections
from ring_attention.runtime.sparse.gather import Gather, Sight, check_rings, plan_gather
from ring_attention.runtime.sparse.indices import select_rows, spans_of
from ring_attention.runtime.workspace import Keys
from ring_attention.transport.check.calls import Announced
from ring_kernels.contract import Partial, Rows, Saved, Settings, accumulator_dtype
from ring_kernels.reference import without_autocast
from ring_kernels.sparse_choice import choose_sparse
from ring_kernels.sparse_contract import (
    QueryGradients,
    Selected,
    SparseBackend,
    SparseFeatures,
    Sums,
)

RUN_INDICES = 2**25  # A run of queries has at most so many indices,
RUN_ABSORBED = 2**29  # and so many numbers once it is absorbed.
# Up to so many bytes of absorbed queries' output are saved. More are computed again.
SAVED_BYTES = 2**31


class Sparsity(NamedTuple):
    """What a selection adds to a `Call`. With a latent, that call's V has no columns."""

    indices: Tensor
    key_up: Tensor | None
    value_up: Tensor | None
    block: int
    distinct: bool
    latent: int | None  # The columns of K that are V.

    @property
    def projections(self) -> Projections | None:
        if self.key_up is None or self.value_up is None:
            return None
        return Projections(self.key_up, self.value_up)

    @property
    def needs_grad(self) -> bool:
        """Whether autograd records the call for the sake of the projections."""
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.projections or ())


class SparseJob(NamedTuple):
    """How one kind of call over a selection runs."""

    gather: Gather
    sights: list[Sight]
    backend: SparseBackend
    settings: Settings
    name: str = ""

    @property
    def nbytes(self) -> int:
        return self.gather.nbytes + sum(2 * x.positions.table.nbytes for x in self.sights)


class Attending(NamedTuple):
    """The `Work` of attention over a selection."""

    d: int  # Of K.
    block: int
    latent: int | None
    value_size: int | None  # Of each head, if there are up-projections.

    @staticmethod
    def of(call: Call, sparsity: Sparsity) -> "Attending":
        latent, value_up = sparsity.latent, sparsity.value_up
        return Attending(
            int(call.tensors.k.shape[3]),
            int(sparsity.block),
            None if latent is None else int(latent),
            None if value_up is None else int(value_up.shape[1]),
        )

    def operation(self, backward: bool) -> str:
        return f"the {'backward' if backward else 'forward'} pass over a selection"

    def compared(self) -> dict[str, object]:
        return {
            "the keys' size": self.d,
            "the selection's block": self.block,
            "the latent's size": self.latent,
            "the size of value_up's heads": self.value_size,
        }

    def check_rings(self, rings: Rings) -> None:
        check_rings(rings)

    def backend(self, call: Call) -> SparseBackend:
        tensors, options = call.tensors, call.options
        features = SparseFeatures(
            dtype=tensors.q.dtype,
            d=self.d,
            dv=self.latent or int(tensors.v.shape[3]),
            group=int(tensors.q.shape[2]) // int(tensors.k.shape[2]),
            block=self.block,
            latent=self.latent is not None,
            softcap=options.softcap is not None,
            key_mask=tensors.key_mask is not None and self.block > 1,
            deterministic=is_deterministic(options),
        )
        return choose_sparse(options.backend, tensors.q.device, features)

    def prepare(
        self, call: Call, masks: Masks, rings: Rings | None, backend: SparseBackend
    ) -> SparseJob:
        gather = plan_gather(masks.bound, rings, shapes_of(call))
        sights = gather.sights(masks.bound)
        settings = kernel_settings(call.options, call.tensors.q.shape[3])
        return SparseJob(gather, sights, backend, settings._replace(keys_per_query=_reach(sights)))


def _reach(sights: list[Sight]) -> float:
    """The rows from a query's first key to its last, on average. Its selection lies among them."""
    if not sights:
        return 0.0
    start, end = torch.stack([sight.band.ranges for sight in sights]).unbind(2)
    first = start.masked_fill(start == end, sights[0].band.keys).amin(0)
    last = end.masked_fill(start == end, 0).amax(0)
    return (last - first).clamp(min=0).double().mean().item()


class Results(NamedTuple):
    """What the forward pass gives."""

    out: Tensor
    lse: Tensor
    absorbed: Tensor  # The output before `value_up`. It has no columns unless it is saved.


class InputGradients(NamedTuple):
    """What the backward pass gives. That of a tensor that the call lacks is empty."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor
    dkey_up: Tensor
    dvalue_up: Tensor


def new_results(call: Call, sparsity: Sparsity, backend: SparseBackend) -> Results:
    """Uninitialised results of the forward pass."""
    q, latent, value_up = call.tensors.q, sparsity.latent, sparsity.value_up
    (batch, n, heads, _), kept = q.shape, backend.output_dtype(q.dtype)
    size = call.tensors.v.shape[3] if latent is None else latent
    lse = q.new_empty(batch, heads, n, dtype=accumulator_dtype(q.dtype))
    if value_up is None:
        out, saved = q.new_empty(batch, n, heads, size, dtype=kept), 0
    else:
        out = q.new_empty(batch, n, heads, value_up.shape[1])
        fits = call.options.needs_grad and batch * n * heads * size * kept.itemsize <= SAVED_BYTES
        saved = size if fits else 0
    return Results(out, lse, q.new_empty(batch, n, heads, saved, dtype=kept))


def forward(
    sparsity: Sparsity, call: Call, job: SparseJob, announced: Announced
) -> tuple[Results, int]:
    """The results, and the call id by which the backward pass names this one."""
    work, tensors = _Forward(call, sparsity, job), call.tensors
    own = own_keys(tensors.k, tensors.v, tensors.key_mask)
    with without_autocast(tensors.q.device):
        job.gather.forward(job.name, own, work.visit, announced.await_check)
    return work.finish(), announced.call_id


def backward(
    sparsity: Sparsity, saved: Saved, call: Call, job: SparseJob, announced: Announced
) -> InputGradients:
    """The gradients of this rank's tensors. With projections, `saved.out` is `absorbed`."""
    work, tensors = _Backward(call, sparsity, job, saved), call.tensors
    own = own_keys(tensors.k, tensors.v, tensors.key_mask)
    with without_autocast(tensors.q.device):
        gradients = job.gather.backward(job.name, own, work.visit, announced.await_check)
    return work.finish(gradients)


class _Run(NamedTuple):
    """Some heads of some consecutive queries, with their keys."""

    tokens: slice
    heads: slice
    q: Tensor  # As the call has them, but for the sign of the scale.
    keys: Selected
    projections: Projections | None

    def cut(self, x: Tensor) -> Tensor:
        return x[:, self.tokens, self.heads]

    def cut_statistics(self, x: Tensor) -> Tensor:
        return x[:, self.heads, self.tokens]


class _Pass:
    def __init__(self, call: Call, sparsity: Sparsity, job: SparseJob) -> None:
        self.call, self.sparsity, self.job, sinks = call, sparsity, job, call.tensors.sinks
        self._sinks = None if sinks is None else sink_logits.bounded(sinks).contiguous()
        self.sees_keys = bool(job.sights) and sparsity.indices.numel() > 0

    def runs(self, keys: Keys, served: range | None) -> Iterator[_Run]:
        """The runs of queries for the K/V heads of `keys`, which serve these query heads."""
        if not self.sees_keys:
            return
        q, sparsity, projections = self.call.tensors.q, self.sparsity, self.sparsity.projections
        served = served or range(q.shape[2])
        heads, indices = slice(served.start, served.stop), sparsity.indices
        if indices.shape[2] > 1:
            group = len(served) // keys.k.shape[2]
            indices = indices[:, :, served.start // group : served.stop // group]
        size = RUN_INDICES // (indices[:, 0].numel() * len(self.job.sights))
        if projections is not None:
            projections = projections.of_heads(heads)
            size = min(size, RUN_ABSORBED // (len(q) * len(served) * keys.k.shape[3]))
        bands = [sight.positions.on(q.device) for sight in self.job.sights]
        for tokens in even_runs(q.shape[1], size):
            spans = spans_of(indices[:, tokens], sparsity.block, sparsity.distinct)
            seen = [x[..., tokens] for x in bands]
            selected = select_rows(spans, sparsity.block, seen, keys, sparsity.latent)
            queries = apply_sign(q[:, tokens, heads], self.call.options)
            yield _Run(tokens, heads, queries, selected, projections)

    def attend(self, run: _Run, q: Tensor) -> Partial:
        sinks = None if self._sinks is None else self._sinks[run.heads]
        return self.job.backend.forward(q, run.keys, self.job.settings, sinks)


def even_runs(count: int, most: int) -> list[slice]:
    """`count` queries in as few runs of `most` as can be, so that the last is no short one."""
    runs = -(-count // max(most, 1))
    return [slice(count * index // runs, count * (index + 1) // runs) for index in range(runs)]


class _Forward(_Pass):
    @cached_property
    def _results(self) -> Results:
        """A run that has all queries gives its own tensors, and then these are never made."""
        return new_results(self.call, self.sparsity, self.job.backend)

    def visit(self, keys: Keys, served: range | None, gradients: Rows | None) -> None:
        for run in self.runs(keys, served):
            projections = run.projections
            out, lse = self.attend(run, run.q if projections is None else projections.absorb(run.q))
            if projections is None and run.q.shape == self.call.tensors.q.shape:
                self._results = Results(out, lse, out.new_empty(*out.shape[:3], 0))
                continue
            results = self._results
            run.cut(results.out).copy_(out if projections is None else projections.expand(out))
            run.cut_statistics(results.lse).copy_(lse)
            if results.absorbed.shape[3]:
                run.cut(results.absorbed).copy_(out)

    def finish(self) -> Results:
        results = self._results
        if not self.sees_keys:
            results.out.zero_()
            results.absorbed.zero_()
            results.lse.fill_(-math.inf)
        if self.call.tensors.sinks is not None:
            sink_logits.restore_lse(results.lse, self.call.tensors.sinks)
        return results


class _Backward(_Pass):
    def __init__(self, call: Call, sparsity: Sparsity, job: SparseJob, saved: Saved) -> None:
        super().__init__(call, sparsity, job)
        self._saved, lse = saved, saved.lse
        maps = sparsity.projections or (lse.new_empty(0), lse.new_empty(0))
        self._map_sums = Projections(*(lse.new_zeros(x.shape) for x in maps))

    @cached_property
    def _found(self) -> QueryGradients:
        """As `_Forward._results`."""
        q, lse = self._saved.q, self._saved.lse
        return QueryGradients(q.new_empty(q.shape), lse.new_empty(lse.shape))

    def visit(self, keys: Keys, served: range | None, gradients: Rows | None) -> None:
        assert gradients is not None
        dk, dv = (self._saved.lse.new_zeros(x.shape) for x in gradients)
        sums = Sums(dk, dv if self.sparsity.latent is None else None)
        for run in self.runs(keys, served):
            dq, delta = self._differentiate(run, sums)
            dq = apply_sign(dq, self.call.options)
            if dq.shape == self._saved.q.shape:
                self._found = QueryGradients(dq, delta)
            else:
                run.cut(self._found.dq).copy_(dq)
                run.cut_statistics(self._found.delta).copy_(delta)
        gradients.k.copy_(dk)
        gradients.v.copy_(dv)

    def _differentiate(self, run: _Run, sums: Sums) -> tuple[Tensor, Tensor]:
        saved, job, projections = self._saved, self.job, run.projections
        lse, dout = run.cut_statistics(saved.lse), run.cut(saved.dout)
        dlse = None if saved.dlse is None else run.cut_statistics(saved.dlse)
        if projections is None:
            own = Saved(run.q, run.cut(saved.out), lse, dout, dlse)
            return job.backend.backward(own, run.keys, job.settings, sums)
        q = projections.absorb(run.q)
        out = run.cut(saved.out) if saved.out.shape[3] else self.attend(run, q).out
        own = Saved(q, out, lse, projections.absorb_gradient(dout), dlse)
        dq, delta = job.backend.backward(own, run.keys, job.settings, sums)
        self._map_sums.of_heads(run.heads).add_gradients(run.q, dq, out, dout)
        return projections.expand_gradient(dq), delta

    def finish(self, gradients: Rows) -> InputGradients:
        saved, sinks, (dq, delta) = self._saved, self.call.tensors.sinks, self._found
        if not self.sees_keys:
            dq.zero_()
            delta = delta.zero_() if saved.dlse is None else -saved.dlse
        dsinks = delta.new_empty(0)
        if sinks is not None:
            dsinks = sink_logits.gradient(sinks, saved.lse, delta)
        return InputGradients(dq, *gradients, dsinks, *(x.to(dq.dtype) for x in self._map_sums))
