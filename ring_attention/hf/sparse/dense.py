"""A sparse layer in a pass without a ring: it runs as in transformers, with dense masks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, finfo, nn
from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function

from ring_attention.hf.context import Stock
from ring_attention.patching import with_attention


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


def _window(module: Any, mask: Any, inputs: dict[str, Any]) -> Tensor:
    """A `LayerMask` as the tensor to which DeepSeek V4 appends the mask of its entries."""
    if mask.cu_seqlens is not None and mask.cu_seqlens.shape[-1] > 2:
        raise ValueError(
            f"{type(module).__name__} would pool tokens across packed documents. Call "
            "model(**hf.shard_batch(batch)), even on one device."
        )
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
