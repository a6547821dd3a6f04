"""The parts of models that take a shard's positions or length for the sequence's, set right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ring_attention.hf.private_hooks import wrap_method
from ring_attention.hf.running import current_run
from ring_attention.hf.shard_notes import notes_of
from ring_attention.ring import Ring


def numbers_in_its_own_way(model: PreTrainedModel) -> bool:
    """Whether `own_positions` may have something to say."""
    backbone = model.base_model
    return (
        model.config.model_type == "opt"
        or hasattr(backbone, "get_rope_index")
        or hasattr(getattr(backbone, "embeddings", None), "create_position_ids_from_input_ids")
    )


def own_positions(model: PreTrainedModel, inputs: dict[str, Any], ring: Ring) -> Tensor | None:
    """This rank's positions as `model` would number the whole batch, if not by counting slots."""
    if "position_ids" in notes_of(ring).given:
        return None
    positions, mask = inputs["position_ids"], inputs.get("attention_mask")
    if inputs.get("image_grid_thw") is not None:
        return _on_three_axes(model, inputs, ring)
    embeddings = getattr(model.base_model, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_input_ids"):
        # RoBERTa's family counts from past the padding token's id, and gives padding that id.
        if inputs.get("input_ids") is None:
            return positions + embeddings.padding_idx + 1
        real = inputs["input_ids"] != embeddings.padding_idx
        return _count(real, positions, ring) * real + embeddings.padding_idx
    if model.config.model_type == "opt" and mask is not None:
        return _count(mask, positions, ring) * mask - 1
    return None


def _count(real: Tensor, positions: Tensor, ring: Ring) -> Tensor:
    """How many `real` tokens each token's document has up to it. `positions` count all of them."""
    before = nn.functional.pad(ring.unshard(real.long()).cumsum(1), (1, 0))
    index = ring.positions.to(real.device)
    return before[:, index + 1] - before.gather(1, index - positions)


def _on_three_axes(model: Any, inputs: dict[str, Any], ring: Ring) -> Tensor:
    """Qwen's positions in time, height and width. Later documents are only shifted by earlier ones,
    which rotary embeddings do not notice."""
    if inputs.get("mm_token_type_ids") is None:
        raise ValueError("The batch has images, but no mm_token_type_ids. Pass the processor's.")
    names = ("input_ids", "mm_token_type_ids", "attention_mask")
    whole = {
        name: ring.unshard(inputs[name].long()) for name in names if inputs.get(name) is not None
    }
    positions, _ = model.base_model.get_rope_index(**whole, image_grid_thw=inputs["image_grid_thw"])
    return ring.shard(positions, dim=2)


def show_the_largest_position(model: nn.Module) -> None:
    """Give the rotary embeddings in `model` one more token, at the sequence's largest position."""
    found = [module for module in model.modules() if hasattr(module, "original_max_seq_len")]
    if not found:
        raise ValueError(
            f"{type(model).__name__} scales its rotary positions by the sequence's length, in a "
            "module that is not transformers' own. Use a fixed rope_type, such as 'yarn'."
        )
    for module in found:
        wrap_method(module, "forward", _with_largest_position)


def _with_largest_position(
    _: nn.Module, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kw: Any
) -> Any:
    run = current_run()
    if run is None:
        return stock(x, position_ids, *args, **kw)
    largest = run.ring.unshard(position_ids, dim=-1).max().expand(*position_ids.shape[:-1], 1)
    angles = stock(x, torch.cat([position_ids, largest], -1), *args, **kw)
    if isinstance(angles, Tensor):
        return angles[..., :-1, :]
    return tuple(part[..., :-1, :] for part in angles)


def tune_temperature(module: Any, query: Tensor, ring: Ring) -> Tensor:
    """Llama 4 has scaled each query by its place in the shard. Scale by that in the sequence."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query

    def scale(places: Tensor) -> Tensor:
        return ((places + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1

    places = ring.positions.to(query.device, non_blocking=True)
    ratio = scale(places) / scale(torch.arange(len(places), device=query.device))
    return (query * ratio[:, None]).to(query.dtype)
