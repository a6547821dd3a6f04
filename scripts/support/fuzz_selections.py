"""Drawing the fuzzer's calls over a selection, which is random or an indexer's."""

import math
import random
from typing import Any, NamedTuple

import torch

from ring_kernels.sparse_choice import unsupported_reason
from ring_kernels.sparse_contract import Scoring, SelectFeatures, SparseFeatures
from support.fuzz_cases import DTYPES, MOST_SCORES, FuzzCase, FuzzVariant, draw_case
from support.mask_recipes import draw_recipe

_HEAD_SIZES = (1, 8, 20, 64, 64, 96, 128, 128, 256)
_LATENTS = ((576, 512), (512, 512), (160, 128), (64, 64), (40, 24), (3, 1))
_TRIES = 1000


class Indexer(NamedTuple):
    """The sizes of an indexer, and how it ranks keys."""

    heads: int
    kv_heads: int
    d: int
    relu: bool
    weighted: bool


class SparseVariant(NamedTuple):
    """What decides which sparse kernels are compiled."""

    sizes: FuzzVariant
    block: int
    latent: bool
    indexer: Indexer

    @property
    def backend(self) -> str:
        return self.sizes.backend

    def unsupported_reason(self, device: torch.device, deterministic: bool = False) -> str | None:
        _, dtype, d, dv, group, masked, capped, _ = self.sizes
        flags = self.latent, capped, masked and self.block > 1, deterministic
        features = SparseFeatures(getattr(torch, dtype), d, dv, group, self.block, *flags)
        return unsupported_reason(self.backend, device, features)


def draw_sparse_variant(
    rng: random.Random, backend: str, device: torch.device
) -> SparseVariant | None:
    """A variant that `backend` accepts, or `None` if it seems to accept none."""
    for _ in range(_TRIES):
        latent, d = rng.random() < 0.4, rng.choice(_HEAD_SIZES)
        d, dv = rng.choice(_LATENTS) if latent else (d, rng.choice((d, d, *_HEAD_SIZES[:4])))
        dtype = rng.choices(DTYPES, (3, 2, 1, 1))[0]
        group = rng.choice((1, 2, 3, 8, 12, 16, 64, 128))
        sizes = FuzzVariant(backend, dtype, d, dv, group, rng.random() < 0.4, rng.random() < 0.2)
        heads, flags = rng.choice((1, 2, 4, 16, 32, 64)), (rng.random() < 0.7 for _ in range(2))
        kv_heads = rng.choice((1, 1, 1, heads))
        indexer = Indexer(heads, kv_heads, rng.choice((1, 24, 128, 128)), *flags)
        variant = SparseVariant(sizes, rng.choice((1, 1, 1, 3, 4, 16, 128)), latent, indexer)
        if not variant.unsupported_reason(device):
            return variant
    return None


def draw_sparse_case(
    rng: random.Random, variant: SparseVariant, longest: int, device: torch.device
) -> FuzzCase:
    """A call of `variant`'s kernels, under any mask, and on any ring that they take."""
    widest = max(variant.sizes.group, variant.indexer.heads)
    sizes = variant.sizes._replace(backend="reference")
    case = draw_case(rng, sizes, min(longest, math.isqrt(MOST_SCORES // widest)), device)
    options = case.options | {"backend": variant.backend}
    if variant.backend != "reference":
        del options["bucket_size"]
    if options.get("deterministic") and variant.unsupported_reason(device, deterministic=True):
        del options["deterministic"]
    (batch, n, _, _), (_, m, kv_heads, _) = case.q, case.v
    count = rng.choice((1, 2, 7, 64, rng.randint(1, m // variant.block + 3)))
    selection: dict[str, Any] = {"block": variant.block, "latent": variant.latent, "count": count}
    selection["heads"] = rng.choice((1, kv_heads))
    if rng.random() < 0.6:
        indexer, per_head = variant.indexer, selection["heads"] > 1
        if per_head:
            indexer = indexer._replace(heads=kv_heads, kv_heads=rng.choice((1, kv_heads)))
        top_k = min(count, max(-(-m // variant.block), 1))
        features = SelectFeatures(
            getattr(torch, case.dtype),
            indexer.d,
            indexer.heads,
            indexer.kv_heads,
            Scoring(top_k, indexer.relu, variant.block, per_head),
            indexer.weighted,
            sizes.masked,
        )
        declines = unsupported_reason(variant.backend, device, features)
        selection["indexer"] = indexer._asdict()
        selection["backend"] = "reference" if declines else variant.backend
        selection["always"] = draw_recipe(rng, n, m, batch, 1) if rng.random() < 0.3 else None
    spread = {"strategy": rng.choice(("auto", "gather")), "head_split": rng.choice(("auto", 1))}
    return case._replace(options=options, spread=spread, selection=selection)
