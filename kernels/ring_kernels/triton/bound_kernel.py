"""A Triton kernel with its fixed arguments bound, which skips Triton's dispatch when warm."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Descriptor(TensorDescriptor):
    """A descriptor that skips Triton's checks, which cost more than a launch. See `aligned`."""

    def __post_init__(self) -> None:
        pass


class BoundKernel:
    """`kernel` on a grid of `programs`, with every argument but the tensors of a call.

    Triton finds a binary by inspecting every argument, which takes most of a launch's time. With
    `direct`, that happens once for each combination of the pointers' dtypes and alignments, which
    are all that NVIDIA's binaries assume about a pointer. The caller keeps each descriptor's dtype
    and block shape the same.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        device: torch.device,
        direct: bool,
        *,
        num_warps: int = 4,
        num_stages: int | None = None,
        **fixed: Any,
    ) -> None:
        self._kernel, self._grid, self._direct = kernel, (programs, 1, 1), direct
        self._gpu = device.index if device.type == "cuda" else None
        self._options = {"num_warps": num_warps}
        if num_stages is not None:
            self._options["num_stages"] = num_stages
        self._arguments = {**dict.fromkeys(kernel.arg_names), **fixed}  # In the kernel's order.
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def start(self, sources: dict[str, Any], **pointers: Tensor | None) -> None:
        """Launch on the current stream. `sources` holds the descriptors and their `bases`."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.start(sources, **pointers)
        arguments = {**self._arguments, **sources, **pointers}
        kinds = tuple([x if x is None else (x.dtype, x.data_ptr() % 16) for x in pointers.values()])
        if runner := self._runners.get(kinds):
            return runner(*arguments.values())
        binary = self._kernel[self._grid](**arguments, **self._options)
        if self._direct and binary is not None:
            self._runners[kinds] = binary[self._grid]
        return None
