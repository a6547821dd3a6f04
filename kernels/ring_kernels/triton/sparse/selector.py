"""A `Selector`. It ranks all keys for a chunk of queries at a time, and keeps each row's best.

The best `k` of a row lie in its `k` runs with the highest maxima, also where the earlier wins a
tie. So a long row is read once, for those maxima, and only `k` of its runs are searched.
"""

import torch
import triton
from torch import Tensor

from ring_kernels.band import Band, key_ranges
from ring_kernels.sparse_contract import NONE, Candidates, Chosen, Scoring, SelectFeatures
from ring_kernels.triton import targets
from ring_kernels.triton.sparse import support
from ring_kernels.triton.sparse.chunks import Chunk, chunks, fitting
from ring_kernels.triton.sparse.operands import padded, view_of, with_contiguous_rows
from ring_kernels.triton.sparse.select_kernels import (
    FAN,
    HIDDEN,
    Indexer,
    keep_best,
    largest_of_runs,
    rank_keys,
)
from ring_kernels.triton.sparse.tiles import index_tile

_ROW_MULTIPLE = 256  # Every tile of keys divides it.
_MOST_QUERIES = 4096  # A chunk's rows span the keys of all its queries, so short bands want few.
_SHARE = 4096  # The keys of one program.
_RUNS = 512
_HELD = 1024, 4096, 8192, 16384  # How many ranks a program of `keep_best` may hold in registers.
_PER_WARP = 4096

trial_key = support.trial_key


def unsupported_reason(device: torch.device, features: SelectFeatures) -> str | None:
    return support.unsupported_reason(device, features.dtype, features.d)


def select(q: Tensor, weights: Tensor | None, keys: Candidates, scoring: Scoring) -> Chosen:
    (batch, n, heads, _), block = q.shape, scoring.block
    shape = batch, n, heads if scoring.per_head else 1, scoring.top_k
    chosen = Chosen(*(q.new_empty(shape, dtype=x) for x in (torch.int32, torch.float32)))
    q, keys = with_contiguous_rows(q), keys._replace(k=with_contiguous_rows(keys.k))
    ranges = keys.band.table(q.device, key_ranges).expand(batch, -1, -1).mT
    widest = _columns(_span(keys.band, Chunk(slice(batch), slice(0, n))), block)
    with torch.cuda.device(q.get_device()):
        for chunk in chunks(batch, n, min(fitting(5 * widest * shape[2]), _MOST_QUERIES)):
            own, bounds = ranges[chunk], None
            if keys.origins is None:
                firsts = numbers = own[:, :1, :1]
                bounds = (own - firsts)[:, :, None].expand(-1, -1, shape[2], -1).contiguous()
            else:
                origins = keys.origins.expand(batch, -1)[chunk][..., None]
                numbers = (own[..., :1] - origins) // block
                firsts = origins + numbers * block
            ranks = _ranks(q, weights, keys, scoring, chunk, own, firsts)
            found = _best(ranks, bounds, scoring.top_k, chosen.scores[chunk])
            chosen.indices[chunk] = (found + numbers[..., None]).masked_fill_(found < 0, NONE)
    return chosen


def _span(band: Band, chunk: Chunk) -> int:
    """The most keys from the first that a batch row of `chunk` sees to the last."""
    if not band.ranges.is_cpu:
        return band.keys
    ranges = band.ranges[chunk.batch] if len(band.ranges) > 1 else band.ranges
    return int((ranges[:, 1, chunk.queries.stop - 1] - ranges[:, 0, chunk.queries.start]).max())


def _columns(span: int, block: int) -> int:
    """Of a row of ranks. Each end of a span may lie in a block that reaches beyond it."""
    return _row_width(span // block + 2 if block > 1 else max(span, 1))


def _row_width(columns: int) -> int:
    return triton.cdiv(columns, _ROW_MULTIPLE) * _ROW_MULTIPLE


def _ranks(
    q: Tensor,
    weights: Tensor | None,
    keys: Candidates,
    scoring: Scoring,
    chunk: Chunk,
    ranges: Tensor,
    firsts: Tensor,
) -> Tensor:
    """`(batch, queries, 1 or heads, columns)`, as `rank_keys` says."""
    q, k, span, block = q[chunk], keys.k[chunk.batch], _span(keys.band, chunk), scoring.block
    (batch, n, heads, d), target = q.shape, targets.target_of(q.device)
    summed, group = 1 if scoring.per_head else heads, heads // k.shape[2]
    tile, at_once = index_tile(target.arch, q.itemsize, d, min(summed, group), block)
    ranks = q.new_empty(batch, n, heads // summed, _columns(span, block), dtype=torch.int32)
    if block > 1:
        ranks.fill_(HIDDEN.value)
    share = max(_SHARE, span // 2**15) // tile.columns
    shares = triton.cdiv(triton.cdiv(span + block, tile.columns) + 1, share)
    rank_keys[triton.cdiv(n, tile.rows), shares, batch * heads // summed](
        view_of(q),
        view_of(k),
        None if weights is None else view_of(weights[chunk]),
        None if keys.key_mask is None else view_of(keys.key_mask[chunk.batch, :, None]),
        view_of(ranges[..., :1]),
        view_of(ranges[..., 1:]),
        view_of(firsts),
        view_of(ranks),
        n,
        k.shape[1],
        share,
        heads // summed,
        Indexer(d, padded(d), summed, group, at_once, scoring.relu, block),
        tile,
        targets.choose_math(target, q.dtype),
        **tile.options,
    )
    return ranks


def _best(ranks: Tensor, bounds: Tensor | None, top_k: int, scores: Tensor | None) -> Tensor:
    """The columns of each row's best ranks. Only those within its `bounds` are read."""
    *rows, width = ranks.shape
    count, runs = ranks.numel() // width, None
    candidates = width
    if width > max(top_k * FAN.value, _HELD[-1]):
        largest = ranks.new_empty(*rows, _row_width(width // FAN.value))
        grid = count, triton.cdiv(largest.shape[-1], _RUNS)
        largest_of_runs[grid](ranks, bounds, largest, width, largest.shape[-1], _RUNS)
        runs, candidates = _best(largest, None, top_k, None), top_k * FAN.value
    best = ranks.new_empty(*rows, top_k)
    held = next((size for size in _HELD if candidates <= size), _HELD[-1])
    warps = max(4, held // _PER_WARP)
    keep_best[count,](ranks, bounds, runs, best, scores, width, top_k, held, num_warps=warps)
    return best
