"""The indexer fused with its top-k on Hopper: a `sparse_contract.Selector`."""

import functools

import torch
from torch import Tensor

from ring_kernels.band import band_stride, key_ranges
from ring_kernels.cuda.compiler import Variant
from ring_kernels.cuda.driver import context_of, tensor_map
from ring_kernels.cuda.sm90.variants import HOPPER
from ring_kernels.cuda.sparse_launch import address, cannot_run, counter, launch, macros
from ring_kernels.cuda.sparse_structs import IndexerArguments
from ring_kernels.sparse_contract import Candidates, Chosen, Scoring, SelectFeatures
from ring_kernels.strides import aligned

PADDED_HEADS = (16, 32, 64)
_DEPTH = 128  # `kDepth` in `indexer.cu`.
_KEY_TILE = 64  # `kKeyTile` there.
_COLUMNS = 512  # The queries of one work item, times their padded heads.
_LEAST_SPARE = 1024  # A list has room for this many keys beyond `top_k`, or for as many again.


def unsupported_reason(device: torch.device, features: SelectFeatures) -> str | None:
    if reason := cannot_run(device, features.dtype):
        return reason
    if features.scoring.block > 1 or features.scoring.per_head or features.kv_heads > 1:
        return "it selects only single keys, by the sum over heads that share one key head"
    if features.d > _DEPTH or features.d % 8:
        return f"it selects at head sizes that are multiples of 8 up to {_DEPTH}, not {features.d}"
    if features.heads > PADDED_HEADS[-1]:
        return f"it selects with at most {PADDED_HEADS[-1]} heads, not {features.heads}"
    return None


def trial_key(device: torch.device, features: SelectFeatures) -> None:
    return None


def select(q: Tensor, weights: Tensor | None, keys: Candidates, scoring: Scoring) -> Chosen:
    q, k, context = aligned(q), aligned(keys.k), context_of(q.get_device())
    (batch, n, heads, d), top_k = q.shape, scoring.top_k
    padded_heads = next(x for x in PADDED_HEADS if x >= heads)
    queries = _COLUMNS // padded_heads
    items = batch * -(-n // queries)
    blocks, capacity = min(items, context.multiprocessors), top_k + max(top_k, _LEAST_SPARE)

    lists = q.new_empty(blocks, queries, capacity, dtype=torch.int64)
    indices = q.new_empty(batch, n, 1, top_k, dtype=torch.int32)
    scores = q.new_empty(batch, n, 1, top_k, dtype=torch.float32)
    weights = None if weights is None else weights.contiguous()
    key_mask = None if keys.key_mask is None else keys.key_mask.contiguous()
    ranges = keys.band.table(context.device, key_ranges)
    with context:
        source, drawn = tensor_map(k, _KEY_TILE), counter(context)
    arguments = IndexerArguments(
        k=source,
        q=q.data_ptr(),
        q_strides=q.stride()[:3],
        weights=address(weights),
        key_mask=address(key_mask),
        ranges=ranges.data_ptr(),
        band_stride=band_stride(ranges),
        counter=drawn.data_ptr(),
        lists=lists.data_ptr(),
        indices=indices.data_ptr(),
        scores=scores.data_ptr(),
        items=items,
        batch=batch,
        n=n,
        m=k.shape[1],
        heads=heads,
        d=d,
        top_k=top_k,
        capacity=capacity,
    )
    launch(context, variant(q.dtype, padded_heads, scoring.relu), blocks, arguments)
    return Chosen(indices, scores)


@functools.cache
def variant(dtype: torch.dtype, padded_heads: int, relu: bool) -> Variant:
    options = macros(bfloat16=dtype == torch.bfloat16, heads=padded_heads, relu=relu)
    options += macros(padded_d=_DEPTH, softcap=False)  # The header of tiles needs these.
    return HOPPER.persistent("indexer.cu", "select_keys", options, 2 * 128)
