"""The pass of `select_keys()`: each query's best keys among those that the masks show it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.rules import Rule, bind, combine, packing_of
from ring_attention.runtime.call import Call
from ring_attention.runtime.call_masks import Masks
from ring_attention.runtime.jobs import shapes_of
from ring_attention.runtime.passes import own_keys
from ring_attention.runtime.preparation import Rings
from ring_attention.runtime.sparse.attending import even_runs
from ring_attention.runtime.sparse.gather import Gather, Sight, check_rings, plan_gather
from ring_attention.runtime.workspace import Keys
from ring_attention.transport.check.calls import Announced
from ring_kernels.band import Band, visible_pairs
from ring_kernels.contract import Rows
from ring_kernels.sparse_choice import choose_selector
from ring_kernels.sparse_contract import (
    NONE,
    Candidates,
    Chosen,
    Scoring,
    SelectFeatures,
    Selector,
)
from ring_kernels.sparse_reference import best
from ring_kernels.tables import DeviceTable

RUN_QUERIES = 2**14  # The scores of the keys that so many queries have chosen are held at once.


class _Search(NamedTuple):
    """One launch: a run of queries, in one band."""

    band: Band
    # `(batch or 1, queries)`: for single keys, what takes a row to its position. For blocks, the
    # row at which the first begins.
    offsets: DeviceTable
    forced: bool  # Whether its keys outrank all others.


class _Run(NamedTuple):
    tokens: slice
    searches: list[_Search]


class SelectJob(NamedTuple):
    """How one kind of call selects."""

    gather: Gather
    runs: list[_Run]
    document_starts: DeviceTable | None  # `(batch or 1, queries)`, if blocks are counted from them.
    selector: Selector
    scoring: Scoring
    name: str = ""

    @property
    def nbytes(self) -> int:
        searches = (search for run in self.runs for search in run.searches)
        return self.gather.nbytes + sum(2 * search.band.ranges.nbytes for search in searches)


class Selecting(NamedTuple):
    """The `Work` of `select_keys()`. Its call's V has no columns."""

    scoring: Scoring
    weighted: bool
    always: Rule | None

    def operation(self, backward: bool) -> str:
        return "select_keys()"

    def compared(self) -> dict[str, object]:
        return {
            "top_k": self.scoring.top_k,
            "activation": "relu" if self.scoring.relu else None,
            "block": self.scoring.block,
            "per_head": self.scoring.per_head,
            "whether there are weights": self.weighted,
            "always": self.always,
        }

    def check_rings(self, rings: Rings) -> None:
        check_rings(rings)

    def backend(self, call: Call) -> Selector:
        q, k, masked = call.tensors.q, call.tensors.k, call.tensors.key_mask is not None
        sizes = q.shape[3], q.shape[2], k.shape[2]
        features = SelectFeatures(q.dtype, *sizes, self.scoring, self.weighted, masked)
        return choose_selector(call.options.backend, q.device, features)

    def prepare(
        self, call: Call, masks: Masks, rings: Rings | None, backend: Selector
    ) -> SelectJob:
        # A score is a sum over heads, so they all arrive together.
        gather = plan_gather(masks.bound, rings, shapes_of(call), chunks=1)
        sights = [(sight, False) for sight in gather.sights(masks.bound)]
        if self.always is not None:
            rule = self.always if masks.rule is None else combine("&", self.always, masks.rule)
            sights += [(sight, True) for sight in gather.sights(bind(rule, masks.keywords))]
        starts = None
        if self.scoring.block > 1 and sights:
            starts = packing_of(masks.rule, masks.keywords).intervals(gather.queries)[:, 0]
        runs = []
        for tokens in even_runs(len(gather.queries), RUN_QUERIES):
            searches = (_search(sight, tokens, starts, forced) for sight, forced in sights)
            runs.append(_Run(tokens, [x for x in searches if visible_pairs(x.band)]))
        table = None if starts is None else DeviceTable(starts)
        return SelectJob(gather, runs, table, backend, self.scoring)


def _search(sight: Sight, tokens: slice, starts: Tensor | None, forced: bool) -> _Search:
    ranges = sight.band.ranges[..., tokens].contiguous()
    offsets = sight.positions.table[:, 2, tokens]
    if starts is not None:
        offsets = (starts[:, tokens] - offsets).minimum(ranges[:, 0])
    return _Search(Band(ranges, sight.band.keys), DeviceTable(offsets), forced)


def select(weights: Tensor | None, call: Call, job: SelectJob, announced: Announced) -> Tensor:
    """The first positions of each query's blocks, ascending, and then `NONE`."""
    tensors, scoring, q = call.tensors, job.scoring, call.tensors.q
    shape = *q.shape[:2], q.shape[2] if scoring.per_head else 1, scoring.top_k
    indices = q.new_full(shape, NONE, dtype=torch.int32)

    def visit(keys: Keys, served: range | None, gradients: Rows | None) -> None:
        for tokens, searches in job.runs:
            own = q[:, tokens], None if weights is None else weights[:, tokens]
            parts = [_chosen(*own, keys, search, job) for search in searches]
            if not parts:
                continue
            found = (parts[0] if len(parts) == 1 else best(parts, scoring.top_k)).indices
            if job.document_starts is not None:
                starts = job.document_starts.on(q.device)[:, tokens, None, None]
                found = torch.where(found < 0, NONE, found * scoring.block + starts)
            indices[:, tokens] = found

    own = own_keys(tensors.k, tensors.v, tensors.key_mask)
    job.gather.forward(job.name, own, visit, announced.await_check)
    return indices


def _chosen(
    q: Tensor, weights: Tensor | None, keys: Keys, search: _Search, job: SelectJob
) -> Chosen:
    """The best of one band: positions of keys, or numbers of blocks within their document."""
    offsets, single = search.offsets.on(q.device), job.scoring.block == 1
    candidates = Candidates(keys.k, keys.mask, search.band, None if single else offsets)
    indices, scores = ranked(job.selector, q, weights, candidates, job.scoring, search.forced)
    if single:
        indices = torch.where(indices < 0, NONE, indices + offsets[..., None, None])
    return Chosen(indices, scores)


def ranked(
    selector: Selector,
    q: Tensor,
    weights: Tensor | None,
    candidates: Candidates,
    scoring: Scoring,
    forced: bool,
) -> Chosen:
    """The best `candidates`. Those that are `forced` tie with each other, above any score."""
    if not forced:
        return selector.select(q, weights, candidates, scoring)
    indices, scores = selector.select(torch.zeros_like(q), weights, candidates, scoring)
    return Chosen(indices, scores.fill_(math.inf))
