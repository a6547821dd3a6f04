"""The parts of a transformers model: its head, its backbone, its layers, and its wrappers."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


class Head(Enum):
    """What a model makes of its last hidden states."""

    NONE = "nothing"
    CAUSAL = "the next token"
    TOKENS = "a class for each token"
    SEQUENCES = "a class or score for each sequence"


def head_of(model: PreTrainedModel) -> Head | None:
    """The model's head, or `None` for one that the adapter does not know."""
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith("ForSequenceClassification") for name in names):
        return Head.SEQUENCES
    if any(name.endswith(("ForTokenClassification", "ForMaskedLM")) for name in names):
        return Head.TOKENS
    if model.can_generate():
        return Head.CAUSAL
    return Head.NONE if model.base_model is model else None


def models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    """The transformers models in `module` that are no part of another."""
    if isinstance(module, PreTrainedModel) and not _is_container(module):
        yield module
    elif isinstance(module, nn.Module):
        for child in module.children():
            yield from models_in(child)


def _is_container(model: PreTrainedModel) -> bool:
    """Whether `model` is a class of the user's that only holds other models."""
    own = not any(k.__module__.startswith("transformers.models.") for k in type(model).__mro__)
    parts = [m for m in model.modules() if m is not model and isinstance(m, PreTrainedModel)]
    return own and head_of(model) is Head.NONE and any(part.can_generate() for part in parts)


def levels(model: PreTrainedModel) -> list[Any]:
    """`model`, and each model within it on the way to its language model, which comes last."""
    text = language_model(model)
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel)]
    return [m for m in found if any(part is text for part in m.modules()) and head_of(m)]


def language_model(model: PreTrainedModel) -> Any:
    """The backbone that turns embedded tokens into hidden states."""
    config = model.config.get_text_config()
    found = (m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config is config)
    return next(found, model).base_model


def token_modules(text: nn.Module) -> Iterator[nn.Module]:
    """The modules of a language model, less the encoders of images and sound that it may hold."""
    yield text
    for child in text.children():
        if "text" in getattr(child, "input_modalities", "text"):
            yield from token_modules(child)


def layers_of(model: PreTrainedModel) -> list[Any]:
    """The layers of its language model that transformers can checkpoint."""
    return [m for m in language_model(model).modules() if isinstance(m, GradientCheckpointingLayer)]


def tokens_in(inputs: dict[str, Any]) -> Any:
    """The ids among a model's keywords, or else the embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
