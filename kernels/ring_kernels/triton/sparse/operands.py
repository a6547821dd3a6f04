"""What the sparse kernels share: rows that are gathered by address, and products of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ring_kernels.triton.primitives import tanh

# The arguments for which Triton must not compile special cases.
ANY_VALUE = ("n", "m", "count", "slots", "tiles", "top_k")


class View(NamedTuple):
    """A `(batch, tokens, heads, size)` tensor whose rows are contiguous, with its strides."""

    base: Any
    batch: Any
    token: Any
    head: Any


def view_of(x: Tensor) -> View:
    """A dimension of size one has the stride 0, so that all batch rows or heads share it."""
    strides = (stride * (size > 1) for size, stride in zip(x.shape[:3], x.stride(), strict=False))
    return View(x, *strides)


def with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def padded(size: int) -> int:
    """A power of two that can be a side of a `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


class Sizes(NamedTuple):
    """What an attention kernel is compiled for."""

    group: int  # The query heads of each K/V head.
    block: int
    d: int
    dv: int
    main: int  # A row of Q or K is loaded in two parts, so that 576 is not padded to 1,024.
    tail: int  # It is 0 if `main` has the whole row.
    padded_dv: int
    v_is_main: bool  # Whether the main part of K serves as V.


@triton.jit
def row_addresses(x: View, batch: tl.tensor, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    start = x.base + batch.to(tl.int64) * x.batch + heads.to(tl.int64) * x.head
    return start + tokens.to(tl.int64) * x.token


@triton.jit
def is_kept(key_mask: View, batch: tl.tensor, keys: tl.tensor, exists: tl.tensor) -> tl.tensor:
    addresses = key_mask.base + batch.to(tl.int64) * key_mask.batch
    addresses += keys.to(tl.int64) * key_mask.token
    return tl.load(addresses, exists, other=0) != 0


@triton.jit
def load_rows(
    addresses: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` columns from `FIRST` on. Those from `SIZE` on, and absent rows, read as zero."""
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(addresses[:, None] + columns, exists[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def store_rows(
    addresses: tl.tensor, exists: tl.tensor, x: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> None:
    columns = FIRST + tl.arange(0, x.shape[1])[None, :]
    x = x.to(addresses.dtype.element_ty)
    tl.store(addresses[:, None] + columns, x, exists[:, None] & (columns < SIZE))


@triton.jit
def add_to_rows(
    addresses: tl.tensor, exists: tl.tensor, x: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> None:
    columns = FIRST + tl.arange(0, x.shape[1])[None, :]
    tl.atomic_add(addresses[:, None] + columns, x, exists[:, None] & (columns < SIZE), "relaxed")


@triton.jit
def new_sum(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FLIPPED: tl.constexpr) -> tl.tensor:
    return flip(tl.zeros([ROWS, COLUMNS], tl.float32), FLIPPED)


@triton.jit
def flip(x: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    return x.T if FLIPPED else x


@triton.jit
def add_product(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, MATH: tl.constexpr, FLIPPED: tl.constexpr = False
) -> tl.tensor:
    """`total + a @ b`, where a `total` of `None` is zero. A flipped sum is held transposed.

    Hopper's products need 64 rows but only 8 columns, so they suit a short `a` only when flipped.
    """
    if FLIPPED:
        return tl.dot(b.T, a.T, total, input_precision=MATH.precision)
    else:
        return tl.dot(a, b, total, input_precision=MATH.precision)


@triton.jit
def split_by_columns(s: tl.tensor, m: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Return the product `s`. With `SPLIT`, two groups of four warps each compute half of it.

    Triton deals only the rows of a product that feeds another, so with 64 rows both groups would
    compute them all. It does not look through a branch, and `m` is never negative.
    """
    if SPLIT:  # noqa: SIM102 (Triton decides this when it compiles, and the next when it runs.)
        if m < 0:
            s = -s
    return s


@triton.jit
def capped(s: tl.tensor, tanh_scale: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`s`, or with a softcap its tanh. Times `logit_scale`, either is a logit."""
    if tanh_scale is not None:
        s = tanh(s * tanh_scale, MATH.hardware_tanh)
    return s


@triton.jit
def weights_and_gradients(
    s: tl.tensor,
    dp: tl.tensor,
    seen: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    logit_scale: tl.tensor,
    tanh_scale: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The softmax's weights, and the gradient of `q . k` less the factor `scale`."""
    # A huge logit may lie far above its shift, which `row_statistics` has lowered.
    p = tl.where(seen, tl.exp2(tl.minimum(s * logit_scale - shift, 0.0, tl.PropagateNan.ALL)), 0.0)
    ds = p * (dp - delta)
    if tanh_scale is not None:
        ds *= 1 - s * s
    return p, ds
