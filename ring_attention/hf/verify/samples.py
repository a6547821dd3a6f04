"""Samples for a multimodal model: random media, and documents that hold their placeholders."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.hf.features.blocks import MARKS
from ring_attention.hf.media.delivery import features_of
from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.media.entries import KINDS, Entries
from ring_attention.hf.verify.random_media import PHI4_TOKENS, random_media
from ring_attention.hf.verify.tiny_encoders import TEXT

# Their processors put a time stamp between the frames of a video.
_STAMPED = "cohere_compass cosmos3 glm qwen3_5 qwen3_vl qwen4"

Document = dict[str, Tensor]


class Sample(NamedTuple):
    """Media, and three documents: with two items of each kind, with none, and with one."""

    media: Entries
    documents: list[Document]


def sample(model: Any, *kinds: str) -> Sample:
    """It is the same on every call."""
    media: Entries = {}
    runs = {}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for kind in kinds:
            entries = random_media(model, kind)
            runs[kind] = _runs_of_tokens(model, kind, entries)
            media |= entries
        parts = [slice(0, 2), slice(0, 0), slice(2, 3)]
        documents = [_document(model, {kind: runs[kind][part] for kind in kinds}) for part in parts]
    return Sample(media, documents)


def _runs_of_tokens(model: Any, kind: str, entries: Entries) -> list[list[int]]:
    """For each item, the lengths of its runs of placeholders."""
    counts = _COUNTS.get((model.config.model_type, kind), _count_features)(model, kind, entries)
    if kind == "video" and model.config.model_type.startswith(tuple(_STAMPED.split())):
        frames = entries["video_grid_thw"][:, 0].tolist()
        return [[count // t] * t for count, t in zip(counts, frames, strict=True)]
    return [[count] for count in counts]


def _count_features(model: Any, kind: str, entries: Entries, **options: Any) -> list[int]:
    """How many features the model's encoder gives for each item."""
    owners = [
        (x, f"get_{name}_features") for name in (kind, "image") for x in (model.base_model, model)
    ]
    getter = next(getattr(owner, name) for owner, name in owners if hasattr(owner, name))
    if "feature_attention_mask" in entries:  # The Omni models number a clip's tokens by its length.
        clips = zip(*(x.split(1) for x in entries.values()), strict=True)
        return [len(getter(*clip, return_dict=True).last_hidden_state) for clip in clips]
    names = list(inspect.signature(getter).parameters)
    first, *others = entries
    options |= {name: entries[name] for name in others if name in names}
    encoded = getter(entries[first], **options, return_dict=True)
    items = getattr(encoded, "pooler_output", None)
    if isinstance(items, tuple | list) and len(items) == 3:
        counts = [len(item.flatten(0, -2)) for item in items]
    else:
        counts = [len(part) for part in features_of(encoded)[0].tensor_split(3)]
    if "video_compression_mask" in entries:
        return [int(part.sum()) for part in entries["video_compression_mask"].split(counts)]
    return counts


def _count_with_newlines(model: Any, kind: str, entries: Entries) -> list[int]:
    """Before transformers 5.27, each video gets a newline after it is encoded, and has no cut."""
    counts = _count_features(model, kind, entries)
    if ENCODERS[model.config.model_type][kind].cut is None:
        counts[0] += len(entries["pixel_values_videos"])
    return counts


_COUNTS: dict[tuple[str, str], Callable[[Any, str, Entries], list[int]]] = {
    # It pads each clip's features.
    ("gemma3n", "audio"): lambda model, *_: [model.config.audio_soft_tokens_per_image] * 3,
    # transformers 5.17 has no default for this option.
    ("llama4", "image"): partial(_count_features, vision_feature_select_strategy="default"),
    ("llava_onevision", "video"): _count_with_newlines,
    # It has no method that only encodes.
    ("phi4_multimodal", "image"): lambda *_: PHI4_TOKENS["image"],
    ("phi4_multimodal", "audio"): lambda *_: PHI4_TOKENS["audio"],
}


def _document(model: Any, runs: dict[str, list[list[int]]]) -> Document:
    config = model.config
    ids, types = _text(3), [0] * 3
    for kind, items in runs.items():
        encoder = ENCODERS.get(config.model_type, {}).get(kind)
        name = (encoder and encoder.token) or f"{kind}_token_id"
        parts = (config, *(getattr(config, part) for part in config.sub_configs))
        token = next(getattr(part, name) for part in parts if hasattr(part, name))
        for length in (length for item in items for length in item):
            start, end = (_boundary(config, kind, side) for side in ("start", "end"))
            ids += [start, *[token] * length, end]
            types += [0, *[1 + KINDS.index(kind)] * length, 0]
    ids, marks = ids + _text(4), torch.tensor(types + [0] * 4)

    document = {"input_ids": torch.tensor(ids)}
    names = inspect.signature(type(model).forward).parameters
    for name in names.keys() & {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"}:
        document[name] = marks
    if config.model_type in MARKS:  # One block reaches from the start to the last placeholder.
        name, mark = MARKS[config.model_type]
        document[name] = torch.where(torch.arange(len(ids)) < len(ids) - 4, mark, 1 - mark)
    return document


def _text(length: int) -> list[int]:
    return torch.randint(TEXT.start, TEXT.stop, (length,)).tolist()


def _boundary(config: Any, kind: str, side: str) -> int:
    """The id before or after an item's placeholders."""
    names = [f"{kind}_{side}_token_id", f"{kind}_{side}_id"]
    names += [f"vision_{side}_token_id"] * (kind != "audio")
    return next((getattr(config, name) for name in names if hasattr(config, name)), TEXT.start)
