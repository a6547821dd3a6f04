"""`enable()`: switch a model's attention, unless a ring would change what the model computes."""

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ring_attention.hf.layers import attend, attend_in_ring, describe_mask

# The names avoid the word "flash", which transformers reserves for its own implementations.
IMPLEMENTATIONS = {"ring_attention": attend, "ring_attention_required": attend_in_ring}

# These traits cannot be read from a model's configuration, so they are listed by model type.
_DROPS_KEYWORDS = ("nemotron",)
_OWN_MASKS = ("doge", "hrm_text", "moshi")
_PLAIN_LEARNED_POSITIONS = ("gpt2", "gpt_bigcode")


def enable(model: nn.Module, require_ring: bool = False) -> None:
    """Make a transformers language model compute its attention with `attention()`.

    A batch from `shard_batch` then runs on its ring, and any other on this device alone. No other
    model is affected, and `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        model: A causal language model, with or without its head, or a wrapper around one.
        require_ring: Refuse a batch that did not go through `shard_batch`.

    Raises:
        ValueError: The model has a part that a ring would get wrong.
    """
    inner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a transformers model; in your own, call "
            "ring_attention.attention()."
        )
    if reason := _refusal(inner):
        raise ValueError(f"{type(inner).__name__} cannot run on a ring: {reason}.")

    name = "ring_attention_required" if require_ring else "ring_attention"
    AttentionInterface.register(name, IMPLEMENTATIONS[name])
    AttentionMaskInterface.register(name, describe_mask)
    inner.set_attn_implementation(name)
    if inner.config._attn_implementation != name:  # transformers only warns when it cannot switch.
        raise ValueError(
            f"{type(inner).__name__} does not let its attention be replaced. Use a model that "
            "calls transformers' AttentionInterface."
        )


def any_enabled() -> bool:
    """Whether `enable` has been called in this process."""
    return any(name in AttentionInterface() for name in IMPLEMENTATIONS)


def _refusal(model: PreTrainedModel) -> str | None:
    """Why a ring would change what `model` computes, and what to do about it, or else `None`."""
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return "it has an encoder. Load its language model alone, such as Gemma3ForCausalLM"
    if not (model.can_generate() or model.base_model is model):
        return "its head is not a causal language model's. Load it with AutoModelForCausalLM"

    layers = set(getattr(config, "layer_types", None) or ())
    if "chunked_attention" in layers or getattr(config, "attention_chunk_size", None):
        return "it has chunked attention. Use a model with full or sliding-window attention"
    if getattr(config, "attn_temperature_tuning", False):
        return "its temperature would count a shard's tokens. Set attn_temperature_tuning=False"
    others = layers - {"full_attention", "sliding_attention"}
    if others or any(isinstance(m, nn.Conv1d) for m in model.modules()):
        return (
            "it has recurrent, convolutional or sparse layers, which would see one shard alone. "
            "Use a model with only full or sliding-window attention"
        )
    if not model.is_backend_compatible() or config.model_type in _DROPS_KEYWORDS:
        return "it does not pass keywords on to its attention. Use a model that does"
    if config.model_type in _OWN_MASKS:
        return "it makes masks of its own. Use a model with full or sliding-window attention"

    rope = getattr(config, "rope_parameters", None) or {}
    if not rope and config.model_type not in _PLAIN_LEARNED_POSITIONS:
        return "it may number its positions in its own way. Use a model with rotary positions"
    # A configuration has one set of rotary parameters, or one set for each type of layer.
    for parameters in (rope, *rope.values()):
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            return (
                f"its rope_type {kind!r} would scale by the largest position in each shard. "
                "Use a fixed scaling, such as 'yarn' or 'linear'"
            )
    return None
