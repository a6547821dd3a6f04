"""Two slips that would be silent: a shard for a model that was not enabled, and the reverse."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from ring_attention.hf.layers import attend
from ring_attention.hf.private_hooks import before_any_model_runs, is_wrapped, source_of
from ring_attention.hf.running import current_run
from ring_attention.hf.support import IMPLEMENTATION, Head, head_of, needs_only_attention
from ring_attention.ring import Ring

# The attention of `require_ring=True`. As a part of the configuration, it survives pickling.
REQUIRED = "ring_attention_required"


def has_our_attention(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation in (IMPLEMENTATION, REQUIRED)


def attend_on_a_ring(module: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, None]:
    """The entry in `AttentionInterface` for `require_ring=True`."""
    mask = args[3] if len(args) > 3 else options.get("attention_mask")
    if options.get("ring") is None and getattr(mask, "ring", None) is None and not current_run():
        raise no_ring()
    return attend(module, *args, **options)


def no_ring() -> ValueError:
    return ValueError(
        "The model was enabled with require_ring=True, but this batch carries no ring. Call "
        "model(**hf.shard_batch(batch)), or hf.enable(model) to run without a ring."
    )


def catch_models_that_were_not_enabled() -> None:
    """From now on, such a model raises when it gets a shard. It would ignore the keyword `ring`."""
    before_any_model_runs(_check_call)


def _check_call(model: PreTrainedModel, keywords: dict[str, Any]) -> None:
    ring = keywords.get("ring")
    is_shard = isinstance(ring, Ring) and ring.size > 1
    if is_shard and not is_wrapped(model, "forward") and _ignores_the_ring(model):
        raise not_enabled(model)


def _ignores_the_ring(model: PreTrainedModel) -> bool:
    """A model or an attention function of the user's own may well pass `ring` to `attention()`."""
    if "input_ids" not in inspect.signature(type(model).forward).parameters:
        return False  # An encoder of images gets its model's keywords too.
    if has_our_attention(model):
        # Outside a run, it was unpickled or made from an enabled model's configuration.
        is_plain = head_of(model) in (Head.CAUSAL, Head.NONE) and needs_only_attention(model)
        return current_run() is None and not is_plain
    attention = AttentionInterface().get(model.config._attn_implementation or "eager")
    is_users = attention and not attention.__module__.startswith(("transformers", __package__))
    return not is_users and source_of(model).__name__.startswith("transformers")


def not_enabled(model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"A shard reached a {type(model).__name__} with its stock attention or its stock "
        "forward, which would take it for the sequence. Call hf.enable() on every model that "
        "gets shards, a reference model or teacher too."
    )
