"""What a new `Ring` and its causal plan cost one rank, on one core. It needs Linux, and no GPU.

Each case has a new process for each checkout, and those take turns. Time is the median CPU time
over several ranks and draws of documents, and includes building every band. Memory is how far the
process's peak rises: for the first plan, and then over all the plans with their bands, which a
plan's first call would build.
"""

import gc
import json
import os
import resource
import statistics
import sys
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import click

ROOT = Path(__file__).parents[1]
SHAPES = 32, 8, 128, 128, 2  # Heads, K/V heads, both head sizes, and the bytes of an element.


class PlanningCase(NamedTuple):
    ranks: int
    tokens: int  # Of each rank.
    repeats: int
    documents: str | None = None
    rows: int = 1

    def __str__(self) -> str:
        packing = f"{self.rows} x {self.documents} documents" if self.documents else "one document"
        return f"{self.ranks:,} x {self.tokens:,}, {packing}"


class Run(NamedTuple):
    seconds: float
    plan_bytes: int
    built_bytes: int
    strategy: str


CASES = [
    *(PlanningCase(8, 8192, 200, kind) for kind in (None, "short", "long")),
    *(PlanningCase(64, 8192, 20, kind) for kind in (None, "long")),
    PlanningCase(1024, 16384, 3),
    *(PlanningCase(1024, 16384, 3, kind, rows=8) for kind in ("short", "long")),
]


@click.command(help=__doc__)
@click.option(
    "--beside",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another checkout of this project to measure too, such as the last release.",
)
@click.option(
    "--ranks",
    "sizes",
    type=click.Choice(sorted({str(case.ranks) for case in CASES}, key=int)),
    multiple=True,
    help="Run only the cases with so many ranks. It may repeat.",
)
@click.option("--here", hidden=True, help="Run this case for each number on standard input.")
def main(beside: Path | None, sizes: tuple[str, ...], here: str | None) -> None:
    if here is not None:
        _serve(PlanningCase(*json.loads(here)))
        return
    if beside is not None and not (beside / "ring_attention" / "ring.py").is_file():
        raise click.UsageError(f"{beside} has no ring_attention/ring.py. Pass a checkout's root.")
    roots = [ROOT] if beside is None else [ROOT, beside.resolve()]
    click.echo(f"{'ranks x tokens a rank':<38}time ms  plan MB  built MB  strategy  checkout")
    for case in CASES:
        if sizes and str(case.ranks) not in sizes:
            continue
        medians = []
        for root, runs in zip(roots, _take_turns(case, roots), strict=True):
            medians.append(statistics.median(run.seconds for run in runs))
            # A peak never falls, so only the first run can tell the plan from its bands.
            click.echo(
                f"{case!s:<36}{medians[-1] * 1e3:>9,.1f}{runs[0].plan_bytes / 1e6:>9,.0f}"
                f"{runs[-1].built_bytes / 1e6:>10,.0f}  {runs[0].strategy:<10}"
                + ("this" if len(medians) == 1 else f"{root}: {medians[1] / medians[0]:.2f} x")
            )


def _take_turns(case: PlanningCase, roots: list[Path]) -> list[list[Run]]:
    """The runs of `case` in each checkout."""
    command = [sys.executable, __file__, "--here", json.dumps(case)]
    with ExitStack() as stack:
        workers = []
        for root in roots:
            path = os.pathsep.join([str(root), str(root / "kernels")])
            environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            worker = Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True)
            workers.append(stack.enter_context(worker))
        turns = [[_ask(worker, repeat) for worker in workers] for repeat in range(case.repeats)]
    return [list(runs) for runs in zip(*turns, strict=True)]


def _ask(worker: "Popen[str]", repeat: int) -> Run:
    assert worker.stdout is not None
    print(repeat, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise click.ClickException("A checkout failed to plan. Its error is above.")
    return Run(*json.loads(answer))


def _serve(case: PlanningCase) -> None:
    _new_ring_and_plan(case._replace(ranks=4, tokens=256), 0, 0)  # PyTorch loads kernels lazily.
    gc.freeze()  # Or a collection would spend its time on the objects of the imports.
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    for line in sys.stdin:
        click.echo(json.dumps(_new_ring_and_plan(case, int(line), before)))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _new_ring_and_plan(case: PlanningCase, repeat: int, before: int) -> Run:
    """One run in whichever checkout this process imports, which held `before` bytes at first."""
    import ring_attention
    from ring_attention.masks import make_mask
    from ring_attention.transport import Alone

    # The first release has all its modules in one folder, and plans in `jobs`.
    layered = (Path(ring_attention.__file__).parent / "planning").is_dir()
    package = "ring_attention.planning" if layered else "ring_attention"
    cost, workloads = (import_module(f"{package}.{name}") for name in ("cost", "workloads"))
    planner = import_module(f"{package}.planner" if layered else f"{package}.jobs")

    length, boundaries = case.ranks * case.tokens, None
    if case.documents is not None:
        seeds = range(repeat * case.rows, (repeat + 1) * case.rows)
        boundaries = [workloads.draw_documents(case.documents, length, seed) for seed in seeds]
    transport = Alone()  # Planning sends nothing, so the other ranks need not exist.
    transport.rank, transport.size = (case.ranks // 2 + 101 * repeat) % case.ranks, case.ranks

    began = time.process_time()
    sharding = ring_attention.Ring(length, transport, cu_seqlens=boundaries, check=False)._sharding
    mask = make_mask(length, length, True, (None, None), sharding.documents, None)
    held, load = sharding.positions, cost.make_load(case.rows, *SHAPES)
    if layered:
        options = {"rank": transport.rank, "head_split": 1, "strategy": "auto", "load": load}
        plan = planner.plan_rank(mask, held, held, **options)
    else:
        plan, _ = planner._plan(sharding, sharding, mask, load)
    seconds, planned = time.process_time() - began, _peak_bytes()
    began = time.process_time()
    if layered:
        for part in (part for step in plan.steps for part in step.parts):
            assert part.band.ranges.is_cpu
    seconds += time.process_time() - began
    return Run(seconds, max(planned - before, 0), max(_peak_bytes() - before, 0), plan.strategy)


if __name__ == "__main__":
    main()
