"""The chart of the kernel benchmark, drawn from invented rates."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

pytest.importorskip("matplotlib")

import bench_kernels
import speed_chart


def _rates(forward, backward):
    return {"forward": {"tflops": forward}, "backward": {"tflops": backward}}


CASES = {
    "long": {"cuda": _rates(11.2, 21.7), "cudnn": {"failure": "raised"}},
    "short": {"flex": _rates(33, 44)},
    "not run": {},
}
REPORT = json.dumps({"gpu": "A card", "torch": "2", "cases": CASES})


def _invoke(folder, report, *options):
    source, chart = folder / "report.json", folder / "chart.svg"
    source.write_text(report)
    return CliRunner().invoke(speed_chart.main, [str(source), str(chart), *options]), chart


def _texts(folder, *options):
    result, chart = _invoke(folder, REPORT, *options)
    assert result.exit_code == 0, result.output
    return [text.text for text in ElementTree.parse(chart).findall(".//{*}text")]


def test_each_rate_and_failure_is_text_in_its_panel(tmp_path):
    forward = ["11", "cuDNN: raised", "33", "Forward, TFLOP/s"]
    backward = ["22", "cuDNN: raised", "44", "Backward, TFLOP/s"]
    assert _texts(tmp_path)[:10] == ["long", "short", *forward, *backward]


def test_only_the_chosen_cases_and_their_contenders_show(tmp_path):
    texts = set(_texts(tmp_path, "--case", "short"))
    assert {"short", "FlexAttention"} <= texts
    assert not {"long", "cuDNN"} & texts


def test_every_contender_has_a_colour():
    assert tuple(speed_chart.CONTENDERS) == bench_kernels.CONTENDERS


@pytest.mark.parametrize("report", ["", "[]", "{}", '{"cases": {}}', REPORT[:-9]])
def test_what_is_no_report_is_refused(tmp_path, report):
    result, chart = _invoke(tmp_path, report)
    assert "Cannot draw" in result.output
    assert result.exit_code == 1
    assert not chart.exists()
