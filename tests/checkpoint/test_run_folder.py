"""A sharded checkpoint survives a failed save, and a damaged one is refused."""

import errno
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

from ring_attention import checkpoint
from ring_attention.checkpoint import RunFolder, shared_folder
from ring_attention.launch import World, launch

RUN = {"settings": {"model": "tiny"}, "text": "digest"}


def _start(path, width=3):
    """A folder, a model with a layer that never gets a gradient, and its optimizer."""
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(1, 1))
    return RunFolder(World(torch.device("cpu")), path), model, torch.optim.AdamW(model.parameters())


def _train(path, *steps):
    folder, model, optimizer = _start(path)
    for step in steps:
        model[0](torch.ones(2)).sum().backward()
        optimizer.step()
        folder.save(RUN, step, model, optimizer)
    return model[0].weight, optimizer.state[model[0].weight]


def _resume(path, **changes):
    folder, model, optimizer = _start(path, **changes)
    return folder.resume(RUN, model, optimizer), model[0].weight, optimizer.state[model[0].weight]


def test_the_latest_checkpoint_is_kept_whole(tmp_path):
    (tmp_path / "shards-mine").mkdir()
    expected = _train(tmp_path, 9, 10)
    torch.testing.assert_close(_resume(tmp_path), (10, *expected), atol=0, rtol=0)
    assert {p.name for p in tmp_path.iterdir()} == {"checkpoint.json", "shards-10", "shards-mine"}


@pytest.mark.parametrize("failing", ["os.fsync", "pathlib.Path.replace"])
def test_a_full_disk_loses_nothing(tmp_path, failing):
    expected = _train(tmp_path, 1)
    full = mock.patch(failing, side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(ValueError, match=r"No space left.*Free some space"):
        _train(tmp_path, 2)
    torch.testing.assert_close(_resume(tmp_path), (1, *expected), atol=0, rtol=0)
    _train(tmp_path, 2)
    assert _resume(tmp_path)[0] == 2


def test_saving_a_step_again_does_not_write_over_it(tmp_path):
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
    for _ in range(3):
        expected = _train(tmp_path, 1)
        with full, pytest.raises(ValueError, match="No space left"):
            _train(tmp_path, 1)
        torch.testing.assert_close(_resume(tmp_path), (1, *expected), atol=0, rtol=0)
    _train(tmp_path, 2)
    assert {p.name for p in tmp_path.iterdir()} == {"checkpoint.json", "shards-2"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["model"].popitem(),
        lambda state: state["optimizer"].clear(),
        lambda state: state["optimizer"]["param_groups"][0].update(betas=None),
        lambda state: state["optimizer"]["state"]["0.bias"].update(exp_avg=torch.zeros(1)),
    ],
)
def test_a_single_file_that_does_not_fit_is_refused(tmp_path, spoil):
    weights, moments = get_state_dict(*_start(tmp_path)[1:])
    state = {**RUN, "step": 1, "model": weights, "optimizer": moments}
    checkpoint.save(tmp_path / "checkpoint.pt", state)
    assert _resume(tmp_path)[0] == 1
    spoil(state)
    checkpoint.save(tmp_path / "checkpoint.pt", state)
    with pytest.raises(ValueError, match=r"do not fit.*Restore it from a copy"):
        _resume(tmp_path)


@pytest.mark.parametrize("pattern", ["checkpoint.json", "*/.metadata", "*/*.distcp"])
def test_damage_is_noticed(tmp_path, pattern):
    _train(tmp_path, 1)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match=f"{path.name}.*Restore it from a copy"):
        _resume(tmp_path)


def test_another_model_is_refused(tmp_path):
    _train(tmp_path, 1)
    with pytest.raises(ValueError, match="does not fit the model"):
        _resume(tmp_path, width=4)


def _open_a_folder_of_its_own(path):
    with (
        launch("cpu") as world,
        mock.patch.object(shared_folder, "_PATIENCE", 0),
        pytest.raises(ValueError, match="does not reach rank 1"),
    ):
        RunFolder(world, path / str(world.rank))


def test_a_folder_that_the_ranks_do_not_share_is_refused_at_the_start(ranks, tmp_path):
    ranks.run(2, _open_a_folder_of_its_own, tmp_path)
