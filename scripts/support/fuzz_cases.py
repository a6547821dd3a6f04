"""Drawing a random call of `attention()`, and running it against float64."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ring_attention import Ring, attention
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.planning.schedule import STRATEGIES
from ring_attention.transport import Transport
from ring_kernels.choice import refusal
from support.rounding import exact_results, shares_of_limit
from support.stand_ins import run_threads

DTYPES = ("bfloat16", "float16", "float32", "float64")
_HEAD_SIZES = (1, 8, 20, 32, 40, 64, 64, 64, 80, 96, 100, 128, 128, 128, 128, 160, 192, 256, 256)
_MOST_SCORES = 10**7  # Of one case, which the float64 reference holds a dozen times over.


class Variant(NamedTuple):
    """What selects the kernels to compile."""

    backend: str
    dtype: str
    d: int
    dv: int
    group: int
    masked: bool
    capped: bool

    def refusal(self, device: torch.device, deterministic: bool = False) -> str | None:
        dtype = getattr(torch, self.dtype)
        return refusal(self.backend, device, dtype, max(self.d, self.dv), deterministic)


class Case(NamedTuple):
    """A call, in terms that suit JSON. Its tensors follow from `seed`."""

    seed: int
    dtype: str
    q: tuple[int, int, int, int]  # Shapes.
    v: tuple[int, int, int, int]
    gain: float  # Of q and k.
    mean: float  # Of k and v.
    views: list[str]  # Of q, k, v and the output's gradient.
    padding: str | None
    sinks: bool
    uses_lse: bool
    options: dict[str, Any]  # Of `attention()`.
    size: int  # Of the ring, or 0 for none.
    layouts: list[str]  # Of the queries, and of the keys if they have a ring of their own.
    spread: dict[str, Any]  # Further options of `Ring`.


def draw_variant(rng: random.Random, backend: str, device: torch.device) -> Variant:
    """A variant that `backend` accepts, which must be so for float16 at least."""
    while True:
        d = rng.choice(_HEAD_SIZES)
        dv = rng.choice(_HEAD_SIZES) if rng.random() < 0.3 else d
        dtype, group = rng.choices(DTYPES, (3, 2, 1, 1))[0], rng.choice((1, 1, 2, 3, 4, 8))
        variant = Variant(backend, dtype, d, dv, group, rng.random() < 0.4, rng.random() < 0.3)
        if not variant.refusal(device):
            return variant


def draw_case(rng: random.Random, variant: Variant, longest: int, device: torch.device) -> Case:
    def length() -> int:
        near_tile = rng.choice((16, 64, 128, 128, 176)) * rng.randint(1, 8) + rng.randint(-1, 1)
        lengths = rng.randint(0, 9), rng.randint(1, 200), near_tile, rng.randint(1, longest)
        return rng.choices(lengths, (1, 2, 3, 4))[0] % (longest + 1)

    def side() -> int | None:
        return rng.choice((None, rng.randint(0, 3), rng.randint(-m // 4, m), rng.randint(0, 300)))

    def boundaries(total: int, cuts: int, rows: int) -> list[list[int]]:
        inner = (sorted(rng.randint(0, total) for _ in range(cuts)) for _ in range(rows))
        return [[0, *row, total] for row in inner]

    n = length()
    m = length() if rng.random() < 0.3 else n
    batch, kv_heads = rng.choices((0, 1, 2, 3), (1, 40, 40, 20))[0], rng.choice((1, 2, 2, 3, 4))
    if batch * kv_heads * variant.group * n * m > _MOST_SCORES:
        batch, kv_heads = 1, 2 if variant.group <= 2 else 1

    options: dict[str, Any] = {"backend": variant.backend, "causal": rng.random() < 0.6}
    if rng.random() < 0.35:
        options["window"] = side(), side()
    if rng.random() < 0.35:
        cuts, rows = rng.choice((1, 2, 5, 12)), rng.choice((1, batch or 1))
        options["cu_seqlens"] = boundaries(n, cuts, rows)
        if m != n or rng.random() < 0.1:
            options["kv_cu_seqlens"] = boundaries(m, cuts, rows)
    if rng.random() < 0.3:
        options["scale"] = rng.choice((-1, 0, 0.3, 0.3, 2, 2)) * variant.d**-0.5
    if variant.capped:
        options["softcap"] = rng.choice((1, 5.0, 30.0, 50))
    if variant.backend == "reference":
        options["bucket_size"] = rng.choice((None, rng.randint(max(n, m) // 6 + 1, longest + 1)))
    if rng.random() < 0.15 and not variant.refusal(device, deterministic=True):
        options["deterministic"] = True

    size = rng.choice((0, 0, 0, 0, 1, 2, 2, 3, 4, 4, 5, 8))
    head_split = rng.choice((1, math.gcd(size or 1, kv_heads)))
    return Case(
        seed=rng.getrandbits(32),
        dtype=variant.dtype,
        q=(batch, n, kv_heads * variant.group, variant.d),
        v=(batch, m, kv_heads, variant.dv),
        gain=rng.choice((1, 1, 1, 3)),
        mean=rng.choice((0, 0, 0, 0, 2)),
        views=rng.choices(list(_VIEWS), k=4) if rng.random() < 0.5 else ["plain"] * 4,
        padding=rng.choice(("holes", "ends", "both")) if variant.masked else None,
        sinks=rng.random() < 0.25,
        uses_lse=rng.random() < 0.4,
        options=options,
        size=size,
        layouts=rng.choices((*LAYOUTS, "owners"), k=2 if m != n or rng.random() < 0.1 else 1),
        spread={"strategy": rng.choice(STRATEGIES), "head_split": head_split},
    )


def run_case(case: Case, device: torch.device) -> dict[str, float]:
    """Each result's error as a share of what is allowed."""
    tensors, key_mask = _inputs(case, device)
    with _poisoned():
        found = _whole_results(case, tensors, key_mask)
        if case.options.get("deterministic"):
            for name, x in _whole_results(case, tensors, key_mask).items():
                assert torch.equal(x, found[name]), f"{name} differs in a rerun, or has a NaN"
    seen = _visible(case, device) & key_mask[:, None]
    scale, softcap = case.options.get("scale", case.q[3] ** -0.5), case.options.get("softcap")
    heads_first = {name: x.transpose(1, 2) for name, x in tensors.items()}
    exact = exact_results(heads_first, seen[:, None], scale, softcap)
    return shares_of_limit({name: x.transpose(1, 2) for name, x in found.items()}, exact)


