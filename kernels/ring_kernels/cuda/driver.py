"""Loading and launching through the CUDA driver, on PyTorch's device and current stream."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ring_kernels.cuda.bindings import driver
from ring_kernels.cuda.compiler import Variant, cached_binary
from ring_kernels.cuda.structs import Source, Struct

_OLD_DRIVER = "The driver is older than NVRTC. Update the driver, or pass backend='triton'."
_EARLIER_FAULT = (
    "A kernel that ran earlier in this process has probably faulted. "
    "Run again with CUDA_LAUNCH_BLOCKING=1 to see which one."
)
_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": (
        "The GPU has no memory left outside PyTorch's cache. "
        "Call torch.cuda.empty_cache(), or run one call before the model fills the GPU."
    ),
    "CUDA_ERROR_INVALID_IMAGE": _OLD_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _OLD_DRIVER,
    "CUDA_ERROR_ILLEGAL_ADDRESS": _EARLIER_FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _EARLIER_FAULT,
    "CUDA_ERROR_ASSERT": _EARLIER_FAULT,
}
_OTHER_ADVICE = (
    "Run again with CUDA_LAUNCH_BLOCKING=1 to see whether an earlier kernel is the cause. "
    "If none is, pass backend='triton'."
)


class Kernel:
    """A kernel whose one parameter is a struct, loaded into the current context."""

    def __init__(self, variant: Variant) -> None:
        loading, self._launching = f"load {variant.name}", f"launch {variant.name}"
        module = _checked(driver.cuModuleLoadData(cached_binary(variant)), loading)
        found = driver.cuModuleGetFunction(module, variant.name.encode())
        self._function = _checked(found, loading)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        allowed = driver.cuFuncSetAttribute(self._function, limit, variant.shared_memory)
        _checked(allowed, loading)
        self._block = (variant.threads, 1, 1, variant.shared_memory)

    def launch(self, blocks: int, stream: object, arguments: Struct) -> None:
        """`stream` comes from `stream_handle`."""
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))  # An array of one pointer.
        launched = driver.cuLaunchKernel(
            self._function, blocks, 1, 1, *self._block, stream, ctypes.addressof(parameters), 0
        )
        _checked(launched, self._launching)


class Context:
    """One device. Use it in a `with` block, as autograd's threads may have no current context."""

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.index, self.device = index, torch.device("cuda", index)
        self.multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        device = _checked(driver.cuDeviceGet(index), "open the GPU")
        self._handle = _checked(driver.cuDevicePrimaryCtxRetain(device), "open the GPU")
        self._counters: dict[int, Tensor] = {}
        self._kernels: dict[Variant, Kernel] = {}

    def __enter__(self) -> "Context":
        _checked(driver.cuCtxPushCurrent(self._handle), "enter the GPU's context")
        return self

    def __exit__(self, *exception: object) -> None:
        _checked(driver.cuCtxPopCurrent(), "leave the GPU's context")

    def kernel(self, variant: Variant) -> Kernel:
        """`variant`, compiled and loaded at first use."""
        kernel = self._kernels.get(variant)
        if kernel is None:
            kernel = self._kernels[variant] = Kernel(variant)
        return kernel

    def counter(self, stream: int) -> Tensor:
        """A zero that no concurrent launch shares. A kernel leaves it zero again."""
        if torch.cuda.is_current_stream_capturing():  # A graph may replay on any stream.
            return torch.zeros(1, dtype=torch.int32, device=self.device)
        if stream not in self._counters:
            self._counters[stream] = torch.zeros(1, dtype=torch.int32, device=self.device)
        return self._counters[stream]


@functools.cache
def context_of(index: int) -> Context:
    return Context(index)


@functools.lru_cache(maxsize=64)
def stream_handle(stream: int) -> object:
    return driver.CUstream(stream)


def tensor_map(x: Tensor, tokens: int) -> Source:
    """What TMA needs to copy swizzled panels of `tokens` by 64 from an aligned 16-bit `x`."""
    return _tensor_map(x.data_ptr(), x.shape, x.stride(), tokens)


@functools.lru_cache(maxsize=1024)  # The allocator hands out the same few addresses.
def _tensor_map(address: int, shape: torch.Size, strides: tuple[int, ...], tokens: int) -> Source:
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
    described = _checked(encoded, "describe a tensor to TMA")
    return Source.from_buffer_copy(Source.from_address(described.getPtr()))


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        name = result[0].name
        advice = _ADVICE.get(name, _OTHER_ADVICE)
        raise RuntimeError(f"The CUDA driver could not {action}: {name}. {advice}")
    return result[-1]
