"""The benchmark of host time runs without a GPU, and times the checkout that it is told to."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import bench_overhead
from support import host_time

ROOT = Path(__file__).parents[2]


def test_it_times_two_checkouts_side_by_side(tmp_path):
    options = ["--stub", "--rounds=1", f"--against={ROOT}", f"--json={tmp_path / 'report.json'}"]
    result = CliRunner().invoke(bench_overhead.main, options)
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "report.json").read_text())["cases"]["host"]
    assert list(rows) == [f"stub, {call}" for call in host_time.CALLS]
    assert all(row["this_us"] > 0 and row["other_us"] > 0 for row in rows.values())


def test_a_folder_without_the_package_is_not_timed_as_the_installed_one(tmp_path):
    with pytest.raises(RuntimeError, match="failed"):
        host_time.compare([tmp_path], host_time.STUB, rounds=1)
