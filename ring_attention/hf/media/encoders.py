"""The types whose media `scripts/sweep_models.py --kind media` has compared, and their cuts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from packaging.version import Version

from ring_attention.hf.media import cuts


class Encoder(NamedTuple):
    """How one type of model takes one kind of media."""

    cut: cuts.Cut | None  # Without one, every rank embeds the whole sequence.
    token: str | None = None  # The setting with its placeholder's id, if not `<kind>_token_id`.
    # From the configuration and the model's keywords: why a ring would get these wrong, if so.
    refusal: Callable[[Any, dict[str, Any]], str | None] = lambda config, inputs: None
    # Whether it passes other weights than the kind whose placeholder it shares.
    has_own_weights: bool = False
    # The model's keyword that chooses between modules, and how their names end.
    route: tuple[str, tuple[str, ...]] | None = None


def _pruning(config: Any, inputs: dict[str, Any]) -> str | None:
    if not config.video_pruning_rate:
        return None
    return "it would drop tokens from a shard. Load it with video_pruning_rate=0.0"


def _routing(config: Any, inputs: dict[str, Any]) -> str | None:
    if inputs.get("fine_route") != "auto":
        return None
    return "fine_route='auto' would add tokens to a shard. Pass True or False"


_ITEMS, _GRIDS, _WHOLE = Encoder(cuts.items), Encoder(cuts.grids), Encoder(cuts.whole)
_FRAMES, _GRID_FRAMES = Encoder(cuts.frames), Encoder(cuts.grid_frames)
_EMBEDS = Encoder(None)
_CONNECTORS = "fine_route", ("connector.coarse", "connector.fine")

_ROWS: dict[str, dict[str, Encoder]] = {
    """aria aya_vision chameleon cohere2_vision deepseek_vl deepseek_vl_hybrid fast_vlm fuyu gemma3
    got_ocr2 granite4_vision internvl janus lfm2_vl llama4 llava_next ovis2 paligemma
    pp_chart2table qianfan_ocr shieldgemma2 vipllava""": {"image": _ITEMS},
    "lighton_ocr llava mistral3 mistral_large4": {"image": Encoder(cuts.sized_images)},
    "idefics2 idefics3 smolvlm": {"image": Encoder(cuts.padded_tiles)},
    "molmo2 molmo3": {"image": Encoder(cuts.images_with_crops)},
    "hunyuan_vl paddleocr_vl": {"image": _GRIDS},
    "deepseek_ocr2 emu3 step3p7": {"image": _WHOLE},
    "granite_docling": {"image": Encoder(cuts.whole, refusal=_routing, route=_CONNECTORS)},
    """cohere_compass cosmos3_edge cosmos3_omni ernie4_5_vl_moe exaone4_5 hy_v4_vl
    hyperclovax_vision_v2 lfm3_vl llava_onevision1_5 muse_glimmer qwen2_5_vl qwen2_vl qwen3_5
    qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe video_llama_3""": {
        "image": _GRIDS,
        "video": _GRID_FRAMES,
    },
    "glm46v glm4v glm4v_moe glm_ocr glmga": {
        "image": _GRIDS,
        "video": Encoder(cuts.grid_frames, "image_token_id"),
    },
    "kimi_k25 minimax_m3_vl": {"image": _GRIDS, "video": _GRIDS},  # They attend across frames.
    "llava_next_video video_llava": {"image": _ITEMS, "video": _FRAMES},
    "perception_lm": {"image": _FRAMES, "video": _FRAMES},
    "llava_onevision": {
        "image": Encoder(cuts.images_of_samples),
        "video": Encoder(cuts.frames_before_a_newline),
    },
    "minicpm_ocr minicpmv4_6 minicpmv4_7": {
        "image": Encoder(cuts.strips),
        "video": Encoder(cuts.strips),
    },
    "moss_transcribe_diarize": {"audio": Encoder(cuts.chunks)},
    "glmasr omniasr qwen3_asr vibevoice_asr voxtral": {"audio": _ITEMS},
    # It tells a video's placeholders from an image's by the marks around them, in other shards.
    "glm5_next": {"image": _GRIDS, "video": Encoder(None, "image_token_id")},
    "gemma3n": {"image": _ITEMS, "audio": _EMBEDS},
    "ovis2_5": {"image": _EMBEDS, "video": _EMBEDS},
    "phi4_multimodal": {"image": _EMBEDS, "audio": _EMBEDS},
    "apertus1p5": {"image": _WHOLE, "audio": _WHOLE},
    "gemma4 gemma4_unified": {
        "image": _ITEMS,
        "video": Encoder(cuts.positioned_frames),
        "audio": _ITEMS,
    },
    "dots3_note muse_spark": {"image": _GRIDS, "video": _GRID_FRAMES, "audio": _ITEMS},
    "nemotron_h_omni": {
        "image": _GRIDS,
        "video": Encoder(cuts.frames, "image_token_id", _pruning, has_own_weights=True),
        "audio": _ITEMS,
    },
    "qwen2_5_omni_thinker": {"image": _GRIDS, "video": _GRID_FRAMES, "audio": Encoder(cuts.clips)},
    "qwen3_omni_moe_thinker": {
        "image": _GRIDS,
        "video": _GRID_FRAMES,
        "audio": Encoder(cuts.clips_of_full_chunks),
    },
}
ENCODERS = {name: encoders for types, encoders in _ROWS.items() for name in types.split()}
if Version(transformers.__version__) < Version("5.27"):
    # After encoding, these still end each video, or place their features tile by tile.
    ENCODERS["llava_onevision"] = ENCODERS["llava_onevision"] | {"video": _EMBEDS}
    ENCODERS["smolvlm"] = {"image": _EMBEDS}
    # It calls its projector for each image, and FSDP2 needs as many calls on every rank.
    ENCODERS["lfm2_vl"] = {"image": _WHOLE}
    # It needs the longest clip in every call.
    ENCODERS["vibevoice_asr"] = {"audio": _WHOLE}
    # It merges the patches of all slices in a call by the shape of the first.
    ENCODERS["minicpmv4_6"] = {"image": _WHOLE, "video": _WHOLE}
