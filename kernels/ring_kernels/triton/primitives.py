"""Functions that the Triton kernels share. Logits are in base 2, which `exp2` takes directly."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
INF = tl.constexpr(math.inf)

# The arguments of all three main kernels for which Triton must not compile special cases.
ANY_VALUE = (
    "n",
    "m",
    "heads",
    "all_heads",
    "band_stride",
    "threshold",
    "slopes_stride",
    "aligned_stride",
)
ANY_ALIGNMENT = ("key_mask", "slopes")


@triton.jit
def next_item(
    order: tl.tensor, length: tl.tensor, heads: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's batch row, head and first token."""
    item = tl.load(order + tl.program_id(0))
    tiles = tl.cdiv(length, TILE)
    return item // tiles // heads, item // tiles % heads, item % tiles * TILE


@triton.jit
def load_tile(source: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A `(tokens, size)` tile. Whatever lies past the tensor's ends reads as zero.

    `source` is a descriptor, its base pointer where TMA is not used, and its head size. Triton can
    emulate descriptors on a GPU without TMA, but then loads one element at a time.
    """
    x, base, _ = source
    ROWS: tl.constexpr = x.block_shape[2]
    PADDED: tl.constexpr = x.block_shape[3]
    if base is None:
        return x.load([batch, head, token, 0]).reshape(ROWS, PADDED)
    else:
        return load_rows(source, batch, tl.arange(0, ROWS) + token, head)


@triton.jit
def load_rows(source: tl.tuple, batch: tl.tensor, tokens: tl.tensor, head: tl.tensor) -> tl.tensor:
    """As `load_tile` without TMA, for any `tokens`."""
    x, base, size = source
    PADDED: tl.constexpr = x.block_shape[3]
    VECTOR: tl.constexpr = 128 // x.dtype.primitive_bitwidth  # Divides every stride.
    tokens, columns = tokens[:, None], tl.arange(0, PADDED)[None, :]
    rows = (batch * x.strides[0] + head * x.strides[1] + tokens * x.strides[2]) // VECTOR
    exists = (tokens < x.shape[2]) & (columns < size)
    return tl.load(base + rows * VECTOR + columns, exists, other=0.0)


@triton.jit
def in_registers(tile: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Return `tile`. Triton keeps a loaded operand in shared memory, but a computed one in
    registers.
    """
    return tl.where(rows[:, None] < length, tile, 0.0)


@triton.jit
def tile_offsets(
    batch: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's offsets in a contiguous `(batch, length, heads, SIZE)` tensor, and which exist."""
    rows = ((batch.to(tl.int64) * length + tokens) * heads + head) * SIZE
    columns = tl.arange(0, PADDED)[None, :]
    return rows[:, None] + columns, (tokens[:, None] < length) & (columns < SIZE)


@triton.jit
def find_tiles(
    ranges: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tiles of `COLUMNS` columns that `ROWS` rows of a band touch.

    Returns `(begin, inner_begin, inner_end, end)`; the inner tiles need no mask.
    """
    last = tl.minimum(first + ROWS, length) - 1
    first_start, last_end = tl.load(ranges + first), tl.load(ranges + length + last)
    begin = first_start // COLUMNS
    end = tl.where(first_start < last_end, tl.cdiv(last_end, COLUMNS), begin)
    inner_begin = tl.minimum(tl.cdiv(tl.load(ranges + last), COLUMNS), end)
    inner_end = tl.maximum(tl.load(ranges + length + first) // COLUMNS, inner_begin)
    return begin, inner_begin, inner_end, end


@triton.jit
def count_tiles(tiles: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    begin, inner_begin, inner_end, end = tiles
    return end - begin - (inner_end - inner_begin) if EDGE else inner_end - inner_begin


@triton.jit
def nth_tile(tiles: tl.tuple, index: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The inner tile, or the tile of either edge, with this index."""
    begin, inner_begin, inner_end, _ = tiles
    if EDGE:
        return begin + index + tl.where(begin + index < inner_begin, 0, inner_end - inner_begin)
    else:
        return inner_begin + index


@triton.jit
def in_band(ranges: tl.tensor, rows: tl.tensor, length: tl.tensor, columns: tl.tensor) -> tl.tensor:
    rows = tl.minimum(rows, length - 1)[:, None]
    start, end = tl.load(ranges + rows), tl.load(ranges + length + rows)
    return (start <= columns[None, :]) & (columns[None, :] < end)


@triton.jit
def is_kept(key_mask: tl.tensor, batch: tl.tensor, keys: tl.tensor, m: tl.tensor) -> tl.tensor:
    return tl.load(key_mask + batch.to(tl.int64) * m + keys, keys < m, other=0) != 0


@triton.jit
def scores(a: tl.tensor, b: tl.tensor, tanh_scale: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`a @ b.T`, or with a softcap its tanh. Times `logit_scale`, either is a logit."""
    s = tl.dot(a, b.T, input_precision=MATH.precision)
    if tanh_scale is not None:
        s = tanh(s * tanh_scale, MATH.hardware_tanh)
    return s


@triton.jit
def tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        # The exponential form cancels near zero, where a large softcap puts every score.
        y = x * x
        series = x * (1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835)))))
        decay = tl.exp2(tl.abs(x) * LOG2_E * -2)
        size = (1 - decay) / (1 + decay)
        return tl.where(y < 1 / 16, series, tl.where(x < 0, -size, size))


@triton.jit
def finite(logit: tl.tensor) -> tl.tensor:
    """0 in place of an empty row's `-inf`, so that subtracting it gives no NaN."""
    return tl.where(logit == -INF, 0.0, logit)
