"""`scripts/bench_long_context.py` at its tiny sizes."""

import json

import pytest
from click.testing import CliRunner

pytest.importorskip("transformers")

import bench_long_context


def test_a_missed_target_fails_the_run_and_spares_the_other_cases(monkeypatch, tmp_path):
    monkeypatch.setattr(bench_long_context, "MOST_RING_SECONDS", 0)
    arguments = ["--small", "--device", "cpu", "--case", "ring", "--case", "step"]
    result = CliRunner().invoke(bench_long_context.main, [*arguments, f"--json={tmp_path / 'x'}"])
    report = json.loads((tmp_path / "x").read_text())
    assert (result.exit_code, report["failures"]) == (1, ["ring (seconds)"])
    assert report["cases"]["step"]["GiB reserved"]["met"]

    # The tiny model has one layer more than those that ran.
    ring = report["cases"]["ring"]
    whole = ring["3 layers, emulated"]["seconds"] + sum(ring["the middle layer"].values())
    assert ring["seconds"]["value"] == pytest.approx(whole)
