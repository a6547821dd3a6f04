"""ERNIE 4.5 VL's experts for text and for images, of which a shard may have tokens for one only.

DDP and FSDP2 need all ranks to use the same weights. So each layer's experts get one more token of
each kind, whose outputs are dropped.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, Stock, current_run
from ring_attention.hf.features.feature import Forward, LayerFeature
from ring_attention.patching import wrap_method

_TYPES = "moe_mm_token_type_ids"


class ModalityExperts(LayerFeature):
    def applies(self, model: Any) -> bool:
        return model.config.model_type == "ernie4_5_vl_moe"

    def install(self, model: Any) -> None:
        super().install(model)
        for part in model.modules():
            if hasattr(part, "vision_moe"):
                wrap_method(part, "forward", _with_both_kinds)

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        ids = run.inputs.get("input_ids")
        if notes_of(run.ring).absent_media and ids is not None and run.inputs.get(_TYPES) is None:
            run.inputs[_TYPES] = torch.zeros_like(ids)
        return super().around_forward(model, run, forward)


def _with_both_kinds(
    _: nn.Module, stock: Stock, /, hidden_states: Tensor, types: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if types is None or current_run() is None:
        return stock(hidden_states, types)
    types = F.pad(F.pad(types, (0, 1), value=0), (0, 1), value=1)
    outputs, router_logits = stock(F.pad(hidden_states, (0, 0, 0, 2)), types)
    return outputs[:, :-2], router_logits.unflatten(0, types.shape)[:, :-2].flatten(0, 1)
