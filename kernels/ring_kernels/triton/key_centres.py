"""What makes dQ immune to an offset that a query's keys share.

A row of dS has a known sum, usually zero. Its rounding and an inexact delta leave a remainder, and
dQ gains that remainder times the offset. So the last step takes the remainder times the query's
centre off dQ. The centre is the mean of a sample of the keys that the query sees.

Between steps, the means lie in the tensor that will hold the rounded dQ.
"""

import triton
import triton.language as tl

from ring_kernels.triton.primitives import is_kept, load_rows

# The numbers that each query carries from step to step, as `(batch * heads, FIELDS, padded n)`.
# Under a softcap a row's sum is known only before the slopes, so its remainder has three parts.
SUM = tl.constexpr(0)  # Of the rounded dS, or of that without slopes, less its true value.
COUNT = tl.constexpr(1)  # Of the samples,
SQUARES = tl.constexpr(2)  # and the sum of their squared norms.
ROUNDING_ERRORS = tl.constexpr(3)
SLOPES = tl.constexpr(4)  # Weighted by P. Without a softcap, that is all that a sink leaves of 1.
FIELDS = tl.constexpr(5)

ENOUGH_SAMPLES = tl.constexpr(32)  # A query with so many takes none in later steps.
MOST_FOR_ALL = tl.constexpr(256)
MOST_BY_ROWS = tl.constexpr(64)


@triton.jit
def nth_key(
    samples: tl.tensor, start: tl.tensor, stride: tl.tensor, count: tl.tensor, m: tl.tensor
) -> tl.tensor:
    """One key out of each run of `stride`, or `m` for the samples from `count` on.

    Its place in the run follows the golden ratio, so no period of the keys or their mask matches.
    """
    within = ((samples * 158 & 255).to(tl.int64) * stride >> 8).to(tl.int32)
    return tl.where(samples < count, start + samples * stride + within, m)


