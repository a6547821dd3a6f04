"""Checkpoints of a run. For the checkpointing of activations, see `checkpointing`.

Format 1 is a single file, which `save` writes and `load` reads. Formats 2 and 3 are a `RunFolder`,
in which each rank writes its own shards. They differ only in what `finetune` says of its run:
format 3 names its packing, its seed and its RoPE. A folder resumes from any of the three.
"""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.optim import Optimizer

from ring_attention.checkpoint.files import check_writable, replacing, sha256_of
from ring_attention.checkpoint.shared_folder import check_shared
from ring_attention.checkpoint.single_file import check_format, load, restoring, save
from ring_attention.launch import World

__all__ = ["RunFolder", "check_writable", "load", "save"]

Run = dict[str, Any]

VERSION = 3
_VERSIONS_READ = (2, 3)
_INDEX_FIELDS = {"run": dict, "step": int, "files": dict}
_ADVICE = "Restore it from a copy, or use another --out."


class RunFolder:
    """The checkpoints in the folder `path`. Every rank makes one, and makes the same calls.

    `torch.distributed.checkpoint` writes `shards-STEP/`. Only then is `checkpoint.json` replaced,
    which names that step, so a kill or a full disk leaves the previous checkpoint whole. A step
    that is saved twice in a row goes to `shards-STEP-again/`, for the same reason.

    A checkpoint resumes only a run that equals its own. Where two descriptions can mean one run,
    `comparable(saved, run)` rewrites the saved one before they are compared.
    """

    def __init__(
        self, world: World, path: Path, comparable: Callable[[Run, Run], Run] | None = None
    ) -> None:
        self._world, self._path, self._comparable = world, path, comparable
        self._index, self._single_file = path / "checkpoint.json", path / "checkpoint.pt"
        with world.together():
            if world.rank == 0:
                check_writable(self._index)
        check_shared(world, path)
        self.has_single_file = self._single_file.exists()
        self.has_checkpoint = self.has_single_file or self._index.exists()
        world.agree(resuming=[self._index.exists(), self.has_single_file])

    def saved_run(self) -> Run | None:
        """What the latest checkpoint says of its run. A single file gives `{}`, unopened."""
        if self._index.exists():
            return self._read_index()["run"]
        return {} if self.has_single_file else None

    def saved_step(self) -> int:
        """The step of the latest shards, or 0."""
        return self._read_index()["step"] if self._index.exists() else 0

    def resume(self, run: Run, model: nn.Module, optimizer: Optimizer) -> int:
        """Load the latest checkpoint, which must be one of `run`, and return its step, or 0."""
        if self._index.exists():
            return self._resume_shards(run, model, optimizer)
        if not self.has_single_file:
            return 0
        with self._world.together():
            state = load(self._single_file)
            self._check_run(self._single_file, {key: state.get(key) for key in run}, run)
        with restoring(optimizer, _ADVICE):
            # `set_state_dict` would silently leave such a weight as it is.
            if missing := get_model_state_dict(model).keys() - state["model"].keys():
                raise ValueError(f"{min(missing)} is missing")
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
                options=StateDictOptions(full_state_dict=True),
            )
        return state["step"]

    def save(self, run: Run, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        """Save the weights that train and their optimizer. `run` names them, and suits JSON."""
        world, index = self._world, {"version": VERSION, "run": run, "step": step}
        if world.gather(self._shards(index) == self._latest_shards())[0]:
            index["again"] = True
        shards = self._shards(index)
        unwritable = f"'{shards}' cannot be written", "Free some space, and run this again."
        weights, moments = _trained_state(model, optimizer)
        with world.together():
            if world.rank == 0:  # A killed save may have left files, even of more ranks.
                shutil.rmtree(shards, ignore_errors=True)
        with _explained(*unwritable):
            state = {"model": weights, "optimizer": moments}
            dcp.save(state, checkpoint_id=shards, no_dist=world.size == 1)
        with world.together(), _explained(*unwritable):
            own = sorted(shards.iterdir())[world.rank :: world.size]
            sums = {file.name: sha256_of(file) for file in own}
        files = {name: value for sums in world.gather(sums) for name, value in sums.items()}
        with world.together():
            if world.rank == 0:
                with replacing(self._index) as file:
                    file.write(json.dumps(index | {"files": files}, indent=1).encode())
                for old in self._path.iterdir():
                    if re.fullmatch(r"shards-\d+(-again)?", old.name) and old != shards:
                        shutil.rmtree(old, ignore_errors=True)

    def _resume_shards(self, run: Run, model: nn.Module, optimizer: Optimizer) -> int:
        world = self._world
        with world.together():
            index = self._read_index()
            self._check_run(self._index, index["run"], run)
            shards = self._shards(index)
            with _explained(f"'{shards}' cannot be read", _ADVICE):
                for name in sorted(index["files"])[world.rank :: world.size]:
                    if sha256_of(shards / name) != index["files"][name]:
                        raise ValueError(f"'{shards / name}' fails its checksum. {_ADVICE}")
        world.agree(checkpoint_step=index["step"])

        weights, moments = _trained_state(model, optimizer)
        with _explained(f"'{shards}' does not fit the model", _ADVICE):
            read = partial(dcp.load, checkpoint_id=shards, no_dist=world.size == 1)
            read({"model": weights})
            # A weight that has never had a gradient has no moments.
            read({"optimizer": moments}, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        set_state_dict(
            model,
            optimizer,
            model_state_dict=weights,
            optim_state_dict=moments,
            options=StateDictOptions(strict=False),
        )
        return index["step"]

    def _check_run(self, path: Path, saved: Run, run: Run) -> None:
        if self._comparable:
            saved = self._comparable(saved, run)
        if saved != run and {**saved, "text": run.get("text")} == run:
            raise ValueError(
                f"'{path}' was trained on other rows. Its files, its tokenizer or the options that "
                "read them have changed. Pass the same files and options, or use another --out."
            )
        if saved != run:
            theirs = {key: x for key, x in saved.items() if key not in run or run[key] != x}
            ours = {key: x for key, x in run.items() if key not in saved or saved[key] != x}
            raise ValueError(f"'{path}' continues {theirs}, but this is {ours}. Use another --out.")

    def _read_index(self) -> dict[str, Any]:
        try:
            index = dict(json.loads(self._index.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"'{self._index}' cannot be read: {error}. {_ADVICE}") from None
        check_format(self._index, index, _VERSIONS_READ, _INDEX_FIELDS, _ADVICE)
        return index

    def _shards(self, index: dict[str, Any]) -> Path:
        return self._path / f"shards-{index['step']}{'-again' if index.get('again') else ''}"

    def _latest_shards(self) -> Path | None:
        with suppress(ValueError):  # Without an index that can be read, there is nothing to lose.
            return self._shards(self._read_index())
        return None


def _trained_state(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Any], Any]:
    """PyTorch's `ignore_frozen_params` would keep a tied head, which is as large as any weight."""
    weights, moments = get_state_dict(model, optimizer)
    named = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, weight in named if not weight.requires_grad}
    return {name: x for name, x in weights.items() if name not in frozen}, moments


@contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # It is no `Exception`, and every rank gets it.
        cause, _ = next(iter(error.failures.values()))
        raise ValueError(f"{problem}: {cause}. {advice}") from None
    except OSError as error:
        raise ValueError(f"{problem}: {error}. {advice}") from None
