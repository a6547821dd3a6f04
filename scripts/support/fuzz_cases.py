"""Drawing the fuzzer's cases: random calls of `attention()`."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.layouts import LAYOUTS
from ring_attention.planning.schedule import STRATEGIES
from ring_kernels.choice import unsupported_reason
from ring_kernels.contract import Features, Modifiers
from support.fuzz_clusters import draw_cluster
from support.mask_recipes import Recipe, draw_recipe

DTYPES = ("bfloat16", "float16", "float32", "float64")
_HEAD_SIZES = (1, 8, 20, 32, 40, 64, 64, 64, 80, 96, 100, 128, 128, 128, 128, 160, 192, 256, 256)
_MODIFIERS: tuple[Modifiers, ...] = (
    *[()] * 4,
    ("dropout",),
    ("alibi_slopes",),
    ("dropout", "alibi_slopes"),
)
# A case with more scores is cut down, since the float64 answer holds a dozen copies of them.
MOST_SCORES = 10**7


class FuzzVariant(NamedTuple):
    """What decides which kernels are compiled. Many cases share one, to save compiling."""

    backend: str
    dtype: str
    d: int
    dv: int
    group: int  # This many query heads share a K/V head.
    masked: bool  # There is a key mask.
    capped: bool  # There is a softcap.
    modifiers: Modifiers = ()

    def unsupported_reason(self, device: torch.device, deterministic: bool = False) -> str | None:
        dtype = getattr(torch, self.dtype)
        features = Features(
            dtype, self.d, self.dv, self.capped, self.masked, deterministic, self.modifiers
        )
        return unsupported_reason(self.backend, device, features)


class FuzzCase(NamedTuple):
    """A call, in terms that suit JSON: the field names are the keys of `--replay`."""

    seed: int  # The tensors' values follow from it.
    dtype: str
    q: tuple[int, int, int, int]  # The shape `(batch, n, heads, d)`.
    v: tuple[int, int, int, int]  # The shape `(batch, m, kv_heads, dv)`.
    gain: float  # q and k are multiplied by it.
    mean: float  # It is added to k and v.
    views: list[str]  # One key of `VIEWS` each for q, k, v and the output's gradient.
    padding: str | None  # The key mask hides "holes", "ends" or "both".
    sinks: bool
    uses_lse: bool  # The log-sum-exp has a gradient too.
    options: dict[str, Any]  # Keywords for `attention()`.
    size: int  # The number of ranks, or 0 for a call without a ring.
    layouts: list[str]  # The queries' layout, and the keys' if they have a ring of their own.
    spread: dict[str, Any]  # Further keywords for `Ring`.
    mask: Recipe | None = None
    mask_in_ring: bool = False  # The `Ring` gets the mask, and the call does not.
    slope_rows: int | None = None  # ALiBi's slopes have so many rows. With 0 they are `(heads,)`.
    cluster: dict[str, Any] | None = None  # The fields of a `Cluster`, or `None` for a host's ring.
    selection: dict[str, Any] | None = None  # As `fuzz_selections` draws it.


def draw_variant(rng: random.Random, backend: str, device: torch.device) -> FuzzVariant:
    """A variant that `backend` accepts. If it accepts none on `device`, this never returns."""
    while True:
        d = rng.choice(_HEAD_SIZES)
        dv = rng.choice(_HEAD_SIZES) if rng.random() < 0.3 else d
        if 128 < d <= 192 and rng.random() < 0.6:  # Hopper has kernels for just these pairs.
            dv = min(dv, 128)
        dtype, group = rng.choices(DTYPES, (3, 2, 1, 1))[0], rng.choice((1, 1, 2, 3, 4, 8))
        variant = FuzzVariant(backend, dtype, d, dv, group, rng.random() < 0.4, rng.random() < 0.3)
        if not variant.unsupported_reason(device):
            modified = variant._replace(modifiers=rng.choice(_MODIFIERS))
            return variant if modified.unsupported_reason(device) else modified


def draw_case(
    rng: random.Random, variant: FuzzVariant, longest: int, device: torch.device
) -> FuzzCase:
    """A call of `variant`'s kernels with at most `longest` tokens, often near a tile's edge."""

    def length() -> int:
        near_tile = rng.choice((16, 64, 128, 128, 176)) * rng.randint(1, 8) + rng.randint(-1, 1)
        lengths = rng.randint(0, 9), rng.randint(1, 200), near_tile, rng.randint(1, longest)
        return rng.choices(lengths, (1, 2, 3, 4))[0] % (longest + 1)

    def window_side() -> int | None:
        return rng.choice((None, rng.randint(0, 3), rng.randint(-m // 4, m), rng.randint(0, 300)))

    def boundaries(total: int, cuts: int, rows: int) -> list[list[int]]:
        inner = (sorted(rng.randint(0, total) for _ in range(cuts)) for _ in range(rows))
        return [[0, *row, total] for row in inner]

    n = length()
    m = length() if rng.random() < 0.3 else n
    batch, kv_heads = rng.choices((0, 1, 2, 3), (1, 40, 40, 20))[0], rng.choice((1, 2, 2, 3, 4))
    if batch * kv_heads * variant.group * n * m > MOST_SCORES:
        batch, kv_heads = 1, 2 if variant.group <= 2 else 1

    options: dict[str, Any] = {"backend": variant.backend, "causal": rng.random() < 0.6}
    if rng.random() < 0.35:
        options["window"] = window_side(), window_side()
    if rng.random() < 0.35:
        cuts, rows = rng.choice((1, 2, 5, 12)), rng.choice((1, batch or 1))
        options["cu_seqlens"] = boundaries(n, cuts, rows)
        if m != n or rng.random() < 0.1:
            options["kv_cu_seqlens"] = boundaries(m, cuts, rows)
    if rng.random() < 0.3:
        options["scale"] = rng.choice((-1, 0, 0.3, 0.3, 2, 2)) * variant.d**-0.5
    if variant.capped:
        options["softcap"] = rng.choice((1, 5.0, 30.0, 50))
    if "dropout" in variant.modifiers:
        options["dropout"] = rng.choice((0.1, 0.1, 0.5, 0.9, 1.0))
        options["seed"] = rng.getrandbits(64) - 2**63
    if variant.backend == "reference":
        options["bucket_size"] = rng.choice((None, rng.randint(max(n, m) // 6 + 1, longest + 1)))
    if rng.random() < 0.15 and not variant.unsupported_reason(device, deterministic=True):
        options["deterministic"] = True

    mask = draw_recipe(rng, n, m, batch, rng.randint(1, 4)) if rng.random() < 0.4 else None
    if mask is not None and rng.random() < 0.6:  # Or the keywords would leave little of most masks.
        options["causal"] = False
        options.pop("window", None)

    size = rng.choice((0, 0, 0, 0, 0, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12))
    heads = rng.choice((kv_heads, kv_heads * variant.group))
    head_split = rng.choice(("auto", "auto", 1, math.gcd(size, heads, 2), math.gcd(size, heads)))
    return FuzzCase(
        seed=rng.getrandbits(32),
        dtype=variant.dtype,
        q=(batch, n, kv_heads * variant.group, variant.d),
        v=(batch, m, kv_heads, variant.dv),
        gain=rng.choice((1, 1, 1, 3)),
        mean=rng.choice((0, 0, 0, 0, 2)),
        views=rng.choices(list(VIEWS), k=4) if rng.random() < 0.5 else ["plain"] * 4,
        padding=rng.choice(("holes", "ends", "both")) if variant.masked else None,
        sinks=rng.random() < 0.25,
        uses_lse=rng.random() < 0.4,
        options=options,
        size=size,
        layouts=rng.choices((*LAYOUTS, "owners"), k=2 if m != n or rng.random() < 0.1 else 1),
        spread={"strategy": rng.choice(STRATEGIES), "head_split": head_split},
        mask=mask,
        mask_in_ring=bool(size) and rng.random() < 0.6,
        slope_rows=rng.choice((0, 1, batch)) if "alibi_slopes" in variant.modifiers else None,
        cluster=draw_cluster(rng, size)._asdict() if size > 1 and rng.random() < 0.8 else None,
    )


def _among_nans(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """`x` as a slice of a larger tensor of NaN, so that reading out of bounds shows."""
    pads = [0, 0] * (3 - dim) + [before, after]
    return torch.nn.functional.pad(x, pads, value=math.nan).narrow(dim, before, x.shape[dim])


# Each function copies a tensor into memory with other strides.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": torch.clone,
    "heads first": lambda x: x.transpose(1, 2).contiguous().clone().transpose(1, 2),
    "tokens first": lambda x: x.transpose(0, 1).contiguous().clone().transpose(0, 1),
    "size first": lambda x: x.mT.contiguous().clone().mT,
    "some tokens": lambda x: _among_nans(x, 1, 3, 130),
    "some heads": lambda x: _among_nans(x, 2, 1, 2),
    "aligned part": lambda x: _among_nans(x, 3, 8, 16),
    "unaligned part": lambda x: _among_nans(x, 3, 1, 2),
}
