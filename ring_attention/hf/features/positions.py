"""Positions: the parts of models that would count a shard's tokens in place of the sequence's."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.media.entries import media_in
from ring_attention.nn.shards import document_starts
from ring_attention.ring import Ring

_ENCODERS = """
    bert bert-generation camembert data2vec-text distilbert electra ernie roberta
    roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl
"""
_DECODERS = "biogpt codegen ctrl falcon gpt2 gpt_bigcode gptj opt stablelm"
_NUMBERED_BY = ("input_ids", "mm_token_type_ids", "attention_mask")


class OwnPositions(Feature):
    """Models that number tokens in a way of their own. Most listed types just take ours."""

    model_types = frozenset(f"{_ENCODERS} {_DECODERS}".split())

    def applies(self, model: Any) -> bool:
        backbone = model.base_model
        return (
            model.config.model_type == "opt"
            or _numbering(model) is not None
            or hasattr(getattr(backbone, "embeddings", None), "create_position_ids_from_input_ids")
        )

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        if (positions := _own_positions(model, run.inputs, run.ring)) is not None:
            run.inputs["position_ids"] = positions
        return forward()


@torch.compiler.disable
def _own_positions(model: PreTrainedModel, inputs: dict[str, Any], ring: Ring) -> Tensor | None:
    """This rank's positions as `model` would number the whole batch, if not by counting slots."""
    if "position_ids" in notes_of(ring).given:
        return None
    positions, mask = inputs["position_ids"], inputs.get("attention_mask")
    if numbers_by_media(model, inputs):
        return _on_several_axes(model, inputs, ring)
    embeddings = getattr(model.base_model, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_input_ids"):
        # RoBERTa's family counts from past the padding token's id, and gives padding that id.
        if inputs.get("input_ids") is None:
            return positions + embeddings.padding_idx + 1
        real = inputs["input_ids"] != embeddings.padding_idx
        return count_real(real, positions, ring) * real + embeddings.padding_idx
    if model.config.model_type == "opt" and mask is not None:
        return count_real(mask, positions, ring) * mask - 1
    return None


def count_real(real: Tensor, positions: Tensor, ring: Ring) -> Tensor:
    """How many `real` tokens each token's document has up to it. `positions` count all of them."""
    before = nn.functional.pad(ring.unshard(real.long()).cumsum(1), (1, 0))
    index = ring.positions.to(real.device)
    return before[:, index + 1] - before.gather(1, index - positions)


def _numbering(model: Any) -> Any:
    """The method with which `model` numbers tokens in time, height and width, if it does."""
    return getattr(model.base_model, "get_rope_index", getattr(model, "get_rope_index", None))


def numbers_by_media(model: Any, batch: dict[str, Any]) -> bool:
    """Whether the images or video of `batch` give its tokens positions on several axes."""
    return _numbering(model) is not None and bool(media_in(batch).keys() - {"audio"})


def _on_several_axes(model: Any, inputs: dict[str, Any], ring: Ring) -> Tensor:
    """Those positions for this rank's tokens. The method loops over items, on the host."""
    rows = {"attention_mask": torch.ones_like(inputs["input_ids"])}
    rows |= {name: inputs[name] for name in _NUMBERED_BY if inputs.get(name) is not None}
    rows = {name: ring.unshard(x.long()).cpu() for name, x in rows.items()}
    positions = whole_positions(model, inputs | rows)
    starts = document_starts(ring.unbranched_documents(), torch.arange(ring.seq_len, device="cpu"))
    if starts.any():
        # Each document starts at 0. Some axes count within an image, wherever that lies: they are
        # those that one more token of text before the row does not move.
        longer = {x: nn.functional.pad(rows[x], (1, 0), value=x == "attention_mask") for x in rows}
        moves = whole_positions(model, inputs | longer)[..., 1:] - positions > 0.5
        firsts = positions.gather(2, starts.expand_as(positions))
        positions = positions - firsts * (moves & (starts > 0))
    return positions[..., ring.positions].to(inputs["input_ids"].device)


def whole_positions(model: Any, batch: dict[str, Any]) -> Tensor:
    """`(axes, batch, tokens)`, for whole rows with images or video."""
    number = _numbering(model)
    names = inspect.signature(number).parameters
    if "mm_token_type_ids" in names and batch.get("mm_token_type_ids") is None:
        raise ValueError(
            "The batch has images or video, but no mm_token_type_ids. Pass the processor's."
        )
    given = batch | {"second_per_grids": batch.get("video_second_per_grid")}
    if batch.get("feature_attention_mask") is not None:
        given["audio_seqlens"] = batch["feature_attention_mask"].sum(1)
    given = {name: given[name] for name in names if given.get(name) is not None}
    return number(**{name: x.cpu() if isinstance(x, Tensor) else x for name, x in given.items()})[0]
