"""`scripts/bench_long_context.py` at its tiny sizes."""

import re

import pytest
from click.testing import CliRunner

pytest.importorskip("transformers")

import bench_long_context


def test_a_missed_target_fails_the_run_and_spares_the_other_parts(monkeypatch):
    monkeypatch.setattr(bench_long_context, "MOST_RING_SECONDS", 0)
    arguments = ["--small", "--device", "cpu", "--only", "ring", "--only", "probe"]
    result = CliRunner().invoke(bench_long_context.main, arguments)
    assert result.exit_code == 1
    assert re.findall(r"\((met|MISSED),", result.output) == ["MISSED", "met"]

    # The tiny model has one layer more than those that ran.
    patterns = (r"tokens: ([\d.]+) s", r"([\d.]+) s forward", r"([\d.]+) s backward")
    parts = [float(re.search(pattern, result.output)[1]) for pattern in patterns]
    whole = float(re.search(r"EXTRAPOLATED to 4 layers: ([\d.]+) s", result.output)[1])
    assert whole == pytest.approx(sum(parts), abs=0.06)
