"""The benchmark of host time runs without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/bench_overhead.py"


def test_it_times_each_call_with_idle_kernels(tmp_path):
    report = tmp_path / "report.json"
    # In this process, the idle kernels would stay in the place of the reference backend.
    subprocess.run([sys.executable, SCRIPT, "--stub", "--rounds=1", f"--json={report}"], check=True)
    rows = json.loads(report.read_text())["cases"]["host"]
    assert len(rows) == 6
    assert all(row["host_us"] > 0 for row in rows.values())
