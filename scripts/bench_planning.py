"""What a new `Ring` and its causal plan cost one rank, on one core. It needs Linux, and no GPU.

Each case has a new process. Time is the median CPU time over several ranks and draws of documents,
and includes building every band. Memory is how far the process's peak rises: for the first plan,
and then over all the plans with their bands, which a plan's first call would build.
"""

import gc
import statistics
import time
from typing import Any, NamedTuple

from ring_attention import Ring
from ring_attention.local_ranks import LocalRanks
from ring_attention.masks import make_mask
from ring_attention.planning.machine import NODE_SIZE, machine_of
from ring_attention.planning.planner import Problem, choose, plan_rank
from ring_attention.planning.schedule import Load
from ring_attention.planning.workloads import draw_documents
from ring_attention.transport import Alone
from support.host_memory import peak_resident_bytes, resident_bytes
from support.runner import Run, benchmark

SHAPES = 32, 8, 128, 128, 2  # Heads, K/V heads, both head sizes, and the bytes of an element.


class PlanningCase(NamedTuple):
    ranks: int
    tokens: int  # Of each rank.
    repeats: int
    documents: str | None = None
    rows: int = 1


class Planned(NamedTuple):
    seconds: float
    peak_bytes: int  # Before the bands were built.
    strategy: str


CASES = {
    "8": PlanningCase(8, 8192, 200),
    "8-short": PlanningCase(8, 8192, 200, "short"),
    "8-long": PlanningCase(8, 8192, 200, "long"),
    "64": PlanningCase(64, 8192, 20),
    "64-long": PlanningCase(64, 8192, 20, "long"),
    "1024": PlanningCase(1024, 16384, 3),
    "1024-short": PlanningCase(1024, 16384, 3, "short", rows=8),
    "1024-long": PlanningCase(1024, 16384, 3, "long", rows=8),
}


def measure(case: PlanningCase) -> dict[str, Any]:
    """The figures of `case`, for a process that has done nothing else."""
    _new_ring_and_plan(case._replace(ranks=4, tokens=256), 0)  # PyTorch loads kernels lazily.
    gc.freeze()  # Or a collection would spend its time on the objects of the imports.
    before = resident_bytes()
    plans = [_new_ring_and_plan(case, repeat) for repeat in range(case.repeats)]
    return {
        "time_ms": statistics.median(plan.seconds for plan in plans) * 1e3,
        # A peak never falls, so only the first plan can be told from its bands.
        "plan_MB": max(plans[0].peak_bytes - before, 0) / 1e6,
        "with_bands_MB": max(peak_resident_bytes() - before, 0) / 1e6,
        "strategy": plans[0].strategy,
    }


def _new_ring_and_plan(case: PlanningCase, repeat: int) -> Planned:
    length, boundaries = case.ranks * case.tokens, None
    if case.documents is not None:
        seeds = range(repeat * case.rows, (repeat + 1) * case.rows)
        boundaries = [draw_documents(case.documents, length, seed) for seed in seeds]
    rank = (case.ranks // 2 + 101 * repeat) % case.ranks
    transport = Alone()  # Planning sends nothing, so the other ranks need not exist.
    transport.rank, transport.size = rank, case.ranks

    began = time.process_time()
    sharding = Ring(length, transport, cu_seqlens=boundaries, check=False)._sharding
    mask = make_mask(length, length, True, (None, None), sharding.documents, None)
    held, machine = sharding.positions, machine_of(r // NODE_SIZE for r in range(case.ranks))
    choice = choose(Problem(mask, held, held, Load(case.rows, *SHAPES), machine))
    plan = plan_rank(choice, rank).plan
    peak_bytes = peak_resident_bytes()
    for part in (part for block in plan.blocks for part in block.parts):
        assert part.band.ranges.is_cpu  # This builds the band.
    return Planned(time.process_time() - began, peak_bytes, choice.schedule.strategy)


@benchmark(__doc__, CASES, devices=["cpu"])
def main(run: Run) -> None:
    def in_a_new_process(name: str) -> None:
        with LocalRanks() as ranks:
            (figures,) = ranks.run(1, measure, CASES[name], deadline=None)
        run.row(**figures)

    run.each(in_a_new_process)


if __name__ == "__main__":
    main()
