"""The benchmarks' runner: which cases run, what it reports, and how it exits."""

import json
import math

import pytest
from click.testing import CliRunner

from support.runner import benchmark

VALUES = {"fast": 1.0, "slow": 3.0, "nan": math.nan, "raises": None}


@benchmark("A benchmark.", VALUES, default=["fast"], devices=["cpu"])
def main(run):
    def measure(name):
        run.row("ours", time_ms=2 * VALUES[name])
        run.require("time", VALUES[name], at_most=2)

    run.each(measure)


def test_only_the_default_cases_run():
    result = CliRunner().invoke(main)
    cells = [line.replace(" ", "") for line in result.output.splitlines() if line.startswith("|")]
    assert (result.exit_code, cells) == (0, ["|Case|timems|", "|---|---|", "|fast,ours|2|"])


@pytest.mark.parametrize(
    ("name", "reason"), [("slow", "time"), ("nan", "time"), ("raises", "TypeError")]
)
def test_a_bad_case_fails_the_run_and_spares_the_next(tmp_path, name, reason):
    path = tmp_path / "report.json"
    result = CliRunner().invoke(main, ["--case", name, "--case", "fast", "--json", str(path)])
    report = json.loads(path.read_text())
    assert (result.exit_code, report["failures"]) == (1, [f"{name} ({reason})"])
    assert report["cases"]["fast"]["ours"] == {"time_ms": 2}
