"""`hf.RingTrainer` resumes after a kill or a full disk, at any point of a run."""

import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers

from gradients import assert_same, weights
from ring_attention import hf
from ring_attention.launch import launch
from tiny_models import as_under_torchrun, make_model, tokens

SAMPLES = [{"input_ids": row, "labels": row} for row in tokens(8, 12)]
LAST_OF_RANK_1 = "checkpoint-4/rng_state_1.pth"
FULL_DISK = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


# On several ranks, transformers 5.17 would load the optimizer to "cpu:0", which PyTorch refuses.
@mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu")
def make_trainer(folder, kind=hf.RingTrainer, **settings):
    usual = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1}
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        **usual | settings,
    )
    optimizer = torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}  # Adam would magnify rounding.
    return kind(
        make_model().double(), args, train_dataset=SAMPLES, optimizer_cls_and_kwargs=optimizer
    )


def _trained(trainer, resume=None):
    """The updates, and the steps that this call took."""
    start, steps = weights(trainer.model), []
    callback = transformers.TrainerCallback()
    callback.on_step_end = lambda args, state, control, **_: steps.append(state.global_step)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)
    return {name: x - start[name] for name, x in weights(trainer.model).items()}, steps


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return _trained(make_trainer(tmp_path_factory.mktemp("one"), transformers.Trainer))[0]


def _fail(folder, owner, name, call, **settings):
    """Train until the disk fills up halfway through the file of the `call`th call of `name`."""
    stock, calls = getattr(owner, name), []

    def write(value, path, *args, **kwargs):
        stock(value, path, *args, **kwargs)
        calls.append(path)
        if len(calls) == call:
            os.truncate(path, os.path.getsize(path) // 2)
            raise FULL_DISK

    with mock.patch.object(owner, name, write), pytest.raises(OSError, match="No space"):
        make_trainer(folder, **settings).train()


# A checkpoint has four of PyTorch's files: arguments, optimizer, scheduler and random state.
@pytest.mark.parametrize(
    "place",
    [*((torch, "save", n) for n in (5, 6, 8)), (transformers.TrainerState, "save_to_json", 2)],
)
def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, expected, place):
    _fail(tmp_path, *place)
    with pytest.raises(ValueError, match=r"no whole checkpoint.*resume_from_checkpoint=True"):
        make_trainer(tmp_path).train(str(tmp_path / "checkpoint-4"))
    found, steps = _trained(make_trainer(tmp_path), True)
    assert steps == [3, 4, 5, 6]
    assert_same(found, expected)
    assert os.listdir(tmp_path) == ["checkpoint-6"]


def test_a_step_that_is_saved_again_keeps_its_first_checkpoint_until_then(tmp_path, expected):
    _fail(tmp_path, torch, "save", 5)
    _fail(tmp_path, torch, "save", 2)
    found, steps = _trained(make_trainer(tmp_path), True)
    assert steps == [3, 4, 5, 6]
    assert_same(found, expected)
    assert os.listdir(tmp_path) == ["checkpoint-6"]


def test_a_run_that_had_ended_takes_no_further_step(tmp_path, expected):
    make_trainer(tmp_path).train()
    found, steps = _trained(make_trainer(tmp_path), True)
    assert steps == []
    assert_same(found, expected)


def test_saving_a_step_again_keeps_the_users_files(tmp_path):
    make_trainer(tmp_path, max_steps=2).train()
    (tmp_path / "checkpoint-2/notes.txt").write_text("kept")
    make_trainer(tmp_path, max_steps=2).train()
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert (tmp_path / "checkpoint-2/notes.txt").read_text() == "kept"


def test_the_limit_does_not_keep_a_later_broken_checkpoint_for_a_whole_one(tmp_path):
    _fail(tmp_path, torch, "save", 6)
    with mock.patch("os.path.getmtime", return_value=0):  # As on some mounted buckets.
        make_trainer(tmp_path, max_steps=3).train(True)
    assert os.listdir(tmp_path) == ["checkpoint-3"]


def test_only_a_job_that_may_restart_starts_anew(tmp_path, expected, monkeypatch):
    _fail(tmp_path, torch, "save", 2)
    with pytest.raises(ValueError, match=r"no whole checkpoint in.*Check output_dir"):
        make_trainer(tmp_path).train(True)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
    with pytest.warns(UserWarning, match="starts anew"):
        assert_same(_trained(make_trainer(tmp_path), True)[0], expected)


def _with_a_slow_rank(folder):
    stock, seen = torch.save, []

    def save(value, path, **options):
        if str(path).endswith(LAST_OF_RANK_1):
            time.sleep(1)
            seen.extend(x.parent.name for x in folder.glob("*/trainer_state.json"))
        stock(value, path, **options)

    with mock.patch.object(torch, "save", save):
        make_trainer(folder, max_steps=4).train()
    return seen


def test_a_checkpoint_takes_the_place_of_the_last_only_once_all_ranks_have_written(ranks, tmp_path):
    assert ranks.run(2, as_under_torchrun, _with_a_slow_rank, tmp_path)[1] == ["checkpoint-2"]


def _on_separate_disks(folder):
    own = folder / str(dist.get_rank())
    with pytest.raises(ValueError, match=r"in common.*\[\[2, 4\], \[\]\].*all nodes share"):
        make_trainer(own).train(True)
    if dist.get_rank():
        shutil.copytree(folder / "0/checkpoint-2", own / "checkpoint-2")
    return _trained(make_trainer(own, save_strategy="no"), True)


def test_all_ranks_resume_from_the_same_step(ranks, tmp_path, expected):
    _fail(tmp_path / "0", torch, "save", 9, save_total_limit=None)
    for found, steps in ranks.run(2, as_under_torchrun, _on_separate_disks, tmp_path):
        assert steps == [3, 4, 5, 6]
        assert_same(found, expected)


def _without_launch(folder):
    variables = {"TORCHELASTIC_MAX_RESTARTS": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ring_attention.launch._store_at", functools.cache(print)),  # No earlier launch.
        pytest.warns(RuntimeWarning, match=r"launch\(\) before"),
    ):
        make_trainer(folder)


def test_a_job_that_a_restart_would_hang_is_told_at_its_start(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _without_launch, tmp_path)


def _killed_while_saving(folder):
    """What each rank runs under torchrun."""
    stock, attempt = torch.save, os.environ["TORCHELASTIC_RESTART_COUNT"]

    def save(value, path, **options):
        if attempt == "0" and str(path).endswith(LAST_OF_RANK_1):
            os.kill(os.getpid(), signal.SIGKILL)
        stock(value, path, **options)

    with launch("cpu") as world, mock.patch.object(torch, "save", save):
        stock(_trained(make_trainer(folder / "run"), True), folder / f"{world.rank}.pt")


def test_resumes_under_torchrun_after_a_rank_is_killed(tmp_path, expected):
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), __file__, tmp_path]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "old addresses" not in done.stderr
    for rank in range(2):
        found, steps = torch.load(tmp_path / f"{rank}.pt")
        assert steps == [3, 4, 5, 6]
        assert_same(found, expected)


if __name__ == "__main__":
    _killed_while_saving(Path(sys.argv[1]))
