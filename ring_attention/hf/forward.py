"""What an enabled model does around its own `forward`, when it is given a shard."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers.utils import ModelOutput

from ring_attention.hf.classifiers import classify_sequences, classify_tokens
from ring_attention.hf.numbering import own_positions
from ring_attention.hf.private_hooks import recompute_within_the_run
from ring_attention.hf.randomness import own_noise
from ring_attention.hf.running import ShardRun, current_run, within
from ring_attention.hf.shard_notes import NO_CACHE, not_enabled, notes_of
from ring_attention.hf.support import IMPLEMENTATION, Head, check_adapters
from ring_attention.hf.tokens import PER_IMAGE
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


def parameters_of(model: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


def takes_use_cache(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)


def run_model(model: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of an enabled model, and of each of its parts that is a model too."""
    outer, traits = current_run(), model.ring_traits
    if outer is not None and kwargs.get("ring") is None:
        ids = kwargs.get("input_ids", args[0] if args else None)
        if _is_other(ids, outer, "input_ids"):
            return within(None, run_model, model, stock, *args, **kwargs)
    if outer is not None:
        return outer.backbone_output() if outer.backbone_output else stock(*args, **kwargs)
    ring, switched = kwargs.get("ring"), has_our_attention(model) or not traits.has_attention
    if ring is None and traits.require_ring and switched:
        raise ValueError(
            "The model was enabled with require_ring=True, but this batch carries no ring. Call "
            "model(**hf.shard_batch(batch)), or hf.enable(model) to run without a ring."
        )
    if ring is None or (ring.size == 1 and not switched):
        return stock(*args, **kwargs)

    inputs = dict(zip(traits.parameters, args, strict=False)) | kwargs
    names_tokens = "input_ids" in inputs or "inputs_embeds" in inputs
    if switched and traits.backbone_suffices and not names_tokens:
        return stock(*args, **kwargs)  # A subclass's own signature. Its backbone gets the shard.
    if isinstance(inputs.get("use_cache"), type(NO_CACHE)) or "use_cache" not in inputs:
        inputs["use_cache"] = False
    if traits.backbone_suffices and not traits.takes_use_cache and "use_cache" not in kwargs:
        del inputs["use_cache"]
    try:
        if not switched:
            raise not_enabled(model)
        tokens = _checked_tokens(model, inputs, ring)
    except Exception as error:
        refuse_on_all_ranks(ring, error)
        raise
    run = ShardRun(ring, inputs, has_stock_forward=traits.has_stock_forward)
    if model.training and ring.size > 1 and not torch.compiler.is_compiling():
        with own_noise(model, tokens, ring):
            return within(run, _run_shard, model, stock, run)
    return within(run, _run_shard, model, stock, run)


def _is_other(x: Any, run: ShardRun, name: str) -> bool:
    """Whether a forward of the user's own passes `x` on where the shard has something else."""
    given = run.inputs.get(name)
    if run.has_stock_forward or x is given or not isinstance(x, Tensor) or given is None:
        return False
    return not torch.equal(x, given.to(x.device))


