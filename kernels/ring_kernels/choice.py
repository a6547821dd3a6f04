"""Which backend runs a call."""

import functools
import importlib
import warnings
from typing import cast

import torch

from ring_kernels.contract import Backend, Features, LoadFailure

BACKENDS = ("cuda", "triton", "reference")  # Fastest first.
# For tests and timings, these run CUDA kernels that the call would not get: those of other GPUs,
# and those that Hopper takes for long sequences.
STAND_INS = ("cuda:sm_80", "cuda:sm_86", "cuda:long")
_LARGEST_HEAD_SIZE = {"cuda": 256, "triton": 512}


@functools.cache
def choose(name: str, device: torch.device, features: Features) -> Backend:
    """The backend called `name`, or for `"auto"` the fastest that can do the call."""
    if name == "auto":
        name = _fastest(device, features)
    elif name not in (*BACKENDS, *STAND_INS):
        raise ValueError(f"backend={name!r} is unknown. Use 'auto' or one of {BACKENDS}.")
    elif reason := unsupported_reason(name, device, features):
        raise RuntimeError(f"backend={name!r} cannot run this call: {reason}. Use backend='auto'.")
    return _load(name)


def unsupported_reason(name: str, device: torch.device, features: Features) -> str | None:
    """Why the backend called `name` cannot do such a call here, or `None` if it can."""
    try:
        backend = _load(name)
    except ImportError as error:
        return LoadFailure(f"it failed to import ({error}), so install or repair that package")
    return backend.unsupported_reason(device, features)


def _fastest(device: torch.device, features: Features) -> str:
    # Off a GPU, Triton could only be interpreting, which is far slower than the reference.
    if device.type != "cuda":
        return "reference"
    dtype, head_size = features.dtype, features.head_size
    for name in BACKENDS[:-1]:
        reason = unsupported_reason(name, device, features)
        if reason is None:
            return name
        # The user can mend a failure to load, or pass Triton's widest heads in 16 bits.
        can_mend = isinstance(reason, LoadFailure) or (dtype == torch.float32 and head_size > 256)
        # A backend that did not import cannot say that the call is beyond all of its kernels.
        if can_mend and dtype != torch.float64 and head_size <= _LARGEST_HEAD_SIZE[name]:
            _warn_once(name, reason)
    return "reference"


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    warnings.warn(
        f"backend='auto' uses a slower backend than {name!r}, because {reason}. "
        "To silence this, name the backend that you want.",
        RuntimeWarning,
        stacklevel=1,
    )


def _load(name: str) -> Backend:
    package, _, target = name.partition(":")
    module = importlib.import_module(f"ring_kernels.{package}")
    return cast(Backend, module.CudaBackend(target) if target else module)
