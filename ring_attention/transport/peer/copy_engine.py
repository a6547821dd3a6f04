"""Every call that peer memory makes of the CUDA driver."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.machine import COPY_LANES
from ring_attention.torch_helpers import bytes_at
from ring_attention.torch_internals import require
from ring_attention.transport.check.agreement import Wait
from ring_kernels.cache import current_stream

_HANDLE_BYTES = 64
_HALF_WRITTEN = "ring_attention lost a peer, so the result of this pass is incomplete."


class Copy(NamedTuple):
    """One message, from this GPU to a peer's."""

    target: int  # An address.
    offset: int  # In the source.
    nbytes: int


Lanes = Sequence[Sequence[Copy]]  # The copies of each stream, which run beside the others'.


class Handshake(NamedTuple):
    """A write to one counter and then waits on others, which a single driver call queues."""

    operations: list[Any]
    values: list[Any]  # The part of each operation that holds the exchange's number.


class CopyEngine:
    """One GPU's memory for peers, and the streams on which it copies into theirs.

    From `begin_pass` to the last wait of a pass, the caller must be inside `context`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._driver, self.context = self._open()
        driver = self._driver
        if not self._can("USE_64_BIT_STREAM_MEM_OPS"):
            raise RuntimeError("its GPU's streams cannot wait on 64-bit counters")
        flush = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_FLUSH)
        self._flush = flush if self._can("FLUSH_REMOTE_WRITES") else 0
        # CUDA clamps the priority to its highest, which keeps the streams off the kernels' queues.
        independent = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream, *self._side_streams = (
            self._call("cuStreamCreateWithPriority", independent, -100) for _ in range(COPY_LANES)
        )
        self._events: list[Any] = []
        self._ready, self._link = self._new_event(), self._new_event()
        self._idle_events: list[Any] = []
        self._caller: Any = None  # The stream of the latest pass.

    def allocate(self, nbytes: int) -> Tensor:
        """Bytes that peers can attach. PyTorch's own will not do, if its segments can expand."""
        try:
            address = self._call("cuMemAlloc", nbytes)
        except RuntimeError:
            torch.cuda.empty_cache()
            address = self._call("cuMemAlloc", nbytes)
        return self._tensor(int(address), nbytes)

    def free(self, memory: Tensor) -> None:
        """All peers must have detached it."""
        self._call("cuMemFree", memory.data_ptr())

    def export(self, memory: Tensor) -> str:
        """The name by which another process attaches `memory`."""
        handle = self._call("cuIpcGetMemHandle", memory.data_ptr())
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()

    def attach(self, name: str) -> int:
        """The address at which this GPU can write to a peer's memory."""
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(name), _HANDLE_BYTES)
        across_gpus = int(self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(self._call("cuIpcOpenMemHandle", handle, across_gpus))

    def detach(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address)

    def register(self, address: int, nbytes: int) -> Tensor:
        """The host's bytes at `address`, as the GPU sees them."""
        self._call("cuMemHostRegister", address, nbytes, self._driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        return self._tensor(int(self._call("cuMemHostGetDevicePointer", address, 0)), nbytes)

    def unregister(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def handshake(self, own: int, awaited: Sequence[int], for_data: bool = False) -> Handshake:
        """From the addresses of the counters. A write comes after all that the stream has done.

        A GPU may reorder its peers' writes, so waits `for_data` end in a flush, if it has one.
        """
        kinds, handshake = self._driver.CUstreamBatchMemOpType, Handshake([], [])
        for index, address in enumerate([own, *awaited]):
            operation = self._driver.CUstreamBatchMemOpParams()
            if index == 0:
                value, kind = operation.writeValue, kinds.CU_STREAM_MEM_OP_WRITE_VALUE_64
            else:  # Without flags, it waits until the counter is at least the value.
                value, kind = operation.waitValue, kinds.CU_STREAM_MEM_OP_WAIT_VALUE_64
            value.operation, value.address, value.flags = kind, address, 0
            handshake.operations.append(operation)
            handshake.values.append(value)
        if for_data and awaited:
            handshake.values[-1].flags = self._flush
        return handshake

    def begin_pass(self) -> None:
        """Take the current stream for this pass's, behind the last pass, whose slots it reuses."""
        earlier, self._caller = self._caller, self._driver.CUstream(self._current_stream())
        if earlier is not None and int(earlier) != int(self._caller):
            self._follow(earlier, [self._caller])

    def mark(self) -> None:
        """Let the next transfer start once the pass's stream has come this far."""
        _checked(self._driver.cuEventRecord(self._ready, self._caller), "cuEventRecord")

    def transfer(
        self,
        number: int,
        before: Handshake,
        source: int,
        lanes: Lanes,
        after: Handshake,
    ) -> Wait:
        """Queue `lanes` behind the `mark`. The result makes the pass's stream wait for `after`."""
        driver, stream = self._driver, self._stream
        _checked(driver.cuStreamWaitEvent(stream, self._ready, 0), "cuStreamWaitEvent")
        self._shake(before, number)
        if sides := self._side_streams[: len(lanes) - 1]:
            self._follow(stream, sides)
        for lane, copies in zip((stream, *sides), lanes, strict=True):
            for target, offset, nbytes in copies:
                _checked(self._copy(target, source + offset, nbytes, lane), "cuMemcpyDtoDAsync")
        for side in sides:
            self._follow(side, [stream])
        self._shake(after, number)
        over = self._idle_events.pop() if self._idle_events else self._new_event()
        _checked(driver.cuEventRecord(over, stream), "cuEventRecord")

        def wait() -> None:
            _checked(driver.cuStreamWaitEvent(self._caller, over, 0), "cuStreamWaitEvent")
            self._idle_events.append(over)

        return wait

    def stop_unless(self, intact: Tensor) -> None:
        """Make the current stream end the use of this GPU here, unless it finds `intact` true."""
        require(intact, _HALF_WRITTEN)

    def synchronize(self) -> None:
        """Wait for all work on the GPU."""
        self._call("cuCtxSynchronize")

    def close(self) -> None:
        while self._events:
            self._call("cuEventDestroy", self._events.pop())
        for stream in (self._stream, *self._side_streams):
            self._call("cuStreamDestroy", stream)

    def _follow(self, leader: Any, followers: Sequence[Any]) -> None:
        """Make the streams `followers` wait for all that the stream `leader` has so far."""
        _checked(self._driver.cuEventRecord(self._link, leader), "cuEventRecord")
        for stream in followers:
            _checked(self._driver.cuStreamWaitEvent(stream, self._link, 0), "cuStreamWaitEvent")

    def _shake(self, handshake: Handshake, number: int) -> None:
        operations, values = handshake
        for value in values:
            value.value64 = number
        queued = self._driver.cuStreamBatchMemOp(self._stream, len(operations), operations, 0)
        _checked(queued, "cuStreamBatchMemOp")

    def _copy(self, target: int, source: int, nbytes: int, stream: Any) -> tuple[Any, ...]:
        return self._driver.cuMemcpyDtoDAsync(target, source, nbytes, stream)

    def _new_event(self) -> Any:
        untimed = int(self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._events.append(self._call("cuEventCreate", untimed))
        return self._events[-1]

    def _can(self, ability: str) -> bool:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_CAN_{ability}")
        gpu = self._call("cuDeviceGet", self.device.index)
        return bool(self._call("cuDeviceGetAttribute", attribute, gpu))

    def _call(self, function: str, *arguments: object) -> Any:
        with self.context:
            return _checked(getattr(self._driver, function)(*arguments), function)

    def _open(self) -> tuple[Any, AbstractContextManager[object]]:
        """The driver, and the GPU's context."""
        from ring_kernels.cuda import bindings, driver  # Only now, since they are slow to import.

        if self.device.type != "cuda" or torch.version.hip:
            raise RuntimeError(f"its tensors are on {self.device}, which is no NVIDIA GPU")
        if bindings.import_error is not None:
            raise RuntimeError(f"it needs `pip install cuda-bindings` ({bindings.import_error})")
        return bindings.driver, driver.context_of(self.device.index)

    def _current_stream(self) -> int:
        return current_stream(self.device.index)

    def _tensor(self, address: int, nbytes: int) -> Tensor:
        return bytes_at(address, nbytes, self.device)


def _checked(result: tuple[Any, ...], function: str) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver's {function} failed with {result[0].name}")
    return result[-1]
