"""Dropout and ALiBi on a tile of scores. `reference.py` is the specification.

`queries` and `keys` are indices into the step's tensors. One is a column and the other a row, so
the same functions serve scores and their transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ring_kernels.triton.primitives import LOG2_E
from ring_kernels.triton.tiles import LARGEST_TILE

PADDING = tl.constexpr(LARGEST_TILE)  # Tables of words end on a multiple, so loads need no mask.


class Dropout(NamedTuple):
    """Without dropout, all are `None`. A token's two words lie in one int64."""

    query_words: tl.tensor  # `(batch * heads, padded queries)`
    key_words: tl.tensor  # `(padded keys,)`
    threshold: tl.tensor


class Alibi(NamedTuple):
    """Without ALiBi, all are `None`. The strides are those of a batch row."""

    slopes: tl.tensor
    slopes_stride: tl.tensor
    aligned: tl.tensor
    aligned_stride: tl.tensor
    key_positions: tl.tensor


@triton.jit(
    do_not_specialize=["n", "m", "heads", "first_head", "query_programs"],
    do_not_specialize_on_alignment=["seed"],
)
def draw_words(
    seed: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    query_programs: tl.tensor,
) -> None:
    """Write the `query_words` of a `Dropout` to `words`, and its `key_words` behind them."""
    program, offsets = tl.program_id(0), tl.arange(0, PADDING)
    zeros = tl.zeros([PADDING], tl.int32)
    if program < query_programs:
        tiles = tl.cdiv(n, PADDING)
        unit, queries = program // tiles, program % tiles * PADDING + offsets
        position = tl.load(query_positions + queries, queries < n, other=0)
        head, batch, side = zeros + first_head + unit % heads, zeros + unit // heads, zeros
    else:
        keys = (program - query_programs) * PADDING + offsets
        position = tl.load(key_positions + keys, keys < m, other=0)
        head, batch, side = zeros, zeros, zeros + 1
    low, high, _, _ = tl.philox(tl.load(seed), position, head, batch, side)
    pair = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    tl.store(words + program.to(tl.int64) * PADDING + offsets, pair.to(tl.int64, bitcast=True))


@triton.jit
def unless_dropped(
    x: tl.tensor,
    dropout: Dropout,
    unit: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    n: tl.tensor,
    MATH: tl.constexpr,
) -> tl.tensor:
    """`x` where dropout keeps a weight, and 0 elsewhere. `unit` is `batch * heads + head`."""
    query_words = dropout.query_words + unit.to(tl.int64) * tl.cdiv(n, PADDING) * PADDING
    of_query, of_key = tl.load(query_words + queries), tl.load(dropout.key_words + keys)
    draws = of_query.to(tl.int32) * of_key.to(tl.int32)
    draws += (of_query >> 32).to(tl.int32) * (of_key >> 32).to(tl.int32)
    if MATH.ptx:  # Given a `tl.where`, LLVM packs the comparisons into words and unpacks them.
        return tl.inline_asm_elementwise(
            "{ .reg .pred keep; setp.ge.s32 keep, $1, $2; selp.f32 $0, $3, 0f00000000, keep; }",
            "=f,r,r,f",
            [draws, dropout.threshold, x],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return tl.where(draws >= dropout.threshold, x, 0.0)


@triton.jit
def with_alibi(
    s: tl.tensor,
    alibi: Alibi,
    batch: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    logit_scale: tl.tensor,
) -> tl.tensor:
    """`s` plus any bias, in the units of `s`: times `logit_scale`, the sum is a logit."""
    if alibi.slopes is not None:
        batch = batch.to(tl.int64)
        slope = tl.load(alibi.slopes + batch * alibi.slopes_stride + head) * (LOG2_E / logit_scale)
        i = tl.load(alibi.aligned + batch * alibi.aligned_stride + queries, queries < n, other=0)
        j = tl.load(alibi.key_positions + keys, keys < m, other=0)
        # Positions are subtracted as integers, since fp32 cannot tell them apart beyond 2^24.
        s -= slope * tl.abs((i - j).to(tl.float32))
    return s
