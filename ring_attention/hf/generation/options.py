"""The options of `generate()`, as transformers reads them, and those that a ring refuses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList, StopStringCriteria

from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.features.hybrids import mixers_in
from ring_attention.hf.keywords import suggestion
from ring_attention.hf.structure import Head, head_of

# What `model.generate` takes beside the fields of a `GenerationConfig`, and a ring can honour.
_ARGUMENTS = (
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "tokenizer",
)
# Fields that a ring cannot honour, with the values beside `None` and `False` that ask for nothing.
_REFUSED_FIELDS: dict[str, tuple[object, ...]] = {
    "assistant_early_exit": (),
    "cache_implementation": ("dynamic", "hybrid"),  # transformers takes both for its default.
    "compile_config": (),
    "constraints": (),
    "dola_layers": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "num_beams": (1,),
    "output_attentions": (),
    "output_hidden_states": (),
    "penalty_alpha": (0,),
    "prefill_chunk_size": (),
    "prompt_lookup_num_tokens": (),
    "token_healing": (),
    "use_mtp": (),
}


class Request(NamedTuple):
    """The prompt, with a row for each sequence to return, and the rules for its new tokens."""

    inner: Any  # The transformers model, without its wrappers.
    input_ids: Tensor
    attention_mask: Tensor
    config: Any
    logits_processor: Any
    stopping_criteria: Any

    @property
    def pad_token(self) -> int | None:
        """What follows a sequence that has ended. Without an end token, all go on until all end."""
        if self.config.eos_token_id is None:
            return None
        pad = self.config.pad_token_id
        return int(torch.as_tensor(self.config.eos_token_id if pad is None else pad).flatten()[0])


def read_request(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None, options: dict[str, Any]
) -> Request:
    """Let `model.generate` apply its defaults and checks, up to where it would run the model."""
    inner = enabled_model_in(model)
    _check_model(inner)
    _check_prompt(inner, input_ids, attention_mask)
    _check_options(inner, options)

    def stop_here(_: Any, input_ids: Tensor, **found: Any) -> Request:
        mask = found.get("attention_mask")
        return Request(
            inner,
            input_ids,
            torch.ones_like(input_ids) if mask is None else mask.to(input_ids.device),
            found["generation_config"],
            found["logits_processor"],
            found["stopping_criteria"],
        )

    if attention_mask is not None:
        options = options | {"attention_mask": attention_mask}
    request = inner.generate(input_ids, custom_generate=stop_here, **_stop_strings(inner, options))
    if (mode := request.config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise ValueError(f"hf.generate is greedy or samples, and cannot do {mode}.")
    _check_rotary_switch(request)
    return request


def _field(model: Any, options: dict[str, Any], name: str) -> Any:
    """A keyword comes before a `generation_config` that was passed, and that before the model's."""
    if name in options:
        return options[name]
    passed = getattr(options.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if passed is None else passed


def _stop_strings(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`options` with stop strings as a criterion. transformers drops a custom loop's tokenizer."""
    strings, tokenizer = _field(model, options, "stop_strings"), options.get("tokenizer")
    if strings is None or tokenizer is None:
        return options
    criteria = [StopStringCriteria(tokenizer, strings), *(options.get("stopping_criteria") or ())]
    return options | {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if head_of(model) is not Head.CAUSAL:
        raise ValueError(
            f"{name} does not predict the next token. Load it with AutoModelForCausalLM."
        )
    if mixers := mixers_in(model):
        raise ValueError(
            f"hf.generate keeps keys and values, but no state for the {type(mixers[0]).__name__} "
            f"of {name}. Use model.generate."
        )
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise ValueError("hf.generate cannot do attn_temperature_tuning. Use model.generate.")
    if model.training:
        raise ValueError(
            f"{name} is in training mode, where dropout would give each rank another token's "
            "states. Call model.eval() first."
        )


def _check_prompt(model: Any, input_ids: Any, attention_mask: Any) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError("input_ids is no tensor of integers. Tokenize with return_tensors='pt'.")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(
            f"input_ids has shape {tuple(input_ids.shape)}. Pass (batch, tokens), with a token."
        )
    if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
        raise ValueError(
            f"attention_mask is no tensor of shape {tuple(input_ids.shape)}, as input_ids is. Pass "
            "the tokenizer's."
        )
    # Only the rank that holds such a token would fail on it.
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if vocabulary and not 0 <= input_ids.min() <= input_ids.max() < vocabulary:
        raise ValueError(
            f"input_ids has tokens outside 0 to {vocabulary - 1}. Use the model's own tokenizer."
        )


def _check_options(model: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and not (name in _ARGUMENTS or hasattr(model.generation_config, name)):
            known = [*_ARGUMENTS, "attention_mask", "group", "streamer", "synced_gpus"]
            hint = suggestion(name, [*known, *model.generation_config.to_dict()])
            raise ValueError(
                f"hf.generate does not take {name}. {hint}Its keywords are {', '.join(known)} and "
                "the fields of a GenerationConfig. For any other, use model.generate."
            )
    for name, harmless in _REFUSED_FIELDS.items():
        value = _field(model, options, name)
        if value is not None and value is not False and value not in harmless:
            raise ValueError(
                f"hf.generate cannot do {name}={value!r}. Pass {name}="
                f"{harmless[0] if harmless else None!r}, or use model.generate."
            )
    if options.get("use_cache") is False:
        raise ValueError("hf.generate always keeps a cache. Remove use_cache=False.")


def _check_rotary_switch(request: Request) -> None:
    """LongRoPE changes all angles at one length, and Phi's models then read everything again."""
    rope = getattr(request.inner.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        switch, length = rope["original_max_position_embeddings"], request.input_ids.shape[1]
        if length <= switch < request.config.max_length - 1:
            raise ValueError(
                f"The model's longrope changes its angles after {switch} tokens, which would "
                f"outdate the cache. Pass max_new_tokens={switch + 1 - length}, and then call "
                "hf.generate again on the result."
            )
