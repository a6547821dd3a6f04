"""Which models run on a ring, and why the others do not. `scripts/sweep_models.py` tests this."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from torch import nn
from transformers import PreTrainedModel

# The name avoids the word "flash", which transformers reserves for its own implementations.
IMPLEMENTATION = "ring_attention"

WITH_IMAGES = ("gemma3", "gemma4", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
WITHOUT_ATTENTION = ("mamba", "mamba2", "falcon_mamba")

# A model with rotary positions and only full or sliding attention is taken at its word. Any other
# may count or mix tokens in ways that its configuration does not tell, so it must be listed here.
_HYBRIDS = """
    bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lara_mini lfm2
    lfm2_moe lfm3 mamba mamba2 nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next zamba
    zamba2
"""
_ENCODERS = """
    bert bert-generation camembert data2vec-text distilbert electra ernie roberta
    roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl
"""
_DECODERS = "biogpt codegen ctrl falcon gpt2 gpt_bigcode gptj llama4_text opt stablelm"
_COMPARED = frozenset(f"{_HYBRIDS} {_ENCODERS} {_DECODERS}".split())

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_COMPARED_LAYERS = {"chunked_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}

# These traits cannot be read from a model's configuration either.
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
# The classifiers, beside transformers' generic one, whose choice of tokens is known.
_KNOWN_POOLING = (
    "bert",
    "camembert",
    "distilbert",
    "electra",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "modernbert",
    "opt",
    "roberta",
    "xlm-roberta",
)

_ELSEWHERE = "Use a model that docs/models.md lists"
_OTHER_HEAD = (
    "its head would read one shard as the sequence. Load it with AutoModel, and give a head of "
    "your own shard['ring'].unshard(last_hidden_state)"
)


class Head(Enum):
    """What a model makes of its last hidden states."""

    NONE = "nothing"
    CAUSAL = "the next token"
    TOKENS = "a class for each token"
    SEQUENCES = "a class or score for each sequence"


def head_of(model: PreTrainedModel) -> Head | None:
    """The model's head, or `None` for one that the adapter does not know."""
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith("ForSequenceClassification") for name in names):
        return Head.SEQUENCES
    if any(name.endswith(("ForTokenClassification", "ForMaskedLM")) for name in names):
        return Head.TOKENS
    if model.can_generate():
        return Head.CAUSAL
    return Head.NONE if model.base_model is model else None


def is_container(model: PreTrainedModel) -> bool:
    """Whether `model` is a class of the user's that only holds other models."""
    own = not any(k.__module__.startswith("transformers.models.") for k in type(model).__mro__)
    parts = [m for m in model.modules() if m is not model and isinstance(m, PreTrainedModel)]
    return own and head_of(model) is Head.NONE and any(part.can_generate() for part in parts)


def levels(model: PreTrainedModel) -> list[Any]:
    """`model`, and each model within it on the way to its language model, which comes last."""
    text = language_model(model)
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel)]
    return [m for m in found if any(part is text for part in m.modules()) and head_of(m)]


def language_model(model: PreTrainedModel) -> Any:
    """The backbone that turns embedded tokens into hidden states."""
    config = model.config.get_text_config()
    found = (m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config is config)
    return next(found, model).base_model


def token_modules(text: nn.Module) -> Iterator[nn.Module]:
    """The modules of a language model, less the encoders of images and sound that it may hold."""
    yield text
    for child in text.children():
        if "text" in getattr(child, "input_modalities", "text"):
            yield from token_modules(child)


def refusal(model: PreTrainedModel) -> str | None:
    """Why a ring would change what `model` computes, and what to do about it, or else `None`."""
    config, text = model.config.get_text_config(), language_model(model)
    if reason := config_refusal(model.config):
        return reason
    head = head_of(model)
    if head is None or (head is Head.SEQUENCES and not _pools_as_known(model)):
        return _OTHER_HEAD
    if getattr(model, "z_loss_coefficient", 0):  # It no longer reads its configuration's.
        return "its z-loss would be a mean over each shard. Load it with z_loss_coefficient=0.0"
    if config.model_type in _COMPARED:
        return None
    if any(isinstance(module, nn.Conv1d) for module in token_modules(text)):
        return f"its convolutions would see one shard alone. {_ELSEWHERE}"
    if not text.is_backend_compatible():
        return f"it does not declare that it works with any AttentionInterface. {_ELSEWHERE}"
    if not getattr(config, "rope_parameters", None):
        return f"it has no rope_parameters, and may count a shard's tokens itself. {_ELSEWHERE}"
    if isinstance(getattr(text, "pooler", None), nn.Linear):
        return f"its pooler would read each shard's first token. {_ELSEWHERE}"
    return None


def config_refusal(whole: Any) -> str | None:
    """Those of `refusal`'s reasons that a model's configuration tells."""
    if whole.is_encoder_decoder:
        return "it has an encoder and a decoder, and so two sequences. Use a model with one"
    config = whole.get_text_config()
    if config.model_type in _OWN_MASKS or whole.model_type in _OWN_MASKS:
        return f"it makes masks of its own. {_ELSEWHERE}"
    if getattr(config, "alibi", False):
        return f"it adds its alibi to a dense mask. {_ELSEWHERE}"
    known = _ATTENTION_LAYERS | (_COMPARED_LAYERS if config.model_type in _COMPARED else set())
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        cause = min(others - _COMPARED_LAYERS or others)  # A type that no model may have is first.
        return f"its layers of type {cause!r} would see one shard alone. {_ELSEWHERE}"
    return None


def check_takes_shards(model: PreTrainedModel) -> None:
    """Refuse the models that `enable` takes for one device, but that a ring would get wrong."""
    if reason := _shard_refusal(model):
        raise ValueError(f"{type(model).__name__} cannot run on a ring: {reason}.")


def _shard_refusal(model: PreTrainedModel) -> str | None:
    if hasattr(model, "multiple_choice_head"):  # GPT-2's double heads.
        return _OTHER_HEAD
    if model.config.model_type in _NOT_TEXT.split():
        return f"its tokens are not text, and its heads may read across them. {_ELSEWHERE}"
    return None


def scales_by_length(config: Any) -> bool:
    """Whether the rotary embeddings depend on the largest position that they are given."""
    rope = getattr(config, "rope_parameters", None) or {}
    # A configuration has one set of rotary parameters, or one set for each type of layer.
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict):
            kind = parameters.get("rope_type", "")
            if "dynamic" in kind or kind == "longrope" or "long_mscale" in parameters:
                return True
    return False


def needs_only_attention(model: PreTrainedModel) -> bool:
    """Whether `model` takes shards with our attention alone, and none of `enable`'s wrappers."""
    config = model.config
    return (
        mixes_only_by_attention(config)
        and config.model_type not in _DROPS_KEYWORDS
        and config.get_text_config() is config
        and not (refusal(model) or _shard_refusal(model))
    )


def mixes_only_by_attention(config: Any) -> bool:
    """Whether `config` shows nothing but attention that reads other tokens, or counts them."""
    return (
        (config.model_type not in _COMPARED or config.model_type in _PLAIN_LEARNED_POSITIONS)
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not scales_by_length(config)
    )


def _pools_as_known(model: PreTrainedModel) -> bool:
    generic = any(k.__name__ == "GenericForSequenceClassification" for k in type(model).__mro__)
    if generic:  # Cohere's builds on it, and can pool in other ways.
        return getattr(model, "pooling", "eos") == "eos"
    return model.config.model_type in _KNOWN_POOLING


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
