"""What an enabled model does around its own `forward`, when it is given a shard."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers.utils import ModelOutput

from ring_attention.hf.classifiers import classify_sequences, classify_tokens
from ring_attention.hf.deferred import DeferredLogits, defer_head
from ring_attention.hf.losses import check_loss, take_loss_on_shards
from ring_attention.hf.numbering import own_positions
from ring_attention.hf.private_hooks import recompute_within_the_run
from ring_attention.hf.randomness import own_noise
from ring_attention.hf.routers import wants_router_loss, with_router_loss
from ring_attention.hf.running import HeadRequest, ShardRun, current_run, within
from ring_attention.hf.slips import has_our_attention, no_ring, not_enabled
from ring_attention.hf.support import Head, check_adapters, check_takes_shards
from ring_attention.hf.tokens import PER_IMAGE
from ring_attention.hf.vocabulary import check_vocabulary
from ring_attention.ring import Ring, refuse_on_all_ranks

Stock = Callable[..., Any]

_CACHES = ("cache", "past_key_values", "cache_params")
# A parameter with one of these in its name takes something other than text.
_MEDIA = ("pixel", "video", "audio", "input_features", "input_values", "image", "mm_encoder")


@dataclass
class Traits:
    """What `enable` found out about a model. It is kept on it as `ring_traits`."""

    head: Head
    require_ring: bool
    parameters: tuple[str, ...]  # Those of its `forward`, in order.
    takes_use_cache: bool
    has_attention: bool
    takes_images: bool
    has_routers: bool
    has_own_positions: bool
    backbone_suffices: bool  # Nothing outside its backbone needs to know of the shard.
    has_stock_forward: bool  # Another library's may take its loss in a way of its own.
    layers: list[nn.Module]  # Those that need to know the run when they are recomputed.
    layer_droppers: list[nn.Module]  # They copied `layerdrop` from the configuration when built.


def parameters_of(model: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


def takes_use_cache(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)


def run_model(
    model: Any, stock: Stock, /, *args: Any, head_request: HeadRequest | None = None, **kwargs: Any
) -> Any:
    """The `forward` of an enabled model, and of each of its parts that is a model too."""
    outer, traits, ring = current_run(), model.ring_traits, kwargs.get("ring")
    inputs = dict(zip(traits.parameters, args, strict=False)) | kwargs
    if outer is not None:
        if ring is None and outer.is_other(inputs.get("input_ids"), "input_ids"):
            return within(None, run_model, model, stock, *args, **kwargs)
        if inputs.get("position_ids") is None and "position_ids" in traits.parameters[len(args) :]:
            kwargs["position_ids"] = outer.inputs.get("position_ids")  # Some heads drop them.
        return outer.backbone_output() if outer.backbone_output else stock(*args, **kwargs)
    if ring is None or not _starts_a_run(model, inputs, ring):
        if ring is None and traits.require_ring and _is_switched(model):
            raise no_ring()
        return stock(*args, **kwargs)

    if traits.takes_use_cache:
        inputs.setdefault("use_cache", False)
    try:
        tokens = _checked_tokens(model, inputs, ring)
    except Exception as error:
        refuse_on_all_ranks(ring, error)
        raise
    if ring.size > 1 and not torch.compiler.is_compiling():
        check_vocabulary(model, inputs, ring)
    run = ShardRun(ring, inputs, has_stock_forward=traits.has_stock_forward, request=head_request)
    if model.training and ring.size > 1 and not torch.compiler.is_compiling():
        with own_noise(model, tokens, ring):
            return within(run, _run_shard, model, stock, run)
    return within(run, _run_shard, model, stock, run)


def _is_switched(model: Any) -> bool:
    """False once the user has given the model its stock attention back."""
    return has_our_attention(model) or not model.ring_traits.has_attention


def _starts_a_run(model: Any, inputs: dict[str, Any], ring: Ring) -> bool:
    if not _is_switched(model):
        return ring.size > 1  # A ring of one holds the whole sequence, and any other is refused.
    # A subclass may have a signature of its own. The run then starts at its backbone.
    names_tokens = "input_ids" in inputs or "inputs_embeds" in inputs
    return names_tokens or not model.ring_traits.backbone_suffices


def _checked_tokens(model: Any, inputs: dict[str, Any], ring: Ring) -> Tensor:
    """The shard's ids or embeddings, unless something in `inputs` would take it for the whole."""
    if not _is_switched(model):
        raise not_enabled(model)
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        raise ValueError("The shard has no input_ids. Pass all that hf.shard_batch returned.")
    _check_media(model, inputs)
    if ring.size == 1:
        return tokens
    check_takes_shards(model)
    check_adapters(model)
    if not torch.compiler.is_compiling() and tokens.shape[1] != len(ring.positions):
        raise ValueError(
            f"The model got {tokens.shape[1]} tokens, but rank {ring.rank} holds "
            f"{len(ring.positions)}. Tokens that are added to a shard, as by peft's prompt tuning, "
            "would be added on every rank. Use LoRA, or add them before hf.shard_batch."
        )
    if inputs.get("use_cache") or any(inputs.get(name) is not None for name in _CACHES):
        raise ValueError(
            "A shard came with a cache or with use_cache=True, but a cache would hold this rank's "
            "tokens alone. To generate, give hf.generate the whole prompt without shard_batch. In "
            "place of peft's prefix tuning, which passes a cache, use LoRA."
        )
    if inputs.get("position_ids") is None and model.ring_traits.has_attention:
        raise ValueError(
            "The shard has no position_ids, so the model would number each shard from 0. Pass all "
            "that hf.shard_batch returned."
        )
    _check_kept_logits(inputs, tokens.shape[1])
    if model.training and any(part.layerdrop for part in model.ring_traits.layer_droppers):
        raise ValueError(
            "layerdrop would skip other layers on each rank. Load the model with layerdrop=0.0."
        )
    return tokens


