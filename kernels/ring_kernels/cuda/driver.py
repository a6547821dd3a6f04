"""Loading and launching through the CUDA driver, on PyTorch's device and current stream."""

import ctypes
import functools
from typing import Any, TypeAlias

import torch
from cuda.bindings import driver
from torch import Tensor

from ring_kernels.cuda.compiler import cached_binary

Stream: TypeAlias = driver.CUstream
SHARED_MEMORY = 227 * 1024  # The most that a block may have.


class Gpu:
    """One device. Use it in a `with` block: autograd's threads may have no current context."""

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.index = index
        self.multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        self._context = _checked(
            driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index)))
        )
        self._counters: dict[int, Tensor] = {}

    def __enter__(self) -> "Gpu":
        _checked(driver.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *exception: object) -> None:
        _checked(driver.cuCtxPopCurrent())

    def stream(self) -> int:
        return torch.accelerator.current_stream(self.index).native_handle  # type: ignore[attr-defined]

    def counter(self, stream: int) -> Tensor:
        """A zero that no concurrent launch shares. A kernel leaves it zero again."""
        if torch.cuda.is_current_stream_capturing():  # A graph may replay on any stream.
            return torch.zeros(1, dtype=torch.int32, device=self.index)
        if stream not in self._counters:
            self._counters[stream] = torch.zeros(1, dtype=torch.int32, device=self.index)
        return self._counters[stream]


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Kernel:
    """A kernel whose one parameter is a struct, loaded into the current context."""

    def __init__(
        self, file: str, name: str, macros: tuple[str, ...], threads: int, shared: int = 0
    ) -> None:
        module = _checked(driver.cuModuleLoadData(cached_binary(file, macros)))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared))
        self._block = (threads, 1, 1, shared)

    def launch(self, blocks: int, stream: Stream, arguments: bytes) -> None:
        parameters = ctypes.c_char_p(arguments)  # An array of one pointer.
        _checked(
            driver.cuLaunchKernel(
                self._function, blocks, 1, 1, *self._block, stream, ctypes.addressof(parameters), 0
            )
        )


def tensor_map(x: Tensor, tokens: int) -> bytes:
    """What TMA needs to copy swizzled panels of `tokens` by 64 from an aligned 16-bit `x`."""
    return _tensor_map(x.data_ptr(), x.shape, x.stride(), tokens)


@functools.lru_cache(maxsize=1024)  # The allocator hands out the same few addresses.
def _tensor_map(address: int, shape: torch.Size, strides: tuple[int, ...], tokens: int) -> bytes:
    batch, length, heads, size = shape
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        address,
        [driver.cuuint64_t(side) for side in (size, length, heads, batch)],
        [driver.cuuint64_t(2 * strides[dim]) for dim in (1, 2, 0)],
        [driver.cuuint32_t(side) for side in (64, tokens, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver failed with {result[0].name}.")
    return result[-1]
