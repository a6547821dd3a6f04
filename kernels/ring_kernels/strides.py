"""The memory layouts that the GPU backends can read and write in place."""

import math

from torch import Tensor

ALIGNMENT = 16  # Bytes, as the tensor memory accelerator and vector loads require.


def row_strides(x: Tensor) -> tuple[int, int, int]:
    """The strides of batch, token and head, with 0 for the arbitrary one of a single element."""
    (batches, tokens, heads, _), (batch, token, head, _) = x.shape, x.stride()
    return batch * (batches > 1), token * (tokens > 1), head * (heads > 1)


def row_alignment(x: Tensor) -> int:
    """The most elements, up to 16 bytes, that the size and the address of every row divide by."""
    size = x.itemsize
    return math.gcd(ALIGNMENT // size, x.data_ptr() // size, x.shape[-1], *row_strides(x))


def aligned(x: Tensor) -> Tensor:
    """`x` with contiguous, aligned rows: itself where possible, and otherwise a view or a copy."""
    batch, token, head, inner = x.stride()
    unit = ALIGNMENT // x.itemsize
    if x.data_ptr() % ALIGNMENT == 0 and (inner == 1 or x.shape[-1] == 1):
        if inner == 1 and batch and token and head and not (batch | token | head) % unit:
            return x
        # The stride of a dimension of size one is arbitrary.
        outer = [
            stride if size > 1 else unit
            for size, stride in zip(x.shape[:3], (batch, token, head), strict=True)
        ]
        if all(stride and stride % unit == 0 for stride in outer):
            return x.as_strided(x.shape, (*outer, 1))
    *rows, size = x.shape
    return x.new_empty((*rows, -(-size // unit) * unit))[..., :size].copy_(x)
