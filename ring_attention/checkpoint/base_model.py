"""What tells the model that a run began with from any other: its content, and not its name."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# These change when a model is only moved or saved again.
_INCIDENTAL = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}
_HASHED_AT_ONCE = 2**20
_ADVICE = "Pass the model that the run began with, or use another --out."


def configuration(name: str) -> dict[str, Any]:
    """The file is read as it is written, because the defaults differ with transformers' version."""
    return _flattened(PreTrainedConfig.get_config_dict(name)[0])


def digest(weights: dict[str, Tensor]) -> str:
    """A hash of the values of `weights` in fp32. Checkpoints hold it, so it must never change."""

    def line(key: str) -> str:
        found = hashlib.sha256()
        for part in weights[key].reshape(-1).split(_HASHED_AT_ONCE):
            part = part.float() if part.is_floating_point() else part
            found.update(part.view(torch.uint8).numpy().data)
        return f"{key} {found.hexdigest()}"

    with ThreadPoolExecutor() as threads:
        lines = sorted(threads.map(line, weights))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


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
    # A run from before format 3 names no packing, since there was only one.
    saved = saved | {"packing": saved.get("packing") or 1}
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
