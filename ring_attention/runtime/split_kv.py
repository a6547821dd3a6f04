"""Split-KV (flash decoding): attention of a few queries, spread over all multiprocessors.

A few queries would keep only a few multiprocessors busy. So the query heads that share a K/V head
(GQA) become the rows of one tile, and that tile is repeated, each copy seeing its own chunk of the
keys. That is again a band, so one ordinary step of a backend gives the results of all chunks.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import torch
from einops import rearrange
from torch import Tensor

from ring_kernels import reference
from ring_kernels.band import Band
from ring_kernels.contract import (
    CHUNK_ROWS,
    Backend,
    Block,
    Carry,
    Partial,
    Settings,
    accumulator_dtype,
)

_TILE = 128  # Chunks are made of whole tiles of this many keys.
_WAVE_COST = 8  # Starting one more wave of programs takes as long as this many tiles of keys.
# The reference backend's buckets. Few queries afford long ones, and a GPU needs far longer ones.
_LEAST_BUCKET, _BUCKET_NUMBERS = 1024, 2**26

Count = TypeVar("Count", int, Tensor)


class KvSplit(NamedTuple):
    """How the work on one K/V head is cut up."""

    chunks: int  # How many chunks of keys there are, and so how many copies of the queries.
    rows: int  # How many rows each copy has, padding included.


def attend(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    ranges: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Each chunk's output and log-sum-exp. `ranges` has each query's run of keys; `None` is all.

    `k` and `v` must be 0 where `key_mask` is false.

    The outputs are `(chunks, batch, n, kv_heads, group, dv)`. The log-sum-exps have 1 for `dv`.
    """
    batch, n, heads, d = q.shape
    _, m, kv_heads, dv = v.shape
    group, accumulator = heads // kv_heads, accumulator_dtype(q.dtype)
    if batch * n * m == 0:
        out = q.new_zeros((1, batch, n, kv_heads, group, dv), dtype=accumulator)
        return out, torch.full_like(out[..., :1], -math.inf)

    rows = n * group
    if backend is reference and not q.is_cpu:  # It would loop over the chunks.
        split, bucket_size = KvSplit(1, rows), _long_bucket(batch * kv_heads, rows, d + dv)
    else:
        split = _choose_split(q.device, batch * kv_heads, rows, _ceil_div(m, _TILE))
        bucket_size = _LEAST_BUCKET
    copies = q.new_zeros((batch, split.chunks, split.rows, kv_heads, d))
    copies[:, :, :rows] = rearrange(q, "b n (h g) d -> b 1 (n g) h d", g=group)
    band = _unmasked_band(m, split) if ranges is None else _split_band(ranges, group, m, split)
    key_mask = None if key_mask is None else key_mask.contiguous()

    out = q.new_empty((batch, split.chunks, split.rows, kv_heads, dv), dtype=accumulator)
    lse = q.new_empty((batch, kv_heads, split.chunks, split.rows), dtype=accumulator)
    result = Partial(out.flatten(1, 2), lse.flatten(2))
    settings = settings._replace(chunked=True, bucket_size=bucket_size)
    backend.forward(copies.flatten(1, 2), Block(k, v, key_mask, band), settings, Carry(), result)
    return (
        rearrange(out[:, :, :rows], "b s (n g) h d -> s b n h g d", g=group),
        rearrange(lse[..., :rows], "b h s (n g) -> s b n h g 1", g=group),
    )


def merge(outs: Tensor, lses: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Merge partial results along the first dimension. A sink is one more, with no value."""
    if sinks is not None:
        lses = torch.cat([lses, sinks.view(lses.shape[3:]).expand_as(lses[:1])])
    # Infinities would give NaN. Where no part saw a key, equal weights fall on outputs of 0.
    limits = torch.finfo(lses.dtype)
    weights = lses.clamp(limits.min, limits.max).softmax(0)
    return (outs * weights[: len(outs)]).sum(0)


def _long_bucket(heads: int, rows: int, width: int) -> int:
    """So many keys that their fp32 copies and their scores have about `_BUCKET_NUMBERS` numbers.

    The launches of a shorter bucket take longer than its work. A bucket has as many rows at most.
    """
    numbers = _BUCKET_NUMBERS // heads
    return max(numbers // (width + min(rows, math.isqrt(numbers))), _LEAST_BUCKET)


@functools.lru_cache(maxsize=64)
def _choose_split(device: torch.device, heads: int, rows: int, key_tiles: int) -> KvSplit:
    """The split that ends soonest, for `heads` K/V heads in the whole batch."""
    if device.type != "cuda":
        return KvSplit(chunks=1, rows=rows)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    row_tiles = _ceil_div(rows, CHUNK_ROWS)

    def duration(chunks: int) -> int:
        waves = _ceil_div(heads * row_tiles * chunks, processors)
        return waves * (_ceil_div(key_tiles, chunks) + _WAVE_COST)

    return KvSplit(chunks=min(range(1, processors + 1), key=duration), rows=row_tiles * CHUNK_ROWS)


@functools.lru_cache(maxsize=64)
def _unmasked_band(keys: int, split: KvSplit) -> Band:
    all_keys = torch.tensor([[[0], [keys]]], dtype=torch.int32, device="cpu")
    return _split_band(all_keys, 1, keys, split)


def _split_band(ranges: Tensor, group: int, keys: int, split: KvSplit) -> Band:
    """The band of all copies: each query's range, cut to the copy's chunk of the keys in sight."""
    # The keys in sight run from the first query's start to the last query's end. They are cut into
    # equal chunks of whole tiles.
    first_start, last_end = ranges[:, :1, :1], ranges[:, 1:, -1:]
    origin = _round_down_to_tile(first_start)
    chunk_tiles = _ceil_div(last_end - origin, _TILE * split.chunks)
    steps = torch.arange(
        0, _TILE * (split.chunks + 1), _TILE, dtype=torch.int32, device=ranges.device
    )
    edges = torch.addcmul(origin, chunk_tiles, steps).unsqueeze(3)  # origin + chunk_tiles * steps

    # Each query has `group` rows. Padding rows see what the last query sees, so that the tiles
    # inside its range need no mask.
    rows = ranges[..., -1:].expand(-1, -1, split.rows)
    if ranges.shape[-1] > 1:
        earlier = ranges[..., :-1].repeat_interleave(group, dim=2)
        rows = torch.cat([earlier, rows[..., earlier.shape[-1] :]], dim=2)
    cut = rows.unsqueeze(2).clamp(edges[:, :, :-1], edges[:, :, 1:]).clamp_(max=keys)
    return Band(cut.flatten(2).contiguous(), keys)


def _ceil_div(count: Count, size: int) -> Count:
    return (count + (size - 1)) // size


def _round_down_to_tile(index: Tensor) -> Tensor:
    """In one kernel, since a tile's length is a power of two."""
    return index & ~(_TILE - 1)
