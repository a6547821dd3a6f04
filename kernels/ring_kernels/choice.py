"""Which backend runs a call."""

import functools
import importlib
import warnings
from typing import cast

import torch

from ring_kernels.contract import Backend, Form, LoadFailure, Modifiers

BACKENDS = ("cuda", "triton", "reference")  # Fastest first.
# For tests and timings, these run CUDA kernels that the call would not get: those of other GPUs,
# and those that Hopper takes for long sequences.
STAND_INS = ("cuda:sm_80", "cuda:sm_86", "cuda:long")
_LARGEST_HEAD_SIZE = {"cuda": 256, "triton": 512}


@functools.cache
def choose(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    deterministic: bool,
    modifiers: Modifiers = (),
    form: Form | None = None,
) -> Backend:
    """The backend called `name`, or for `"auto"` the fastest that can do the call."""
    if name == "auto":
        name = _fastest(device, dtype, head_size, deterministic, modifiers, form)
    elif name not in (*BACKENDS, *STAND_INS):
        raise ValueError(f"backend={name!r} is unknown. Use 'auto' or one of {BACKENDS}.")
    elif reason := refusal(name, device, dtype, head_size, deterministic, modifiers, form):
        raise RuntimeError(f"backend={name!r} cannot run this call: {reason}. Use backend='auto'.")
    return _load(name)


def refusal(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    deterministic: bool,
    modifiers: Modifiers = (),
    form: Form | None = None,
) -> str | None:
    """Why the backend called `name` cannot do such a call here, or `None` if it can."""
    try:
        backend = _load(name)
    except ImportError as error:
        return LoadFailure(f"it failed to import ({error}), so install or repair that package")
    return backend.refusal(device, dtype, head_size, deterministic, modifiers, form)


def _fastest(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    deterministic: bool,
    modifiers: Modifiers,
    form: Form | None,
) -> str:
    # Off a GPU, Triton could only be interpreting, which is far slower than the reference.
    if device.type != "cuda":
        return "reference"
    for name in BACKENDS[:-1]:
        reason = refusal(name, device, dtype, head_size, deterministic, modifiers, form)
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
