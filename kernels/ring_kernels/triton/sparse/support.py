"""Where the sparse kernels run. The dense backend's answers hold for them too, but for sizes."""

import hashlib
from pathlib import Path

import torch

import ring_kernels.triton as dense
from ring_kernels.contract import Features
from ring_kernels.sparse_contract import SelectFeatures, SparseFeatures


def unsupported_reason(device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    return dense.unsupported_reason(device, Features(dtype, size, size))


def trial_key(device: torch.device, features: SelectFeatures | SparseFeatures) -> str | None:
    shared = dense.trial_key(device, Features(features.dtype, features.d, features.d))
    if shared is None:
        return None
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{shared} {features} {hashlib.sha256(sources).hexdigest()}"
