"""A sparse layer in a pass without a ring: it runs as in transformers, with dense masks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, finfo, nn
from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function

from ring_attention.hf.context import OUR_ATTENTIONS, Stock, current_run
from ring_attention.patching import attention_name, with_attention


def without_a_ring(
    module: Any, indexer: nn.Module | None, stock: Stock, /, *args: Any, **kwargs: Any
) -> Any:
    """The `forward` of an attention module. Only eager attention has sinks."""
    if isinstance(masks := kwargs.get("attention_mask"), dict):
        window = _window(module, masks["sliding_attention"], kwargs)
        kwargs["attention_mask"] = masks | {"sliding_attention": window}
    readers = [part for part in (module, indexer) if hasattr(part, "config")]
    with with_attention(readers, "eager" if hasattr(module, "sinks") else "sdpa"):
        return stock(*args, **kwargs)


def refuse_packing(model: Any, _: tuple[Any, ...], inputs: dict[str, Any]) -> None:
    """A hook before the language model, since not all types pass positions on to their layers."""
    on_ring = current_run() is not None or inputs.get("ring") is not None
    if not on_ring and attention_name(model.config) in OUR_ATTENTIONS and _is_packed(inputs):
        raise ValueError(
            f"{type(model).__name__} would attend across packed documents. Call "
            "model(**hf.shard_batch(batch)), even on one device."
        )


def _is_packed(inputs: dict[str, Any]) -> bool:
    """Whether a real token that follows another has position 0, on every axis."""
    if (bounds := inputs.get("cu_seq_lens_q")) is not None and len(bounds) > 2:
        return True
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if positions is None or positions.shape[-1] < 2:
        return False
    starts = (positions == 0).all(0) if positions.dim() == 3 else positions == 0
    if mask is None:
        return bool(starts[..., 1:].any())
    if not isinstance(mask, Tensor) or mask.dim() != 2:  # `generate` has made the masks.
        return False
    real = mask[:, -starts.shape[-1] :].to(starts.device, dtype=starts.dtype)
    return bool((starts[..., 1:] & real[:, 1:] & real[:, :-1]).any())


def _window(module: Any, mask: Any, inputs: dict[str, Any]) -> Tensor:
    """A `LayerMask` as the tensor to which DeepSeek V4 appends the mask of its entries."""
    hidden, cache = inputs["hidden_states"], inputs.get("cache")
    batch, length = hidden.shape[:2]
    dense = eager_mask(
        batch_size=batch,
        q_length=length,
        kv_length=mask.keys,
        q_offset=mask.keys - length,
        mask_function=sliding_window_causal_mask_function(mask.window),
        attention_mask=None if mask.key_mask is None else mask.key_mask.to(hidden.device),
        dtype=hidden.dtype,
        device=hidden.device,
    )
    slots = length if cache is None else cache.get_mask_sizes(length, module.layer_idx)[0]
    return F.pad(dense, (0, slots - mask.keys), value=finfo(hidden.dtype).min)
