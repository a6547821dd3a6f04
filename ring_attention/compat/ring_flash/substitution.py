"""The two calls by which OpenRLHF puts transformers' flash attention on a ring.

The batch's ring travels in the mask that a model hands its layers. So a checkpointed layer finds
the ring of its own batch, even if later batches have been announced since.
"""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ring_attention.compat.ring_flash.shards import ring_for_row
from ring_attention.groups import Group
from ring_attention.patching import before_stock_masks, register_attention
from ring_attention.ring import Ring

# transformers loads a model under the first three only if that library is installed.
_NAMES = ("flash_attention_2", "flash_attention_3", "flash_attention_4", "ring")


@dataclass
class _Announced:
    """The process's next batch."""

    ring: Ring | None = None
    is_awaited: bool = False  # No model has run on it yet.


_batch = _Announced()


def substitute_hf_flash_attn(process_group: Group, heads_k_stride: int) -> None:
    """From now on, run the flash attention of every transformers model in this process on a ring.

    Each batch names its group in `update_ring_flash_attn_params`, so neither argument is needed.
    """
    for name in _NAMES:
        register_attention(name, _attend, _describe_mask)


def update_ring_flash_attn_params(cu_seqlens: Tensor, process_group: Group) -> None:
    """Announce the whole packed row of which models will now get this rank's contiguous shard."""
    if _batch.is_awaited:
        warnings.warn(
            "No model ran the last batch on the ring, so any that did run it attended within one "
            "shard. Call substitute_hf_flash_attn, and load with attn_implementation='ring'.",
            stacklevel=2,
        )
    _batch.ring, _batch.is_awaited = ring_for_row(cu_seqlens, process_group), True
    if "transformers" in sys.modules:
        before_stock_masks(_refuse_shard)


def _refuse_shard(name: str, options: dict[str, Any]) -> None:
    """A model with any other attention than ours must not get the announced shard."""
    ring = _batch.ring if _batch.is_awaited else None
    if ring is not None and ring.size > 1 and options.get("kv_length") == ring.seq_len // ring.size:
        _batch.is_awaited = False
        raise ValueError(
            f"A model with {name!r} attention got the announced batch's shard, and would take it "
            "for the sequence. Call substitute_hf_flash_attn, and load the model with "
            "attn_implementation='ring'."
        )


def _describe_mask(*, config: Any, **options: Any) -> Any:
    from ring_attention.hf.context import Setup, ShardRun, within
    from ring_attention.hf.model import attention, supported

    if _batch.ring is None:
        raise RuntimeError("No batch was announced. Call update_ring_flash_attn_params first.")
    _batch.is_awaited = False
    if not supported.mixes_only_by_attention(config):
        raise _needs_more(f"A {config.model_type} model reads or counts tokens outside attention")
    run = ShardRun(_batch.ring, setup=Setup(is_text_only=True))
    mask = within(run, attention.describe_mask, config=config, **options)
    if mask.pattern is not None:
        raise _needs_more(f"This {config.model_type} model's mask is not causal")
    return mask


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **more: Any) -> Any:
    from ring_attention.hf.model import attention

    if not isinstance(attention_mask, attention.LayerMask):
        raise _needs_more(f"{type(module).__name__} got no causal mask from transformers")
    return attention.attend(module, q, k, v, attention_mask, **more)


def _needs_more(reason: str) -> ValueError:
    return ValueError(
        f"{reason}, which substitute_hf_flash_attn cannot follow. Use ring_attention.hf.enable and "
        "shard_batch in its place."
    )
