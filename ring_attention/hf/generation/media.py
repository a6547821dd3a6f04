"""The images, video and sound of a prompt, among the options of `generate()`."""

from typing import Any

from torch import Tensor

from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.media.entries import KIND_OF

# What else a processor gives: marks on the tokens of media, and settings for their encoders.
_MARKS = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")
_SETTINGS = ("downsample_mode", "use_audio_in_video")


def media_among(model: Any, options: dict[str, Any], input_ids: Tensor) -> dict[str, Any]:
    """The options that go to the model with its prompt."""
    if model.config.model_type not in ENCODERS:
        return {}
    names = (*KIND_OF, *_MARKS, *_SETTINGS)
    found = {name: x for name, x in options.items() if name in names and x is not None}
    for name in found.keys() & _MARKS:
        if getattr(found[name], "shape", None) != input_ids.shape:
            raise ValueError(
                f"{name} is no tensor of shape {tuple(input_ids.shape)}, as input_ids is. Pass the "
                "processor's."
            )
    return found
