"""What the hosts of the sparse kernels share. Only Hopper has these kernels."""

import torch
from torch import Tensor

from ring_kernels.cache import current_stream
from ring_kernels.contract import Features
from ring_kernels.cuda import CudaBackend
from ring_kernels.cuda.compiler import Variant
from ring_kernels.cuda.driver import Context, stream_handle
from ring_kernels.cuda.structs import Struct

_HOPPER_ONLY = CudaBackend("long")


def cannot_run(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why none of Hopper's kernels can run on `device` in `dtype`, or `None`."""
    return _HOPPER_ONLY.unsupported_reason(device, Features(dtype, 64, 64))


def macros(**values: int) -> tuple[str, ...]:
    """The compiler options that define each of `values`."""
    return tuple(f"-D{name.upper()}={int(value)}" for name, value in values.items())


def launch(context: Context, variant: Variant, blocks: int, arguments: Struct) -> None:
    """Start `variant` on the current stream."""
    with context:
        stream = stream_handle(current_stream(context.index))
        context.kernel(variant).launch(blocks, stream, arguments)


def counter(context: Context) -> Tensor:
    """What the blocks of a kernel on the current stream draw their work items from."""
    return context.counter(current_stream(context.index))


def address(x: Tensor | None) -> int | None:
    """`x` as an optional pointer."""
    return None if x is None else x.data_ptr()
