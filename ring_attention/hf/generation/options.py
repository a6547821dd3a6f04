"""The options of `generate()`, as transformers reads them, and those that a ring refuses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList, StopStringCriteria

from ring_attention.hf.batch import CACHES
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.features.vocabulary import first_stray, placeholders
from ring_attention.hf.generation.cache import CachedTokens
from ring_attention.hf.generation.media import media_among
from ring_attention.hf.keywords import suggestion
from ring_attention.hf.structure import Head, head_of
from ring_attention.ring import Ring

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
    cached: CachedTokens | None  # What an earlier call has read of the prompt.
    media: dict[str, Any]  # The processor's other entries, for one row of each prompt.

    @property
    def cached_rows(self) -> Tensor:
        """The row of the cache that each row goes on from. Neighbours may share one."""
        assert self.cached is not None
        rows = len(self.input_ids)
        return torch.arange(rows, device="cpu") // (rows // len(self.cached.input_ids))

    @property
    def pad_token(self) -> int | None:
        """What follows a sequence that has ended. Without an end token, all go on until all end."""
        if self.config.eos_token_id is None:
            return None
        pad = self.config.pad_token_id
        return int(torch.as_tensor(self.config.eos_token_id if pad is None else pad).flatten()[0])


def read_request(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    options: dict[str, Any],
    ranks: Ring,
) -> Request:
    """Let `model.generate` apply its defaults and checks, up to where it would run the model."""
    inner = enabled_model_in(model)
    _check_model(inner)
    _check_prompt(inner, input_ids, attention_mask)
    cached = _passed_cache(inner, options, ranks)
    media = media_among(inner, options, input_ids)
    if media and cached is not None:
        raise ValueError(
            f"hf.generate got a cache and {', '.join(media)}. Leave those out if the cache has "
            "read all the media. If the new tokens have media too, leave the cache out."
        )
    options = {name: x for name, x in options.items() if name not in (*CACHES, *media)}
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
            cached,
            media,
        )

    if attention_mask is not None:
        options = options | {"attention_mask": attention_mask}
    request = inner.generate(input_ids, custom_generate=stop_here, **_stop_strings(inner, options))
    if (mode := request.config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise ValueError(f"hf.generate is greedy or samples, and cannot do {mode}.")
    if cached is not None:
        _check_goes_on(request, cached)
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
    if vocabulary and first_stray(input_ids, vocabulary, placeholders(model.config)) is not None:
        raise ValueError(
            f"input_ids has tokens outside 0 to {vocabulary - 1}. Use the model's own tokenizer."
        )


def _check_options(model: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and not (name in _ARGUMENTS or hasattr(model.generation_config, name)):
            known = [*_ARGUMENTS, "attention_mask", "cache", "group", "streamer", "synced_gpus"]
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


def _passed_cache(model: Any, options: dict[str, Any], ranks: Ring) -> CachedTokens | None:
    names = [name for name in CACHES if options.get(name) is not None]
    if not names:
        return None
    if len(names) > 1:
        raise ValueError(f"hf.generate got both {names[0]} and {names[1]}. Pass one of them.")
    cached = options[names[0]]
    if not isinstance(cached, CachedTokens):
        raise ValueError(
            f"hf.generate got a {type(cached).__name__} as {names[0]}. Pass none, or the one that "
            "it returned with return_dict_in_generate=True."
        )
    if cached.model() is not model:
        raise ValueError("The cache is another model's. Remove it, to read the prompt again.")
    if (cached.rank, cached.ring_size) != (ranks.rank, ranks.size):
        raise ValueError(
            f"The cache is that of rank {cached.rank} of {cached.ring_size}, and this is rank "
            f"{ranks.rank} of {ranks.size}. Pass the group that it was made on."
        )
    return cached


def _check_goes_on(request: Request, cached: CachedTokens) -> None:
    """The prompt must start with what the cache has read. It may hide the padding after an end."""
    (rows, length), (held_rows, held) = request.input_ids.shape, cached.input_ids.shape
    if rows % held_rows:
        raise ValueError(
            f"The cache has {held_rows} rows, and there are {rows} sequences. Pass one for each "
            "row, or equally many, as neighbours."
        )
    if length <= held:
        raise ValueError(
            f"The cache has {held} tokens, and input_ids has {length}. Pass the whole text: the "
            "cache's tokens, and at least one more."
        )
    ids, real = (x[:, :held].cpu() for x in (request.input_ids, request.attention_mask.bool()))
    read, was_real = (x[request.cached_rows] for x in (cached.input_ids, cached.attention_mask))
    is_after_end = real.flip(1).cumsum(1).flip(1) == 0
    differs = (real & (ids != read)) | ((real != was_real) & ~is_after_end)
    if differs.any():
        row, place = differs.nonzero()[0].tolist()
        raise ValueError(
            f"At token {place} of row {row}, input_ids or attention_mask differs from what the "
            "cache has read. Append the new tokens to the sequences that came with it, and to "
            "their mask. For several questions about one document, pass the cache of a call on "
            "the document alone, with max_new_tokens=1."
        )
    if cached.pools_tokens and (real != was_real).any():
        raise ValueError(
            "attention_mask hides tokens that the cache has read, but the model's sparse layers "
            "have pooled them with others. Leave them unmasked, or leave the cache out."
        )


def _check_rotary_switch(request: Request) -> None:
    """LongRoPE changes all angles at one length, and Phi's models then read everything again."""
    rope = getattr(request.inner.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        switch, length = rope["original_max_position_embeddings"], request.input_ids.shape[1]
        if request.cached is not None and request.cached.get_seq_length() <= switch < length:
            raise ValueError(
                f"The model's longrope changes its angles after {switch} tokens, which outdates "
                "the cache. Remove it, to read the prompt again."
            )
        if length <= switch < request.config.max_length - 1:
            raise ValueError(
                f"The model's longrope changes its angles after {switch} tokens, which would "
                f"outdate the cache. Pass max_new_tokens={switch + 1 - length}, and then call "
                "hf.generate again on the result."
            )
