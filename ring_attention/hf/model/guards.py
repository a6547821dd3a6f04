"""The calls that any model refuses, since it would take a shard for the whole, or the reverse."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from ring_attention.hf.batch import asks_for_cache
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import OUR_ATTENTIONS, REQUIRED, ShardRun, current_run
from ring_attention.hf.media.entries import SIGNALS, media_in
from ring_attention.hf.model.supported import check_adapters, check_takes_shards, follows_branches
from ring_attention.hf.structure import tokens_in
from ring_attention.patching import attention_name, is_wrapped, source_of
from ring_attention.ring import Ring, is_shard

_WITHOUT_POSITIONS = ("mamba", "mamba2", "falcon_mamba")
# A parameter with one of these in its name takes something other than text.
_MEDIA = (
    "pixel",
    "video",
    "audio",
    "input_features",
    "input_values",
    "image",
    "mm_encoder",
    "grounding",
)


def has_our_attention(model: Any) -> bool:
    return attention_name(model.config.get_text_config()) in OUR_ATTENTIONS


def check_ring_is_optional(config: Any) -> None:
    """Refuse a batch without a ring, if the language model's configuration asks for that."""
    if attention_name(config) == REQUIRED:
        raise ValueError(
            "The model was enabled with require_ring=True, but this batch carries no ring. Call "
            "model(**hf.shard_batch(batch)), or hf.enable(model) to run without a ring."
        )


def check_no_shard(model: PreTrainedModel, arguments: Iterable[Any]) -> None:
    """Refuse any part of a shard among the arguments of a call that has no ring."""
    if any(isinstance(x, torch.Tensor) and is_shard(x) for x in arguments):
        raise ValueError(
            f"{type(model).__name__} got a shard without its ring, and would take it for the whole "
            "sequence. Call hf.enable() on the model, and pass all that hf.shard_batch returned: "
            "model(**shard). If the shard alone is meant, pass clones of its tensors."
        )


