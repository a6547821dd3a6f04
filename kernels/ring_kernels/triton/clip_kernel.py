"""Prepares a key mask for a main kernel. `clip` in `band.py` is the specification."""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["batch_stride", "key_stride", "band_stride", "n", "m", "by_key", "shares"],
    do_not_specialize_on_alignment=["mask"],
)
def clip_band(
    mask: tl.tensor,
    batch_stride: tl.tensor,
    key_stride: tl.tensor,
    ranges: tl.tensor,
    band_stride: tl.tensor,
    kept: tl.tensor,
    clipped: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    by_key: tl.tensor,
    shares: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Copy the mask to `kept`, and `ranges` to `clipped` without leading and trailing padding.

    The rows of `ranges` are the `n` queries, or `by_key` the `m` keys. A batch row has `shares`
    programs. Each reads the row's whole mask, and writes a share of the results.
    """
    batch, share = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(0) % shares
    mask += batch * batch_stride
    offsets = tl.arange(0, CHUNK).to(tl.int64)

    # The keys that are not padding lie in [first, stop). Without any, `stop` is 0.
    firsts, stops = tl.zeros([CHUNK], tl.int32) + m, tl.zeros([CHUNK], tl.int32)
    for chunk in tl.range((m - 1) // CHUNK + 1):
        keys = chunk * CHUNK + offsets
        is_key = tl.load(mask + keys * key_stride, keys < m, other=0) != 0
        firsts = tl.where(is_key, tl.minimum(firsts, keys.to(tl.int32)), firsts)
        stops = tl.where(is_key, keys.to(tl.int32) + 1, stops)
    first, stop = tl.min(firsts), tl.max(stops)

    length = tl.where(by_key != 0, m, n).to(tl.int64)
    for chunk in tl.range(share, (tl.maximum(n, m) - 1) // CHUNK + 1, shares):
        rows = chunk * CHUNK + offsets
        tl.store(kept + batch * m + rows, tl.load(mask + rows * key_stride, rows < m), rows < m)
        for side in tl.static_range(2):
            bound = tl.load(ranges + batch * band_stride + side * length + rows, rows < length)
            of_query = tl.minimum(tl.maximum(bound, first), stop)
            # An empty range at either end keeps the band from falling.
            of_key = tl.where(rows >= stop, n, tl.where(rows < first, 0, bound))
            bound = tl.where(by_key != 0, of_key, of_query)
            tl.store(clipped + (2 * batch + side) * length + rows, bound, rows < length)
