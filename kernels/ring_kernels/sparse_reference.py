"""`sparse_contract` in plain PyTorch: the specification, for any device and dtype."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ring_kernels.band import key_ranges
from ring_kernels.contract import Partial, Saved, Settings, accumulator_dtype
from ring_kernels.reference import finite, without_autocast
from ring_kernels.sparse_contract import (
    NONE,
    Candidates,
    Chosen,
    QueryGradients,
    Scoring,
    Selected,
    Sums,
)

_ELEMENTS = 2**23  # About the most that any temporary tensor has.
_QUERIES = 128  # Of a tile of an indexer's scores.
_LAST = torch.iinfo(torch.int32).max  # It stands for `NONE` in a sort.


def unsupported_reason(device: torch.device, features: object) -> str | None:
    return None


def trial_key(device: torch.device, features: object) -> str | None:
    return None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return accumulator_dtype(dtype)


def select(q: Tensor, weights: Tensor | None, keys: Candidates, scoring: Scoring) -> Chosen:
    batch, n, heads, _ = q.shape
    shape = batch, n, heads if scoring.per_head else 1, scoring.top_k
    indices = q.new_full(shape, NONE, dtype=torch.int32)
    scores = q.new_zeros(shape, dtype=accumulator_dtype(q.dtype))
    with without_autocast(q.device):
        for first in range(0, n, _QUERIES):
            rows = slice(first, first + _QUERIES)
            found = Chosen(indices[:, rows], scores[:, rows])
            for tile in _scored_tiles(q, weights, keys, scoring, rows):
                found = _highest(_joined([found, tile]), scoring.top_k)
            indices[:, rows], scores[:, rows] = found
    return Chosen(indices, scores)


def best(parts: Sequence[Chosen], top_k: int) -> Chosen:
    """The `top_k` of all `parts`. An index that several of them have counts by its best score."""
    joined = _joined(parts)
    indices, scores = ascending(_taken(joined, _ranking(joined)))
    repeated = torch.zeros_like(indices, dtype=torch.bool)
    repeated[..., 1:] = indices[..., 1:] == indices[..., :-1]
    return _highest(Chosen(indices.masked_fill(repeated, NONE), scores), top_k)


def ascending(chosen: Chosen) -> Chosen:
    """`chosen` in the order that the contract asks for."""
    indices = chosen.indices
    return _taken(chosen, indices.masked_fill(indices < 0, _LAST).argsort(dim=-1, stable=True))


def _highest(chosen: Chosen, top_k: int) -> Chosen:
    """The best of indices that ascend, so that a stable sort lets the earlier win a tie."""
    return ascending(_taken(chosen, _ranking(chosen)[..., :top_k]))


def _ranking(chosen: Chosen) -> Tensor:
    scores = (chosen.scores + 0.0).nan_to_num(nan=torch.finfo(chosen.scores.dtype).min)
    scores = scores.masked_fill(chosen.indices < 0, -math.inf)
    return scores.argsort(dim=-1, descending=True, stable=True)


def _taken(chosen: Chosen, order: Tensor) -> Chosen:
    return Chosen(*(x.gather(-1, order) for x in chosen))


def _joined(parts: Sequence[Chosen]) -> Chosen:
    return Chosen(*(torch.cat(x, dim=-1) for x in zip(*parts, strict=True)))


def _scored_tiles(
    q: Tensor, weights: Tensor | None, keys: Candidates, scoring: Scoring, rows: slice
) -> Iterator[Chosen]:
    """Every key or block that the queries `rows` may see, with its score, some at a time."""
    q, band, block = q[:, rows].to(accumulator_dtype(q.dtype)), keys.band, scoring.block
    (batch, n, heads, d), kv_heads = q.shape, keys.k.shape[2]
    start, end = band.table(q.device, key_ranges)[:, :, rows, None, None].unbind(1)
    first, stop = 0, band.keys
    if band.ranges.is_cpu:
        first, stop = int(band.ranges[:, 0, rows].min()), int(band.ranges[:, 1, rows].max())
    step = max(1, _ELEMENTS // (batch * max(n * heads, kv_heads * d) * block)) * block
    # A tile has the blocks that begin in its first `width` columns.
    for column in range(first - block + 1, stop if first < stop else first - block, step):
        width = min(step, -(-(stop - column) // block) * block)
        columns = torch.arange(column, column + width + block - 1, device=q.device)
        inside = columns.clamp(0, band.keys - 1)
        k = keys.k[:, inside].to(q.dtype)
        scores = torch.einsum("bngrd,bmgd->bngrm", q.unflatten(2, (kv_heads, -1)), k).flatten(2, 3)
        scores = scores.relu() if scoring.relu else scores
        scores = scores if weights is None else scores * weights[:, rows, :, None]
        scores = scores if scoring.per_head else scores.sum(2, keepdim=True)
        seen = (columns >= start) & (columns < end)
        if keys.key_mask is not None:
            seen = seen & keys.key_mask[:, None, None, inside]
        seen, numbers = seen.expand_as(scores), columns
        if keys.origins is not None:
            origins = keys.origins[:, rows, None, None]
            own = (origins - column) % block + torch.arange(width, device=q.device)
            own, numbers = own.expand(*scores.shape[:3], -1), (own + column - origins) // block
            scores = scores.masked_fill(~seen, -math.inf).gather(-1, own)
            scores = scores.unflatten(-1, (-1, block)).amax(-1)
            seen = seen.gather(-1, own).unflatten(-1, (-1, block)).any(-1)
            numbers = numbers[..., ::block]
        yield Chosen(torch.where(seen, numbers, NONE).int(), scores)


def forward(q: Tensor, keys: Selected, settings: Settings, sinks: Tensor | None) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty(batch, n, heads, keys.v.shape[3], dtype=accumulator_dtype(q.dtype))
    lse = out.new_empty(batch, heads, n)
    with without_autocast(q.device):
        for rows in _runs(q, keys, settings):
            own = _OwnKeys(keys, rows)
            scores = own.hide(_scores(own.grouped(q), own.k, settings))
            total = scores.logsumexp(-1)
            if sinks is not None:
                total = torch.logaddexp(total, sinks.view(total.shape[2:]))
            out[:, rows] = ((scores - finite(total)[..., None]).exp() @ own.v).flatten(2, 3)
            lse[..., rows] = total.flatten(2).mT
    return Partial(out, lse)


def backward(saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> QueryGradients:
    dq, deltas = saved.q.new_empty(saved.q.shape), delta(saved)
    lses = finite(saved.lse).mT[..., None]
    with without_autocast(dq.device):
        for rows in _runs(dq, keys, settings):
            own = _OwnKeys(keys, rows)
            q, dout = own.grouped(saved.q), own.grouped(saved.dout)
            scores = _scores(q, own.k, settings)
            weights = (own.hide(scores) - own.grouped(lses)).exp()
            dweights = dout @ own.v.mT - own.grouped(deltas.mT[..., None])
            dscores = weights * dweights * settings.scale
            if settings.softcap is not None:
                dscores = dscores * (1 - (scores / settings.softcap).square())
            dq[:, rows] = (dscores @ own.k).flatten(2, 3)
            dk, dv = dscores.mT @ q, weights.mT @ dout
            if sums.dv is None:
                dk[..., : dv.shape[-1]] += dv
            else:
                own.add(sums.dv, dv)
            own.add(sums.dk, dk)
    return QueryGradients(dq, deltas)


def delta(saved: Saved) -> Tensor:
    """`sum(dout * out, -1) - dlse`, contiguous fp32 `(batch, heads, queries)`."""
    dout, out = (x.to(saved.lse.dtype) for x in (saved.dout, saved.out))
    with without_autocast(out.device):
        found = torch.einsum("bnhd,bnhd->bhn", dout, out)
    return (found if saved.dlse is None else found - saved.dlse).contiguous()


class _OwnKeys:
    """The keys of each of the queries `rows`: `k` is `(batch, queries, kv_heads, keys, d)`."""

    def __init__(self, keys: Selected, rows: slice) -> None:
        (batch, _, kv_heads, _), device = keys.k.shape, keys.k.device
        firsts, offsets = keys.indices[:, rows, ..., None], torch.arange(keys.block, device=device)
        seen = firsts >= 0 if keys.lengths is None else offsets < keys.lengths[:, rows, ..., None]
        columns, seen = torch.where(seen, firsts + offsets, 0).flatten(3), seen.flatten(3)
        batches = torch.arange(batch, device=device)[:, None, None, None]
        if keys.key_mask is not None:
            seen = seen & keys.key_mask[batches, columns]
        self._rows, self._seen, self._kv_heads = rows, seen, kv_heads
        self._places = batches, columns, torch.arange(kv_heads, device=device)[:, None]
        self.k = self._gathered(keys.k)
        self.v = self.k[..., : keys.v.shape[3]] if keys.latent else self._gathered(keys.v)

    def _gathered(self, x: Tensor) -> Tensor:
        # A weight of zero would not silence a NaN in the row that stands in for no key.
        return torch.where(self._seen[..., None], x[self._places], 0).to(accumulator_dtype(x.dtype))

    def grouped(self, x: Tensor) -> Tensor:
        """These queries of `x`, as `(batch, queries, kv_heads, group, size)`."""
        return x[:, self._rows].unflatten(2, (self._kv_heads, -1)).to(self.k.dtype)

    def hide(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(~self._seen[..., None, :], -math.inf)

    def add(self, sums: Tensor, gradients: Tensor) -> None:
        """Add the gradients of these keys to those of all."""
        batches, columns, heads = self._places
        rows = ((batches * sums.shape[1] + columns) * self._kv_heads + heads).flatten()
        gradients = torch.where(self._seen[..., None], gradients, 0).flatten(0, 3)
        if sums.is_cpu:  # Each of the two adds in a fixed order only on its own kind of device.
            sums.flatten(0, 2).index_add_(0, rows, gradients)
        else:
            sums.flatten(0, 2).index_put_((rows,), gradients, accumulate=True)


def _runs(q: Tensor, keys: Selected, settings: Settings) -> Iterator[slice]:
    batch, n, heads, d = q.shape
    widest = max(heads, keys.k.shape[2] * max(d, keys.v.shape[3]))
    fitting = _ELEMENTS // (batch * keys.indices.shape[3] * keys.block * widest)
    size = settings.bucket_size or max(1, fitting)
    return (slice(first, first + size) for first in range(0, n, size))


def _scores(q: Tensor, k: Tensor, settings: Settings) -> Tensor:
    scores, cap = q @ k.mT * settings.scale, settings.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)