def check_any_model(
    model: PreTrainedModel, args: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Refuse a shard for a model that was not enabled, which would ignore the keyword `ring`."""
    if is_wrapped(model, "forward"):
        return
    ring = keywords.get("ring")
    if isinstance(ring, Ring) and ring.size > 1 and _ignores_the_ring(model):
        raise not_enabled(model)
    # An attention function from elsewhere may know the ring by other means.
    if ring is None and current_run() is None and _has_attention_from(model, "transformers"):
        check_no_shard(model, (*args, *keywords.values()))


def _ignores_the_ring(model: PreTrainedModel) -> bool:
    """A model or an attention function of the user's own may well pass `ring` to `attention()`."""
    if "input_ids" not in inspect.signature(type(model).forward).parameters:
        return False  # An encoder of images gets its model's keywords too.
    if has_our_attention(model):
        # Outside a run, it was unpickled or made from an enabled model's configuration.
        return current_run() is None
    return _has_attention_from(model, "transformers", "ring_attention")


def _has_attention_from(model: PreTrainedModel, *packages: str) -> bool:
    """Whether `model` is one of transformers', with an attention function from those packages."""
    attention = AttentionInterface().get(attention_name(model.config) or "eager")
    is_theirs = attention is None or attention.__module__.startswith(packages)
    return is_theirs and source_of(model).__name__.startswith("transformers")


def not_enabled(part: torch.nn.Module) -> ValueError:
    return ValueError(
        f"A shard reached a {type(part).__name__} with its stock attention or its stock forward, "
        "which would take it for the sequence. Call hf.enable() on every model that gets shards: "
        "a reference model, a teacher, and a copy that was unpickled or rebuilt too."
    )


def check_inner_call(model: Any, inputs: dict[str, Any], run: ShardRun) -> None:
    """Other ids that a user's `forward` gives its backbone may be a shard's, or a whole text's."""
    ids, given = inputs.get("input_ids"), run.inputs.get("input_ids")
    is_other = ids is not None and ids is not given
    if is_other and inputs.get("ring") is not run.ring and run.setup.has_users_forward:
        raise ValueError(
            f"While a shard runs, {type(model).__name__} got other input_ids, and not the shard's "
            "ring. If they are the shard's, pass ring on with them. Run any other tokens in a call "
            "of their own, outside this forward."
        )


def check_shard(model: Any, run: ShardRun) -> None:
    """Refuse what no model can take on a ring, and then what this one's features cannot."""
    inputs, ring, tokens = run.inputs, run.ring, tokens_in(run.inputs)
    if not has_our_attention(model):
        raise not_enabled(model)
    if tokens is None:
        raise ValueError(
            "The shard has no input_ids. Pass all that hf.shard_batch returned, by keyword."
        )
    _check_media(model, run)
    if ring.mask is not None and notes_of(ring).branch_span:
        _check_branches(model, run)
    if ring.size == 1:
        return
    check_takes_shards(model)
    check_adapters(model)
    if not torch.compiler.is_compiling():
        _check_tokens(tokens, ring)
    if isinstance(kept := inputs.get("logits_to_keep"), torch.Tensor) or kept:
        raise ValueError(
            "logits_to_keep would count within each shard. Remove it, and index "
            "shard['ring'].unshard(logits). To do without whole logits, use hf.loss, hf.log_probs "
            "or hf.generate."
        )
    if asks_for_cache(inputs):
        raise ValueError(
            "A shard came with a cache or with use_cache=True, but a cache would hold this rank's "
            "tokens alone. To generate, give hf.generate the whole prompt without shard_batch. In "
            "place of peft's prefix tuning, which passes a cache, use LoRA."
        )
    if inputs.get("position_ids") is None and model.config.model_type not in _WITHOUT_POSITIONS:
        raise ValueError(
            "The shard has no position_ids, so the model would number each shard from 0. Pass all "
            "that hf.shard_batch returned."
        )
    for feature in run.setup.features:
        feature.check(model, run)


def _check_tokens(tokens: torch.Tensor, ring: Ring) -> None:
    if tokens.shape[1] != (held := ring.shards.counts[ring.rank]):
        raise ValueError(
            f"The model got {tokens.shape[1]} tokens, but rank {ring.rank} holds {held}. Tokens "
            "that are added to a shard, as by peft's prompt tuning, would be added on every rank. "
            "Use LoRA, or add them before hf.shard_batch."
        )
    ring.check_own_shard("input_ids", tokens)
    ring.check_layout_is_known()


@torch.compiler.disable(reason="A mask that branches is checked first. Leave out fullgraph.")
def _check_branches(model: Any, run: ShardRun) -> None:
    span = notes_of(run.ring).branch_span
    if media_in(run.inputs) or not follows_branches(model, span):
        raise ValueError(
            f"The mask branches, and a window, an image, a convolution or the positions of this "
            f"{type(model).__name__} would run through other branches. Give each branch its own "
            "copy of what it continues, as a document of cu_seq_lens_q, or use "
            "hf.completion_log_probs."
        )


def _check_media(model: Any, run: ShardRun) -> None:
    named = [name for name in run.setup.parameters if any(word in name for word in _MEDIA)]
    # A `forward` of the user's own may pass media on without naming them.
    media = [] if run.setup.is_text_only else media_in(run.inputs).values()
    for name in [*(name for entries in media for name in entries), *named]:
        if not (run.inputs.get(name) is None or isinstance(run.inputs[name], bool)):
            _check_medium(model, run, name, has_ids=run.inputs.get("input_ids") is not None)
    # What another ring of this pass refuses, this one would wait for.
    for names in () if run.setup.is_text_only else notes_of(run.ring).inputs_of_other_rings:
        for name in names:
            if name in SIGNALS:
                _check_medium(model, run, name, has_ids="input_ids" in names)


def _check_medium(model: Any, run: ShardRun, name: str, has_ids: bool) -> None:
    if not any(name in feature.media for feature in run.setup.features):
        raise ValueError(
            f"{type(model).__name__} cannot take {name} on a ring: that was never compared "
            "with its unsharded run. Leave it out, or run without shard_batch. docs/models.md "
            "lists the media that each type takes."
        )
    if not has_ids:
        raise ValueError(f"{name} needs input_ids on a ring. Pass no inputs_embeds.")
