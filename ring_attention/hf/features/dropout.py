"""Dropout and noise outside attention: each shard draws its own, at the sequence's scale."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.structure import language_model, token_modules, tokens_in
from ring_attention.ring import Ring
from ring_attention.torch_helpers import own_generator

_RATES = ("dropout", "pdrop", "jitter")
_NOT_IN_ONE_GRAPH = (
    "Each rank draws its own dropout and NEFTune noise, which a graph cannot arrange. Compile the "
    "model without fullgraph, or compile its layers."
)


class Dropout(Feature):
    def install(self, model: Any) -> None:
        # They copied `layerdrop` from the configuration when they were built.
        self.droppers = [m for m in token_modules(language_model(model)) if hasattr(m, "layerdrop")]
        self.has_rates = _has_rates(model.config.get_text_config())

    def check(self, model: Any, run: ShardRun) -> None:
        if model.training and any(part.layerdrop for part in self.droppers):
            raise ValueError(
                "layerdrop would skip other layers on each rank. Load the model with layerdrop=0.0."
            )

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        if not model.training or run.ring.size == 1:
            return forward()
        modules = list(model.modules())
        noisy = [module for module in modules if getattr(module, "neftune_noise_alpha", None)]
        if not (noisy or self.has_rates or any(isinstance(m, nn.Dropout) and m.p for m in modules)):
            return forward()
        stack = _draw_apart(noisy, tokens_in(run.inputs), run.ring)
        try:
            return forward()
        finally:
            _close(stack)


@torch.compiler.disable(reason=_NOT_IN_ONE_GRAPH)
def _draw_apart(noisy: list[nn.Module], tokens: Tensor, ring: Ring) -> ExitStack:
    """Until the result is closed, this rank draws its own numbers, at the sequence's scale."""
    with ExitStack() as stack:
        for module in noisy:
            stack.enter_context(_neftune_scaled(module, tokens.shape[1] / ring.seq_len))
        stack.enter_context(own_generator(tokens.device, ring.rank))
        return stack.pop_all()


@torch.compiler.disable
def _close(stack: ExitStack) -> None:
    stack.close()


def _has_rates(config: Any) -> bool:
    """Attention's own dropout does not count: it goes by positions in the whole sequence."""
    return any(
        isinstance(rate, float) and rate and any(word in name for word in _RATES)
        for name, rate in vars(config).items()
        if name != "attention_dropout"
    )


@contextmanager
def _neftune_scaled(embeddings: Any, share: float) -> Iterator[None]:
    """NEFTune divides its noise by the root of the number of tokens that it sees."""
    alpha = embeddings.neftune_noise_alpha
    embeddings.neftune_noise_alpha = alpha * math.sqrt(share)
    try:
        yield
    finally:
        embeddings.neftune_noise_alpha = alpha
