"""Encoders that call some of their modules once for each item, or for each piece of a long one.

ZeRO-3 gathers weights for every call of a module, and FSDP2 for every call of a unit, so they need
the same calls on all ranks. But ranks encode different numbers of items. So those weights are
gathered once, around the loop.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import Stock
from ring_attention.hf.features.feature import Feature
from ring_attention.hf.media.entries import media_in
from ring_attention.patching import gathered_with, has_zero_hooks, units_gathered_with, wrap_call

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
    kinds = (kind.__name__ for kind in type(owner).__mro__)  # FSDP2 gives a unit a subclass.
    names = next(filter(None, map(LOOPS.get, kinds)), "").split()
    return [part for name, part in owner.named_modules() if name in names] if names else []


def _call(owner: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    if has_zero_hooks(owner):
        return _call_under_zero(owner, stock, *args, **kwargs)
    inner = (x for part in _called_in_a_loop(owner) for x in part.modules())
    units = [x for x in inner if isinstance(x, FSDPModule)]
    # An owner that holds the language model runs for text too, and then has no loop.
    if not units or (hasattr(owner, "language_model") and not _has_media(kwargs)):
        return stock(*args, **kwargs)
    with units_gathered_with(owner, units):
        return stock(*args, **kwargs)


def _has_media(inputs: dict[str, Any]) -> bool:
    """A backbone that is given the shard itself has yet to add its blanks."""
    ring = inputs.get("ring")
    return bool(media_in(inputs) or (ring is not None and notes_of(ring).absent_media))


def _call_under_zero(owner: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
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
