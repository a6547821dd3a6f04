"""Checkpoints that a release wrote resume with the losses that the release went on to give.

`data/format-1` was written by commit 7da4602 with the arguments below and `--steps 3`. Its
`losses.json` holds steps 4 to 6 of the same commit's uninterrupted runs.

`data/format-2` was written by the `finetune.py` of commit dd00f67, under torchrun with two CPU
ranks, with the arguments of `SHARDED`, `--out=full` or `--out=lora`, and `--steps=3`. It ran on the
model and the text of format 1, to which it adds a chat template and some records. The exported
models are left out. Its `losses.json` holds steps 4 to 6 of that commit's uninterrupted runs, also
on two ranks.
"""

import json
import os
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from command import losses, train

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "data"
TRAIN = ["text.txt", "--dim", 8, "--heads", 2, "--layers", 1, "--learning-rate", 0.3]
FINETUNE = ["model", "text.txt", "--seq-len=25", "--batch-size=2", "--lr=0.05", "--warmup=2"]
SHARDED = {"full": FINETUNE, "lora": ["model", "records.jsonl", *FINETUNE[2:], "--lora-rank=2"]}


def finetune_losses(script, *arguments):
    """The losses that `finetune.py` shows on its progress bar."""
    with mock.patch("tqdm.tqdm.set_postfix") as shown:
        main = runpy.run_path(str(script))["main"]
        result = CliRunner().invoke(main, [*arguments, "--device=cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [float(call.kwargs["loss"]) for call in shown.call_args_list]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The release's losses, in a copy of its files. A checkpoint names its model by path."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "stored"))
    return json.loads(Path("losses.json").read_text())


def test_train_resumes(expected):
    found = losses(*train(*TRAIN, "--checkpoint", "train.pt", "--steps", 6))
    assert found == pytest.approx(expected["train"], abs=1.5e-4)


def test_a_run_on_utf16_with_no_mark_resumes_once_that_is_converted(expected):
    """The releases guessed such a file's encoding, and hashed the decoded text."""
    path, command = Path("text.txt"), (*TRAIN, "--checkpoint", "train.pt", "--steps", 6)
    path.write_bytes(path.read_text().encode("utf-16-le"))
    code, output = train(*command)
    assert (code, "iconv -f UTF-16LE -t UTF-8" in output) == (1, True)
    path.write_bytes(path.read_bytes().decode("utf-16-le").encode())
    assert losses(*train(*command)) == pytest.approx(expected["train"], abs=1.5e-4)


def test_finetune_resumes(expected):
    pytest.importorskip("transformers")
    found = finetune_losses(ROOT / "scripts/finetune.py", *FINETUNE, "--out=tuned", "--steps=6")
    assert found == pytest.approx(expected["finetune"], abs=1.5e-4)


def test_a_released_checkpoint_knows_its_model_by_any_spelling_of_its_path(expected):
    pytest.importorskip("transformers")
    script, options = ROOT / "scripts/finetune.py", [*FINETUNE[1:], "--out=tuned", "--steps=4"]
    shutil.copytree("model", "other")
    with pytest.raises(AssertionError, match="began with 'model', not 'other'"):
        finetune_losses(script, "other", *options)
    found = finetune_losses(script, "./model/", *options)
    assert found == pytest.approx(expected["finetune"][:1], abs=1.5e-4)


def test_finetune_goes_on_from_its_own_checkpoint_after_a_released_one(expected):
    pytest.importorskip("transformers")
    Path("text.txt").rename("text.jsonl")  # The release read any file as plain text.
    before = Path("tuned/checkpoint.pt").read_bytes()
    command = ROOT / "scripts/finetune.py", "model", "text.jsonl", *FINETUNE[2:], "--out=tuned"
    found = finetune_losses(*command, "--steps=4") + finetune_losses(*command, "--steps=6")
    assert found == pytest.approx(expected["finetune"], abs=1.5e-4)
    assert Path("tuned/checkpoint.pt").read_bytes() == before


def _losses_in(folder, *arguments):
    before = Path.cwd()
    os.chdir(folder)
    try:
        return finetune_losses(ROOT / "scripts/finetune.py", *arguments)
    finally:
        os.chdir(before)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("run", SHARDED)
def test_finetune_resumes_from_shards(ranks, tmp_path, run, size):
    pytest.importorskip("peft" if run == "lora" else "transformers")
    for stored in ("format-1", "format-2"):
        shutil.copytree(STORED / stored, tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "losses.json").read_text())[run]
    command = tmp_path, *SHARDED[run], f"--out={run}", "--steps=6"
    found = _losses_in(*command) if size == 1 else ranks.run(size, _losses_in, *command)[0]
    assert found == pytest.approx(expected, abs=1.5e-4)


def test_a_run_on_records_that_were_garbled_keeps_its_rows(tmp_path, monkeypatch):
    """The release ignored weights, so it made the stored run's rows of these records too."""
    pytest.importorskip("peft")
    for stored in ("format-1", "format-2"):
        shutil.copytree(STORED / stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    records = Path("records.jsonl")
    records.write_text(records.read_text().replace('"3 6 12 18"', '"3 6 12 18", "weight": 0'))
    found = _losses_in(tmp_path, *SHARDED["lora"], "--out=lora", "--steps=6")
    assert found == pytest.approx(json.loads(Path("losses.json").read_text())["lora"], abs=1.5e-4)
