"""Latent attention, as DeepSeek's: `generate` keeps the latents, and not every head's K and V.

Those are linear in a token's latent. So queries can be mapped into the latents' space, where all
heads share one tensor as both K and V, and the output can be mapped back.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ring_attention.hf.context import ShardRun, Stock, current_run
from ring_attention.hf.features.feature import Cached, Feature
from ring_attention.hf.structure import language_model, token_modules
from ring_attention.patching import wrap_method


class _Expansion(NamedTuple):
    """A call of a layer's `expand_kv`. All tensors are `(batch, heads, n, d)`."""

    expand: Stock
    compressed: Tensor
    rotary: Tensor  # The part of the keys that all heads share.
    k: Tensor
    v: Tensor


class Latents(Feature):
    def applies(self, model: Any) -> bool:
        return bool(_latent_layers(model))

    def install(self, model: Any) -> None:
        for module in _latent_layers(model):
            wrap_method(module, "expand_kv", _note_expansion)

    def around_cache(
        self, module: nn.Module, run: ShardRun, cached: Cached, arguments: dict[str, Any]
    ) -> Tensor | None:
        found = run.state.pop("expansion", None)
        if found is None or not _is_unchanged(found, arguments):
            return cached(arguments)
        latents = torch.cat([found.compressed, found.rotary.to(found.compressed.dtype)], -1)
        latents = latents.transpose(1, 2)
        arguments = arguments | {"k": latents, "v": latents}
        assert run.cache is not None
        if run.cache.place is None:
            return cached(arguments)

        # Expanding each unit vector finds the map, whatever adapters or quantised weights make it.
        # A last row of zeros finds any bias. That of the keys moves all of a query's logits alike.
        width, q = latents.shape[-1], arguments["q"]
        units = torch.eye(width + 1, width, dtype=latents.dtype, device=latents.device)[None, None]
        k, v = found.expand(*units.tensor_split([found.compressed.shape[-1]], -1))
        to_k, to_v = (x[0, :, :-1] - x[0, :, -1:] for x in (k, v))
        scale = q.shape[-1] ** -0.5 if arguments["scale"] is None else arguments["scale"]
        q = torch.einsum("bnhd,hld->bnhl", q, to_k.to(q.dtype))
        out = cached(arguments | {"q": q, "scale": scale})
        return torch.einsum("bnhl,hld->bnhd", out, to_v) + v[0, :, -1]


def _latent_layers(model: Any) -> list[nn.Module]:
    """Only transformers' own `expand_kv` is known to be linear."""

    def has_latents(module: nn.Module) -> bool:
        expand = getattr(type(module), "expand_kv", None)
        return expand is not None and expand.__module__.startswith("transformers.")

    return list(filter(has_latents, token_modules(language_model(model))))


def _note_expansion(_: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    expanded, run = stock(*args, **kwargs), current_run()
    if run is not None and run.cache is not None and len(args) == 2:
        run.state["expansion"] = _Expansion(stock, *args, *expanded)
    return expanded


def _is_unchanged(found: _Expansion, arguments: dict[str, Any]) -> bool:
    """Whether attention is a plain softmax over just what `expand_kv` gave."""
    if arguments["softcap"] is not None or arguments["sinks"] is not None:
        return False
    pairs = (arguments["k"], found.k), (arguments["v"], found.v)
    return all(x.transpose(1, 2).is_set_to(expanded) for x, expanded in pairs)
