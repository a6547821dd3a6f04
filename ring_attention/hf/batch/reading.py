"""A batch from a tokenizer or collator, read as whole sequences."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.hf.batch import CACHES, FILLER, IGNORE, LABELS, is_filler
from ring_attention.hf.media.entries import media_in
from ring_attention.masks import Pattern
from ring_attention.ring import Ring

_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "seq_idx", "token_type_ids", *LABELS)
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_REFUSED = {
    "ring": "It is already sharded: pass the whole batch, once",
    "num_items_in_batch": "Remove it; to accumulate gradients, use shard_batches",
    **dict.fromkeys(CACHES, "A ring takes whole sequences: remove it"),
    "encoder_hidden_states": "Cross-attention does not run on a ring: remove it",
    "logits_to_keep": "It would count within each shard: remove it",
}


class Extremes(NamedTuple):
    lowest: int
    highest: int


class Sequences(NamedTuple):
    """A batch that can be sharded: each token carries its own position and its shifted label."""

    tokens: dict[str, Tensor]  # Each `(batch, length, ...)`, and but for embeddings on the CPU.
    cu_seqlens: Tensor | None
    rest: dict[str, Any]  # The entries without a value for each token, which all ranks get whole.
    device: torch.device  # Where the tokens came from, and where the shards go.
    given: frozenset[str]  # The entries that the batch had, as against those that were filled in.
    branch_span: int  # Under a mask that branches, the most tokens that descend from one root.
    is_filler: bool  # It only keeps a ring without samples in step, and has no weight in a loss.

    @property
    def shape(self) -> torch.Size:
        """`(batch, length)`."""
        return self.tokens["position_ids"].shape[:2]

    def count(self, labels: str) -> int:
        """How many tokens have a label under the name `labels`."""
        return int((self.tokens[labels] != IGNORE).sum()) if labels in self.tokens else 0

    def extremes(self) -> dict[str, Extremes]:
        """Those of the ids and of each kind of label. An ignored label counts as 0."""
        found = {}
        for name in self.tokens.keys() & {"input_ids", *LABELS}:
            x = self.tokens[name].long()
            lowest, highest = (x.masked_fill(x == IGNORE, 0) if name in LABELS else x).aminmax()
            found[name] = Extremes(int(lowest), int(highest))
        return found


def read_batch(batch: Mapping[str, Any], mask: Pattern | None = None) -> Sequences:
    """Check `batch`, find its documents, and fill in positions and labels that follow `mask`."""
    tokens, rest, device = _split(batch)
    rest.pop(FILLER, None)
    fills = is_filler(batch)
    given = frozenset([*tokens, *rest])
    shape = tokens["input_ids" if "input_ids" in tokens else "inputs_embeds"].shape[:2]
    real = tokens.pop("attention_mask", torch.ones(shape, device="cpu"))
    if ((real != 0) & (real != 1)).any():
        raise ValueError(
            "attention_mask has values other than 0 and 1. Mark documents by position_ids."
        )
    real = real.bool()
    if not real.all():
        tokens["attention_mask"] = real

    cuts = torch.zeros_like(real) if mask is None else _starts_under(mask, shape)
    # Positions that jump mark documents, unless they follow the mask's branches.
    starts = _document_starts(batch, tokens, real, by_positions=cuts is not None)
    index, span = torch.arange(real.shape[1], device="cpu"), 0
    if cuts is None:
        positions = tokens["position_ids"] = _along_branches(mask, tokens, shape)
        cuts = F.pad(positions.diff() != 1, (1, 0))
        span = int(boundaries((positions == 0) | (index == 0)).diff().max())
    tokens.setdefault("position_ids", index - (index * (starts | cuts)).cummax(1).values)
    if "labels" not in given and "input_ids" in tokens:
        predictable = real & real.roll(1, 1) & ~starts
        tokens["labels"] = tokens["input_ids"].long().masked_fill(~predictable, IGNORE)
    if "labels" in tokens and "shift_labels" not in tokens:
        shifted = tokens["labels"].long().masked_fill(cuts, IGNORE)[:, 1:]
        tokens["shift_labels"] = F.pad(shifted, (0, 1), value=IGNORE)
    if fills:
        tokens |= {name: torch.full_like(tokens[name], IGNORE) for name in LABELS if name in tokens}
    cu_seqlens = boundaries(starts) if starts[:, 1:].any() else None
    return Sequences(tokens, cu_seqlens, rest, device, given, span, fills)


def _starts_under(mask: Pattern, shape: torch.Size) -> Tensor | None:
    """Flags on the first token of each document that `mask` keeps apart. `None` if it branches."""
    batch, length = shape
    alone = Ring(length, Ring.alone(0).group, mask=mask, layout="contiguous")
    try:
        documents = torch.tensor(alone.unbranched_documents(), device="cpu")
    except ValueError:
        return None
    _check_mask_rows(len(documents), batch)
    flags = torch.zeros(len(documents), length + 1, dtype=torch.bool, device="cpu")
    return flags.scatter_(1, documents, True)[:, :-1].expand(shape)


def _along_branches(mask: Pattern | None, tokens: dict[str, Tensor], shape: torch.Size) -> Tensor:
    """The batch's positions, or else those of the mask's tree."""
    positions = tokens.get("position_ids", getattr(mask, "position_ids", None))
    if positions is None or positions.dim() > 2:
        raise ValueError(
            "The mask branches: some token continues another than the one before it. Pass "
            "position_ids of (batch, tokens) that count along each branch, or use masks.tree."
        )
    _check_mask_rows(len(torch.atleast_2d(positions)), shape[0])
    return positions.expand(shape)


def _check_mask_rows(rows: int, batch: int) -> None:
    if rows not in (1, batch):
        raise ValueError(
            f"The mask has {rows} rows, but the batch has {batch}. Pass one row for all, or one "
            "for each."
        )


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
    shape, device = _shape_and_device(given)
    rest = {name: given.pop(name) for entries in media_in(given).values() for name in entries}
    if _labels_whole_rows(given, shape):
        rest["labels"] = torch.as_tensor(given.pop("labels"), device=device)

    tokens = {}
    if torch.is_tensor(given.get("position_ids")) and given["position_ids"].dim() == 3:
        tokens["position_ids"] = _positions_on_axes(given.pop("position_ids"), shape)
    for name, value in given.items():
        if name in _PER_TOKEN:
            x = _rows(name, value)
            if x.shape != shape and (name, x.shape) != ("position_ids", (1, shape[1])):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}. Pass that of input_ids, {tuple(shape)}."
                )
            tokens[name] = x.expand(shape)
        elif (extra := _per_token(name, value, shape)) is not None:
            tokens[name] = extra
        else:
            rest[name] = value
    on_host = {name: x if name == "inputs_embeds" else x.cpu() for name, x in tokens.items()}
    return on_host, rest, device


def _shape_and_device(given: dict[str, Any]) -> tuple[torch.Size, torch.device]:
    """`(batch, length)`, and where the tokens are."""
    if "input_ids" in given:
        name, x = "input_ids", _rows("input_ids", given["input_ids"])
    elif "inputs_embeds" in given:
        name, x = "inputs_embeds", given["inputs_embeds"]
        if not torch.is_tensor(x) or x.dim() != 3:
            raise ValueError("inputs_embeds is no tensor of (batch, tokens, width). Pass one.")
    else:
        raise ValueError(f"batch has {list(given)}, but no input_ids. Pass a tokenizer's output.")
    if not x.numel():
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Pass at least one token.")
    return x.shape[:2], x.device


def _labels_whole_rows(given: dict[str, Any], shape: torch.Size) -> bool:
    """Whether `labels` has a class or some scores for each row, as a classifier's has."""
    labels = _as_tensor(given.get("labels"))
    if labels is None or labels.shape[:1] != shape[:1]:
        return False
    return labels.is_floating_point() or (labels.dim() == 1 and shape != (1, 1))


