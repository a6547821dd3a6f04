"""A checkpoint survives a failed save, and a file that is not one is refused."""

import contextlib
import datetime
import multiprocessing
import os
import resource
import signal

import pytest
import torch

from ring_attention import checkpoint


def make_state(step):
    model = {"weight": torch.full((10_000,), float(step))}
    return {"step": step, "settings": {}, "text": "", "model": model, "optimizer": {}}


def _fail_twice_while_saving(path):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # Half a checkpoint.
    with pytest.raises(ValueError, match="cannot be written"):  # As on a full disk.
        checkpoint.save(path, make_state(2))
    assert os.listdir(path.parent) == [path.name]
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Now the kernel kills the writer instead.
    checkpoint.save(path, make_state(2))


def test_a_full_disk_or_a_kill_during_a_save_loses_nothing(tmp_path):
    path = tmp_path / "new folder" / "run.pt"
    checkpoint.save(path, make_state(1))
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_fail_twice_while_saving, args=(path,), daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGXFSZ
    assert path.with_name("run.pt.partial").stat().st_size == 20_000
    assert checkpoint.load(path)["model"]["weight"].eq(1).all()

    checkpoint.save(path, make_state(3))
    assert checkpoint.load(path)["step"] == 3
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra": datetime.date(2000, 1, 1)}, "objects other than tensors"),
        ({"version": 2}, "format version 2"),
        ({"format": "another"}, "not saved by ring-attention"),
        ({"model": None}, "lacks its 'model'"),
    ],
)
def test_other_contents_are_refused(tmp_path, change, cause):
    checkpoint.save(tmp_path / "run.pt", make_state(1) | change)
    with pytest.raises(ValueError, match=cause):
        checkpoint.load(tmp_path / "run.pt")


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:20_000], lambda x: x[:20_000] + b"!" + x[20_001:]],
    ids=["empty", "cut short", "one byte"],
)
def test_damage_is_noticed(tmp_path, damage):
    path = tmp_path / "run.pt"
    checkpoint.save(path, make_state(1))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="cannot be read as a checkpoint"):
        checkpoint.load(path)


def test_no_damaged_header_crashes_or_changes_the_result(tmp_path):
    path, state = tmp_path / "run.pt", make_state(1) | {"model": {"weight": torch.ones(2)}}
    checkpoint.save(path, state)
    whole = path.read_bytes()
    for place in range(whole.index(b"PK\1\2"), len(whole)):  # The directory has no checksum.
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with contextlib.suppress(ValueError):
            assert checkpoint.load(path)["model"]["weight"].tolist() == [1, 1]
