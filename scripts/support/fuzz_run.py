"""Running one of the fuzzer's cases, and comparing its results with float64."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention import Latent, Ring, Selection, attention, select_keys
from ring_attention.transport import Transport
from ring_kernels.contract import Settings
from ring_kernels.reference import dropout_keeps, dropout_words
from support.fuzz_cases import VIEWS, FuzzCase
from support.fuzz_clusters import Cluster, planned_for
from support.mask_recipes import build_mask, dense_mask
from support.rounding import Exact, exact_results, shares_of_limit
from support.selections import covered, draw_indexer, draw_indices, top_keys
from support.stand_ins import run_threads


def run_case(case: FuzzCase, device: torch.device) -> dict[str, float]:
    """Each result's error as a share of what is allowed."""
    tensors, key_mask = _inputs(case, device)
    selecting = _selecting(case, device)
    with _poisoned(), planned_for(Cluster(**case.cluster)) if case.cluster else nullcontext():
        found = _whole_results(case, tensors | selecting, key_mask)
        if case.options.get("deterministic"):
            for name, x in _whole_results(case, tensors | selecting, key_mask).items():
                assert torch.equal(x, found[name]), f"{name} differs in a rerun, or has a NaN"
    seen, key_ahead = (x.to(device) for x in _visible(case))
    seen = (seen & key_mask[:, None])[:, None]
    if case.selection:
        indices = _true_indices(case, selecting, seen[:, 0], key_ahead, found.pop("indices"))
        chosen = covered(indices, case.selection["block"], case.v[1])
        seen = seen & chosen.repeat_interleave(case.q[2] // chosen.shape[1], dim=1)
    slopes = _slopes(case, device)
    bias = 0.0 if slopes is None else -slopes[..., None, None].double() * key_ahead[:, None].abs()
    scale, softcap = case.options.get("scale", case.q[3] ** -0.5), case.options.get("softcap")
    heads_first = {name: x.transpose(1, 2) for name, x in tensors.items()}
    exact = exact_results(heads_first, seen, scale, softcap, bias, _gains(case, device))
    if _is_latent(case):
        dv = (F.pad(x, (0, case.q[3] - case.v[3])) for x in exact["dv"])
        exact["dk"] = Exact(*map(torch.add, exact["dk"], dv))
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
    if _is_latent(case):
        in_dtype["v"] = in_dtype["k"][..., :dv]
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


def _is_latent(case: FuzzCase) -> bool:
    return case.selection is not None and case.selection["latent"]


def _selecting(case: FuzzCase, device: torch.device) -> dict[str, Tensor]:
    """The whole sequence's random indices, or its indexer's tensors."""
    if not (selection := case.selection):
        return {}
    (batch, n, _, _), m = case.q, case.v[1]
    if not (indexer := selection.get("indexer")):
        shape = batch, n, selection["heads"], selection["count"]
        return {"indices": draw_indices(shape, m, case.seed).to(device)}
    sizes = indexer["heads"], indexer["d"], indexer["kv_heads"]
    drawn = (
        x.to(device, getattr(torch, case.dtype))
        for x in draw_indexer(batch, n, m, *sizes, case.seed)
    )
    return dict(zip(("index_q", "index_k", "weights"), drawn, strict=True))


def _scoring(case: FuzzCase, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The keywords that `select_keys` shares with its dense statement."""
    assert case.selection
    indexer = case.selection["indexer"]
    return {
        "weights": tensors["weights"] if indexer["weighted"] else None,
        "activation": "relu" if indexer["relu"] else None,
        "block": case.selection["block"],
        "per_head": case.selection["heads"] > 1,
    }


def _true_indices(
    case: FuzzCase, tensors: dict[str, Tensor], seen: Tensor, key_ahead: Tensor, found: Tensor
) -> Tensor:
    """The selection. If it is an indexer's, the one that was `found` must be just the same."""
    assert case.selection
    if "indices" in tensors:
        return tensors["indices"]
    q, k, always = tensors["index_q"], tensors["index_k"], case.selection["always"]
    forced = None if always is None else dense_mask(always, key_ahead.cpu()).to(q.device)
    how: dict[str, Any] = {"forced": forced, "starts": _document_starts(case).to(q.device)}
    true = top_keys(q, k, case.selection["count"], seen, **how, **_scoring(case, tensors))
    found = F.pad(found, (0, true.shape[3] - found.shape[3]), value=-1)
    assert torch.equal(found, true), f"queries {(found != true).nonzero()[:3]} selected other keys"
    return true


def _document_starts(case: FuzzCase) -> Tensor:
    """The first key of each query's document, `(rows, queries)`."""
    bounds = case.options.get("cu_seqlens", [[0, case.q[1]]])
    kv_bounds = case.options.get("kv_cu_seqlens", bounds)
    terms = [] if case.mask is None else [case.mask]
    for name, *arguments in terms:  # Without `cu_seqlens`, a mask may give the documents.
        if name == "&":
            terms += arguments
    packings = [x[1] for x in terms if x[0] == "documents"]
    if packings and len(bounds[0]) == 2:
        bounds = kv_bounds = min(packings, key=lambda x: repr(build_mask(["documents", x])))
    document = (torch.arange(case.q[1])[:, None] >= torch.tensor(bounds)[:, None, 1:]).sum(-1)
    return torch.tensor(kv_bounds).gather(1, document)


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
        own = {
            name: (keys if name in ("k", "v", "index_k") else queries).shard(x)
            for name, x in tensors.items()
            if name != "sinks"
        }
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
    if _is_latent(case):
        del leaves["dv"]
    if case.sinks:
        leaves["dsinks"] = tensors["sinks"].clone().requires_grad_()
    masking: dict[str, Any] = {
        "mask": build_mask(case.mask) if case.mask and not case.mask_in_ring else None,
        "key_mask": key_mask if case.padding else None,
        **rings,
    }
    selected = _selection(case, tensors, masking)
    out, lse = attention(
        q,
        k,
        Latent(case.v[3]) if _is_latent(case) else v,
        selected=selected,
        sinks=leaves["dsinks"].flatten() if case.sinks else None,
        alibi_slopes=_slopes(case, q.device),
        return_lse=True,
        **masking,
        **case.options,
    )
    lse = lse.mT[..., None]
    outputs, upstream = ([out, lse], [dout, tensors["dlse"]]) if case.uses_lse else ([out], [dout])
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    inputs = grads[: len(grads) - case.sinks]
    assert all(x.dtype == dout.dtype for x in (out, *inputs)), "a result has another dtype"
    kept = [((x == y) | y.isnan()).all() for x, y in zip(views, given, strict=True)]
    assert torch.stack(kept).all(), "an input was written"
    found = {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, grads, strict=True))}
    return found if selected is None else found | {"indices": selected.indices}


def _selection(
    case: FuzzCase, tensors: dict[str, Tensor], masking: dict[str, Any]
) -> Selection | None:
    """One rank's selection, under the masks of its call."""
    if not (selection := case.selection):
        return None
    if "indices" in tensors:
        return Selection(tensors["indices"], selection["block"])
    q, k, key_mask = tensors["index_q"], tensors["index_k"], masking["key_mask"]
    k = k if key_mask is None else k.masked_fill(~key_mask[:, :, None, None], math.nan)
    names = case.options.keys() & {"causal", "window", "cu_seqlens", "kv_cu_seqlens"}
    return select_keys(
        VIEWS[case.views[0]](q),
        VIEWS[case.views[1]](k),
        selection["count"],
        always=selection["always"] and build_mask(selection["always"]),
        backend=selection["backend"],
        **_scoring(case, tensors),
        **masking,
        **{name: case.options[name] for name in names},
    )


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
