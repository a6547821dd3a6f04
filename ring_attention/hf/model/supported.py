"""Which models run on a ring, and why the others do not. `scripts/sweep_models.py` tests this."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ring_attention.hf.features import FEATURES
from ring_attention.hf.features.classifiers import OTHER_HEAD
from ring_attention.hf.features.feature import ELSEWHERE
from ring_attention.hf.features.rotary import scales_by_length
from ring_attention.hf.structure import head_of, language_model

# A model with rotary positions and only these layers has been compared, or stands a trial. Any
# other may count or mix tokens in ways that no trial shows, so a feature must list its type.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

# What follows cannot be read from a model's configuration either.
_OWN_MASKS = (
    "diffusion_gemma",
    "doge",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "hrm_text",
    "moshi",
)
# These make sound or images, with heads and inputs of their own kinds. They run without a ring.
_NOT_TEXT = """
    csm csm_depth_decoder_model glm_image gradium_phonon_tts higgs_audio_v2 kyutai_speech_to_text
    pocket_tts qwen2_5_omni_talker qwen3_omni_moe_talker_code_predictor vibevoice
"""
_DROPS_KEYWORDS = ("nemotron",)
_PLAIN_LEARNED_POSITIONS = ("gpt2", "gpt_bigcode")


def unsupported_reason(model: PreTrainedModel) -> str | None:
    """Why a ring would change what `model` computes, and what to do about it, or else `None`."""
    config, text = model.config.get_text_config(), language_model(model)
    if reason := unsupported_config(model.config):
        return reason
    if head_of(model) is None:
        return OTHER_HEAD
    for feature in (kind() for kind in FEATURES):
        if feature.applies(model) and (reason := feature.unsupported(model)):
            return reason
    if _is_listed(config):
        return None
    if not text.is_backend_compatible():
        return f"it does not declare that it works with any AttentionInterface. {ELSEWHERE}"
    if not getattr(config, "rope_parameters", None):
        return f"it has no rope_parameters, and may count a shard's tokens itself. {ELSEWHERE}"
    if isinstance(getattr(text, "pooler", None), nn.Linear):
        return f"its pooler would read each shard's first token. {ELSEWHERE}"
    return None


def _is_listed(config: Any) -> bool:
    return any(config.model_type in feature.model_types for feature in FEATURES)


def unsupported_config(whole: Any) -> str | None:
    """The reasons that a model's configuration alone tells."""
    if whole.is_encoder_decoder:
        return "it has an encoder and a decoder, and so two sequences. Use a model with one"
    config = whole.get_text_config()
    if config.model_type in _OWN_MASKS or whole.model_type in _OWN_MASKS:
        return f"it makes masks of its own. {ELSEWHERE}"
    if getattr(config, "alibi", False):
        return f"it adds its alibi to a dense mask. {ELSEWHERE}"
    claimed = {name for feature in FEATURES for name in feature.layer_types}
    known = _ATTENTION_LAYERS | (claimed if _is_listed(config) else set())
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        cause = min(others - claimed or others)  # A type that no model may have comes first.
        return f"its layers of type {cause!r} would see one shard alone. {ELSEWHERE}"
    return None


def check_takes_shards(model: PreTrainedModel) -> None:
    """Refuse the models that `enable` takes for one device, but that a ring would get wrong."""
    if reason := _unsupported_on_shards(model):
        raise ValueError(f"{type(model).__name__} cannot run on a ring: {reason}.")


def _unsupported_on_shards(model: PreTrainedModel) -> str | None:
    if hasattr(model, "multiple_choice_head"):  # GPT-2's double heads.
        return OTHER_HEAD
    if model.config.model_type in _NOT_TEXT.split():
        return f"its tokens are not text, and its heads may read across them. {ELSEWHERE}"
    return None


def needs_only_attention(model: PreTrainedModel) -> bool:
    """Whether `model` takes shards with our attention alone, and none of `enable`'s wrappers."""
    config = model.config
    return (
        mixes_only_by_attention(config)
        and config.model_type not in _DROPS_KEYWORDS
        and config.get_text_config() is config
        and not (unsupported_reason(model) or _unsupported_on_shards(model))
    )


def follows_branches(model: PreTrainedModel, span: int) -> bool:
    """Whether the model's tokens meet only in causal attention, and go by `position_ids` alone.

    A window counts along the row and not along a branch, so it must cover all `span` tokens that
    descend from one root.
    """
    config = model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return (
        needs_only_attention(language_model(model))
        and span <= (window or span)
        and getattr(config, "is_causal", True)
        and getattr(config, "use_bidirectional_attention", None) not in (True, "all")
    )


def mixes_only_by_attention(config: Any) -> bool:
    """Whether `config` shows nothing but attention that reads other tokens, or counts them."""
    return (
        (not _is_listed(config) or config.model_type in _PLAIN_LEARNED_POSITIONS)
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not scales_by_length(config)
    )


def check_adapters(model: nn.Module) -> None:
    """Refuse those of peft's methods that read or add tokens."""
    for config in (getattr(model, "peft_config", None) or {}).values():
        if getattr(config, "is_prompt_learning", False):
            raise ValueError(
                f"peft's {type(config).__name__} would put its virtual tokens before every shard. "
                "Use LoraConfig."
            )
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                "peft would look for alora_invocation_tokens in each shard alone. Use a LoraConfig "
                "without them."
            )
