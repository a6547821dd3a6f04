"""Ids and labels that a model has no row for, which would fail on just the rank that holds them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ring_attention.hf.batch import IGNORE
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature
from ring_attention.hf.structure import Head, head_of
from ring_attention.patching import has_hooks, has_stock_forward, takes_input_as_given
from ring_attention.ring import Ring


class Vocabulary(Feature):
    def applies(self, model: Any) -> bool:
        """Code of the user's own may give any number a meaning, so only stock parts are checked."""
        return has_stock_forward(model)

    def check(self, model: Any, run: ShardRun) -> None:
        if not torch.compiler.is_compiling():
            _check_ids(model, run.inputs, run.ring)
            _check_labels(model, run.inputs, run.ring)


def _check_ids(model: Any, inputs: dict[str, Any], ring: Ring) -> None:
    count = getattr(model.config.get_text_config(), "vocab_size", None)
    if count is None or not _may_exceed(ring, inputs, "input_ids", count):
        return
    table = model.get_input_embeddings()
    if not isinstance(table, nn.Embedding) or not takes_input_as_given(table):
        return
    allowed = placeholders(model.config)
    count = max(count, table.num_embeddings)
    if (stray := first_stray(ring.unshard(inputs["input_ids"]), count, allowed)) is not None:
        raise ValueError(
            f"input_ids has the id {stray}, but the model has {count} tokens. Use the model's own "
            "tokenizer, and after adding tokens to it, call resize_token_embeddings."
        )


def placeholders(config: Any) -> list[Any]:
    """A multimodal model replaces the ids that stand for images and sound before it embeds any."""
    if not config.sub_configs:
        return []
    return [x for name, x in vars(config).items() if name.endswith(("_token_id", "_token_index"))]


def _check_labels(model: Any, inputs: dict[str, Any], ring: Ring) -> None:
    head, ignored = head_of(model), IGNORE
    if inputs.get("labels") is None:
        return
    if head is Head.CAUSAL and getattr(model.loss_function, "stock", None) is ForCausalLMLoss:
        name, ignored = "shift_labels", inputs.get("ignore_index", IGNORE)
    elif head is Head.TOKENS and "labels" in notes_of(ring).given:
        name = "labels"
    else:
        return
    # Encoders name a head of token classes `classifier`, and decoders name it `score`.
    heads = (getattr(model, "classifier", None), getattr(model, "score", None))
    projection = next(filter(None, (model.get_output_embeddings(), *heads)), None)
    if not isinstance(projection, nn.Linear):
        return
    count = projection.out_features
    if not _may_exceed(ring, inputs, name, count) or has_hooks(projection):
        return
    if (stray := first_stray(ring.unshard(inputs[name]), count, [ignored])) is not None:
        raise ValueError(
            f"labels has {stray}, but the head has {count} classes. Pass labels from 0 to "
            f"{count - 1}, and {ignored} for the tokens to skip."
        )


def _may_exceed(ring: Ring, inputs: dict[str, Any], name: str, count: int) -> bool:
    """This reads what `shard_batch` saw on the host, so a valid batch does not wait for a GPU."""
    seen = notes_of(ring).extremes.get(name)
    if seen is None or inputs.get(name) is None:
        return False
    return seen.lowest < 0 or seen.highest >= count


def first_stray(values: Tensor, count: int, allowed: list[Any]) -> int | None:
    """The lowest of `values` that is neither below `count`, from 0 on, nor `allowed`."""
    outside = values[(values < 0) | (values >= count)].unique().tolist()
    return next((value for value in outside if value not in allowed), None)
