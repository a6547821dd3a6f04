"""What a model's call is refused for. Ranks that were set up alike all raise, before any layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.diffusion.plans import Plan, find_stock
from ring_attention.patching import diffusers_hooks, uses_context_parallelism
from ring_attention.ring import Ring

# Encoders on two GPUs may round differently. Other noise or another prompt differs by far more.
_ROUNDING = 0.02
_SAME_INPUTS = (
    "They work on one sample together. Give them the same data, and draw their noise from one "
    "seed: generator=torch.Generator().manual_seed(0)."
)
# The files in `diffusers.hooks` whose hooks treat each token on its own.
_OFFLOADING = "group_offloading"
_TOKENWISE_HOOKS = ("hooks", _OFFLOADING, "layerwise_casting", "layer_skip")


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


def check_hooks(modules: list[nn.Module]) -> None:
    """Refuse diffusers' hooks that look across tokens. Guiders add theirs for single calls."""
    for file, hook in _stock_hooks(modules):
        if file not in _TOKENWISE_HOOKS or getattr(hook, "skip_attention_scores", False):
            raise ValueError(
                f"The model has diffusers' {type(hook).__name__}, which would act on one shard, or "
                "on an attention function that the ring replaces. Leave that cache or guider out. "
                "apply_layer_skip works for whole blocks and for feed-forward layers."
            )


def _stock_hooks(modules: list[nn.Module]) -> Iterator[tuple[str, object]]:
    """Each hook from `diffusers.hooks` on `modules`, with the name of its file."""
    for module in modules:
        for hook in diffusers_hooks(module):
            package, _, file = type(hook).__module__.rpartition(".")
            if package == "diffusers.hooks":
                yield file, hook


def check_arguments(arguments: dict[str, Any], plan: Plan) -> None:
    """Refuse the model's arguments that refer to tokens in a way that no cut follows."""
    given = [name for name in plan.recipe.refused if arguments.get(name) is not None]
    for name, value in arguments.items():
        if isinstance(value, dict) and value.get("attention_mask") is not None:
            given.append(f"{name}['attention_mask']")
    if given:
        raise ValueError(f"{plan.stock.__name__} cannot take {given[0]} on a ring. Leave it out.")


def expect_same_inputs(arguments: dict[str, Any], ranks: Ring) -> None:
    """Have the call's first check raise if the ranks' arguments differ, in lists and dicts too."""
    tensors = {name: list(_tensors_in(value)) for name, value in arguments.items()}
    given = sorted(name for name in arguments if tensors[name])
    ranks.expect_same("which tensors the model got", given, _SAME_INPUTS)
    for name, value in arguments.items():
        if name == "return_dict" or (isinstance(value, dict) and not value):
            continue
        # Timesteps and scales are not computed, so they have no rounding to allow for.
        is_exact = "timestep" in name or all(x.dim() < 2 for x in tensors[name])
        ranks.expect_same(name, value, _SAME_INPUTS, slack=0.0 if is_exact else None)
        if not is_exact:  # A sample alone could miss a short prompt among its padding.
            floats = (x.detach() for x in tensors[name] if x.is_floating_point() and x.dim() > 1)
            sums = [x.flatten(0, -2).sum(0, dtype=torch.float32) for x in floats]
            ranks.expect_same(f"the sums of {name}", sums, _SAME_INPUTS, slack=_ROUNDING)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def expect_same_weights(modules: list[nn.Module], layers: list[nn.Module], ranks: Ring) -> None:
    """Likewise for a sample of the weights of the first and the last of the attention `layers`."""
    # Offloading to a disk leaves uninitialised memory in the place of a weight.
    if all(file != _OFFLOADING for file, _ in _stock_hooks(modules)):
        ranks.expect_same_weights(
            x for layer in layers[:1] + layers[-1:] for x in layer.parameters()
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
