"""A longer context: the configuration that `--rope` gives a model for rows past its limit."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

Choice = str | float | None  # "yarn", "keep", a base, or no choice.
Rope = dict[str, Any]

_LOCAL_LAYERS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Context(NamedTuple):
    config: Any
    is_changed: bool = False
    longest: int | None = None  # The most tokens of a document, if the model has no more positions.


def choose(config: Any, seq_len: int, choice: Choice, is_resumed: bool = False) -> Context:
    """The model's `config` under `choice`. A run that has begun with no choice needs none.

    Raises:
        ValueError: The rows are past the limit with no choice, or this model cannot take `choice`.
    """
    text = config.get_text_config()
    limit = _limit(text)
    is_past = limit is not None and seq_len > limit
    if choice is None and is_past and not is_resumed:
        raise ValueError(
            f"--seq-len is {seq_len:,}, and the model's limit is {limit:,} tokens. Lower "
            f"--seq-len, or pass {_choices(text)}."
        )
    if choice is None or (choice == "keep" and not is_past):
        return Context(config)
    if not _far_ropes(text):
        if choice != "keep":
            raise ValueError(f"The model has no RoPE settings to change. Pass {_choices(text)}.")
        if _has_learnt_positions(config):
            return Context(config, longest=limit)
    if choice == "yarn" and not is_past:
        raise ValueError(f"--seq-len is {seq_len:,}, within the model's limit. Remove --rope yarn.")

    longer = copy.deepcopy(config)
    for rope in _far_ropes(longer.get_text_config()):
        _change(rope, choice, text, seq_len)
    # Dynamic scaling sets in at the limit, so moving that would turn it off.
    if is_past and not any("dynamic" in rope["rope_type"] for rope in _ropes(text).values()):
        longer.get_text_config().max_position_embeddings = seq_len
    _check_loads_again(longer, choice)
    return Context(longer, is_changed=True)


def _limit(text: Any) -> int | None:
    """Qwen's instructions add YaRN to a configuration, and leave its limit as it was."""
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    yarns = [rope for rope in _far_ropes(text) if rope["rope_type"] == "yarn" and rope["factor"]]
    return max([limit, *(int(x["factor"] * x["original_max_position_embeddings"]) for x in yarns)])


def _ropes(text: Any) -> dict[str, Rope]:
    """The settings by type of layer. A model with one set for all its layers has it under `""`."""
    found = getattr(text, "rope_parameters", None) or {}
    by_type = {kind: rope for kind, rope in found.items() if isinstance(rope, dict)}
    return by_type or ({"": found} if "rope_type" in found else {})


def _far_ropes(text: Any) -> list[Rope]:
    """A layer with a window meets no new distance in a longer row, so its settings must stay."""
    ropes = _ropes(text).items()
    return [rope for kind, rope in ropes if not getattr(text, _LOCAL_LAYERS.get(kind, ""), None)]


def _choices(text: Any) -> str:
    ropes, keep = _far_ropes(text), "'--rope keep' to leave its positions as they are"
    if not ropes:
        return keep
    base = f"a larger RoPE base than its {ropes[0]['rope_theta']:,.0f} as in '--rope 1e7'"
    return ("'--rope yarn', " if all(map(_takes_yarn, ropes)) else "") + f"{base}, or {keep}"


def _takes_yarn(rope: Rope) -> bool:
    return rope["rope_type"] in ("default", "yarn")


def _change(rope: Rope, choice: str | float, text: Any, seq_len: int) -> None:
    limit: int = text.max_position_embeddings
    original = "original_max_position_embeddings"
    if rope["rope_type"] in ("yarn", "longrope") and not rope.get("factor"):
        rope["factor"] = limit / rope[original]  # It would otherwise follow the new limit.
    if choice == "yarn":
        if not _takes_yarn(rope):
            raise ValueError(
                f"The model was trained with RoPE scaling of the type {rope['rope_type']!r}, which "
                f"YaRN would replace. Pass {_choices(text)}."
            )
        rope.pop("type", None)  # An older name of `rope_type`.
        rope[original] = rope.get(original) or limit
        rope.update(rope_type="yarn", factor=seq_len / rope[original])
    elif choice != "keep":
        rope["rope_theta"] = choice


def _check_loads_again(config: Any, choice: str | float) -> None:
    """Some types of model refuse settings, or read them as others, as Phi-3 does YaRN."""
    try:
        again = type(config).from_dict(config.to_dict())
        if _ropes(again.get_text_config()) != _ropes(config.get_text_config()):
            raise ValueError("it would load other settings")
    except Exception as error:  # Its checks raise several classes, some of them huggingface_hub's.
        raise ValueError(
            f"A model of the type {config.model_type!r} cannot take --rope {choice}. Make another "
            f"choice. ({error!r:.200})"
        ) from None


def _has_learnt_positions(config: Any) -> bool:
    """Whether some weight grows with the limit."""
    sizes = set()
    for more in (0, 1):
        trial = copy.deepcopy(config)
        trial.get_text_config().max_position_embeddings += more
        with torch.device("meta"):
            sizes.add(AutoModelForCausalLM.from_config(trial).num_parameters())
    return len(sizes) > 1
