"""What a model's call is refused for. Ranks that were set up alike all raise, before any layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.diffusion.plans import Plan, find_stock
from ring_attention.diffusion.tokens import Sharder
from ring_attention.patching import uses_context_parallelism

# Encoders on two GPUs may round differently. Other noise or another prompt differs by far more.
_ROUNDING = 0.02


def check_setup(model: nn.Module, plan: Plan) -> None:
    """Refuse what was switched on in `model`, before `enable` or after, that shards would break."""
    name = type(model).__name__
    if getattr(model, "is_cache_enabled", False):
        raise ValueError(
            f"{name} has a cache enabled, and each rank would decide what to skip from its own "
            "tokens. Call disable_cache()."
        )
    if uses_context_parallelism(model):
        raise ValueError(
            f"{name} already uses diffusers' context parallelism, which would shard its tokens "
            "twice. Load it without that configuration."
        )
    for layer in (layer for path in plan.recipe.attention for layer in find_stock(model, path)):
        if type(layer.processor).__module__ != plan.stock.__module__:
            raise ValueError(
                f"{name} has the attention processor {type(layer.processor).__name__}, which may "
                "take a shard for the whole sequence. Keep the model's own processors."
            )


def check_arguments(arguments: dict[str, Any], plan: Plan) -> None:
    """Refuse the model's arguments that refer to tokens in a way that no cut follows."""
    given = [name for name in plan.recipe.refused if arguments.get(name) is not None]
    for name, value in arguments.items():
        if isinstance(value, dict) and value.get("attention_mask") is not None:
            given.append(f"{name}['attention_mask']")
    if given:
        raise ValueError(f"{plan.stock.__name__} cannot take {given[0]} on a ring. Leave it out.")


def check_same_inputs(arguments: dict[str, Any], sharder: Sharder) -> None:
    """Refuse tensors that differ between ranks, by their sums along all but the last dimension."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.numel()}
    if not tensors:
        return
    device = max(tensors.values(), key=torch.numel).device
    sums = [
        x.detach().reshape(-1, *x.shape[-1:]).sum(0, dtype=torch.float32).flatten().to(device)
        for x in tensors.values()
    ]
    everyone = sharder.gather(torch.cat(sums)[None], 0, sharder.size).cpu()
    for (name, x), rows in zip(tensors.items(), everyone.split([*map(len, sums)], 1), strict=True):
        # Timesteps, masks and positions are not computed, so they have no rounding to allow for.
        slack = _ROUNDING if x.is_floating_point() and x.dim() > 1 else 0
        differs = (rows - rows[0]).norm(dim=1) > slack * rows[0].norm()
        if differs.any():
            raise ValueError(
                f"{name} differs between ranks 0 and {int(differs.nonzero()[0])} of the ring, "
                "which work on one sample together. Give them the same data, and draw their noise "
                "from one seed: generator=torch.Generator().manual_seed(0)."
            )


def check_lengths(lengths: dict[str, int], streams: tuple[str, ...]) -> None:
    """Refuse a tensor that fits no stream. Its shards might fit on some ranks, and not on all."""
    fitting = {name: lengths[name] for name in streams}
    for name, length in lengths.items():
        if length != 1 and length not in fitting.values():
            raise ValueError(
                f"{name} has {length} tokens, but the model's are {fitting}. Give it as many as "
                "the tensor that it belongs to."
            )
