"""The step contract in CUDA C++, compiled by NVRTC at first use.

Each family of kernels has a folder of its own. All of them share the host code in `step.py`.
"""

import functools

import torch
from torch import Tensor

from ring_kernels import contract
from ring_kernels.contract import (
    Block,
    Carry,
    Features,
    LoadFailure,
    Partial,
    Rows,
    Saved,
    Settings,
)
from ring_kernels.cuda import bindings, compiler, rows, step
from ring_kernels.cuda.compiler import Architecture
from ring_kernels.cuda.family import Family
from ring_kernels.cuda.launches import clip_variant
from ring_kernels.cuda.sm80.variants import ARCHITECTURES, Sm80Family
from ring_kernels.cuda.sm90.variants import HOPPER, LONG_HOPPER
from ring_kernels.tables import DeviceTable

FAMILIES = {x.architecture.capability: x for x in (HOPPER, *map(Sm80Family, ARCHITECTURES))}


class CudaBackend:
    """Runs each GPU's own kernels, or with a `target`, those of one of `choice.STAND_INS`."""

    def __init__(self, target: str | None = None) -> None:
        self._target = target

    def unsupported_reason(self, device: torch.device, features: Features) -> str | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return f"it needs an NVIDIA GPU, and the tensors are on {device}"
        if reason := self._wrong_gpu(device):
            return reason
        if features.dtype not in (torch.bfloat16, torch.float16):
            return f"it takes bfloat16 and float16, not {features.dtype}"
        if features.head_size > 256:
            return f"its largest head size is 256, not {features.head_size}"
        if features.modifiers:
            return f"it takes no {' and no '.join(features.modifiers)}"
        family = self._family_of(device)
        if features.deterministic and not family.orders_dq:
            return "its kernels for this GPU are not deterministic, as they add up dQ in any order"
        return _load_failure(family.architecture.least_nvrtc)

    def trial_key(self, device: torch.device, features: Features) -> str | None:
        family = self._family_of(device)
        if family.architecture.tested:
            return None
        variants = [x.variant for x in (*family.forwards(features), *family.backwards(features))]
        variants += [family.row_kernel(features, "round_dq"), clip_variant(family.architecture)]
        return " ".join(map(compiler.fingerprint, variants))

    def output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def forward(
        self, q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial
    ) -> None:
        step.forward(_family(q.get_device(), self._target), q, block, settings, carry, result)

    def Backward(self, saved: Saved, settings: Settings) -> contract.Backward:
        return step.Backward(_family(saved.q.get_device(), self._target), saved, settings)

    def sum_rows(self, source: Rows, target: Rows, table: DeviceTable, carry: Rows | None) -> None:
        rows.sum_rows(_family(source.k.get_device(), self._target), source, target, table, carry)

    def _family_of(self, device: torch.device) -> Family:
        index = torch.cuda.current_device() if device.index is None else device.index
        return _family(index, self._target)

    def _wrong_gpu(self, device: torch.device) -> str | None:
        capability = torch.cuda.get_device_capability(device)
        has = f"and this GPU has {_dotted(capability)}"
        if self._target is None:
            known = ", ".join(map(_dotted, sorted(FAMILIES)))
            return None if capability in FAMILIES else f"it needs compute capability {known}, {has}"
        if self._target == "long":
            return None if capability == (9, 0) else f"it needs compute capability 9.0, {has}"
        if capability < (8, 0):
            return f"it needs compute capability 8.0 or later, {has}"
        needed = _architecture(self._target).shared_memory
        properties = torch.cuda.get_device_properties(device)
        if properties.shared_memory_per_block_optin < needed:  # type: ignore[attr-defined]
            return f"it needs {needed // 1024} KiB of shared memory a block, and this GPU has less"
        return None


_OWN = CudaBackend()
unsupported_reason, trial_key = _OWN.unsupported_reason, _OWN.trial_key
output_dtype = _OWN.output_dtype
forward, Backward, sum_rows = _OWN.forward, _OWN.Backward, _OWN.sum_rows


@functools.cache
def _family(index: int, target: str | None) -> Family:
    major, minor = torch.cuda.get_device_capability(index)
    if target is None:
        return FAMILIES[major, minor]
    if target == "long":
        return LONG_HOPPER
    tested = (major, minor) == HOPPER.architecture.capability
    return Sm80Family(_architecture(target)._replace(target=f"sm_{major}{minor}", tested=tested))


def _architecture(target: str) -> Architecture:
    return next(x for x in ARCHITECTURES if x.target == target)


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
