"""Draw the JSON report of bench_kernels.py as a bar chart."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

Results = dict[str, dict[str, Any]]  # One case's results, by contender.

# Each contender's label and colour. The background is transparent, and these colours suit both
# light and dark pages.
CONTENDERS = {
    "cuda": ("Ours, CUDA", "#e8590c"),
    "triton": ("Ours, Triton", "#f2a93b"),
    "cuda:sm_80": ("Ours, sm_80", "#c2255c"),
    "cuda:sm_86": ("Ours, sm_86", "#e599b7"),
    "cuda:long": ("Ours, long tiles", "#a61e4d"),
    "ours:cudnn": ("Ours, over cuDNN", "#d9730d"),
    "flash4": ("FlashAttention-4", "#2f9e6b"),
    "cudnn-flex": ("cuDNN's FlexAttention", "#1c5cab"),
    "cudnn": ("cuDNN", "#3b7dd8"),
    "flash2": ("FlashAttention-2", "#7fb8d9"),
    "efficient": ("Memory-efficient", "#9a7fd1"),
    "flex": ("FlexAttention", "#8c959f"),
}
INK = "#767e88"
STYLE: Any = {
    "font.size": 8,
    "text.color": INK,
    "ytick.labelcolor": INK,
    "ytick.labelsize": 9,
    "svg.fonttype": "none",  # Text is written as text, not as outlines.
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.hashsalt": "speed",  # The same report gives the same file.
}
BAR_INCHES = 0.125
GAP = 0.8  # The space between two cases, in bars.


class Bar(NamedTuple):
    """One contender's result in one case, and its height in the chart, counted in bars."""

    row: float
    contender: str
    result: dict[str, Any]


def draw(report: dict[str, Any], path: Path) -> None:
    """Write a forward and a backward panel of `report`, in the format that `path` ends in."""
    cases: dict[str, Results] = {case: found for case, found in report["cases"].items() if found}
    if not cases:
        raise ValueError("The report has no results")
    bars, middles, row = [], [], 0.0
    for results in cases.values():
        bars += [Bar(row + i, name, result) for i, (name, result) in enumerate(results.items())]
        middles.append(row + (len(results) - 1) / 2)
        row += len(results) + GAP
    names = sorted({bar.contender for bar in bars}, key=list(CONTENDERS).index)

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 0.8 + BAR_INCHES * row), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for panel, direction in zip(panels, ("forward", "backward"), strict=True):
            _draw_panel(panel, direction, bars)
        panels[0].set_yticks(middles, list(cases))
        panels[0].set_ylim(row - 1, -GAP)
        key = [Patch(label=label, color=colour) for label, colour in (CONTENDERS[n] for n in names)]
        figure.legend(handles=key, loc="outside upper center", ncols=len(key), frameon=False)
        figure.supxlabel(f"{report['gpu']}, PyTorch {report['torch']}", fontsize=8)
        undated = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, transparent=True, metadata=undated)


def _draw_panel(panel: Axes, direction: str, bars: list[Bar]) -> None:
    for row, name, result in bars:
        rate = 0 if "failure" in result else result[direction]["tflops"]
        bar = panel.barh(row, rate, height=0.85, color=CONTENDERS[name][1])
        label = f"{CONTENDERS[name][0]}: {result['failure']}" if not rate else f"{rate:.0f}"
        panel.bar_label(bar, [label], padding=2)
    panel.set_title(f"{direction.capitalize()}, TFLOP/s", loc="left", fontweight="bold")
    panel.set(xticks=[], xmargin=0.08, frame_on=False)
    panel.tick_params(length=0)


@click.command(help=__doc__)
@click.argument("report", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--case",
    "cases",
    multiple=True,
    help="A case to draw. Repeat it for several, in order. The default is all.",
)
def main(report: Path, out: Path, cases: tuple[str, ...]) -> None:
    try:
        found = json.loads(report.read_bytes())
        found["cases"] = {case: found["cases"][case] for case in cases or found["cases"]}
        draw(found, out)
    except KeyError as error:
        raise click.ClickException(
            f"Cannot draw {report}: {error} is missing or unknown."
        ) from error
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise click.ClickException(f"Cannot draw {report}: {error}.") from error


if __name__ == "__main__":
    main()
