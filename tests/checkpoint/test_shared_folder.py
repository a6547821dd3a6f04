"""A run's folder must be the same on all its nodes."""

from unittest import mock

import pytest

from ring_attention.checkpoint import shared_folder
from ring_attention.launch import launch


def _check(folder):
    with launch("cpu") as world, mock.patch.object(shared_folder, "_PATIENCE", 0.2):
        shared_folder.check_shared(world, folder)
        with pytest.raises(ValueError, match="does not reach rank 2, so no checkpoint"):
            shared_folder.check_shared(world, folder / "other" if world.rank == 2 else folder)
        with pytest.raises(ValueError, match="cannot be written"):
            shared_folder.check_shared(world, folder / "missing")


def test_all_ranks_raise_unless_they_see_one_folder(ranks, tmp_path):
    (tmp_path / "other").mkdir()
    ranks.run(3, _check, tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["other"]
