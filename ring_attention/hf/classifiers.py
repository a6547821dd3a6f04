"""Heads that classify a sequence or each of its tokens, and masked language models."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.deferred import DeferredLogits
from ring_attention.hf.running import ShardRun, current_run, within
from ring_attention.hf.shard_notes import notes_of
from ring_attention.hf.tokens import IGNORE
from ring_attention.nn import sum_over_ring
from ring_attention.nn.shards import document_rows
from ring_attention.ring import Ring

Stock = Callable[..., Any]


def classify_tokens(model: Any, stock: Stock, run: ShardRun) -> Any:
    """The model's output, with a loss whose mean over the ranks is that over labelled tokens."""
    inputs, labels = _without_labels(run)
    outputs = stock(**inputs)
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
    logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="sum")
    return replace(outputs, loss=total / divisor)


def classify_sequences(model: Any, stock: Stock, run: ShardRun) -> Any:
    """The model's output, the same on all ranks: its head gets the pooled state as one token."""
    ring, notes = run.ring, notes_of(run.ring)
    inputs, labels = _without_labels(run)
    name = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    batch = len(inputs[name])
    if any(0 < end < ring.seq_len for row in document_rows(ring, batch) for end in row):
        raise ValueError(
            f"{type(model).__name__} gives one result for each row, but the rows hold packed "
            "documents. Give each document a row of its own."
        )
    outputs = model.base_model(**inputs)
    hidden = outputs.last_hidden_state
    outputs.last_hidden_state = _pooled(hidden, _weights(model, inputs, hidden, ring), ring)
    head_only = ShardRun(ring, {}, backbone_output=lambda: outputs)
    outputs = within(head_only, stock, **{name: inputs[name][:, :1]}, labels=labels)
    if labels is not None and notes.rows is not None:
        outputs.loss = outputs.loss * (batch / notes.rows)
    return outputs


def pool_the_first_token(_: nn.Module, stock: Stock, hidden: Tensor) -> Tensor:
    """The `forward` of an encoder's pooler, which would take each shard's first token."""
    run = current_run()
    if run is not None:
        hidden = _pooled(hidden, (run.ring.positions == 0).to(hidden.device)[None], run.ring)
    return stock(hidden)


def _without_labels(run: ShardRun) -> tuple[dict[str, Any], Tensor | None]:
    """The other keywords, and the labels, unless those are a causal model's that were filled in."""
    for_loss = ("labels", "shift_labels", "num_items_in_batch")
    inputs = {name: x for name, x in run.inputs.items() if name not in for_loss}
    return inputs, run.inputs.get("labels") if "labels" in notes_of(run.ring).given else None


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
    wide = torch.promote_types(hidden.dtype, torch.float32)
    own = (hidden * weights[..., None].to(wide)).sum(1, keepdim=True)
    return sum_over_ring(own, ring).to(hidden.dtype)