def has_our_attention(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == IMPLEMENTATION


def _checked_tokens(model: Any, inputs: dict[str, Any], ring: Ring) -> Tensor:
    """The shard's ids or embeddings, unless something in `inputs` would take it for the whole."""
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        raise ValueError("The shard has no input_ids. Pass all that hf.shard_batch returned.")
    _check_media(model, inputs)
    if ring.size == 1:
        return tokens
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
            "tokens alone. To generate, give the model the whole prompt without shard_batch. In "
            "place of peft's prefix tuning, which passes a cache, use LoRA."
        )
    if inputs.get("position_ids") is None and model.ring_traits.has_attention:
        raise ValueError(
            "The shard has no position_ids, so the model would number each shard from 0. Pass all "
            "that hf.shard_batch returned."
        )
    traits = model.ring_traits
    if traits.head is Head.NONE and traits.has_routers and _wants_router_loss(model, inputs):
        raise ValueError(
            "A backbone was asked for its router logits outside its model's forward, so a router "
            "loss would cover one shard alone. Call model(**shard), or set "
            "output_router_logits=False."
        )
    kept = inputs.get("logits_to_keep")
    if isinstance(kept, Tensor) or kept:
        raise ValueError("logits_to_keep would count within each shard. Remove it.")
    if model.training and getattr(model.config, "layerdrop", 0):
        raise ValueError("layerdrop would skip other layers on each rank. Set layerdrop=0.0.")
    return tokens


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
    if traits.head is Head.CAUSAL and not isinstance(model.loss_function, ShardLoss):
        _take_on_later_loss(model)
    asked = inputs.get("return_dict")
    as_tuple = not (model.config.return_dict if asked is None else asked)
    if as_tuple:
        inputs["return_dict"] = True

    if traits.head is Head.SEQUENCES:
        outputs = classify_sequences(model, stock, run)
    elif traits.head is Head.TOKENS:
        outputs = classify_tokens(model, stock, run)
    elif traits.has_routers and _wants_router_loss(model, inputs):
        outputs = _with_router_loss(model, stock, run)
    else:
        outputs = stock(**inputs)
    if traits.head is Head.CAUSAL and traits.has_stock_forward and not run.loss_taken:
        _refuse_own_loss(model, outputs)
    return outputs.to_tuple() if as_tuple and isinstance(outputs, ModelOutput) else outputs


def _wants_router_loss(model: Any, inputs: dict[str, Any]) -> bool:
    asked = inputs.get("output_router_logits")
    return model.config.get_text_config().output_router_logits if asked is None else asked


def _with_router_loss(model: Any, stock: Stock, run: ShardRun) -> Any:
    """`Trainer` multiplies the loss by the world's size, which suits only a sum over tokens."""
    notes, inputs = torch.compiler.disable(notes_of)(run.ring), run.inputs
    if notes.loss_factor > 1:
        inputs["num_items_in_batch"] = inputs["num_items_in_batch"] / notes.loss_factor
    outputs = stock(**inputs)
    if isinstance(outputs.get("aux_loss"), Tensor):
        if run.ring.size > 1 and not run.router_loss_taken:
            raise ValueError(
                f"{type(model).__name__} has a router loss of its own kind, which each rank took "
                "from its shard alone. Set output_router_logits=False, or in TRL's configuration "
                "router_aux_loss_coef=0.0."
            )
        outputs.aux_loss = outputs.aux_loss * (not notes.is_filler)
    if outputs.get("loss") is not None:
        outputs.loss = outputs.loss * ((not notes.is_filler) / notes.loss_factor)
    return outputs


@torch.compiler.disable
def _take_on_later_loss(model: Any) -> None:
    """A `loss_function` that was set after `enable` serves if it knows of shifted labels."""
    if "shift_labels" in inspect.signature(model.loss_function).parameters:
        model.loss_function = ShardLoss(model.loss_function)


def _refuse_own_loss(model: Any, outputs: Any) -> None:
    if getattr(outputs, "loss", None) is not None:
        raise ValueError(
            f"{type(model).__name__} takes its loss in a way of its own, from one shard's labels. "
            "Remove labels from the shard, and call ring_attention.nn.cross_entropy(logits, "
            "shard['shift_labels'])."
        )


@dataclass
class ShardLoss:
    """A model's `loss_function`, which gets a shard's keywords if the model drops them."""

    stock: Callable[..., Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        run = current_run()
        labels = kwargs.get("labels", args[1] if len(args) > 1 else None)
        if run is not None and not _is_other(labels, run, "labels"):
            run.loss_taken = True
            if kwargs.get("shift_labels") is None and run.ring.size > 1:
                if run.inputs.get("shift_labels") is None:
                    raise ValueError(
                        "The shard has labels but no shift_labels, and a shard cannot be shifted. "
                        "Pass all that hf.shard_batch returned."
                    )
                kwargs["shift_labels"] = run.inputs["shift_labels"]
            if run.inputs.get("num_items_in_batch") is not None:
                kwargs.setdefault("num_items_in_batch", run.inputs["num_items_in_batch"])
        return self.stock(*args, **kwargs)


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
            "Checkpoint with model.gradient_checkpointing_enable() instead."
        )
    return stock(*args, **kwargs)
