"""Compare random calls of `attention()` with float64: shapes, options, selections and rings."""

import faulthandler
import json
import math
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import click
import torch

from ring_attention.local_ranks import LocalRanks, RankError
from ring_kernels.choice import BACKENDS, STAND_INS, unsupported_reason
from ring_kernels.contract import Features
from support.fuzz_cases import FuzzCase, FuzzVariant, draw_case, draw_variant
from support.fuzz_run import run_case
from support.fuzz_selections import SparseVariant, draw_sparse_case, draw_sparse_variant
from support.long_forms import pair_short_bands
from support.runner import count


class Verdict(NamedTuple):
    """The largest error as a share of its limit, and why the case failed if it did."""

    share: float
    fault: str | None


def judge(case: FuzzCase, device: torch.device) -> Verdict:
    """Run `case`. An exception is its verdict, unless it has broken the GPU for later cases."""
    pair_short_bands()
    try:
        shares = run_case(case, device)
    except Exception:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return Verdict(math.inf, traceback.format_exc(limit=-3))
    wrong = ", ".join(f"{name} {share:.3g}" for name, share in shares.items() if share > 1)
    return Verdict(max(shares.values()), f"error / limit: {wrong}" if wrong else None)


def _judge_or_exit(case: FuzzCase, device: torch.device, patience: float) -> Verdict:
    """Run `case` in a worker process, which exits with a traceback if the case hangs."""
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(patience, exit=True)
    if device.type == "cuda" and torch.cuda.memory_reserved() > 2**31:  # Workers share the GPU.
        torch.cuda.empty_cache()
    verdict = judge(case, device)
    faulthandler.cancel_dump_traceback_later()
    return verdict


@click.command(context_settings={"show_default": True})
@count("--cases", default=200, help="The number of calls in all.")
@count("--variants", default=8, help="The number of kernel variants that the calls share.")
@click.option("--sparse", default=0.25, help="The share of the variants that have selections.")
@click.option("--seed", default=0, help="The seed of the random calls.")
@count("--longest", default=1500, help="The most tokens in a sequence.")
@click.option(
    "--backend",
    "backends",
    type=click.Choice([*BACKENDS, *STAND_INS]),
    multiple=True,
    show_default="each GPU backend that runs here, and cuda:long, or else the reference",
    help="A backend to test. Repeat it for several.",
)
@click.option("--device", "where", default="cuda" if torch.cuda.is_available() else "cpu")
@count("--jobs", default=1, help="The number of worker processes.")
@click.option("--seconds", default=math.inf, help="Start no case after this many seconds.")
@click.option("--patience", default=120.0, help="A case counts as hung after this many seconds.")
@click.option("--replay", metavar="JSON", help="Run one case, as a failure prints it.")
def main(
    cases: int,
    variants: int,
    sparse: float,
    seed: int,
    longest: int,
    backends: tuple[str, ...],
    where: str,
    jobs: int,
    seconds: float,
    patience: float,
    replay: str | None,
) -> None:
    """Compare random calls of attention() with float64, and print each that fails."""
    device = torch.device("cuda:0" if where == "cuda" else where)
    if replay:
        shares = run_case(FuzzCase(**json.loads(replay)), device)
        click.echo(f"error / limit: {shares}")
        sys.exit(max(shares.values()) > 1)

    deadline, names = time.monotonic() + seconds, _backends(backends, device)
    idle: SimpleQueue[LocalRanks] = SimpleQueue()
    for _ in range(jobs):
        idle.put(LocalRanks())

    def run_variant(index: int) -> tuple[FuzzVariant | SparseVariant, list[Verdict]]:
        rng, worker, verdicts = random.Random(f"{seed} {index}"), idle.get(), []
        name, selects = names[index * len(names) // variants], (index + 1) * sparse % 1 < sparse
        drawn = draw_sparse_variant(rng, name, device) if selects else None
        variant = drawn or draw_variant(rng, name, device)
        began = time.monotonic()
        for _ in range(index, cases, variants):
            if time.monotonic() > deadline:
                break
            if isinstance(variant, SparseVariant):
                case = draw_sparse_case(rng, variant, longest, device)
            else:
                case = draw_case(rng, variant, longest, device)
            try:
                (verdict,) = worker.run(1, _judge_or_exit, case, device, patience, deadline=None)
            except RankError as error:
                verdict = Verdict(math.inf, f"the worker was lost: {error}")
            if verdict.fault:
                click.echo(f"FAILED {verdict.fault}\n  --replay '{json.dumps(case._asdict())}'")
            verdicts.append(verdict)
        idle.put(worker)
        click.echo(f"{variant}: {_summary(verdicts)}, {time.monotonic() - began:.0f} s")
        return variant, verdicts

    with ThreadPoolExecutor(jobs) as threads:
        found = list(threads.map(run_variant, range(variants)))
    while not idle.empty():
        idle.get().close()
    for name in names:
        own = [x for variant, verdicts in found if variant.backend == name for x in verdicts]
        click.echo(f"{name}: {_summary(own)}")
    sys.exit(any(verdict.fault for _, verdicts in found for verdict in verdicts))


def _backends(asked: tuple[str, ...], device: torch.device) -> list[str]:
    names = asked or (*BACKENDS, "cuda:long")  # Short cases would not reach Hopper's long forms.
    features = Features(torch.float16, 64, 64)
    reasons = {name: unsupported_reason(name, device, features) for name in names}
    for name in asked:
        if reasons[name]:
            raise click.UsageError(f"The backend {name} cannot run: {reasons[name]}.")
    usable = [name for name, reason in reasons.items() if not reason and name != "reference"]
    return list(asked) or usable or ["reference"]


def _summary(verdicts: list[Verdict]) -> str:
    passed = [verdict.share for verdict in verdicts if not verdict.fault]
    return (
        f"{len(verdicts)} cases, {len(verdicts) - len(passed)} failed, "
        f"the others within {max(passed, default=0):.2f} of the limit"
    )


if __name__ == "__main__":
    main()
