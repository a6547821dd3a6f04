"""The step contract in CUDA C++, compiled by NVRTC at first use.

Each architecture has a package of its own, with its `ARCHITECTURE`, `forward` and `Backward`.
"""

import functools
from types import ModuleType

import torch
from torch import Tensor

from ring_kernels import contract
from ring_kernels.contract import Block, Carry, LoadFailure, Modifiers, Partial, Saved, Settings
from ring_kernels.cuda import bindings, compiler, sm90

PACKAGES = {package.ARCHITECTURE.capability: package for package in (sm90,)}


def refusal(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    deterministic: bool,
    modifiers: Modifiers = (),
) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    capability = torch.cuda.get_device_capability(device)
    if capability not in PACKAGES:
        known = " or ".join(
            f"{package.ARCHITECTURE.name} (compute capability {_dotted(served)})"
            for served, package in PACKAGES.items()
        )
        return f"it needs {known}, and this GPU has {_dotted(capability)}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, not {dtype}"
    if head_size > 256:
        return f"its largest head size is 256, not {head_size}"
    if modifiers:
        return f"it takes no {' and no '.join(modifiers)}"
    if deterministic:
        return "it adds up dQ in an order that varies, so it is not deterministic"
    return _load_failure(PACKAGES[capability].ARCHITECTURE.least_nvrtc)


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    _package(q.get_device()).forward(q, block, settings, carry, result)


def Backward(saved: Saved, settings: Settings) -> contract.Backward:
    return _package(saved.q.get_device()).Backward(saved, settings)


@functools.cache
def _package(index: int) -> ModuleType:
    return PACKAGES[torch.cuda.get_device_capability(index)]


def _load_failure(least: tuple[int, int]) -> LoadFailure | None:
    if missing := bindings.import_error:
        return LoadFailure(f"it failed to import ({missing}), so run `pip install cuda-bindings`")
    fix = "so install a recent CUDA build of PyTorch, which brings it"
    try:
        found = compiler.version()
    except (RuntimeError, OSError) as error:
        return LoadFailure(f"NVRTC did not load ({error}), {fix}")
    if found < least:
        return LoadFailure(f"it needs NVRTC {_dotted(least)} or later, not {_dotted(found)}, {fix}")
    return None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
