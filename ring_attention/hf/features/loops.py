"""Encoders that call some of their modules once for each item, or for each piece of a long one.

ZeRO-3 gathers weights for every call of a module, and so needs the same calls on all ranks. But
ranks encode different numbers of items. So those weights are gathered once, around the loop.
"""

from typing import Any

import torch
from torch import nn

from ring_attention.hf.context import Stock
from ring_attention.hf.features.feature import Feature
from ring_attention.patching import gathered_with, has_zero_hooks, wrap_call

# For each class whose `forward` holds such a loop, the modules that the loop calls.
LOOPS = {
    "Apertus1p5Model": "audio_tokenizer language_model.embed_tokens vision_tokenizer",
    "HunYuanVLVisionTransformer": "patch_merger",
    "HYV4VLVisionModel": "patch_merger",
    "Lfm3VlVisionShortConv": "spatial_conv",
    "MiniCPMOcrMerger": "mlp",
    "MiniCPMV4_6Merger": "mlp",
    "MiniCPMV4_7Merger": "mlp",
    "PaddleOCRProjector": "act linear_1 linear_2 pre_norm",
    "Phi4MultimodalImageEmbedding": "img_projection_down img_projection_up",
    "Qwen3OmniMoeAudioEncoder": "conv2d1 conv2d2 conv2d3",
    "VibeVoiceAsrModel": "acoustic_tokenizer_encoder semantic_tokenizer_encoder",
}


class Loops(Feature):
    def applies(self, model: Any) -> bool:
        return any(map(_called_in_a_loop, model.modules()))

    def install(self, model: Any) -> None:
        for part in filter(_called_in_a_loop, model.modules()):
            wrap_call(part, _call)


def _called_in_a_loop(owner: nn.Module) -> list[nn.Module]:
    names = LOOPS.get(type(owner).__name__, "").split()
    return [part for name, part in owner.named_modules() if name in names] if names else []


def _call(owner: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    if not has_zero_hooks(owner):
        return stock(*args, **kwargs)
    lengths: list[int] = []

    def join(_: nn.Module, __: Any, output: Any) -> Any:
        """In the backward pass, ZeRO-3 counts each tensor of a list as a call."""
        if not isinstance(output, list):
            return output
        lengths.extend(map(len, output))
        return torch.cat(output)

    joining = owner.register_forward_hook(join, prepend=True)
    with joining, gathered_with(owner, _called_in_a_loop(owner)):
        output = stock(*args, **kwargs)
    return list(output.split(lengths)) if lengths else output
