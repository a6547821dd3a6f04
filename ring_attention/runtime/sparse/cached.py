"""A few queries' selection among one rank's part of a cache, and their attention over it.

The keys' `positions` are int64 `(batch or 1, keys)`, and ascend. `ranges` has the rows that each
query sees, int32 `(batch or 1, 2, queries)`. Both are on the host, or on the keys' device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.runtime.sparse.attending import Sparsity
from ring_attention.runtime.sparse.indices import Spans, select_rows, spans_of
from ring_attention.runtime.sparse.selecting import ranked
from ring_attention.runtime.workspace import Keys
from ring_attention.torch_helpers import upload
from ring_kernels.band import Band
from ring_kernels.contract import Settings, accumulator_dtype
from ring_kernels.reference import without_autocast
from ring_kernels.sparse_contract import NONE, Candidates, Chosen, Scoring, Selector, SparseBackend
from ring_kernels.sparse_reference import best


def by_single_keys(scoring: Scoring) -> Scoring:
    """A block's keys lie on any ranks. These are enough to include the best of each top block."""
    return scoring._replace(top_k=(scoring.top_k - 1) * scoring.block + 1, block=1)


def select(
    selector: Selector,
    scoring: Scoring,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    weights: Tensor | None,
    positions: Tensor,
    ranges: Tensor,
    forced: Tensor | None,
) -> Chosen:
    """The first positions of the best blocks, by this rank's keys alone. `forced` has ranges."""
    batch, n, heads, _ = q.shape
    if not (q.numel() and k.numel()):
        shape = batch, n, heads if scoring.per_head else 1, scoring.top_k
        scores = q.new_zeros(shape, dtype=accumulator_dtype(q.dtype))
        return Chosen(torch.full_like(scores, NONE, dtype=torch.int32), scores)
    bands = [(ranges, False)]
    if forced is not None:
        bands.append((forced.clamp(ranges[:, :1], ranges[:, 1:]), True))
    positions, parts = _on(q.device, positions).expand(batch, -1), []
    for seen, is_forced in bands:
        candidates = Candidates(k, key_mask, Band(seen, k.shape[1]))
        rows, scores = ranked(selector, q, weights, candidates, by_single_keys(scoring), is_forced)
        found = positions.gather(1, rows.clamp(min=0).flatten(1).long()).view(rows.shape).int()
        parts.append(Chosen(torch.where(rows < 0, NONE, found - found % scoring.block), scores))
    return parts[0] if len(parts) == scoring.block == 1 else best(parts, scoring.top_k)


def attend(
    sparsity: Sparsity,
    positions: Tensor,
    backend: SparseBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    ranges: Tensor,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over this rank's keys, as one chunk of `split_kv.attend`."""
    keys, projections, (batch, n, heads, _) = Keys(k, v, key_mask), sparsity.projections, q.shape
    with without_autocast(q.device):
        if q.numel() and keys.k.numel() and sparsity.indices.numel():
            band = F.pad(_on(q.device, ranges), (0, 0, 0, 1))  # Spans are in rows already.
            spans = _in_rows(sparsity, _on(q.device, positions))
            selected = select_rows(spans, sparsity.block, [band], keys, sparsity.latent)
            absorbed = q if projections is None else projections.absorb(q)
            out, lse = backend.forward(absorbed, selected, settings, None)
        else:
            out = q.new_zeros(batch, n, heads, sparsity.latent or keys.v.shape[3])
            lse = q.new_full((batch, heads, n), -math.inf, dtype=accumulator_dtype(q.dtype))
        out = out if projections is None else projections.expand(out)
    kv_heads = keys.k.shape[2]
    grouped = kv_heads, heads // kv_heads
    return out.to(lse.dtype).unflatten(2, grouped)[None], lse.mT.unflatten(2, grouped)[
        None, ..., None
    ]


def _in_rows(sparsity: Sparsity, positions: Tensor) -> Spans:
    """The rows that hold selected `positions`. Those of one block are consecutive."""
    firsts, lengths = spans_of(sparsity.indices, sparsity.block, sparsity.distinct)
    sorted_keys = positions[0] if len(positions) == 1 else positions

    def rows(x: Tensor) -> Tensor:
        found = torch.searchsorted(
            sorted_keys.contiguous(), x.flatten(1).contiguous(), out_int32=True
        )
        return found.view(x.shape)

    starts, stops = rows(firsts.long()), rows(firsts.long() + (1 if lengths is None else lengths))
    return Spans(
        torch.where(stops > starts, starts, NONE), None if lengths is None else stops - starts
    )


def _on(device: torch.device, x: Tensor) -> Tensor:
    return upload(x, device) if x.is_cpu else x.to(device)
