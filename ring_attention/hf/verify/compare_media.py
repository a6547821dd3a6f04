"""A small copy of an architecture with images, video and sound, against its unsharded run."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ring_attention.hf.batch import IGNORE
from ring_attention.hf.features.media import units_of
from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.media.entries import SIGNALS, Entries, media_in
from ring_attention.hf.structure import language_model, token_modules
from ring_attention.hf.verify.compare import (
    LEAST_EFFECT,
    Batch,
    Result,
    Verdict,
    describe,
    errors_of,
    refusal_of,
    step,
    verdict_on,
)
from ring_attention.hf.verify.samples import Document, Sample, sample
from ring_attention.hf.verify.tiny_encoders import TEXT, tiny_multimodal_model
from ring_attention.hf.verify.tiny_models import tiny_model
from ring_attention.ring import Ring

# The names under which a model's `forward` takes each kind, and the setting that it needs for it.
_TAKEN_AS = {
    "image": ("pixel_values pixel_values_images image_pixel_values image_patches", "vision_config"),
    "video": ("pixel_values_videos", "vision_config"),
    "audio": ("input_features input_values audio_input_features", "audio_config"),
}


def compare_media(config: PreTrainedConfig) -> dict[str, Verdict]:
    """A verdict for each kind of media that the model takes, on a padded and a packed batch.

    All ranks of the world call it together. A model whose text is refused gets none.
    """
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING or refusal_of(config):
        return {}
    model_class: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    parameters = inspect.signature(model_class.forward).parameters
    verdicts = {}
    for kind, (names, setting) in _TAKEN_AS.items():
        name = next((name for name in names.split() if name in parameters), None)
        if name is None or getattr(config, setting, True) is None:
            continue
        if kind in ENCODERS.get(config.model_type, {}):
            verdicts[kind] = compare_kinds(config, kind)
        else:
            verdicts[kind] = _refusal(config, name)
    return verdicts


def compare_kinds(config: PreTrainedConfig, *kinds: str, device: str = "cpu") -> Verdict:
    """The verdict on batches that have all these kinds of media at once."""
    try:
        model = tiny_multimodal_model(config).train()
        drawn = sample(model, *kinds)
        model.to(device)
        batches = {"padded": padded(drawn, left=True), "packed": packed(drawn)}
        # Only the tokens go to the device, as a user's would. The stock model needs all there.
        batches = {name: _to(x, device) | drawn.media for name, x in batches.items()}
        unpacked = _to(padded(drawn), device)
        expected = {"padded": step(model, _to(batches["padded"], device))}
        expected["packed"] = step(model, unpacked)
        control = step(model, unpacked | _to(_other(drawn.media), device))
    except Exception as error:
        return Verdict("unbuilt", describe(error))
    if (effect := errors_of(control, expected["packed"])["the logits"]) < LEAST_EFFECT:
        return Verdict("unbuilt", f"Other media move its logits by only {effect:.1e}.")

    with _calls_of_encoders(model) as calls:
        verdict = verdict_on(model, batches, expected)
    if any(theirs != calls for theirs in Ring(0).gather(calls)):
        return Verdict("wrong", "the ranks' calls of its encoder, which FSDP2 needs alike", 1.0)
    return verdict._replace(encodes_once=all(_is_cut(model, kind, drawn) for kind in kinds))


def padded(drawn: Sample, left: bool = False) -> Batch:
    """A row for each document. With `left`, the last one is padded on that side."""
    length = max(len(x["input_ids"]) for x in drawn.documents) + 1
    rows = []
    for index, document in enumerate(drawn.documents):
        missing = length - len(document["input_ids"])
        sides = (missing, 0) if left and index == len(drawn.documents) - 1 else (0, missing)
        row = _labelled(document) | {"attention_mask": torch.ones_like(document["input_ids"])}
        rows.append({n: F.pad(x, sides, value=IGNORE * (n == "labels")) for n, x in row.items()})
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]} | drawn.media


def packed(drawn: Sample) -> Batch:
    """The documents in one row."""
    parts = [_labelled(document) for document in drawn.documents]
    ends = torch.tensor([0, *(len(part["labels"]) for part in parts)]).cumsum(0)
    row = {name: torch.cat([part[name] for part in parts])[None] for name in parts[0]}
    return row | {"cu_seq_lens_q": ends} | drawn.media


def _labelled(document: Document) -> Document:
    ids = document["input_ids"]
    labels = ids.masked_fill((ids < TEXT.start) | (torch.arange(len(ids)) == 0), IGNORE)
    return document | {"labels": labels}


def _to(batch: Batch, device: str) -> Batch:
    return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}


def _other(media: Entries) -> Entries:
    """Other pixels and sounds, with zeros where those had them for padding."""
    return {name: -x for name, x in media.items() if name in SIGNALS}


def _is_cut(model: PreTrainedModel, kind: str, drawn: Sample) -> bool:
    entries = media_in(drawn.media)[kind]
    return units_of(model, kind, entries) is not None


@contextmanager
def _calls_of_encoders(model: PreTrainedModel) -> Iterator[list[str]]:
    """The names of the encoders, their layers and projectors that run: what FSDP2 may wrap."""
    calls: list[str] = []
    of_text, outer = set(token_modules(language_model(model))), set(model.base_model.children())
    with ExitStack() as stack:
        for name, part in model.named_modules():
            is_unit = isinstance(part, PreTrainedModel | GradientCheckpointingLayer)
            if (is_unit or part in outer) and part not in of_text:
                stack.enter_context(part.register_forward_pre_hook(_noting(name, calls)))
        yield calls


def _noting(name: str, calls: list[str]) -> Any:
    return lambda *_: calls.append(name)


def _refusal(config: PreTrainedConfig, name: str) -> Verdict:
    """What a ring says to media that no comparison vouches for."""
    ids = torch.full((1, 16), TEXT.start)
    batch = {"input_ids": ids, "labels": ids, name: torch.ones(1, 1)}
    try:
        model = tiny_model(config)
    except Exception as error:
        return Verdict("unbuilt", describe(error))
    nothing = Result(torch.zeros(1), torch.zeros(1), {"": torch.ones(1)})
    return verdict_on(model, {"plain": batch}, {"plain": nothing})
