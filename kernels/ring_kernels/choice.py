"""Which backend runs a call."""

import functools
import importlib
import warnings
from typing import cast

import torch

from ring_kernels import trial
from ring_kernels.contract import Backend, Features, LoadFailure

BACKENDS = ("cuda", "cudnn", "triton", "reference")  # Fastest first.
# For tests and timings, these run CUDA kernels that the call would not get: those of other GPUs,
# and those that Hopper takes for long sequences.
STAND_INS = ("cuda:sm_80", "cuda:sm_86", "cuda:long")
_LARGEST_HEAD_SIZE = {"cuda": 256, "cudnn": 256, "triton": 512}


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
    kernels = features._replace(decoding=False)  # Decoding needs no trial of its own.
    return backend.unsupported_reason(device, features) or _trial_failure(name, device, kernels)


@functools.cache
def _trial_failure(name: str, device: torch.device, features: Features) -> LoadFailure | None:
    return trial.failure(functools.partial(_load, name), device, features)


def _fastest(device: torch.device, features: Features) -> str:
    # Off a GPU, Triton could only be interpreting, which is far slower than the reference.
    if device.type != "cuda":
        if device.type not in ("cpu", "meta"):
            warn_once("reference", "triton", f"it has no kernels for {device.type} devices")
        return "reference"
    dtype, head_size, missed = features.dtype, features.head_size, {}
    for name in BACKENDS:
        reason = unsupported_reason(name, device, features)
        if reason is None:
            break
        # The machine is the cause, or else the user can pass Triton's widest heads in 16 bits.
        matters = isinstance(reason, LoadFailure) or (dtype == torch.float32 and head_size > 256)
        # A backend that did not import cannot say that the call is beyond all of its kernels.
        if matters and dtype != torch.float64 and head_size <= _LARGEST_HEAD_SIZE[name]:
            missed[name] = reason
    for faster, reason in missed.items():
        warn_once(name, faster, reason)
    return name


@functools.cache
def warn_once(name: str, faster: str, reason: str) -> None:
    warnings.warn(
        f"backend='auto' uses {name!r}, a slower backend than {faster!r}, because {reason}. "
        "To silence this, name the backend that you want.",
        RuntimeWarning,
        stacklevel=1,
    )


def _load(name: str) -> Backend:
    package, _, target = name.partition(":")
    module = importlib.import_module(f"ring_kernels.{package}")
    return cast(Backend, module.CudaBackend(target) if target else module)
