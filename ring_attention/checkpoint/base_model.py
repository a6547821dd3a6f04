"""What tells the model that a run began with from any other: its content, and not its name."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from ring_attention.launch import World

# These change when a model is only moved or saved again.
_INCIDENTAL = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}
_ADVICE = "Pass the model that the run began with, or use another --out."


def describe(world: World, name: str, model: nn.Module) -> dict[str, Any]:
    """The configuration of `name` and a hash of `model`, which each rank has just loaded whole."""
    own = []
    for key, weight in sorted(model.state_dict().items())[world.rank :: world.size]:
        data = weight.contiguous().view(-1).view(torch.uint8).numpy()
        own.append(f"{key} {hashlib.sha256(data.data).hexdigest()}")
    lines = sorted(line for theirs in world.gather(own) for line in theirs)
    # The file is read as it is written, because the defaults differ with transformers' version.
    config, _ = PreTrainedConfig.get_config_dict(name)
    weights = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    return {"weights": weights, "config": _flattened(config)}


def comparable(saved: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """`saved`, naming its model as `run` does if that is the same one.

    Raises:
        ValueError: The model's configuration or its weights have changed.
    """
    settings, name = saved.get("settings"), run["settings"]["model"]
    if not isinstance(settings, dict):
        return saved
    if isinstance(saved.get("base"), dict):
        _check_unchanged(name, saved["base"], run["base"])
    elif Path(str(settings.get("model"))).resolve() != Path(name).resolve():
        # Version 0.1.0 stored only the name.
        raise ValueError(f"The run began with '{settings.get('model')}', not '{name}'. {_ADVICE}")
    return saved | {"settings": settings | {"model": name}, "base": run["base"]}


def _check_unchanged(name: str, saved: dict[str, Any], base: dict[str, Any]) -> None:
    before, now = saved.get("config", {}), base["config"]
    changes = [
        f"{key} was {before.get(key)} and is {now.get(key)}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise ValueError(
            f"'{name}' is not configured as when the run began: {'; '.join(changes[:5])}. {_ADVICE}"
        )
    if saved.get("weights") != base["weights"]:
        raise ValueError(f"'{name}' has other weights than when the run began. {_ADVICE}")


def _flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif key not in _INCIDENTAL:
            flat[prefix + key] = value
    return flat
