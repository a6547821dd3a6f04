"""The step contract over cuDNN's interval-mask kernels, which have Blackwell's own instructions.

Every call on a GPU may ask whether this backend suits it, so cuDNN is imported only once it does.
"""

import functools
import hashlib
import importlib
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ring_kernels import contract
from ring_kernels.contract import Block, Carry, Features, LoadFailure, Partial, Saved, Settings
from ring_kernels.cuda import CudaBackend, compiler
from ring_kernels.cudnn.operands import BLACKWELL, HOPPER, LARGEST_SIZE, padded_sizes

# The kernels that pack and sum rows are plain CUDA, and this compiles them for whatever the GPU is.
_PORTABLE = CudaBackend("sm_86")
sum_rows = _PORTABLE.sum_rows


def unsupported_reason(device: torch.device, features: Features) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    capability = major, minor = torch.cuda.get_device_capability(device)
    if capability not in (HOPPER, *BLACKWELL):
        return f"it needs compute capability 9.0, 10.0 or 10.3, and this GPU has {major}.{minor}"
    if reason := _beyond_its_kernels(features, capability):
        return reason
    plain = Features(features.dtype, features.d, features.dv)
    if reason := _import_failure() or _PORTABLE.unsupported_reason(device, plain):
        # On Hopper it is not the fastest backend, so "auto" has nothing to warn of.
        return LoadFailure(reason) if capability in BLACKWELL else str(reason)
    return None


def trial_key(device: torch.device, features: Features) -> str | None:
    if torch.cuda.get_device_capability(device) == HOPPER:
        return None
    paths = *sorted(Path(__file__).parent.glob("*.py")), compiler.SOURCES / "sum_rows.cu"
    sources = b"".join(path.read_bytes() for path in paths)
    versions = [importlib.import_module(x).__version__ for x in ("cudnn", "cutlass", "triton")]
    return f"{features} {versions} {hashlib.sha256(sources).hexdigest()}"


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    _step().forward(q, block, settings, carry, result)


def Backward(saved: Saved, settings: Settings) -> contract.Backward:
    return _step().Backward(saved, settings)


def _beyond_its_kernels(features: Features, capability: tuple[int, int]) -> str | None:
    if features.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, not {features.dtype}"
    if lacking := ("softcap",) * features.softcap + features.modifiers:
        return f"it takes no {' and no '.join(lacking)}"
    if features.decoding:
        return "it waits for the GPU at each new mask, which decode() has for every token"
    if features.head_size > LARGEST_SIZE:
        return f"its largest head size is {LARGEST_SIZE}, not {features.head_size}"
    if features.key_mask and features.d == LARGEST_SIZE:
        return f"a key mask takes one more column, and a head size of {LARGEST_SIZE} leaves none"
    is_widest = LARGEST_SIZE in padded_sizes(features.d + features.key_mask, features.dv)
    if is_widest and capability in BLACKWELL and features.dtype == torch.float16:
        return "on this GPU it takes bfloat16 only, once d is above 192 or dv is above 128"
    return None


@functools.cache
def _import_failure() -> str | None:
    try:
        _step()
    except Exception as error:  # Its compiled parts raise other kinds if their versions clash.
        return f"it failed to import ({error}), so run `pip install 'ring-attention[cudnn]'`"
    return None


@functools.cache
def _step() -> ModuleType:
    return importlib.import_module("ring_kernels.cudnn.step")
