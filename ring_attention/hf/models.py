"""`enable()`: switch a model's attention, and prepare its other parts for shards."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ring_attention.hf import support
from ring_attention.hf.classifiers import pool_the_first_token
from ring_attention.hf.forward import Traits, parameters_of, run_layer, run_model, takes_use_cache
from ring_attention.hf.hybrids import mixers_in, shard_mixer
from ring_attention.hf.images import encode_once
from ring_attention.hf.layers import MULTIMODAL_TEXT, attend, describe_mask
from ring_attention.hf.losses import take_loss_on_shards
from ring_attention.hf.numbering import (
    numbers_in_its_own_way,
    show_the_largest_position,
)
from ring_attention.hf.private_hooks import has_stock_forward, is_wrapped, source_of, wrap_method
from ring_attention.hf.routers import share_router_loss
from ring_attention.hf.slips import REQUIRED, attend_on_a_ring, has_our_attention
from ring_attention.hf.support import IMPLEMENTATION, Head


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
        support.check_adapters(part)
    for inner in found:
        if reason := support.refusal(inner):
            raise ValueError(f"{type(inner).__name__} cannot run on a ring: {reason}.")
    for name, function in ((IMPLEMENTATION, attend), (REQUIRED, attend_on_a_ring)):
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, describe_mask)
    for inner in found:
        _prepare(inner, require_ring)


def any_enabled() -> bool:
    """Whether `enable` has been called in this process."""
    return IMPLEMENTATION in AttentionInterface()


def is_enabled(model: Any) -> bool:
    """Whether the transformers model `model` takes shards."""
    return is_wrapped(model, "forward") and (
        has_our_attention(model) or not model.ring_traits.has_attention
    )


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


def models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    """The transformers models in `module` that are no part of another."""
    if isinstance(module, PreTrainedModel) and not support.is_container(module):
        yield module
    elif isinstance(module, nn.Module):
        for child in module.children():
            yield from models_in(child)


def _prepare(model: Any, require_ring: bool) -> None:
    config, text = model.config.get_text_config(), support.language_model(model)
    has_attention = config.model_type not in support.WITHOUT_ATTENTION
    if has_attention:
        _switch_attention(model, text, REQUIRED if require_ring else IMPLEMENTATION)
    mixers, by_length = mixers_in(text), support.scales_by_length(config)
    for mixer in mixers:
        shard_mixer(mixer)
    if by_length:
        show_the_largest_position(text)
    if isinstance(getattr(text, "pooler", None), nn.Module):
        wrap_method(text.pooler, "forward", pool_the_first_token)
    takes_images = model.config.model_type in support.WITH_IMAGES
    if takes_images:
        wrap_method(model.base_model, "get_image_features", torch.compiler.disable(encode_once))
    if config is not model.config:
        MULTIMODAL_TEXT.add(config.model_type)

    # Attention finds its ring in its mask. Only the other parts need more in a recomputation.
    layers: list[nn.Module] = []
    if mixers or by_length:
        layers = [m for m in text.modules() if isinstance(m, GradientCheckpointingLayer)]
    for layer in layers:
        wrap_method(layer, "forward", run_layer)

    has_routers = hasattr(config, "output_router_logits")
    if has_routers:  # TRL takes Mixtral's router loss for every model.
        share_router_loss(importlib.import_module("transformers.models.mixtral.modeling_mixtral"))

    # Trainers call a model's backbone themselves, so each level takes shards.
    for level in support.levels(model):
        head = support.head_of(level)
        assert head is not None
        share_router_loss(source_of(level))
        if head is Head.CAUSAL:
            take_loss_on_shards(level)
        level.ring_traits = Traits(
            head=head,
            require_ring=require_ring,
            parameters=parameters_of(level),
            takes_use_cache=takes_use_cache(level),
            has_attention=has_attention,
            takes_images=takes_images and level.config is model.config,
            has_routers=has_routers,
            has_own_positions=numbers_in_its_own_way(level),
            backbone_suffices=(
                head is Head.CAUSAL
                and not (has_routers or has_stock_forward(level))
                and support.needs_only_attention(level)
            ),
            has_stock_forward=has_stock_forward(level),
            layers=layers,
            layer_droppers=[m for m in support.token_modules(text) if hasattr(m, "layerdrop")],
        )
        wrap_method(level, "forward", run_model)


def _switch_attention(model: Any, text: Any, name: str) -> None:
    """Encoders of images and sound keep the attention that they have."""
    text.set_attn_implementation({"": name})
    if not has_our_attention(model):  # transformers only warns when it cannot switch.
        raise ValueError(
            f"{type(model).__name__} does not let its attention be replaced. Use a model that "
            "calls transformers' AttentionInterface."
        )
