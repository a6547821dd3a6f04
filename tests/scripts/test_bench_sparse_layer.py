"""The benchmark of sparse layers, at tiny sizes."""

import json

import pytest
from click.testing import CliRunner

pytest.importorskip("transformers", minversion="5.27")

import bench_sparse_layer


def test_it_times_each_part_of_both_layers(tmp_path):
    options = ["--small", "--tokens=128", "--device=cpu", f"--json={tmp_path / 'report.json'}"]
    result = CliRunner().invoke(bench_sparse_layer.main, options, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    for name in bench_sparse_layer.CASES:
        for part in ("selection", "forward", "backward"):
            assert cases[name][""][f"{part}_seconds"] > 0
