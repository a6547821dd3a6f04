"""Llama 4's attention temperature, which grows with a query's place in the sequence."""

from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.features.feature import Feature


class Temperature(Feature):
    """Llama 4 has scaled each query by its place in the shard. Scale by that in the sequence."""

    model_types = ("llama4_text",)
    layer_types = ("chunked_attention",)

    def applies(self, model: Any) -> bool:
        return hasattr(model.config.get_text_config(), "attn_temperature_tuning")

    def before_attention(
        self, module: Any, arguments: dict[str, Any], options: dict[str, Any]
    ) -> None:
        if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
            return

        def scale(places: Tensor) -> Tensor:
            return ((places + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1

        q = arguments["q"]
        places = arguments["ring"].positions.to(q.device, non_blocking=True)
        ratio = scale(places) / scale(torch.arange(len(places), device=q.device))
        arguments["q"] = (q * ratio[:, None, None]).to(q.dtype)
