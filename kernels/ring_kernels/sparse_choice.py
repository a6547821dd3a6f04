"""Which backend selects a call's keys, and which attends to them."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from ring_kernels import sparse_trial, trial
from ring_kernels.choice import warn_once
from ring_kernels.contract import LoadFailure
from ring_kernels.sparse_contract import SelectFeatures, Selector, SparseBackend, SparseFeatures

# By the name that `backend=` takes, the module in `ring_kernels`. The fastest come first.
SELECTORS = {
    "cuda": "cuda.indexer",
    "triton": "triton.sparse.selector",
    "reference": "sparse_reference",
}

SPARSE_BACKENDS = {
    "cuda": "cuda.latents",
    "triton": "triton.sparse.attention",
    "reference": "sparse_reference",
}

_Features = SelectFeatures | SparseFeatures


@functools.cache
def choose_selector(name: str, device: torch.device, features: SelectFeatures) -> Selector:
    """The selector called `name`, or for `"auto"` the first that can do the call."""
    return _choose(name, device, features)


@functools.cache
def choose_sparse(name: str, device: torch.device, features: SparseFeatures) -> SparseBackend:
    """The sparse backend called `name`, or for `"auto"` the first that can do the call."""
    return _choose(name, device, features)


def unsupported_reason(name: str, device: torch.device, features: _Features) -> str | None:
    """Why the backend called `name` cannot do such a call here, or `None` if it can."""
    module = _table(features).get(name)
    if module is None:
        return "it has no such kernels"
    try:
        backend = _load(module)
    except ImportError as error:
        return LoadFailure(f"it failed to import ({error}), so install or repair that package")
    return backend.unsupported_reason(device, features) or _trial_failure(module, device, features)


@functools.cache
def _trial_failure(module: str, device: torch.device, features: _Features) -> LoadFailure | None:
    return trial.failure(functools.partial(_load, module), device, features, sparse_trial.fault)


def _choose(name: str, device: torch.device, features: _Features) -> Any:
    table = _table(features)
    if name == "auto":
        name = _fastest(device, features)
    elif name not in table:
        raise ValueError(
            f"backend={name!r} has no sparse kernels. Use 'auto' or one of {tuple(table)}."
        )
    elif reason := unsupported_reason(name, device, features):
        raise RuntimeError(f"backend={name!r} cannot run this call: {reason}. Use backend='auto'.")
    return _load(table[name])


def _fastest(device: torch.device, features: _Features) -> str:
    if device.type != "cuda" or features.dtype == torch.float64:
        return "reference"
    missed = {}
    for name in _table(features):
        if (reason := unsupported_reason(name, device, features)) is None:
            break
        missed[name] = reason
    for place, (faster, reason) in enumerate(missed.items(), 1):
        # The reference is many times slower than any kernel, so the last refusal always matters.
        if isinstance(reason, LoadFailure) or (name == "reference" and place == len(missed)):
            warn_once(name, faster, reason)
    return name


def _table(features: _Features) -> Mapping[str, str]:
    return SELECTORS if isinstance(features, SelectFeatures) else SPARSE_BACKENDS


def _load(module: str) -> Any:
    return importlib.import_module(f"ring_kernels.{module}")
