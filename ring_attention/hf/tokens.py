"""What a tokenizer or collator gives, read as whole sequences before they are sharded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # The label that transformers' losses skip.
LABELS = ("labels", "shift_labels")

_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "seq_idx", "token_type_ids", *LABELS)
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_REFUSED = {
    "ring": "It is already sharded: pass the whole batch, once",
    "num_items_in_batch": "Remove it; to accumulate gradients, use shard_batches",
    "cache": "A ring takes whole sequences: remove it",
    "past_key_values": "A ring takes whole sequences: remove it",
    "logits_to_keep": "It would count within each shard: remove it",
}


class Sequences(NamedTuple):
    """A batch that can be sharded: each token carries its own position and its shifted label."""

    tokens: dict[str, Tensor]  # Each `(batch, length, ...)`, on the CPU.
    cu_seqlens: Tensor | None
    rest: dict[str, Any]  # The entries without a value for each token, which all ranks get whole.
    device: torch.device  # Where `input_ids` came from, and where the shards go.


def read_batch(batch: Mapping[str, Any]) -> Sequences:
    """Check `batch`, find its documents, and fill in positions and shifted labels."""
    tokens, rest, device = _split(batch)
    real = tokens.pop("attention_mask", torch.ones_like(tokens["input_ids"]))
    if ((real != 0) & (real != 1)).any():
        raise ValueError(
            "attention_mask has values other than 0 and 1. Mark documents by position_ids."
        )
    real = real.bool()
    if not real.all():
        tokens["attention_mask"] = real

    starts = _document_starts(batch, tokens, real)
    index = torch.arange(real.shape[1], device="cpu")
    tokens.setdefault("position_ids", index - (index * starts).cummax(1).values)
    if "labels" not in tokens:
        predictable = real & real.roll(1, 1) & ~starts
        tokens["labels"] = tokens["input_ids"].long().masked_fill(~predictable, IGNORE)
    tokens.setdefault("shift_labels", F.pad(tokens["labels"][:, 1:], (0, 1), value=IGNORE))
    return Sequences(tokens, boundaries(starts) if starts[:, 1:].any() else None, rest, device)


def boundaries(starts: Tensor) -> Tensor:
    """`cu_seqlens` on the CPU, for `(batch, length)` flags on each document's first token."""
    starts = F.pad(starts.cpu(), (0, 1), value=True)
    index = torch.arange(starts.shape[1], device="cpu")
    ordered = torch.where(starts, index, index[-1]).sort(1).values
    return ordered[:, index < starts.sum(1).max()]


def _split(batch: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any], torch.device]:
    """The entries that have a value for each token, those that do not, and the device."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch is a {type(batch).__name__}. Pass a dict with input_ids.")
    given = {name: x for name, x in batch.items() if x is not None and name not in _PACKING}
    for name, fix in _REFUSED.items():
        if name in given:
            raise ValueError(f"batch has {name}. {fix}.")
    if "input_ids" not in given:
        raise ValueError(f"batch has {list(given)}, but no input_ids. Pass a tokenizer's output.")

    tokens = {name: _rows(name, given.pop(name)) for name in _PER_TOKEN if name in given}
    shape, device = tokens["input_ids"].shape, tokens["input_ids"].device
    if not shape.numel():
        raise ValueError(f"input_ids has shape {tuple(shape)}. Pass at least one token.")
    for name, x in tokens.items():
        if x.shape != shape and (name, x.shape) != ("position_ids", (1, shape[1])):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}. Pass that of input_ids, {tuple(shape)}."
            )
        tokens[name] = x.expand(shape)
    tokens |= {name: x for name, x in given.items() if torch.is_tensor(x) and x.shape[:2] == shape}
    rest = {name: x for name, x in given.items() if name not in tokens}
    return {name: x.cpu() for name, x in tokens.items()}, rest, device


def _rows(name: str, value: Any) -> Tensor:
    try:
        rows = torch.atleast_2d(torch.as_tensor(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} is no rectangle of numbers ({error}). Tokenize with padding=True."
        ) from error
    if rows.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(rows.shape)}. Pass (batch, tokens).")
    return rows


def _document_starts(batch: Mapping[str, Any], tokens: dict[str, Tensor], real: Tensor) -> Tensor:
    """`(batch, length)`, true at the first token of each document."""
    starts = torch.zeros_like(real, memory_format=torch.contiguous_format)
    starts[:, 0] = True
    if batch.get("cu_seq_lens_q") is not None:
        marks = _flat_boundaries(batch, real.numel())
        starts.view(-1)[marks[marks < real.numel()]] = True
    elif "seq_idx" in tokens:
        starts[:, 1:] = tokens["seq_idx"].diff() != 0
    elif "position_ids" in tokens:
        # A document continues while positions rise by one. Across padding they may also rise by the
        # number of slots, since some collators count padding. The padding's own are ignored.
        positions, index = tokens["position_ids"], torch.arange(real.shape[1], device="cpu")
        last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
        step = positions[:, 1:] - positions.gather(1, last_real.clamp(min=0))
        continues = (step == 1) | (step == index[1:] - last_real) | (last_real < 0)
        starts[:, 1:] = real[:, 1:] & ~continues
    return starts


def _flat_boundaries(batch: Mapping[str, Any], total: int) -> Tensor:
    marks = torch.as_tensor(batch["cu_seq_lens_q"]).flatten().to("cpu", torch.int64)
    if not len(marks) or marks[0] != 0 or marks[-1] != total or (marks.diff() < 0).any():
        raise ValueError(
            f"cu_seq_lens_q is {marks.tolist()}. Pass boundaries that rise from 0 to the number "
            f"of tokens in all rows, {total}."
        )
    keys = batch.get("cu_seq_lens_k")
    if keys is not None and torch.as_tensor(keys).flatten().tolist() != marks.tolist():
        raise ValueError("cu_seq_lens_k differs from cu_seq_lens_q. Pass the same boundaries.")
    return marks
