"""Running one of the fuzzer's cases, and comparing its results with float64."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ring_attention import Ring, attention
from ring_attention.transport import Transport
from ring_kernels.contract import Settings
from ring_kernels.reference import dropout_keeps, dropout_words
from support.fuzz_cases import VIEWS, FuzzCase
from support.fuzz_clusters import Cluster, planned_for
from support.mask_recipes import build_mask, dense_mask
from support.rounding import exact_results, shares_of_limit
from support.stand_ins import run_threads


def run_case(case: FuzzCase, device: torch.device) -> dict[str, float]:
    """Each result's error as a share of what is allowed."""
    tensors, key_mask = _inputs(case, device)
    with _poisoned(), planned_for(Cluster(**case.cluster)) if case.cluster else nullcontext():
        found = _whole_results(case, tensors, key_mask)
        if case.options.get("deterministic"):
            for name, x in _whole_results(case, tensors, key_mask).items():
                assert torch.equal(x, found[name]), f"{name} differs in a rerun, or has a NaN"
    seen, key_ahead = (x.to(device) for x in _visible(case))
    seen = seen & key_mask[:, None]
    slopes = _slopes(case, device)
    bias = 0.0 if slopes is None else -slopes[..., None, None].double() * key_ahead[:, None].abs()
    scale, softcap = case.options.get("scale", case.q[3] ** -0.5), case.options.get("softcap")
    heads_first = {name: x.transpose(1, 2) for name, x in tensors.items()}
    exact = exact_results(heads_first, seen[:, None], scale, softcap, bias, _gains(case, device))
    return shares_of_limit({name: x.transpose(1, 2) for name, x in found.items()}, exact)


