"""The step contract in CUDA C++ for Hopper, compiled by NVRTC at first use."""

import functools
import struct

import torch
from torch import Tensor

from ring_kernels.contract import (
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
    deliver,
    new_gradients,
)
from ring_kernels.cuda import compiler
from ring_kernels.cuda.driver import Gpu, Kernel, Stream, gpu, tensor_map
from ring_kernels.cuda.launch import address, prepare
from ring_kernels.cuda.variants import QUERY_TILE, Features, choose_tilings, macros
from ring_kernels.strides import aligned, row_alignment, row_strides

# The kernels' arguments. Those of the main kernels follow a `struct Step`, and fill up 64 bytes.
_FORWARD = struct.Struct("PPP ii 32x")
_BACKWARD = struct.Struct("128s PP Pqqq Pqqq iiifi 28x")
_BEFORE = struct.Struct("Piii Pqqq Pqqq PPPP f 4x")
_AFTER = struct.Struct("Piii Pf 4x")
_ROUNDED, _FLOAT, _ADD_FLOAT = range(3)  # `enum Write`


def refusal(
    device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool
) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"it needs Hopper (compute capability 9.0), and this GPU has {major}.{minor}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, not {dtype}"
    if head_size > 256:
        return f"its largest head size is 256, not {head_size}"
    if deterministic:
        return "it adds up dQ in an order that varies, so it is not deterministic"
    try:
        found = compiler.version()
    except RuntimeError as error:
        return f"NVRTC did not load ({error})"
    return None if found >= (12, 3) else f"it needs NVRTC 12.3 or later, not {found}"


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    write = _ROUNDED if result.out.dtype == q.dtype else _FLOAT
    pointers = address(carry.out), result.out.data_ptr(), result.lse.data_ptr()
    with gpu(q.get_device()) as device:
        launch = prepare(device, False, q, block, settings)
        launch.start(aligned(q), block, _FORWARD.pack(*pointers, carry.lse is not None, write))


class Backward:
    def __init__(self, saved: Saved, settings: Settings) -> None:
        self._q, self._dout, self._settings = aligned(saved.q), aligned(saved.dout), settings
        batch, n, heads, d = saved.q.shape
        capped = settings.softcap is not None
        self._features = Features(saved.q.dtype == torch.bfloat16, d, saved.out.shape[-1], capped)
        self._padded_n = -(-n // QUERY_TILE) * QUERY_TILE
        self._statistics = saved.lse.new_empty((batch, heads, self._padded_n, 4))
        self._sums = saved.lse.new_empty((batch, heads, self._padded_n, -(-d // 8) * 8))
        self.delta = saved.lse.new_empty((batch, heads, n))

        out = aligned(saved.out)
        dlse = None if saved.dlse is None else saved.dlse.contiguous()
        self._launch_by_rows(
            "row_statistics",
            _BEFORE,
            *(field for x in (out, self._dout) for field in (x.data_ptr(), *x.stride()[:3])),
            *(address(x) for x in (saved.lse, dlse, self._statistics, self.delta)),
            settings.base_two_scales()[0],
        )

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        q = self._q
        with gpu(q.get_device()) as device:
            launch = prepare(device, True, q, block, self._settings)
            shared = launch.heads_per_work < q.shape[2] // block.k.shape[2]
            sum_dtype = torch.float32 if shared else dtype
            in_place = into is not None and dtype == sum_dtype and all(map(_writable, into[:2]))
            dk, dv, add = into if into and in_place else new_gradients(block, sum_dtype)
            if shared and not add:
                dk.zero_(), dv.zero_()
            write = _ADD_FLOAT if shared or add else _ROUNDED if dtype == q.dtype else _FLOAT
            arguments = _BACKWARD.pack(
                tensor_map(self._dout, QUERY_TILE),
                *(x.data_ptr() for x in (self._statistics, self._sums)),
                *(field for x in (dk, dv) for field in (x.data_ptr(), *row_strides(x))),
                *(self._padded_n, launch.heads_per_work, launch.period),
                self._settings.scale,
                write,
            )
            launch.start(q, block, arguments)
        if into is not None:
            return (dk, dv) if in_place else deliver(dk, dv, into)
        dk = dk.to(dtype)  # One at a time, so that the first fp32 copy is freed early.
        return dk, dv.to(dtype)

    def finish(self) -> Tensor:
        dq = self._q.new_empty(self._q.shape)
        self._launch_by_rows("round_dq", _AFTER, dq.data_ptr(), self._settings.scale)
        return dq

    def _launch_by_rows(self, name: str, layout: struct.Struct, *fields: float) -> None:
        batch, n, heads, _ = self._q.shape
        arguments = layout.pack(self._sums.data_ptr(), n, self._padded_n, heads, *fields)
        with gpu(self._q.get_device()) as device:
            kernel = _row_kernel(device, self._features, name)
            kernel.launch(
                batch * heads * self._padded_n // QUERY_TILE, Stream(device.stream()), arguments
            )


def _writable(x: Tensor) -> bool:
    """Whether the rows of `x` are aligned for the widest stores that `GlobalRows` would use."""
    width = 2 if x.dtype == torch.float32 else 8
    return x.shape[-1] % width != 0 or row_alignment(x) >= width


@functools.cache
def _row_kernel(device: Gpu, features: Features, name: str) -> Kernel:
    options = macros(features, choose_tilings(features).padding)
    return Kernel("backward_rows.cu", name, options, 512 if name == "row_statistics" else 128)