def _inputs(case: Case, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """The whole sequence's tensors, all `(batch, tokens, heads, size)`, and its key mask."""
    generator, dtype = torch.Generator().manual_seed(case.seed), getattr(torch, case.dtype)
    (batch, n, heads, d), (_, m, kv_heads, dv) = case.q, case.v

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    narrow = {
        "q": normal(*case.q) * case.gain,
        "k": normal(batch, m, kv_heads, d) * case.gain + case.mean,
        "v": normal(*case.v) + case.mean,
        "dout": normal(batch, n, heads, dv),
    }
    wide = {
        "dlse": normal(batch, n, heads, 1) * case.uses_lse,
        "sinks": normal(1, 1, heads, 1) * 2 + (0 if case.sinks else -math.inf),
    }
    key_mask = torch.ones(batch, m, dtype=torch.bool)
    if case.padding in ("holes", "both"):
        key_mask &= torch.rand(batch, m, generator=generator) > 0.3
    if case.padding in ("ends", "both"):
        first, padded = torch.randint(-m // 2, m * 2 // 3 + 1, (2, batch, 1), generator=generator)
        key_mask &= (torch.arange(m) >= first) & (torch.arange(m) < m - padded)
    tensors = {name: x.to(dtype) for name, x in narrow.items()}
    tensors |= {name: x.to(torch.promote_types(dtype, x.dtype)) for name, x in wide.items()}
    return tensors, key_mask.to(device)


def _visible(case: Case, device: torch.device) -> Tensor:
    """`(rows, queries, keys)`, from the documentation of the options and not from their code."""
    n, m, options = case.q[1], case.v[1], case.options
    bounds = options.get("cu_seqlens", [[0, n]])
    kv_bounds = options.get("kv_cu_seqlens", options.get("cu_seqlens", [[0, m]]))
    left, right = (math.inf if x is None else x for x in options.get("window", (None, None)))

    def places(rows: list[list[int]], length: int) -> Tensor:
        """Each token's document, and its distance from that document's end."""
        ends, tokens = torch.tensor(rows)[:, 1:], torch.arange(length)
        document = (tokens[:, None] >= ends[:, None]).sum(-1)
        return torch.stack([document, ends.gather(1, document) - tokens]).to(device)

    apart, ahead = places(bounds, n)[..., None] - places(kv_bounds, m)[:, :, None]
    right = min(right, 0) if options["causal"] else right
    return (apart == 0) & (ahead >= -left) & (ahead <= right)


def _whole_results(case: Case, tensors: dict[str, Tensor], key_mask: Tensor) -> dict[str, Tensor]:
    if not case.size:
        return _rank_results(case, tensors, key_mask, {})

    def on_rank(transport: Transport) -> tuple[dict[str, Tensor], Ring, Ring]:
        rings = {"ring": _ring(case, transport, 0, **case.spread)}
        if len(case.layouts) == 2:
            rings["kv_ring"] = _ring(case, transport, 1)
        queries, keys = rings["ring"], rings.get("kv_ring", rings["ring"])
        own = {name: queries.shard(tensors[name]) for name in ("q", "dout", "dlse")}
        own |= {name: keys.shard(tensors[name]) for name in ("k", "v")}
        return _rank_results(case, tensors | own, keys.shard(key_mask), rings), queries, keys

    found, *sides = zip(*run_threads(case.size, on_rank), strict=True)
    by_query, by_key = (
        torch.cat([ring.positions for ring in side]).argsort().to(key_mask.device) for side in sides
    )
    joined = {name: torch.cat([own[name] for own in found], dim=1) for name in found[0]}
    whole = {"dsinks": joined.pop("dsinks").sum(1, keepdim=True)} if case.sinks else {}
    return {n: x[:, by_key if n in ("dk", "dv") else by_query] for n, x in joined.items()} | whole


def _ring(case: Case, transport: Transport, side: int, **spread: Any) -> Ring:
    length, layout = (case.q, case.v)[side][1], case.layouts[side]
    documents = case.options.get(("cu_seqlens", "kv_cu_seqlens")[side])
    if layout != "owners":
        return Ring(length, transport, layout=layout, cu_seqlens=documents, **spread)
    generator = torch.Generator().manual_seed(case.seed + side)
    runs = torch.randint(9, (length,), generator=generator).sort().values
    owners = torch.randint(case.size, (9,), generator=generator)[runs]
    return Ring(length, transport, layout=owners, **spread)


def _rank_results(
    case: Case, tensors: dict[str, Tensor], key_mask: Tensor, rings: dict[str, Ring]
) -> dict[str, Tensor]:
    hidden = ~key_mask[:, :, None, None]
    k, v = tensors["k"].masked_fill(hidden, math.nan), tensors["v"].masked_fill(hidden, math.inf)
    given = tensors["q"], k, v, tensors["dout"]
    q, k, v, dout = views = [_VIEWS[name](x) for name, x in zip(case.views, given, strict=True)]
    leaves = {"dq": q.requires_grad_(), "dk": k.requires_grad_(), "dv": v.requires_grad_()}
    if case.sinks:
        leaves["dsinks"] = tensors["sinks"].clone().requires_grad_()
    out, lse = attention(
        q,
        k,
        v,
        key_mask=key_mask if case.padding else None,
        sinks=leaves["dsinks"].flatten() if case.sinks else None,
        return_lse=True,
        **rings,
        **case.options,
    )
    lse, used = lse.mT[..., None], 1 + case.uses_lse
    grads = torch.autograd.grad(
        (out, lse)[:used], list(leaves.values()), (dout, tensors["dlse"])[:used]
    )
    assert all(x.dtype == dout.dtype for x in (out, *grads[:3])), "a result has another dtype"
    kept = [((x == y) | y.isnan()).all() for x, y in zip(views, given, strict=True)]
    assert torch.stack(kept).all(), "an input was written"
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, grads, strict=True))}


def _among_nans(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    pads = [0, 0] * (3 - dim) + [before, after]
    return torch.nn.functional.pad(x, pads, value=math.nan).narrow(dim, before, x.shape[dim])


# Each gives a copy, with its own strides.
_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": torch.clone,
    "heads first": lambda x: x.transpose(1, 2).contiguous().clone().transpose(1, 2),
    "tokens first": lambda x: x.transpose(0, 1).contiguous().clone().transpose(0, 1),
    "size first": lambda x: x.mT.contiguous().clone().mT,
    "some tokens": lambda x: _among_nans(x, 1, 3, 130),
    "some heads": lambda x: _among_nans(x, 2, 1, 2),
    "aligned part": lambda x: _among_nans(x, 3, 8, 16),
    "unaligned part": lambda x: _among_nans(x, 3, 1, 2),
}


@contextmanager
def _poisoned() -> Iterator[None]:
    """Fill new tensors with NaN, so that whatever a kernel fails to write shows."""

    def poisoning(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            x = make(*args, **kwargs)
            return x.fill_(math.nan) if x.is_floating_point() else x

        return poisoned

    with ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield
