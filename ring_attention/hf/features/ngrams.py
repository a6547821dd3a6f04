"""Qwen4's n-grams: an embedding of each token together with the few before it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.context import ShardRun, Stock, current_run, divert
from ring_attention.hf.features.feature import LayerFeature
from ring_attention.hf.features.hybrid_states import convolve_and_keep, has_stock_cache
from ring_attention.hf.structure import language_model
from ring_attention.nn import with_halo
from ring_attention.patching import source_of, wrap_method
from ring_attention.torch_helpers import untraced


class NGrams(LayerFeature):
    """Each token is embedded as a row of its own, which goes on from the ids before it."""

    def applies(self, model: Any) -> bool:
        return bool(_embeddings(model))

    def install(self, model: Any) -> None:
        super().install(model)
        for module in _embeddings(model):
            wrap_method(module, "forward", _embed)
            divert(source_of(module), "create_recurrent_attention_mask", _mask_as_given)


def _embeddings(model: Any) -> list[nn.Module]:
    modules = language_model(model).modules()
    return [module for module in modules if type(module).__name__.endswith("TextNGramEmbedding")]


def _mask_as_given(_: ShardRun, __: Stock, attention_mask: Any, **___: Any) -> Any:
    """transformers would drop the mask of a shard that has a single token."""
    return attention_mask


class _Context:
    """The cache from which the embedding takes each row's earlier ids."""

    def __init__(self, ids: Tensor) -> None:
        self._ids = ids

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor:
        return self._ids

    def update_conv_state(self, *_: Any, **__: Any) -> None:
        """The ring keeps the ids."""


def _embed(module: Any, stock: Stock, /, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    run = current_run()
    if run is None or has_stock_cache(module, run, (*args, *kwargs.values())):
        return stock(ids, *args, **kwargs)
    ngrams = _ngrams(run, ids.long(), module.context_len, module.eos_token_id).flatten(0, 1)
    return stock(ngrams[:, -1:], _Context(ngrams[:, :-1]))[:, 0].unflatten(0, ids.shape)


@untraced
def _ngrams(run: ShardRun, ids: Tensor, reach: int, end: int) -> Tensor:
    """`(batch, n, reach + 1)`. The ids before a document are `end`, and a halo has zeros there."""

    def windows(x: Tensor) -> Tensor:
        return F.pad(x[..., 0], (reach, 0)).unfold(1, reach + 1, 1)

    shifted = ids[..., None] - end
    if run.cache is not None:
        return convolve_and_keep(run.cache, windows, shifted, reach) + end
    return with_halo(windows, shifted, run.ring, reach) + end
