"""Which backend runs a call."""

import functools
import importlib
from typing import cast

import torch

from ring_kernels.contract import Backend

BACKENDS = ("cuda", "triton", "reference")  # Fastest first.


@functools.cache
def choose(
    name: str, device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool
) -> Backend:
    """The backend called `name`, or for `"auto"` the fastest that can do the call."""
    if name == "auto":
        # Off a GPU, Triton could only be interpreting, which is far slower than the reference.
        candidates = BACKENDS if device.type == "cuda" else ("reference",)
        name = next(
            n for n in candidates if not refusal(n, device, dtype, head_size, deterministic)
        )
    elif name not in BACKENDS:
        raise ValueError(f"backend={name!r} is unknown. Use 'auto' or one of {BACKENDS}.")
    elif reason := refusal(name, device, dtype, head_size, deterministic):
        raise RuntimeError(f"backend={name!r} cannot run this call: {reason}. Use backend='auto'.")
    return _load(name)


def refusal(
    name: str, device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool
) -> str | None:
    """Why the backend called `name` cannot do such a call here, or `None` if it can."""
    try:
        backend = _load(name)
    except ImportError as error:
        return f"it failed to import ({error})"
    return backend.refusal(device, dtype, head_size, deterministic)


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"ring_kernels.{name}"))
