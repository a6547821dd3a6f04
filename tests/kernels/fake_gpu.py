"""A stand-in for the CUDA driver, so that the backend's host code runs on CPU tensors."""

import ctypes
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from cuda.bindings import driver as real

from ring_kernels.cuda import driver, query_side, rows, step, structs

MULTIPROCESSORS = 132
ARGUMENTS = {
    "fold_keys": structs.ForwardArguments,
    "fold_queries": structs.BackwardArguments,
    "row_statistics": structs.StatisticsArguments,
    "round_dq": structs.RoundingArguments,
    "sum_rows": structs.SumRowsArguments,
    "copy_rows": structs.SumRowsArguments,
    "clip_band": structs.ClipArguments,
}


class Launched(NamedTuple):
    variant: object
    blocks: int
    stream: int
    arguments: structs.Struct


class Described(ctypes.Structure):
    """What the fake driver puts in a tensor map."""

    _fields_ = (
        ("address", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 3),
        ("box", ctypes.c_int64 * 4),
        ("unused", ctypes.c_int64 * 4),
    )


class FakeDriver:
    """Records launches. Types and constants are those of the real bindings."""

    def __init__(self):
        self.launches, self.stream, self.capturing, self.depth = [], 7, False, 0

    def __getattr__(self, name):
        assert not name.startswith("cu") or name.endswith("_t"), f"{name} needs a stand-in"
        return getattr(real, name)

    def succeed(self, *arguments):
        return real.CUresult.CUDA_SUCCESS, arguments[0]

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuFuncSetAttribute = succeed
    cuModuleLoadData = cuModuleGetFunction = succeed  # A "binary" is its variant.

    def cuCtxPushCurrent(self, context):
        self.depth += 1
        return self.succeed(context)

    def cuCtxPopCurrent(self):
        self.depth -= 1
        return self.succeed(None)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, sizes, strides, box, *options):
        self.map = Described(address, *(tuple(map(int, x)) for x in (sizes, strides, box)))
        assert all(x % 16 == 0 for x in (address, *self.map.strides))
        return self.succeed(SimpleNamespace(getPtr=lambda: ctypes.addressof(self.map)))

    def cuLaunchKernel(self, variant, blocks, *rest):
        *shape, stream, parameters, _ = rest
        assert self.depth == 1
        assert shape == [1, 1, variant.threads, 1, 1, variant.shared_memory]
        layout, address = ARGUMENTS[variant.name], ctypes.c_void_p.from_address(parameters).value
        arguments = layout.from_buffer_copy(layout.from_address(address))
        self.launches.append(Launched(variant, blocks, int(stream), arguments))
        return self.succeed(None)


@contextmanager
def fake_cuda():
    """Yields the driver to which `step.forward` and `step.Backward` then launch."""
    fake = FakeDriver()
    properties = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    with ExitStack() as stack:
        for owner, name, value in [
            (driver, "driver", fake),
            (driver, "cached_binary", lambda variant: variant),
            (torch.cuda, "init", lambda: None),
            (torch.cuda, "get_device_properties", lambda index: properties),
            (torch.cuda, "is_current_stream_capturing", lambda: fake.capturing),
            (step, "current_stream", lambda index: fake.stream),
            (step, "context_of", lambda index: context),
            (query_side, "current_stream", lambda index: fake.stream),
            (rows, "current_stream", lambda index: fake.stream),
            (rows, "context_of", lambda index: context),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        context = driver.Context(0)
        context.device = torch.device("cpu")
        stack.callback(driver._tensor_map.cache_clear)
        driver._tensor_map.cache_clear()
        yield fake


def read_ints(address, count):
    return list((ctypes.c_int32 * count).from_address(address))