def _positions_on_axes(positions: Tensor, shape: torch.Size) -> Tensor:
    """Positions in time, height and width, and perhaps first in the text, with that axis last."""
    if len(positions) not in (3, 4) or positions.shape[1:] != shape:
        raise ValueError(
            f"position_ids has shape {tuple(positions.shape)}. Pass that of input_ids, "
            f"{tuple(shape)}, or three or four axes of that shape."
        )
    return positions.movedim(0, -1)


def _per_token(name: str, value: Any, shape: torch.Size) -> Tensor | None:
    """`value` as `(batch, length, ...)`, if it has an entry for each token."""
    x = _as_tensor(value)
    if x is None:
        return None
    rows, length = shape
    if x.shape[:2] == shape:
        return x
    if x.shape in ((length,), (1, length)) and length != rows:
        if rows == 1 and not torch.is_tensor(value):  # A tokenizer's list for a single text.
            return x.reshape(shape)
        if length > 1:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, and so seems to have a value for each token. "
                f"Expand it to {tuple(shape)} to have it sharded, or keep it out of the batch."
            )
    if x.shape[:2] == (rows, length - 1) and length > 2:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, one token fewer than input_ids, and would not "
            "line up with a shard. Pad it by one at the end, where it then lines up with "
            "shift_labels, or keep it out of the batch."
        )
    return None


def _as_tensor(value: Any) -> Tensor | None:
    if not isinstance(value, Mapping | str | None):
        with suppress(TypeError, ValueError, RuntimeError):
            return torch.as_tensor(value)
    return None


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


def _document_starts(
    batch: Mapping[str, Any], tokens: dict[str, Tensor], real: Tensor, by_positions: bool
) -> Tensor:
    """`(batch, length)`, true at the first token of each document."""
    starts = torch.zeros_like(real, memory_format=torch.contiguous_format)
    starts[:, 0] = True
    if batch.get("cu_seq_lens_q") is not None:
        marks = _flat_boundaries(batch, real.numel())
        starts.view(-1)[marks[marks < real.numel()]] = True
    elif "seq_idx" in tokens:
        starts[:, 1:] = tokens["seq_idx"].diff() != 0
    elif by_positions and "position_ids" in tokens:
        masked = batch.get("attention_mask") is not None
        starts[:, 1:] = _restarts(tokens["position_ids"], real, masked)
    return starts


def _restarts(positions: Tensor, real: Tensor, masked: bool) -> Tensor:
    """Which tokens after the first start a document, by their positions. Padding's are ignored."""
    if positions.dim() == 3:
        if positions.shape[2] == 3:  # Time, height and width stand still or fall within an image.
            return torch.zeros_like(real[:, 1:])
        positions = positions[..., 0]
    index = torch.arange(real.shape[1], device="cpu")
    last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
    step = positions[:, 1:] - positions.gather(1, last_real.clamp(min=0))
    # Without a mask, transformers starts a document at any jump. With one it starts none, so a jump
    # ahead stays within its sample, and only positions that start again are taken for packing.
    restarts = real[:, 1:] & (last_real >= 0) & (step < 1 if masked else step != 1)
    if masked and restarts.any():
        warnings.warn(
            "position_ids start again within a row, so shard_batch keeps those documents apart. "
            "Without shard_batch, the batch's attention_mask would make transformers run them as "
            "one sequence. Remove attention_mask, or mark the documents by cu_seq_lens_q.",
            stacklevel=2,
        )
    return restarts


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
