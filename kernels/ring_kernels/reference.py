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
    Features,
    Gradients,
    Partial,
    Rows,
    Saved,
    Settings,
    accumulator_dtype,
    deliver,
)
from ring_kernels.tables import DeviceTable

DEFAULT_BUCKET_SIZE = 256

# The constants of Philox4x32-10 (Salmon et al., 2011).
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW_WORD = 0xFFFFFFFF


def unsupported_reason(device: torch.device, features: Features) -> str | None:
    return None


def trial_key(device: torch.device, features: Features) -> str | None:
    return None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    # A delta taken from a rounded output spoils dQ when the values are not centred on zero.
    return accumulator_dtype(dtype)


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    q, result = (
        block.of_heads(q),
        Partial(block.of_heads(result.out), block.of_heads(result.lse, 1)),
    )
    carry = Carry(
        None if carry.out is None else block.of_heads(carry.out),
        None if carry.lse is None else result.lse,
    )
    modifiers = _StepModifiers(q, block, settings)
    with without_autocast(q.device):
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
                scores = _hide(modifiers.bias(_scores(queries, k, settings), rows, columns), hidden)
                new_max = torch.maximum(row_max, scores.amax(-1))
                shift = finite(new_max)
                weights, decay = (scores - shift[..., None]).exp(), (row_max - shift).exp()
                row_sum = row_sum * decay + weights.sum(-1)
                kept = modifiers.drop(weights, rows, columns)
                out = out * decay[..., None] + _grouped_product(kept, v)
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
        with without_autocast(self._dq.device):
            self.delta = torch.einsum(
                "bnhd,bnhd->bhn", saved.dout.to(sum_dtype), saved.out.to(sum_dtype)
            )
        if saved.dlse is not None:
            self.delta = self.delta - saved.dlse

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        saved, settings = self._saved, self._settings
        queries, douts, dq = map(block.of_heads, (saved.q, saved.dout, self._dq))
        lses, deltas = block.of_heads(saved.lse, 1), block.of_heads(self.delta, 1)
        dk, dv = self._dq.new_zeros(block.k.shape), self._dq.new_zeros(block.v.shape)
        modifiers = _StepModifiers(queries, block, settings)
        with without_autocast(dk.device):
            for rows, tiles in _buckets(block, settings):
                q, dout = _heads_first(queries[:, rows]), _heads_first(douts[:, rows])
                lse, delta = finite(lses[..., rows, None]), deltas[..., rows, None]

                for columns, hidden in tiles:
                    k, v = _heads_first(block.k[:, columns]), _heads_first(block.v[:, columns])
                    scores = _scores(q, k, settings)
                    weights = (_hide(modifiers.bias(scores, rows, columns), hidden) - lse).exp()
                    kept = modifiers.drop(weights, rows, columns)
                    dweights = modifiers.drop(_grouped_product(dout, v.mT), rows, columns)
                    dscores = weights * (dweights - delta) * settings.scale
                    if settings.softcap is not None:
                        dscores = dscores * (1 - (scores / settings.softcap).square())
                    dq[:, rows] += _grouped_product(dscores, k).transpose(1, 2)
                    dk[:, columns] += _sum_over_group(dscores, q, k.shape[1]).transpose(1, 2)
                    dv[:, columns] += _sum_over_group(kept, dout, k.shape[1]).transpose(1, 2)
        return (dk.to(dtype), dv.to(dtype)) if into is None else deliver(dk, dv, into)

    def finish(self) -> Tensor:
        return self._dq.to(self._saved.q.dtype)


def sum_rows(source: Rows, target: Rows, table: DeviceTable, carry: Rows | None) -> None:
    targets, *lines = table.on(source.k.device).long()
    is_copy = len(lines) == 1 and carry is None and bool((table.table >= 0).all())
    for index, (x, into) in enumerate(zip(source, target, strict=True)):
        if is_copy:
            into.index_copy_(1, targets, x.index_select(1, lines[0]).to(into.dtype))
            continue
        sums = x.new_zeros(len(x), len(targets), *x.shape[2:], dtype=accumulator_dtype(x.dtype))
        for rows in lines:
            sums += x.index_select(1, rows.clamp(min=0)).masked_fill_((rows < 0)[:, None, None], 0)
        if carry is not None:
            sums += carry[index].index_select(1, targets)
        into.index_copy_(1, targets, sums.to(into.dtype))


