"""Rotary embeddings that scale by the sequence's length, and would take a shard's for it."""

from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.hf.context import current_run
from ring_attention.hf.features.feature import LayerFeature
from ring_attention.hf.structure import language_model
from ring_attention.patching import has_pre_hook


def scales_by_length(config: Any) -> bool:
    """Whether the rotary embeddings depend on the largest position that they are given."""
    rope = getattr(config, "rope_parameters", None) or {}
    # A configuration has one set of rotary parameters, or one set for each type of layer.
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict):
            kind = parameters.get("rope_type", "")
            if "dynamic" in kind or kind == "longrope" or "long_mscale" in parameters:
                return True
    return False


class LengthScaledRotary(LayerFeature):
    """Such rotary embeddings get one more token, at the sequence's largest position."""

    def applies(self, model: Any) -> bool:
        return scales_by_length(model.config.get_text_config())

    def unsupported(self, model: Any) -> str | None:
        if _rotary_embeddings(model):
            return None
        return (
            "it scales its rotary positions by the sequence's length, in a module that is not "
            "transformers' own. Use a fixed rope_type, such as 'yarn'"
        )

    def install(self, model: Any) -> None:
        super().install(model)
        for module in _rotary_embeddings(model):
            if not has_pre_hook(module, _add_largest):
                module.register_forward_pre_hook(_add_largest, with_kwargs=True)
                module.register_forward_hook(_drop_largest, prepend=True)


def _rotary_embeddings(model: Any) -> list[nn.Module]:
    return [m for m in language_model(model).modules() if hasattr(m, "original_max_seq_len")]


def _add_largest(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (run := current_run()) is None:
        return None
    positions = args[1] if len(args) > 1 else kwargs["position_ids"]
    largest = run.ring.unshard(positions, dim=-1).max().expand(*positions.shape[:-1], 1)
    positions = torch.cat([positions, largest], -1)
    if len(args) > 1:
        return (args[0], positions, *args[2:]), kwargs
    return args, kwargs | {"position_ids": positions}


def _drop_largest(_: nn.Module, args: tuple[Any, ...], angles: Any) -> Any:
    if current_run() is None:
        return None
    if isinstance(angles, Tensor):
        return angles[..., :-1, :]
    return tuple(part[..., :-1, :] for part in angles)
