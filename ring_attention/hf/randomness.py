"""Noise outside attention: each shard draws its own, at the whole sequence's scale."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ring_attention.ring import Ring

_RATES = ("dropout", "pdrop", "jitter")


@contextmanager
def own_noise(model: PreTrainedModel, tokens: Tensor, ring: Ring) -> Iterator[None]:
    """Around a training step's forward pass on `tokens`, this rank's `(batch, n, ...)`."""
    modules = list(model.modules())
    with ExitStack() as stack:
        noisy = [module for module in modules if getattr(module, "neftune_noise_alpha", None)]
        for module in noisy:
            stack.enter_context(_neftune_scaled(module, tokens.shape[1] / ring.seq_len))
        if noisy or _drops(model.config.get_text_config(), modules):
            stack.enter_context(_own_generator(tokens.device, ring.rank))
        yield


def _drops(config: Any, modules: list[nn.Module]) -> bool:
    """Attention's own dropout does not count: it goes by positions in the whole sequence."""
    return any(isinstance(module, nn.Dropout) and module.p for module in modules) or any(
        isinstance(rate, float) and rate and any(word in name for word in _RATES)
        for name, rate in vars(config).items()
        if name != "attention_dropout"
    )


@contextmanager
def _own_generator(device: torch.device, rank: int) -> Iterator[None]:
    """Ranks that were seeded alike draw different numbers inside, and the same ones after."""
    seed = int(torch.randint(2**62, (), device="cpu")) + rank
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def _neftune_scaled(embeddings: Any, share: float) -> Iterator[None]:
    """NEFTune divides its noise by the root of the number of tokens that it sees."""
    alpha = embeddings.neftune_noise_alpha
    embeddings.neftune_noise_alpha = alpha * math.sqrt(share)
    try:
        yield
    finally:
        embeddings.neftune_noise_alpha = alpha
