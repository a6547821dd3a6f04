"""`enable()`: switch a model's attention, and install the features that its other parts need."""

import inspect
from typing import Any

from torch import nn

from ring_attention.hf.context import IMPLEMENTATION, OUR_ATTENTIONS, REQUIRED, Setup
from ring_attention.hf.features import FEATURES
from ring_attention.hf.features.feature import Feature
from ring_attention.hf.model.attention import attend, describe_mask
from ring_attention.hf.model.forward import run_model
from ring_attention.hf.model.guards import has_our_attention
from ring_attention.hf.model.supported import check_adapters, unsupported_reason
from ring_attention.hf.structure import language_model, levels, models_in
from ring_attention.patching import (
    has_stock_forward,
    has_users_forward,
    is_wrapped,
    register_attention,
    wrap_method,
)


def enable(model: nn.Module, require_ring: bool = False) -> None:
    """Make a transformers model compute its attention with `attention()`, and take shards.

    A batch from `shard_batch` then runs on its ring, and any other on this device alone. No other
    model is affected, and `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        model: A language model, with or without its head, or a wrapper around one or several.
        require_ring: Refuse a batch that did not go through `shard_batch`.

    Raises:
        ValueError: A model has a part that a ring would get wrong. None has then been changed.
    """
    found = list(models_in(model))
    if not found:
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a transformers model; in your own, call "
            "ring_attention.attention()."
        )
    for part in model.modules():
        check_adapters(part)
    for inner in found:
        if reason := unsupported_reason(inner):
            raise ValueError(f"{type(inner).__name__} cannot run on a ring: {reason}.")
        for feature in _features_of(inner):
            feature.check_wrapper(inner, model)
    for name in OUR_ATTENTIONS:
        register_attention(name, attend, describe_mask)
    for inner in found:
        _switch_attention(inner, REQUIRED if require_ring else IMPLEMENTATION)
        for level in levels(inner):  # Trainers call a backbone themselves, so each takes shards.
            _install(level, is_text_only=inner.config.get_text_config() is inner.config)


def _features_of(model: Any) -> tuple[Feature, ...]:
    return tuple(feature for kind in FEATURES if (feature := kind()).applies(model))


def _install(model: Any, is_text_only: bool) -> None:
    features = _features_of(model)
    for feature in features:
        feature.install(model)
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    model.ring_setup = Setup(
        features=features,
        parameters=tuple(p.name for p in parameters),
        takes_use_cache=any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters),
        has_stock_forward=has_stock_forward(model),
        has_users_forward=has_users_forward(model),
        is_text_only=is_text_only,
    )
    wrap_method(model, "forward", run_model)


def _switch_attention(model: Any, name: str) -> None:
    """Encoders of images and sound keep the attention that they have."""
    language_model(model).set_attn_implementation({"": name})
    if not has_our_attention(model):  # transformers only warns when it cannot switch.
        raise ValueError(
            f"{type(model).__name__} does not let its attention be replaced. Use a model that "
            "calls transformers' AttentionInterface."
        )


def is_enabled(model: Any) -> bool:
    """Whether the transformers model `model` takes shards."""
    return is_wrapped(model, "forward") and has_our_attention(model)


def enabled_model_in(module: nn.Module) -> Any:
    """The one transformers model that `module` is or wraps, which must take shards."""
    found = list(models_in(module))
    if len(found) != 1:
        raise TypeError(
            f"model is a {type(module).__name__} that holds {len(found)} transformers models. Pass "
            "one, within its wrappers."
        )
    if not is_enabled(found[0]):
        raise ValueError(f"This {type(found[0]).__name__} takes no shards. Call hf.enable() on it.")
    return found[0]