def _inputs(case: FuzzCase, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """The whole sequence's tensors, all `(batch, tokens, heads, size)`, and its key mask."""
    generator, dtype = torch.Generator().manual_seed(case.seed), getattr(torch, case.dtype)
    (batch, n, heads, d), (_, m, kv_heads, dv) = case.q, case.v

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    in_dtype = {
        "q": normal(*case.q) * case.gain,
        "k": normal(batch, m, kv_heads, d) * case.gain + case.mean,
        "v": normal(*case.v) + case.mean,
        "dout": normal(batch, n, heads, dv),
    }
    in_fp32 = {
        "dlse": normal(batch, n, heads, 1) * case.uses_lse,
        "sinks": normal(1, 1, heads, 1) * 2 + (0 if case.sinks else -math.inf),
    }
    key_mask = torch.ones(batch, m, dtype=torch.bool)
    if case.padding in ("holes", "both"):
        key_mask &= torch.rand(batch, m, generator=generator) > 0.3
    if case.padding in ("ends", "both"):
        first, padded = torch.randint(-m // 2, m * 2 // 3 + 1, (2, batch, 1), generator=generator)
        key_mask &= (torch.arange(m) >= first) & (torch.arange(m) < m - padded)
    tensors = {name: x.to(dtype) for name, x in in_dtype.items()}
    tensors |= {name: x.to(torch.promote_types(dtype, x.dtype)) for name, x in in_fp32.items()}
    return tensors, key_mask.to(device)


def _slopes(case: FuzzCase, device: torch.device) -> Tensor | None:
    """ALiBi's slopes, from 1/512 to 1."""
    if case.slope_rows is None:
        return None
    shape = (case.slope_rows, case.q[2]) if case.slope_rows else (case.q[2],)
    generator = torch.Generator().manual_seed(case.seed)
    return (2 ** (-9 * torch.rand(shape, generator=generator))).to(device)


def _gains(case: FuzzCase, device: torch.device) -> Tensor | float:
    """The factor by which dropout multiplies each weight of the whole sequence."""
    if not (dropout := case.options.get("dropout")):
        return 1.0
    (batch, n, heads, _), m = case.q, case.v[1]
    seed = torch.tensor(case.options["seed"], device=device)
    queries, keys = torch.arange(n, device=device), torch.arange(m, device=device)
    words = dropout_words(seed, batch, range(heads), queries, keys)
    keeps = dropout_keeps(*words, Settings(1.0, dropout=dropout))
    return keeps.double() * (1 / (1 - dropout) if dropout < 1 else 0)


def _visible(case: FuzzCase) -> tuple[Tensor, Tensor]:
    """The dense mask, and how far each key is past the diagonal: both `(rows, queries, keys)`.

    They are written from the options' docs and not their code.
    """
    n, m, options = case.q[1], case.v[1], case.options
    bounds = options.get("cu_seqlens", [[0, n]])
    kv_bounds = options.get("kv_cu_seqlens", options.get("cu_seqlens", [[0, m]]))
    left, right = (math.inf if x is None else x for x in options.get("window", (None, None)))

    def places(rows: list[list[int]], length: int) -> Tensor:
        """Each token's document, and its distance from that document's end."""
        ends, tokens = torch.tensor(rows)[:, 1:], torch.arange(length)
        document = (tokens[:, None] >= ends[:, None]).sum(-1)
        return torch.stack([document, ends.gather(1, document) - tokens])

    # The causal diagonal is aligned at each document's end, so distances are counted from there.
    documents_apart, key_ahead = places(bounds, n)[..., None] - places(kv_bounds, m)[:, :, None]
    right = min(right, 0) if options["causal"] else right
    seen = (documents_apart == 0) & (key_ahead >= -left) & (key_ahead <= right)
    return seen if case.mask is None else seen & dense_mask(case.mask, key_ahead), key_ahead


def _whole_results(
    case: FuzzCase, tensors: dict[str, Tensor], key_mask: Tensor
) -> dict[str, Tensor]:
    """Run the call on its ring of threads, and join the ranks' results in sequence order."""
    if not case.size:
        return _rank_results(case, tensors, key_mask, {})

    def on_rank(transport: Transport) -> tuple[dict[str, Tensor], Ring, Ring]:
        mask = build_mask(case.mask) if case.mask and case.mask_in_ring else None
        rings = {"ring": _ring(case, transport, for_keys=False, mask=mask, **case.spread)}
        if len(case.layouts) == 2:
            rings["kv_ring"] = _ring(case, transport, for_keys=True)
        queries, keys = rings["ring"], rings.get("kv_ring", rings["ring"])
        own = {name: queries.shard(tensors[name]) for name in ("q", "dout", "dlse")}
        own |= {name: keys.shard(tensors[name]) for name in ("k", "v")}
        return _rank_results(case, tensors | own, keys.shard(key_mask), rings), queries, keys

    found, query_rings, key_rings = zip(*run_threads(case.size, on_rank), strict=True)
    whole = {}
    for name in found[0]:
        joined = torch.cat([own[name] for own in found], dim=1)
        if name == "dsinks":
            whole[name] = joined.sum(1, keepdim=True)
        else:
            rings = key_rings if name in ("dk", "dv") else query_rings
            order = torch.cat([ring.positions for ring in rings]).argsort()
            whole[name] = joined[:, order.to(joined.device)]
    return whole


def _ring(case: FuzzCase, transport: Transport, for_keys: bool, **spread: Any) -> Ring:
    """The queries' ring or the keys'. The layout "owners" gives random runs to random ranks."""
    _, length, _, _ = case.v if for_keys else case.q
    layout = case.layouts[-1 if for_keys else 0]
    documents = case.options.get("kv_cu_seqlens" if for_keys else "cu_seqlens")
    if layout != "owners":
        return Ring(length, transport, layout=layout, cu_seqlens=documents, **spread)
    generator = torch.Generator().manual_seed(case.seed + for_keys)
    runs = torch.randint(9, (length,), generator=generator).sort().values
    owners = torch.randint(case.size, (9,), generator=generator)[runs]
    return Ring(length, transport, layout=owners, **spread)


def _rank_results(
    case: FuzzCase, tensors: dict[str, Tensor], key_mask: Tensor, rings: dict[str, Ring]
) -> dict[str, Tensor]:
    """One rank's outputs and gradients. Padded keys hold NaN and infinity, which must not leak."""
    hidden = ~key_mask[:, :, None, None]
    k, v = tensors["k"].masked_fill(hidden, math.nan), tensors["v"].masked_fill(hidden, math.inf)
    given = tensors["q"], k, v, tensors["dout"]
    q, k, v, dout = views = [VIEWS[name](x) for name, x in zip(case.views, given, strict=True)]
    leaves = {"dq": q.requires_grad_(), "dk": k.requires_grad_(), "dv": v.requires_grad_()}
    if case.sinks:
        leaves["dsinks"] = tensors["sinks"].clone().requires_grad_()
    out, lse = attention(
        q,
        k,
        v,
        mask=build_mask(case.mask) if case.mask and not case.mask_in_ring else None,
        key_mask=key_mask if case.padding else None,
        sinks=leaves["dsinks"].flatten() if case.sinks else None,
        alibi_slopes=_slopes(case, q.device),
        return_lse=True,
        ring=rings.get("ring"),
        kv_ring=rings.get("kv_ring"),
        **case.options,
    )
    lse = lse.mT[..., None]
    outputs, upstream = ([out, lse], [dout, tensors["dlse"]]) if case.uses_lse else ([out], [dout])
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    assert all(x.dtype == dout.dtype for x in (out, *grads[:3])), "a result has another dtype"
    kept = [((x == y) | y.isnan()).all() for x, y in zip(views, given, strict=True)]
    assert torch.stack(kept).all(), "an input was written"
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, grads, strict=True))}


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