def dropout_words(
    seed: Tensor, batch: int, heads: range, queries: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Two random int32 for each query, `(2, batch, heads, queries)`, and each key, `(2, keys)`.

    `queries` and `keys` are positions. The words are the first two that Philox gives under the key
    `seed`, for the counters `(i, head, batch row, 0)` and `(j, 0, 0, 1)`.
    """
    seed = seed.reshape(())
    rows = torch.arange(batch, device=seed.device)[:, None, None]
    head = torch.arange(heads.start, heads.stop, device=seed.device)[:, None]
    zero = torch.zeros_like(seed)
    return (
        _philox(seed, queries.long(), head, rows, zero),
        _philox(seed, keys.long(), zero, zero, zero + 1),
    )


def dropout_keeps(query_words: Tensor, key_words: Tensor, settings: Settings) -> Tensor:
    """Which weights dropout keeps, `(batch, heads, queries, keys)`, given their `dropout_words`.

    A weight's random integer is the inner product of its query's and its key's words, modulo 2^32.
    That is a universal hash, of which the comparison reads the high bits. It costs a kernel two
    instructions for each weight, wherever the tokens lie. With one word each, a long sequence would
    have queries that drop the same keys.
    """
    (a, b), (c, d) = query_words[..., None], key_words
    return a * c + b * d >= settings.dropout_threshold()


def _philox(seed: Tensor, *counter: Tensor) -> Tensor:
    """The first two words of Philox4x32-10, as int32. Until then each word lies in an int64."""
    a, b, c, d = counter
    low_key, high_key = seed & _LOW_WORD, seed >> 32 & _LOW_WORD
    for _ in range(10):
        first, second = a * _PHILOX_MULTIPLIERS[0], c * _PHILOX_MULTIPLIERS[1]
        a, b = (second >> 32 ^ b ^ low_key) & _LOW_WORD, second
        c, d = (first >> 32 ^ d ^ high_key) & _LOW_WORD, first
        low_key, high_key = low_key + _PHILOX_KEY_STEPS[0], high_key + _PHILOX_KEY_STEPS[1]
    return torch.stack([a, b]).int()


class _StepModifiers:
    """A step's ALiBi and dropout, for one bucket of `rows` and `columns` at a time."""

    def __init__(self, q: Tensor, block: Block, settings: Settings) -> None:
        self._settings = settings
        self._slopes: Tensor | None = None
        if block.alibi_slopes is None and not settings.dropout:
            return
        assert block.positions is not None
        heads = range(block.first_served, block.first_served + q.shape[2])
        self._keys = block.positions.keys.on(q.device)
        if block.alibi_slopes is not None:
            self._slopes = block.alibi_slopes[:, heads.start : heads.stop, None, None]
            self._aligned = block.positions.aligned.on(q.device)[:, None, :, None]
        if settings.dropout:
            assert block.seed is not None
            queries = block.positions.queries.on(q.device)
            self._words = dropout_words(block.seed, len(q), heads, queries, self._keys)

    def bias(self, scores: Tensor, rows: slice, columns: slice) -> Tensor:
        if self._slopes is None:
            return scores
        distances = (self._aligned[:, :, rows] - self._keys[columns]).to(scores.dtype).abs()
        return scores - self._slopes * distances

    def drop(self, weights: Tensor, rows: slice, columns: slice) -> Tensor:
        if not self._settings.dropout:
            return weights
        query_words, key_words = self._words
        keeps = dropout_keeps(query_words[..., rows], key_words[:, columns], self._settings)
        return torch.where(keeps, weights * self._settings.dropout_gain(), 0)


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

    starts, ends = tile_spans(block.band.ranges, size)
    for index, span in enumerate(zip(starts.amin(0).tolist(), ends.amax(0).tolist(), strict=True)):
        rows = slice(index * size, (index + 1) * size)
        yield rows, tiles(rows, *span)


def _scores(q: Tensor, k: Tensor, settings: Settings) -> Tensor:
    scores = _grouped_product(q, k.mT) * settings.scale
    cap = settings.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)


def _hide(scores: Tensor, hidden: Tensor) -> Tensor:
    return scores.masked_fill(hidden, -math.inf)


def finite(logit: Tensor) -> Tensor:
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


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