def _check_kept_logits(inputs: dict[str, Any], length: int) -> None:
    """`logits_to_keep` counts within the shard, so a loss needs the labels of just those tokens."""
    kept, labels = inputs.get("logits_to_keep"), inputs.get("shift_labels")
    if kept is None or labels is None or inputs.get("labels") is None:
        return
    count = len(kept) if isinstance(kept, Tensor) else min(kept or length, length)
    if count != labels.shape[1]:
        raise ValueError(
            f"logits_to_keep leaves the logits of {count} of this rank's tokens, but shift_labels "
            f"has {labels.shape[1]}. Pass labels=None, or for a loss without logits use hf.loss."
        )


def _check_media(model: Any, inputs: dict[str, Any]) -> None:
    traits = model.ring_traits
    images = PER_IMAGE * traits.takes_images
    for name in traits.parameters:
        if inputs.get(name) is not None and any(word in name for word in _MEDIA):
            if name not in images:
                raise ValueError(
                    f"{type(model).__name__} cannot take {name} on a ring. Pass text"
                    f"{' and images' * traits.takes_images} alone, or run without shard_batch."
                )
            if inputs.get("input_ids") is None:
                raise ValueError(f"{name} needs input_ids on a ring. Pass no inputs_embeds.")


def _run_shard(model: Any, stock: Stock, run: ShardRun) -> Any:
    traits, inputs, ring = model.ring_traits, run.inputs, run.ring
    for layer in traits.layers:
        recompute_within_the_run(layer)
    if traits.has_own_positions:
        positions = torch.compiler.disable(own_positions)(model, inputs, ring)
        if positions is not None:
            inputs["position_ids"] = positions
    if traits.head is Head.CAUSAL:
        take_loss_on_shards(model)
    if run.request is not None and _predicts_tokens(model):
        torch.compiler.disable(defer_head)(model, run.request)
    asked = inputs.get("return_dict")
    as_tuple = not (model.config.return_dict if asked is None else asked)
    if as_tuple:
        inputs["return_dict"] = True

    if traits.head is Head.SEQUENCES:
        outputs = classify_sequences(model, stock, run)
    elif traits.head is Head.TOKENS:
        outputs = classify_tokens(model, stock, run)
    elif traits.has_routers and wants_router_loss(model, inputs):
        outputs = with_router_loss(model, stock, run)
    else:
        outputs = stock(**inputs)
    if traits.head is Head.CAUSAL:
        check_loss(model, outputs, run)
    if run.request is not None and _predicts_tokens(model):
        outputs = _without_logits(outputs, run.request)
    return outputs.to_tuple() if as_tuple and isinstance(outputs, ModelOutput) else outputs


def _predicts_tokens(model: Any) -> bool:
    """A classifier has few logits, which need no chunks."""
    head = model.ring_traits.head
    return head is Head.CAUSAL or (
        head is Head.TOKENS and model.get_output_embeddings() is not None
    )


@torch.compiler.disable
def _without_logits(outputs: Any, request: HeadRequest) -> Any:
    """`outputs`, with the labels' log-probabilities or nothing in the place of the logits."""
    if not hasattr(outputs, "to_tuple"):
        raise request.refusal("returns no ModelOutput")
    logits = outputs.get("logits")
    if not isinstance(logits, DeferredLogits):
        if logits is not None or request.labels is not None:
            request.cannot("makes its logits without calling its get_output_embeddings()")
        return outputs
    if request.labels is not None:
        request.log_probs = logits.log_probs(request.labels)
    return replace(outputs, logits=request.log_probs)


def run_layer(layer: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a layer that a checkpoint from outside transformers may call again."""
    if current_run() is not None:
        layer.ran_on_ring = True
    elif kwargs.get("ring") is not None:
        return within(ShardRun(kwargs["ring"], {}), stock, *args, **kwargs)
    elif not ModuleTracker().is_bw:
        layer.ran_on_ring = False
    elif getattr(layer, "ran_on_ring", False):
        raise ValueError(
            f"{type(layer).__name__} is being recomputed, and its model does not pass it the ring. "
            "Checkpoint with hf.save_memory(model, offload=False) instead."
        )
    return stock(*args, **kwargs)
