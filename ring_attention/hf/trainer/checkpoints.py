"""Saving and resuming so that a run may be killed, or its disk fill up, at any moment.

`Trainer` writes a checkpoint's `trainer_state.json` last, and only then deletes older checkpoints.
Here it first waits for all ranks, so a checkpoint is whole exactly if that file can be read.
"""

import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ring_attention.launch import may_restart
from ring_attention.ring import Ring

_NAME = "RingTrainer's checkpoint"
# It goes before the name of a whole checkpoint while its step is saved again. `Trainer` neither
# deletes nor uploads such a folder.
_ASIDE = "_replaced-"


class WholeCheckpoints(Trainer):
    """A `Trainer` that always keeps a whole checkpoint, and resumes from no other."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s. `resume_from_checkpoint=True` passes over checkpoints that are not whole."""
        run = Path(self.args.output_dir or "")
        self._settle(run)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_whole(run)
        elif resume_from_checkpoint:
            _check_whole(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _stops_at_its_end(self) -> bool:
        """Stop a run that has resumed from its last step. `Trainer` would take one more."""
        has_ended = self.is_in_train and self.state.global_step >= self.state.max_steps
        self.control.should_training_stop |= has_ended
        return has_ended

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, run = self.state.global_step, Path(self._get_output_dir(trial))
        if self.args.should_save:
            if _is_whole(folder := run / f"checkpoint-{step}"):
                folder.rename(run / f"{_ASIDE}{folder.name}")
            if self.args.save_total_limit:  # It may take one of these for the newest, and keep it.
                for other, path in _checkpoints(run).items():
                    if other > step and not _is_whole(path):
                        shutil.rmtree(path, ignore_errors=True)
        _wait_for_all()
        super()._save_checkpoint(model, trial)
        self._settle(run)

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the last file that each rank writes."""
        super()._save_rng_state(output_dir)
        _wait_for_all()

    def _settle(self, run: Path) -> None:
        """Delete what was set aside if its successor is whole, and otherwise put it back."""
        for aside in list(run.glob(f"{_ASIDE}checkpoint-*")) if self.args.should_save else ():
            if _is_whole(folder := run / aside.name.removeprefix(_ASIDE)):
                for path in aside.iterdir():  # A callback may have put files of its own there.
                    if not (folder / path.name).exists():
                        path.rename(folder / path.name)
                shutil.rmtree(aside)
            else:
                shutil.rmtree(folder, ignore_errors=True)
                aside.rename(folder)
        _wait_for_all()


def _last_whole(run: Path) -> str | None:
    """The latest that all ranks see. With `save_on_each_node`, each node has its own."""
    whole = {step: path for step, path in _checkpoints(run).items() if _is_whole(path)}
    seen = Ring(0).gather(sorted(whole), _NAME)
    if common := set(whole).intersection(*seen):
        return str(whole[max(common)])
    if any(seen):
        raise ValueError(
            f"The ranks see no whole checkpoint in common in {run}. By rank, they see the steps "
            f"{seen}. Use an output_dir that all nodes share, or copy a checkpoint to each."
        )
    if not may_restart():  # Otherwise, one script must serve for the first start too.
        raise ValueError(
            f"There is no whole checkpoint in {run}. Check output_dir, or leave out "
            "resume_from_checkpoint to start from the beginning."
        )
    warnings.warn(f"There is no whole checkpoint in {run}, so training starts anew.", stacklevel=1)
    return None


def _check_whole(folder: Path) -> None:
    if not all(Ring(0).gather(_is_whole(folder), _NAME)):
        raise ValueError(
            f"{folder} is no whole checkpoint: its {TRAINER_STATE_NAME} is missing or cut short. "
            "Pass resume_from_checkpoint=True for the last whole one in output_dir."
        )


def _checkpoints(run: Path) -> dict[int, Path]:
    """The folder of each step, whole or not."""
    names = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("*")}
    return {int(name[1]): path for path, name in names.items() if name and path.is_dir()}


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _wait_for_all() -> None:
    Ring(0).gather(None, _NAME)
