"""Classifiers of a sequence or of each of its tokens, masked language models, and poolers."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.batch import FOR_LOSS, IGNORE
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, current_run
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.features.head import DeferredLogits
from ring_attention.hf.structure import Head, head_of, language_model
from ring_attention.nn import sum_over_ring
from ring_attention.patching import has_pre_hook
from ring_attention.ring import Ring
from ring_kernels.contract import accumulator_dtype

OTHER_HEAD = (
    "its head would read one shard as the sequence. Load it with AutoModel, and give a head of "
    "your own shard['ring'].unshard(last_hidden_state)"
)
# The classifiers, beside transformers' generic one, whose choice of tokens is known.
_KNOWN_POOLING = """
    bert camembert distilbert electra falcon gpt2 gpt_bigcode gpt_neox modernbert opt roberta
    xlm-roberta
"""


class TokenClassifier(Feature):
    """The mean of the ranks' losses is the mean over labelled tokens."""

    def applies(self, model: Any) -> bool:
        return head_of(model) is Head.TOKENS

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        labels = _take_labels(run)
        outputs = forward()
        if labels is None:
            return outputs
        logits, divisor = outputs.logits, notes_of(run.ring).labelled
        if labels.shape != logits.shape[:2] or divisor is None:
            raise ValueError(
                f"{type(model).__name__} needs a label for each token. Pass labels of the shape of "
                "input_ids through hf.shard_batch."
            )
        if isinstance(logits, DeferredLogits):
            return replace(outputs, loss=logits.loss(labels, divisor))
        logits = logits.flatten(0, 1).to(accumulator_dtype(logits.dtype))
        total = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="sum")
        return replace(outputs, loss=total / divisor)


class SequenceClassifier(Feature):
    """The head gets the pooled state as one token, and so gives the same output on all ranks.

    With the keyword `pooled_places`, it reads those tokens of one packed row, as a row each.
    """

    def applies(self, model: Any) -> bool:
        return head_of(model) is Head.SEQUENCES

    def unsupported(self, model: Any) -> str | None:
        if any(k.__name__ == "GenericForSequenceClassification" for k in type(model).__mro__):
            is_known = getattr(model, "pooling", "eos") == "eos"  # Cohere's can pool in other ways.
        else:
            is_known = model.config.model_type in _KNOWN_POOLING.split()
        return None if is_known else OTHER_HEAD

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        ring, inputs, labels = run.ring, run.inputs, _take_labels(run)
        name = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
        places = inputs.pop("pooled_places", None)
        documents = ring.unbranched_documents() if places is None else []
        if any(0 < end < ring.seq_len for row in documents for end in row):
            raise ValueError(
                f"{type(model).__name__} gives one result for each row, but the rows hold packed "
                "documents. Give each document a row of its own."
            )
        pooled = model.base_model(**inputs)
        hidden = pooled.last_hidden_state
        if places is None:
            hidden = _pooled(hidden, _weights(model, inputs, hidden, ring), ring)
        else:
            is_held, index = (ring.positions.to(places.device) == places[:, None]).max(1)
            hidden = _pooled(hidden[0, index, None], is_held[:, None], ring)
        pooled.last_hidden_state, first = hidden, inputs[name][:, :1]
        run.inputs = {name: first.expand(len(hidden), *first.shape[1:]), "labels": labels}
        run.backbone_output = lambda: pooled
        outputs = forward()
        notes = notes_of(ring)
        if labels is not None and notes.rows is not None:
            outputs.loss = outputs.loss * (0 if notes.is_filler else len(hidden) / notes.rows)
        return outputs


class Pooler(Feature):
    """An encoder's pooler gets the sequence's first token, where it would take the shard's."""

    def applies(self, model: Any) -> bool:
        return isinstance(getattr(language_model(model), "pooler", None), nn.Module)

    def install(self, model: Any) -> None:
        pooler = language_model(model).pooler
        if not has_pre_hook(pooler, _first_token):
            pooler.register_forward_pre_hook(_first_token)


def _first_token(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
    if (run := current_run()) is None:
        return None
    (hidden,) = args
    return _pooled(hidden, (run.ring.positions == 0).to(hidden.device)[None], run.ring)


def _take_labels(run: ShardRun) -> Tensor | None:
    """Remove the loss's inputs. Return the labels, unless they were filled in for a causal loss."""
    removed = {name: run.inputs.pop(name, None) for name in FOR_LOSS}
    return removed["labels"] if "labels" in notes_of(run.ring).given else None


def _weights(model: Any, inputs: dict[str, Any], hidden: Tensor, ring: Ring) -> Tensor:
    """The weight of each of this rank's tokens in what the head reads: `(batch or 1, n)`."""
    index, length = ring.positions.to(hidden.device)[None], notes_of(ring).length
    if getattr(model.config, "classifier_pooling", None) == "mean":
        mask = inputs.get("attention_mask")
        real = torch.ones_like(index) if mask is None else mask.long()
        return real / sum_over_ring(real.sum(1, keepdim=True), ring)
    if not hasattr(model, "score"):  # An encoder reads its first token, and a decoder its last.
        return index == 0
    padding = model.config.get_text_config().pad_token_id
    if padding is None or inputs.get("input_ids") is None:
        return index == length - 1
    real = ring.unshard(inputs["input_ids"])[:, :length] != padding
    return index == (torch.arange(length, device=hidden.device) * real).argmax(1, keepdim=True)


def _pooled(hidden: Tensor, weights: Tensor, ring: Ring) -> Tensor:
    wide = accumulator_dtype(hidden.dtype)
    own = (hidden * weights[..., None].to(wide)).sum(1, keepdim=True)
    return sum_over_ring(own, ring).to(hidden.dtype)
