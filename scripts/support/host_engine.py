"""Peer memory without a GPU: `CopyEngine` over a stand-in for the CUDA driver.

Device memory is a file that processes map. Each copy stream is a thread, and the pass's own stream
is the calling thread, since CPU tensors are computed at once. The structs are the driver's own.
"""

import ctypes
import fcntl
import mmap
import os
import queue
import random
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_kernels.cuda.bindings import driver

_OK = (0,)
_CALLER = 0
_Queue = queue.SimpleQueue[Callable[[], object] | None]


class HostDriver:
    """The driver's functions that `CopyEngine` calls.

    Each operation of a copy stream first pauses for up to `jitter` seconds. With `one_queue`,
    all streams are one, as under `CUDA_DEVICE_MAX_CONNECTIONS=1`, so a wait holds up all the rest.
    """

    def __init__(self, jitter: float, one_queue: bool) -> None:
        self._jitter, self._one_queue, self._random = jitter, one_queue, random.Random(os.getpid())
        self._files: dict[int, tuple[int, mmap.mmap]] = {}  # By the address of their mapping.
        self._queues: dict[int, _Queue] = {}  # By the stream's number.

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("CU"):
            raise AttributeError(f"The stand-in for the driver has no {name}.")
        return getattr(driver, name)

    def cuDeviceGet(self, index: int | None) -> tuple[int, int]:
        return 0, 0

    def cuDeviceGetAttribute(self, attribute: object, device: int) -> tuple[int, int]:
        return 0, 1

    def cuMemAlloc(self, nbytes: int) -> tuple[int, int]:
        file = os.memfd_create("device memory")
        os.ftruncate(file, nbytes)
        address = self._map(file)
        ctypes.memset(address, 0xFF, nbytes)  # NaN in every float type.
        return 0, address

    def cuMemFree(self, address: int) -> tuple[int]:
        fcntl.flock(self._files[address][0], fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises if attached.
        return self.cuIpcCloseMemHandle(address)

    def cuIpcGetMemHandle(self, address: int) -> tuple[int, object]:
        handle, path = driver.CUipcMemHandle(), f"/proc/{os.getpid()}/fd/{self._files[address][0]}"
        ctypes.memmove(handle.getPtr(), path.encode(), len(path) + 1)
        return 0, handle

    def cuIpcOpenMemHandle(self, handle: Any, flags: int) -> tuple[int, int]:
        file = os.open(ctypes.string_at(handle.getPtr()), os.O_RDWR)
        fcntl.flock(file, fcntl.LOCK_SH)
        return 0, self._map(file)

    def cuIpcCloseMemHandle(self, address: int) -> tuple[int]:
        file, mapping = self._files.pop(address)
        mapping.close()
        os.close(file)
        return _OK

    def cuMemHostRegister(self, address: int, nbytes: int, flags: int) -> tuple[int]:
        return _OK

    def cuMemHostGetDevicePointer(self, address: int, flags: int) -> tuple[int, int]:
        return 0, address

    def cuMemHostUnregister(self, address: int) -> tuple[int]:
        return _OK

    def cuStreamCreateWithPriority(self, flags: int, priority: int) -> tuple[int, object]:
        number = max(self._queues, default=_CALLER) + 1
        operations = self._queues[number] = _Queue()
        threading.Thread(target=self._work, args=[operations], daemon=True).start()
        return 0, driver.CUstream(number)

    def cuStreamDestroy(self, stream: Any) -> tuple[int]:
        self._queues.pop(int(stream)).put(None)
        return _OK

    def cuEventCreate(self, flags: int) -> tuple[int, object]:
        return 0, SimpleNamespace()

    def cuEventDestroy(self, event: object) -> tuple[int]:
        return _OK

    def cuEventRecord(self, event: Any, stream: Any) -> tuple[int]:
        event.reached = threading.Event()
        return self._put(stream, event.reached.set)

    def cuStreamWaitEvent(self, stream: Any, event: Any, flags: int) -> tuple[int]:
        return self._put(stream, event.reached.wait)

    def cuCtxSynchronize(self) -> tuple[int]:
        for stream in self._queues:
            event = SimpleNamespace()
            self.cuEventRecord(event, stream)
            self.cuStreamWaitEvent(_CALLER, event, 0)
        return _OK

    def cuMemcpyDtoDAsync(self, target: int, source: int, nbytes: int, stream: Any) -> tuple[int]:
        half = nbytes // 2
        self._put(stream, lambda: ctypes.memmove(target, source, half))
        return self._put(
            stream, lambda: ctypes.memmove(target + half, source + half, nbytes - half)
        )

    def cuStreamBatchMemOp(
        self, stream: Any, count: int, batch: list[Any], flags: int
    ) -> tuple[int]:
        kinds = driver.CUstreamBatchMemOpType
        actions = {
            kinds.CU_STREAM_MEM_OP_WRITE_VALUE_64: _write,
            kinds.CU_STREAM_MEM_OP_WAIT_VALUE_64: _wait,
        }
        for operation in batch[:count]:
            fields = operation.waitValue  # A write's fields lie in the same places.
            counter = ctypes.c_uint64.from_address(int(fields.address))
            self._put(stream, partial(actions[operation.operation], counter, int(fields.value64)))
        return _OK

    def _map(self, file: int) -> int:
        mapping = mmap.mmap(file, 0)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._files[address] = file, mapping
        return address

    def _put(self, stream: Any, operation: Callable[[], object]) -> tuple[int]:
        if int(stream) == _CALLER or self._one_queue:
            operation()
        else:
            self._queues[int(stream)].put(operation)
        return _OK

    def _work(self, operations: _Queue) -> None:
        while (operation := operations.get()) is not None:
            if self._jitter:
                time.sleep(self._jitter * self._random.random() ** 4)
            operation()


def _write(counter: ctypes.c_uint64, value: int) -> None:
    counter.value = value


def _wait(counter: ctypes.c_uint64, value: int) -> None:
    while counter.value < value:
        time.sleep(1e-4)


class HostEngine(CopyEngine):
    """A `CopyEngine` for CPU tensors. The keywords are those of `HostDriver`."""

    def __init__(self, device: torch.device, jitter: float = 0, one_queue: bool = False) -> None:
        self.stand_in = HostDriver(jitter, one_queue)
        super().__init__(device)

    def _open(self) -> tuple[Any, AbstractContextManager[object]]:
        return self.stand_in, nullcontext()

    def _current_stream(self) -> int:
        return _CALLER

    def _tensor(self, address: int, nbytes: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(
                (ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8
            )