@triton.jit
def sample_by_rows(
    sums: tl.tensor,
    counts: tl.tensor,
    squares: tl.tensor,
    wanting: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    K: tl.tuple,
    key_mask: tl.tensor,
    batch: tl.tensor,
    kv_head: tl.tensor,
    m: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Add samples of the keys from `starts` to `ends` to each row that is `wanting`.

    The last row that is left decides the next samples. A range of under
    32 keys is taken whole, and of a long one at most a quarter is read.
    """
    AT_ONCE: tl.constexpr = 16
    while tl.max(wanting.to(tl.int32)) != 0:
        start, end = tl.max(tl.where(wanting, starts, 0)), tl.max(tl.where(wanting, ends, 0))
        length = end - start
        start = tl.maximum(tl.min(tl.where(wanting, starts, m)), start - tl.maximum(length, 32))
        stride = tl.maximum(tl.cdiv(end - start, MOST_BY_ROWS), tl.minimum(length // 16, 4))
        count = (end - start) // stride
        # A row sees the samples from `first` to `stop`.
        first = (tl.maximum(starts - start, 0) + stride - 1) // stride
        stop = tl.maximum(ends - start, 0) // stride
        served = wanting & (stop - first >= tl.minimum(ends - starts, 8))
        wanting &= ~served
        for base in tl.range(0, count, AT_ONCE, num_stages=1):
            samples = base + tl.arange(0, AT_ONCE)
            keys = nth_key(samples, start, stride, count, m)
            k = load_rows(K, batch, keys, kv_head)
            seen = served[:, None] & (first[:, None] <= samples) & (samples < stop[:, None])
            if key_mask is not None:
                seen &= is_kept(key_mask, batch, keys, m)[None, :]
            sums = tl.dot(seen.to(k.dtype), k, sums)
            counts += tl.sum(seen.to(tl.float32), 1)
            wide = k.to(tl.float32)
            squares += tl.sum(tl.where(seen, tl.sum(wide * wide, 1)[None, :], 0.0), 1)
    return sums, counts, squares


@triton.jit
def sample_for_all(
    start: tl.tensor,
    end: tl.tensor,
    K: tl.tuple,
    key_mask: tl.tensor,
    batch: tl.tensor,
    kv_head: tl.tensor,
    m: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The sum and the number of samples of keys that all rows see, and about their squares' sum."""
    PADDED: tl.constexpr = K[0].block_shape[3]
    AT_ONCE: tl.constexpr = 8192 // max(PADDED, 128)
    length = end - start
    stride = tl.maximum(tl.cdiv(length, MOST_FOR_ALL), 4)
    sums, counts = tl.zeros([AT_ONCE, PADDED], tl.float32), tl.zeros([AT_ONCE], tl.float32)
    count, samples = length // stride, tl.arange(0, AT_ONCE)
    for base in tl.range(0, count, AT_ONCE, num_stages=1):
        keys = nth_key(base + samples, start, stride, count, m)
        sums += load_rows(K, batch, keys, kv_head)
        if key_mask is not None:
            counts += is_kept(key_mask, batch, keys, m).to(tl.float32)
    # With half of the samples negated, their offset cancels, and only their spread is left.
    signed = tl.sum(tl.where((samples ^ samples >> 1)[:, None] % 2 == 0, sums, -sums), 0)
    kept = count.to(tl.float32) if key_mask is None else tl.sum(counts)
    return tl.sum(sums, 0), kept, tl.sum(signed * signed)


@triton.jit
def is_centre(norm: tl.tensor, count: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Whether a sum with this squared `norm` is more than chance, which would add noise to dQ.

    Keys about zero have a sum whose square is about the sum of their squares.
    """
    return norm > tl.minimum(0.45 * count, 2.0) * squares


@triton.jit
def store_means(means: tl.tensor, found: tl.tensor, changed: tl.tensor, K: tl.tuple) -> None:
    columns = tl.arange(0, found.shape[1])[None, :]
    exists = changed[:, None] & (columns < K[2])
    tl.store(means[:, None] + columns, found.to(means.dtype.element_ty), exists)


@triton.jit
def load_means(means: tl.tensor, wanted: tl.tensor, K: tl.tuple) -> tl.tensor:
    """The rows that start at `means` and are `wanted`, and otherwise zeros."""
    PADDED: tl.constexpr = K[0].block_shape[3]
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(means[:, None] + columns, wanted[:, None] & (columns < K[2]), 0.0)


@triton.jit
def note_centres(
    means: tl.tensor,
    fields: tl.tensor,
    padded_n: tl.tensor,
    carries: tl.tensor,
    K: tl.tuple,
    key_mask: tl.tensor,
    ranges: tl.tensor,
    batch: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    LAST: tl.constexpr,
) -> tl.tensor:
    """Bring the `means` of `rows` up to date. In the `LAST` step, return which are centres."""
    last = tl.minimum(first + rows.shape[0], n) - 1
    start, end = tl.load(ranges + last), tl.load(ranges + n + first)
    centred = rows < 0
    if (carries == 0) & (end - start >= 64):
        total, count, square = sample_for_all(start, end, K, key_mask, batch, kv_head, m)
        for_all = is_centre(tl.sum(total * total), count, square)
        centred = rows < tl.where(for_all, n, 0)
        mean = (total / tl.maximum(count, 1.0))[None, :]
        store_means(means, mean, centred if LAST else rows < n, K)
        if not LAST:
            tl.store(fields + COUNT * padded_n, count)
            tl.store(fields + SQUARES * padded_n, square)
    else:
        starts, ends = tl.load(ranges + rows, rows < n, 0), tl.load(ranges + n + rows, rows < n, 0)
        counts = tl.load(fields + COUNT * padded_n, carries != 0, 0.0)
        wanting = (counts < ENOUGH_SAMPLES) & (starts < ends)
        if (carries == 0) | (tl.max(wanting.to(tl.int32)) + LAST != 0):
            squares = tl.load(fields + SQUARES * padded_n, carries != 0, 0.0)
            sums = load_means(means, (counts > 0) & (rows < n), K) * counts[:, None]
            sums, counts, squares = sample_by_rows(
                sums, counts, squares, wanting, starts, ends, K, key_mask, batch, kv_head, m
            )
            centred = (rows < n) & is_centre(tl.sum(sums * sums, 1), counts, squares)
            tl.debug_barrier()  # Several threads may hold one element; all read before any writes.
            found = sums * (1 / tl.maximum(counts, 1.0))[:, None]
            store_means(means, found, wanting & centred if LAST else wanting, K)
            if not LAST:
                tl.store(fields + COUNT * padded_n, counts)
                tl.store(fields + SQUARES * padded_n, squares)
    tl.debug_barrier()
    return centred
