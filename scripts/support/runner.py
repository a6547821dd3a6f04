"""The runner of all benchmarks: their common options, timing, table, JSON report and exit status.

A benchmark is a table of named cases, and a `main` under `@benchmark` that hands `Run.each` a way
to measure one. A case gives its figures to `Run.row`, and holds them to targets with `Run.require`.
"""

import gc
import json
import math
import random
import statistics
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import torch

from ring_attention.cli.ring_speed import mean_seconds
from ring_attention.launch import World, launch

Name = TypeVar("Name")
_ROUNDS = 3
_LABEL_WIDTH, _CELL_WIDTH = 40, 9


def count(*names: str, default: int | None, help: str, least: int = 1) -> Any:
    """An option that takes an integer of at least `least`."""
    return click.option(*names, type=click.IntRange(least), default=default, help=help)


def switch(*names: str, help: str) -> Any:
    """An option that is off by default."""
    return click.option(*names, is_flag=True, help=help)


def several(*names: str, of: Collection[str], default: Collection[str], help: str) -> Any:
    """An option that may be repeated, to choose several."""
    choices = click.Choice(list(of))
    return click.option(*names, type=choices, multiple=True, default=list(default), help=help)


def seconds_option(default: float) -> Any:
    """How long each contender runs untimed, and then timed."""
    positive = click.FloatRange(0, min_open=True)
    return click.option("--seconds", type=positive, default=default, help="Of each timed run.")


class Run:
    """One run of a benchmark: where it computes, and what its cases have found so far."""

    def __init__(self, world: World, selected: Sequence[str], json_path: Path | None) -> None:
        self.world, self.device, self.say = world, world.device, world.say
        self.on_gpu = world.device.type == "cuda"
        self.selected, self._json_path = selected, json_path
        gpu = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        self.report: dict[str, Any] = {"gpu": gpu, "torch": torch.__version__, "cases": {}}
        self.failures: list[str] = []
        self._case = ""
        self._columns: list[str] = []

    def refuse_cpu_unless(self, small: bool) -> None:
        """For a benchmark whose real sizes are beyond a CPU. `small` is its option `--small`."""
        if not self.on_gpu and not small:
            raise click.UsageError("Run this on a GPU, or pass --small.")

    def each(self, measure: Callable[[str], object]) -> None:
        """Call `measure` with each selected case's name. If one raises, the others still run."""
        for name in self.selected:
            self._case, self.report["cases"][name] = name, {}
            # A case that failed inside a checkpoint leaves its hooks in force until collected.
            gc.collect()
            torch.cuda.empty_cache()
            try:
                measure(name)
            except Exception as error:
                if self.world.size > 1:  # The other ranks would wait for this one.
                    raise
                traceback.print_exc()
                self.fail(type(error).__name__)
            if self._json_path is not None and self.world.rank == 0:
                report = self.report | {"failures": self.failures}
                self._json_path.write_text(json.dumps(report, indent=1))

    def row(self, label: str = "", /, **figures: object) -> None:
        """Report `figures` of the current case. Their names end in their units."""
        self.report["cases"][self._case][label] = figures
        self.print_row(label, {name.replace("_", " "): x for name, x in figures.items()})

    def print_row(self, label: str, cells: Mapping[str, object]) -> None:
        """Print a row of a Markdown table, under a new heading if its columns are new."""
        if list(cells) != self._columns:
            self._columns = list(cells)
            self.say("\n" + self._line("Case", self._columns))
            self.say(self._line("---", ["---"] * len(cells)))
        title = f"{self._case}, {label}" if label else self._case
        self.say(self._line(title, [_text(x) for x in cells.values()]))

    def require(
        self, name: str, value: float, at_least: float = -math.inf, at_most: float = math.inf
    ) -> None:
        """Report a figure, and fail the run unless it meets its target. NaN meets none."""
        target = f"at most {at_most:g}" if at_least == -math.inf else f"at least {at_least:g}"
        met = at_least <= value <= at_most
        self.report["cases"][self._case][name] = {"value": value, "target": target, "met": met}
        self.say(f"  => {name}: {_text(value)} ({target}): {'met' if met else 'MISSED'}")
        if not met:
            self.fail(name)

    def fail(self, reason: str) -> None:
        """Make the run end with status 1, because of the current case."""
        self.failures.append(f"{self._case} ({reason})")

    def time(
        self, contenders: Mapping[Name, Callable[[], object]], seconds: float
    ) -> dict[Name, float]:
        """Each contender's seconds a call: on a GPU, the median of runs of about `seconds` each.

        An H100 is limited by power, so work timed right after slower work looks up to 20% faster.
        Each contender therefore first runs untimed for as long as it is timed, in shuffled rounds.
        """
        if not self.on_gpu:
            return {name: mean_seconds(self.world, x, seconds) for name, x in contenders.items()}
        repeats = {}
        for name, call in contenders.items():
            call()
            repeats[name] = math.ceil(seconds / _gpu_seconds(call, 2))

        times: dict[Name, list[float]] = {name: [] for name in contenders}
        shuffler = random.Random(0)
        for _ in range(_ROUNDS):
            for name in shuffler.sample(list(contenders), len(contenders)):
                for _ in range(repeats[name]):
                    contenders[name]()
                times[name].append(_gpu_seconds(contenders[name], repeats[name]))
        return {name: statistics.median(found) for name, found in times.items()}

    def _line(self, title: str, texts: Sequence[str]) -> str:
        widths = [max(len(column), _CELL_WIDTH) for column in self._columns]
        cells = " | ".join(text.rjust(width) for text, width in zip(texts, widths, strict=True))
        return f"| {title:<{_LABEL_WIDTH}} | {cells} |"


def benchmark(
    description: str | None,
    cases: Collection[str],
    *,
    default: Collection[str] | None = None,
    devices: Sequence[str] = ("auto", "cpu", "cuda"),
    distributed: bool = False,
    autograd_thread: bool = False,
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function that takes a `Run` and its own click options.

    Args:
        description: The command's help.
        cases: The names that `--case` takes.
        default: Those that run without `--case`, if not all.
        devices: Those that `--device` takes, the default first.
        distributed: Whether it may run under torchrun.
        autograd_thread: Whether backward passes run on autograd's own thread. A model hands its
            pass to that thread once, and not once for each layer, so most benchmarks do without.
    """

    def decorate(main: Callable[..., None]) -> click.Command:
        @click.command(
            help=description,
            epilog="It exits with 1 if a case fails or misses a target.",
            context_settings={"show_default": True},
            params=click.command()(main).params,
        )
        @several("--case", "selected", of=cases, default=default or cases, help="It may repeat.")
        @click.option("--device", type=click.Choice(devices), default=devices[0])
        @click.option("--json", "json_path", type=Path, help="Also write the results to this file.")
        def command(
            selected: Sequence[str], device: str, json_path: Path | None, **options: Any
        ) -> None:
            if device == "cuda" and not torch.cuda.is_available():
                raise click.ClickException("PyTorch finds no CUDA device, and this run needs one.")
            with (
                launch(device) as world,
                torch.autograd.set_multithreading_enabled(autograd_thread),
            ):
                if world.size > 1 and not distributed:
                    raise click.UsageError("This runs as one process. Start it without torchrun.")
                torch.manual_seed(world.rank)
                run = Run(world, selected, json_path)
                run.say(f"On {run.report['gpu']}, with PyTorch {torch.__version__}.")
                main(run, **options)
            if run.failures:
                sys.exit(f"Failed: {', '.join(run.failures)}")

        return command

    return decorate


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def _gpu_seconds(call: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats
