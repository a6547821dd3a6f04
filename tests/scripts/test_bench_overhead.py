"""The benchmark of host time runs without a GPU, and times the checkout that it is told to."""

from pathlib import Path

import pytest
from click.testing import CliRunner

import bench_overhead
from support import host_time

ROOT = Path(__file__).parents[2]


def test_it_times_two_checkouts_side_by_side():
    result = CliRunner().invoke(bench_overhead.main, ["--stub", "--rounds=1", f"--against={ROOT}"])
    assert result.exit_code == 0, result.output
    rows = [line.strip().rsplit(maxsplit=2) for line in result.output.splitlines()[1:]]
    assert [name for name, _, _ in rows] == list(host_time.CALLS)
    assert all(float(this) > 0 and float(other) > 0 for _, this, other in rows)


def test_a_folder_without_the_package_is_not_timed_as_the_installed_one(tmp_path):
    with pytest.raises(RuntimeError, match="failed"):
        host_time.compare([tmp_path], host_time.STUB, rounds=1)
