"""The step contract in bucketed plain PyTorch: the specification, for any device and dtype."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ring_kernels.band import key_ranges, tile_spans
from ring_kernels.contract import (
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
    accumulator_dtype,
    deliver,
)

DEFAULT_BUCKET_SIZE = 256


def refusal(
    device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool
) -> str | None:
    return None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    # A delta taken from a rounded output spoils dQ when the values are not centred on zero.
    return accumulator_dtype(dtype)


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    with _without_autocast(q.device):
        for rows, tiles in _buckets(block, settings):
            queries = _heads_first(q[:, rows])
            shape = (*queries.shape[:-1], block.v.shape[-1])
            out = (
                queries.new_zeros(shape) if carry.out is None else _heads_first(carry.out[:, rows])
            )
            row_max = (
                out.new_full(shape[:-1], -math.inf) if carry.lse is None else carry.lse[..., rows]
            )
            # An online softmax: `row_sum` sums exp(score - row_max). The carry counts as one score.
            row_sum = torch.ones_like(row_max)

            for columns, hidden in tiles:
                k, v = _heads_first(block.k[:, columns]), _heads_first(block.v[:, columns])
                scores = _hide(_scores(queries, k, settings), hidden)
                new_max = torch.maximum(row_max, scores.amax(-1))
                shift = _finite(new_max)
                weights, decay = (scores - shift[..., None]).exp(), (row_max - shift).exp()
                row_sum = row_sum * decay + weights.sum(-1)
                out = out * decay[..., None] + _grouped_product(weights, v)
                row_max = new_max

            row_sum = row_sum.masked_fill(row_sum == 0, 1)
            result.out[:, rows] = (out / row_sum[..., None]).transpose(1, 2)
            result.lse[..., rows] = row_max + row_sum.log()


class Backward:
    def __init__(self, saved: Saved, settings: Settings) -> None:
        self._saved, self._settings = saved, settings
        sum_dtype = saved.lse.dtype
        self._dq = saved.q.new_zeros(saved.q.shape, dtype=sum_dtype)
        # Delta is formed by a matrix product, as dP is, so that their rounding errors cancel.
        with _without_autocast(self._dq.device):
            self.delta = torch.einsum(
                "bnhd,bnhd->bhn", saved.dout.to(sum_dtype), saved.out.to(sum_dtype)
            )
        if saved.dlse is not None:
            self.delta = self.delta - saved.dlse

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        saved, settings = self._saved, self._settings
        dk, dv = self._dq.new_zeros(block.k.shape), self._dq.new_zeros(block.v.shape)
        with _without_autocast(dk.device):
            for rows, tiles in _buckets(block, settings):
                q, dout = _heads_first(saved.q[:, rows]), _heads_first(saved.dout[:, rows])
                lse, delta = _finite(saved.lse[..., rows, None]), self.delta[..., rows, None]

                for columns, hidden in tiles:
                    k, v = _heads_first(block.k[:, columns]), _heads_first(block.v[:, columns])
                    scores = _scores(q, k, settings)
                    weights = (_hide(scores, hidden) - lse).exp()
                    dscores = weights * (_grouped_product(dout, v.mT) - delta) * settings.scale
                    if settings.softcap is not None:
                        dscores = dscores * (1 - (scores / settings.softcap).square())
                    self._dq[:, rows] += _grouped_product(dscores, k).transpose(1, 2)
                    dk[:, columns] += _sum_over_group(dscores, q, k.shape[1]).transpose(1, 2)
                    dv[:, columns] += _sum_over_group(weights, dout, k.shape[1]).transpose(1, 2)
        return (dk.to(dtype), dv.to(dtype)) if into is None else deliver(dk, dv, into)

    def finish(self) -> Tensor:
        return self._dq.to(self._saved.q.dtype)


def _buckets(
    block: Block, settings: Settings
) -> Iterator[tuple[slice, Iterator[tuple[slice, Tensor]]]]:
    """Each bucket of queries, with the buckets of keys in its band and what they hide."""
    size = settings.bucket_size or DEFAULT_BUCKET_SIZE
    ranges = block.band.table(block.k.device, key_ranges)[:, :, None, :, None]

    def tiles(rows: slice, first: int, stop: int) -> Iterator[tuple[slice, Tensor]]:
        start, end = ranges[..., rows, :].unbind(1)
        for column in range(first, stop, size):
            columns = slice(column, min(column + size, stop))
            keys = torch.arange(columns.start, columns.stop, device=ranges.device)
            hidden = (keys < start) | (keys >= end)
            if block.key_mask is not None:
                hidden = hidden | ~block.key_mask[:, None, None, columns]
            yield columns, hidden

    starts, ends = tile_spans(block.band.ranges, size).unbind(1)
    for index, span in enumerate(zip(starts.amin(0).tolist(), ends.amax(0).tolist(), strict=True)):
        rows = slice(index * size, (index + 1) * size)
        yield rows, tiles(rows, *span)


def _scores(q: Tensor, k: Tensor, settings: Settings) -> Tensor:
    scores = _grouped_product(q, k.mT) * settings.scale
    cap = settings.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)


def _hide(scores: Tensor, hidden: Tensor) -> Tensor:
    return scores.masked_fill(hidden, -math.inf)


def _finite(logit: Tensor) -> Tensor:
    """0 in place of an empty row's `-inf`, so that subtracting it gives no NaN."""
    return logit.masked_fill(logit == -math.inf, 0)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).to(accumulator_dtype(x.dtype))


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a K/V head, so K and V need no repeating."""
    return x.reshape(len(x), kv_heads, -1, x.shape[-1])


def _grouped_product(x: Tensor, kv: Tensor) -> Tensor:
    return (_by_kv_head(x, kv.shape[1]) @ kv).reshape(*x.shape[:-1], -1)


def _sum_over_group(weights: Tensor, x: Tensor, kv_heads: int) -> Tensor:
    return _by_kv_head(weights, kv_heads).mT @ _by_kv_head(x, kv_heads)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
