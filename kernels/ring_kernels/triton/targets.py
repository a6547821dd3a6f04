"""What Triton compiles for: the GPU, and the arithmetic that suits it."""

import functools
from typing import NamedTuple

import torch
import triton


class TritonTarget(NamedTuple):
    arch: int | str  # 90 for sm_90, or an AMD name.
    multiprocessors: int

    @property
    def is_nvidia(self) -> bool:
        return isinstance(self.arch, int)

    @property
    def tested(self) -> bool:
        """Whether the kernels have been run on such a GPU."""
        return self.arch == 90

    @property
    def uses_tma(self) -> bool:
        """Whether tiles are loaded by the tensor memory accelerator, and not through pointers.

        Blackwell has one too, but some drivers encode a faulty descriptor there for a small tensor
        that is not dense. Triton 3.6 does not repair it, and 3.8 only for drivers up to CUDA 13.1.
        """
        return self.arch == 90


class Math(NamedTuple):
    precision: str | None  # How products of fp32 matrices are formed.
    hardware_tanh: bool
    ptx: bool  # Whether NVIDIA's assembly may be used.


@functools.cache
def target_of(device: torch.device) -> TritonTarget:
    if triton.knobs.runtime.interpret:
        return TritonTarget("interpreter", 1)
    with torch.cuda.device(device):
        arch = triton.runtime.driver.active.get_current_target().arch
    return TritonTarget(arch, torch.cuda.get_device_properties(device).multi_processor_count)


def choose_math(target: TritonTarget, dtype: torch.dtype) -> Math:
    if dtype != torch.float32:
        return Math(None, hardware_tanh=target.is_nvidia, ptx=target.is_nvidia)
    if not target.is_nvidia:
        return Math("ieee", hardware_tanh=False, ptx=False)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Math("tf32" if tf32 else "tf32x3", hardware_tanh=False, ptx=True)
