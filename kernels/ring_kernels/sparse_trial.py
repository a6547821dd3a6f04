"""What a selector or a sparse backend must get right in its `trial` on an untested GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ring_kernels import sparse_reference, trial
from ring_kernels.band import Band
from ring_kernels.contract import Saved, Settings, accumulator_dtype
from ring_kernels.sparse_contract import (
    NONE,
    Candidates,
    Selected,
    SelectFeatures,
    Selector,
    SparseBackend,
    SparseFeatures,
    Sums,
)

_QUERIES, _BLOCKS, _COUNT = 77, 300, 150  # None is a multiple of a tile.


def fault(
    backend: Any, device: torch.device, features: SelectFeatures | SparseFeatures
) -> str | None:
    """How `backend` differs from the reference on `device`, or `None`."""

    def run(kernels: Any, there: torch.device, dtype: torch.dtype) -> Mapping[str, Tensor]:
        if isinstance(features, SelectFeatures):
            return _selecting(kernels, there, dtype, features)
        return _attending(kernels, there, dtype, features)

    exact, dtype = run(sparse_reference, torch.device("cpu"), torch.float64), features.dtype
    return trial.compared(lambda: run(backend, device, dtype), exact, device, dtype)


def _selecting(
    kernels: Selector, device: torch.device, dtype: torch.dtype, features: SelectFeatures
) -> dict[str, Tensor]:
    """Small integers make every score exact, and many of them tie."""
    generator, scoring = torch.Generator("cpu").manual_seed(0), features.scoring
    count = (2 * scoring.top_k + _BLOCKS) * scoring.block

    def draw(*shape: int) -> Tensor:
        return torch.randint(-2, 3, (1, *shape), generator=generator, device="cpu").to(device)

    kept = torch.arange(count, device=device)[None] % 13 != 7
    q = draw(_QUERIES, features.heads, features.d).to(dtype)
    k = (draw(count, features.kv_heads, features.d) * kept[..., None, None]).to(dtype)
    weights = draw(_QUERIES, features.heads).to(accumulator_dtype(dtype))
    ends = torch.linspace(3, count, _QUERIES, dtype=torch.float64, device="cpu").int()
    band = Band(torch.stack([ends // 16, ends])[None], count)
    origins = torch.full((1, _QUERIES), -1, dtype=torch.int32, device=device)
    keys = Candidates(
        k, kept if features.key_mask else None, band, origins if scoring.block > 1 else None
    )
    indices, scores = kernels.select(q, weights if features.weighted else None, keys, scoring)
    return {"the selection": indices, "the score": scores.masked_fill(indices < 0, 0)}


def _attending(
    kernels: SparseBackend, device: torch.device, dtype: torch.dtype, features: SparseFeatures
) -> dict[str, Tensor]:
    generator, block = torch.Generator("cpu").manual_seed(0), features.block
    blocks, count = (max(x // block, x // 50) for x in (_BLOCKS, _COUNT))
    kv_heads, rows = 1 if features.latent else 2, blocks * block + 1

    def draw(*shape: int) -> Tensor:
        x = torch.randn(1, *shape, generator=generator, device="cpu")
        return x.to(features.dtype).to(device, dtype)

    kept = torch.arange(rows, device=device)[None] % 13 != 7
    q, dout = (draw(_QUERIES, kv_heads * features.group, x) for x in (features.d, features.dv))
    k, v = (draw(rows, kv_heads, x) * kept[..., None, None] for x in (features.d, features.dv))
    order = torch.rand(1, _QUERIES, kv_heads, blocks, generator=generator, device="cpu").argsort()
    numbers = order[..., :count].sort().values.int().to(device)
    numbers[:, 5] = NONE
    unused = (numbers < 0) | (numbers % 11 == 3)
    lengths = (block - (numbers % 5 == 0).int()).masked_fill(unused, 0)
    keys = Selected(
        k,
        k[..., : features.dv] if features.latent else v,
        (numbers * block + 1).masked_fill(unused, NONE),
        block,
        lengths if block > 1 else None,
        kept if features.key_mask else None,
        features.latent,
    )
    softcap = 2.0 if features.softcap else None
    settings = Settings(features.d**-0.5, softcap, deterministic=features.deterministic)
    out, lse = kernels.forward(q, keys, settings, None)
    dk, dv = (lse.new_zeros(x.shape) for x in (k, v))
    sums = Sums(dk, None if features.latent else dv)
    dq, _ = kernels.backward(Saved(q, out, lse, dout, None), keys, settings, sums)
    return {"the output": out, "dQ": dq, "dK": dk} | ({} if features.latent else {"dV": dv})
