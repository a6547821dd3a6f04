"""Checkpoints of format 1: one file, written atomically, and read without running its content."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ring_attention.checkpoint.files import check_writable, replacing
from ring_attention.launch import World

FORMAT = "ring-attention"
VERSION = 1
FIELDS = {"step": int, "settings": dict, "text": str, "model": dict, "optimizer": dict}
_FOLDER = 0x10  # Among the attributes of a ZIP entry, which no checksum covers.


class RunFile:
    """The checkpoint of a model that every rank holds whole, with the methods of `RunFolder`.

    A run is named by its `"settings"` and by the hash of its `"text"`. Only `save` is collective.
    """

    def __init__(self, world: World, path: Path) -> None:
        self._world, self._path = world, path
        self._state = load(path) if os.path.exists(path) else {}
        self.saved_settings = self._state.get("settings", {})
        if world.rank == 0:
            check_writable(path)

    def resume(self, run: dict[str, Any], model: nn.Module, optimizer: Optimizer) -> int:
        """Load the checkpoint, which must be one of `run`, and return its step, or 0."""
        state, self._state = self._state, {}  # The loaded tensors need not last for the whole run.
        if not state:
            return 0
        advice = "to resume it, or another --checkpoint to start afresh."
        saved = {name: self.saved_settings.get(name) for name in run["settings"]}
        if changed := [name for name in saved if saved[name] != run["settings"][name]]:
            options = " ".join(f"--{name.replace('_', '-')} {saved[name]}" for name in changed)
            raise ValueError(f"The checkpoint has other settings. Pass {options} {advice}")
        if state["text"] != run["text"]:
            raise ValueError(f"The checkpoint was trained on other text. Pass that text {advice}")
        advice = "Restore it from a copy, or pass another --checkpoint to start afresh."
        with restoring(optimizer, advice):
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            if len(state["optimizer"]["state"]) != len(list(model.parameters())):
                raise ValueError("some weights have no moments")
        return state["step"]

    def save(self, run: dict[str, Any], step: int, model: nn.Module, optimizer: Optimizer) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with self._world.together():
            if self._world.rank == 0:
                save(self._path, {"step": step, **run, **state})


def save(path: Path, state: dict[str, Any]) -> None:
    """Replace `path` in one move, so that it always holds a whole checkpoint, old or new."""
    with replacing(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)


def load(path: Path) -> dict[str, Any]:
    """The state saved at `path`, on the CPU. Only tensors and plain values are accepted."""
    advice = "Restore it from a copy, or name another file."
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            # torch.load would skip such an entry, and leave its tensor uninitialised.
            if any(entry.external_attr & _FOLDER for entry in archive.infolist()):
                raise zipfile.BadZipFile("an entry is marked as a folder")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"'{path}' holds objects other than tensors and plain values, so it is not a "
            f"checkpoint of ours and was not loaded. {advice}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # A damaged header can make either reader raise almost anything.
        raise ValueError(f"'{path}' cannot be read as a checkpoint: {error}. {advice}") from None

    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"'{path}' was not saved by ring-attention. Name another file.")
    check_format(path, state, (VERSION,), FIELDS, advice)
    return state


def check_format(
    path: Path,
    state: dict[str, Any],
    versions: tuple[int, ...],
    fields: dict[str, type],
    advice: str,
) -> None:
    """Refuse a `state` of another version, or without one of `fields`, among which is its step."""
    if state.get("version") not in versions:
        raise ValueError(
            f"'{path}' has format version {state.get('version')}, and this release reads version "
            f"{' or '.join(map(str, versions))}. Use the release that saved it."
        )
    for name, kind in fields.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"'{path}' lacks its '{name}'. {advice}")
    if state["step"] < 0:
        raise ValueError(f"'{path}' has a negative step. {advice}")


@contextmanager
def restoring(optimizer: Optimizer, advice: str) -> Iterator[None]:
    """Around the loading of weights and of Adam's state: refuse what a step would fail on.

    PyTorch takes any options and moments. Of the options, only the learning rate may change.
    """
    fixed = [name for name in optimizer.defaults if name != "lr"]
    before = [{name: group[name] for name in fixed} for group in optimizer.param_groups]
    try:
        yield
        for options, group in zip(before, optimizer.param_groups, strict=True):
            for name, value in options.items():
                found = group[name]  # `set_state_dict` turns a tuple into a list.
                if (tuple(found) if isinstance(found, list) else found) != value:
                    raise ValueError(f"{name} is {found!r}, and not {value!r}")
        for weight, moments in optimizer.state.items():
            if not weight.shape == moments["exp_avg"].shape == moments["exp_avg_sq"].shape:
                raise ValueError("a weight's moments have another shape")
            if not float(moments["step"]) >= 0:
                raise ValueError("a weight's moments have no count of steps")
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The checkpoint's weights or optimizer do not fit its settings. {advice} "
            f"({error!r:.200})"
        ) from None
