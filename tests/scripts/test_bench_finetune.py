"""`scripts/bench_finetune.py` at its tiny sizes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

pytest.importorskip("transformers")

import bench_finetune


def test_a_checkout_agrees_with_itself_in_another_process(tmp_path):
    arguments = ["--small", "--device=cpu", "--case=qwen3/32k", f"--json={tmp_path / 'x'}"]
    against = f"--against={Path(__file__).parents[2]}"
    result = CliRunner().invoke(bench_finetune.main, [*arguments, against])
    assert result.exit_code == 0, result.output
    found = json.loads((tmp_path / "x").read_text())["cases"]["qwen3/32k"]
    assert found["gradient's error"]["value"] < 1e-5
    assert found[""]["predicted_GiB"] > 0 < found["the other checkout"]["seconds"]
