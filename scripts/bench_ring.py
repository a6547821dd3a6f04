"""How much of one device's speed a ring keeps.

\b
    torchrun --nproc-per-node 8 scripts/bench_ring.py    # a real ring
    python scripts/bench_ring.py --emulate 8             # one GPU plays each rank in turn

Efficiency is (the one-device time for the whole sequence / ranks) / the ring's time, for a causal
forward and backward pass. A star marks the strategy that "auto" picks.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import click
import torch

from ring_attention import masks
from ring_attention.cli.ring_speed import mean_seconds, time_ring
from ring_attention.planning.workloads import DOCUMENTS, draw_documents, shared_prompt
from ring_attention.transport.check.agreement import Wait
from support import ring_measures as measure
from support.emulation import checking_peers
from support.ring_measures import Bench, RingCase
from support.runner import Run, benchmark, count, seconds_option, several, switch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COMPLETIONS = 8  # They take half of the sequence, and the prompt that they share the other half.
PLANS = 15  # The draws of documents whose planning is timed.


class Setup(NamedTuple):
    """What all cases share."""

    bench: Bench
    size: int
    check: Wait | None  # The ranks' check of an emulated ring. A real ring has none here.
    tokens: int  # On each rank.
    draws: int
    transports: Sequence[str]
    auto_only: bool

    def documents(self, kind: str) -> list[RingCase]:
        length = self.tokens * self.size
        packings = (draw_documents(kind, length, seed) for seed in range(self.draws))
        return [RingCase(self.tokens, cu_seqlens=boundaries) for boundaries in packings]

    def tree(self) -> list[RingCase]:
        length = self.tokens * self.size
        mask = masks.tree(*shared_prompt(length // 2, COMPLETIONS, length))
        return [RingCase(self.tokens, mask=mask)]


# The rings whose speed is measured. Documents have one for each draw.
SPEEDS: dict[str, Callable[[Setup], list[RingCase]]] = {
    "causal": lambda x: [RingCase(x.tokens)],
    "medium": lambda x: [RingCase(x.tokens // 2)],
    "small": lambda x: [RingCase(x.tokens // 4)],
    "long": lambda x: x.documents("long"),
    "short": lambda x: x.documents("short"),
    "window": lambda x: [RingCase(x.tokens, "contiguous", (x.tokens // 2, 0))],
    "tree": Setup.tree,
    "split": lambda x: [RingCase(x.tokens // 4, head_split=math.gcd(x.size, x.bench.kv_heads))],
}


def speed(run: Run, setup: Setup, transport: str, cases: Sequence[RingCase]) -> None:
    """Time what `"auto"` picks for each draw, and for the first draw the other strategy too."""
    bench, size, efficiencies = setup.bench, setup.size, []
    for draw, case in enumerate(cases):
        case = case._replace(peer_memory=transport == "peer")
        label = f"{transport}, draw {draw}" if len(cases) > 1 else transport
        if case.mask is not None:
            shares = measure.work_shares(bench, case, size)
            run.say(f"  work from {min(shares):.3f} to {max(shares):.3f} of the mean")
        picked = measure.planning(bench, case, 0, size)[1]
        efficiencies.append(time_case(run, setup, f"{label}, {picked.strategy}*", case, draw == 0))
        run.say(f"  {picked}")
        if draw == 0 and picked.head_split < size and not setup.auto_only:
            other = "gather" if picked.strategy == "ring" else "ring"
            time_case(run, setup, f"{label}, {other}", case._replace(strategy=other), True)
    if len(cases) > 1:
        run.row(transport, mean_efficiency=statistics.mean(efficiencies))


def time_case(run: Run, setup: Setup, label: str, case: RingCase, in_detail: bool) -> float:
    """Report the times of `case`, and return its efficiency."""
    bench, world = setup.bench, run.world
    if setup.check is not None:
        emulated = measure.emulate(bench, case, setup.size, setup.check)
        run.row(label, tokens=case.tokens, **emulated.figures())
        if in_detail:
            run.say(f"  {emulated.describe_busiest()}")
        return emulated.ideal / emulated.ring
    whole = mean_seconds(world, case.whole_call(bench, world.size), bench.seconds)
    found = time_ring(world, partial(case.call, bench), bench.seconds)
    ideal = statistics.median(world.gather(whole)) / world.size
    run.row(
        label,
        tokens=case.tokens,
        efficiency=ideal / found.ring,
        ideal_ms=ideal * 1e3,
        ring_ms=found.ring * 1e3,
        compute_alone_ms=max(found.kernels) * 1e3,
        transfers_alone_ms=found.transfers * 1e3,
        overlap=found.overlap,
        host_ms=found.host * 1e3,
    )
    return ideal / found.ring


def memory(run: Run, setup: Setup) -> None:
    """A rank's peak, which on a GPU is that of reserved memory, in rings of several sizes."""
    for transport in setup.transports:
        case = RingCase(setup.tokens, peer_memory=transport == "peer")
        peaks = {n: measure.peak_bytes(setup.bench, case, n) / 1e6 for n in (4, 8, 16, 64)}
        columns = {f"{size}_ranks_MB": peak for size, peak in peaks.items()}
        run.row(transport, **columns, most_over_least=max(peaks.values()) / min(peaks.values()))


def error(run: Run, setup: Setup) -> None:
    """The error against float64, on a sequence of one rank's tokens."""
    bench = setup.bench._replace(heads=2 * setup.bench.heads // setup.bench.kv_heads, kv_heads=2)
    tensors = bench.tensors(setup.tokens)
    rings = {"one device": (1, "ring"), "ring of 64": (64, "ring"), "gather of 64": (64, "gather")}
    rows = {label: measure.errors(bench, tensors, *ring) for label, ring in rings.items()}
    for label, (out, dq, dk, dv) in rows.items():
        worst = max(x / alone for x, alone in zip(rows[label], rows["one device"], strict=True))
        run.row(label, out=out, dq=dq, dk=dk, dv=dv, worst_over_one_device=worst)


def planning(run: Run, setup: Setup) -> None:
    """The median time of a new layout and its plan."""
    for size in (8, 64):
        for kind in DOCUMENTS:
            cases = enumerate(setup._replace(size=size, draws=PLANS).documents(kind))
            times = [measure.planning(setup.bench, case, i % size, size)[0] for i, case in cases]
            run.row(f"{size} ranks, {kind} documents", plan_ms=statistics.median(times) * 1e3)


def batch(run: Run, setup: Setup) -> None:
    """The host's time for a new batch of long documents, on one device and on an emulated rank."""
    for size, tokens in ((1, 4 * setup.tokens), (8, setup.tokens), (64, setup.tokens)):
        cases = setup._replace(size=size, tokens=tokens, draws=PLANS).documents("long")
        new, again = measure.new_batch_seconds(setup.bench, cases, size)
        run.row(f"{size} ranks", tokens=tokens, new_ms=new * 1e3, again_ms=again * 1e3)


EMULATED_ONLY = {"memory": memory, "error": error, "planning": planning, "batch": batch}


@benchmark(__doc__, [*SPEEDS, *EMULATED_ONLY], distributed=True)
@count("--emulate", default=None, least=2, help="The ranks to emulate on one device.")
@several(
    "--transport",
    "transports",
    of=("group", "peer"),
    default=["group"],
    help="The group's own, which on GPUs is NCCL, or peer memory. Repeat it to compare them.",
)
@switch("--auto-only", help="Leave out the strategy that 'auto' does not pick.")
@count(
    "--tokens",
    default=8192,
    least=32,
    help="On each rank. Medium takes half, small and split a quarter.",
)
@count("--draws", default=5, help="Of each kind of documents.")
@count("--heads", default=32, help="Query heads.")
@count("--kv-heads", default=8, help="K/V heads.")
@count("--head-size", default=128, help="Of q, k and v.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="bf16")
@click.option("--backend", default="auto")
@seconds_option(1.0)
def main(
    run: Run,
    emulate: int | None,
    transports: Sequence[str],
    auto_only: bool,
    tokens: int,
    draws: int,
    dtype: str,
    **shared: Any,
) -> None:
    if (emulate is None) == (run.world.size == 1):
        raise click.UsageError("Either run this under torchrun, or pass --emulate N.")
    bench = Bench(dtype=DTYPES[dtype], device=run.device, **shared)
    size = emulate or run.world.size
    run.say(
        f"{size} {'emulated' if emulate else 'real'} ranks, {dtype}, {bench.heads} heads on "
        f"{bench.kv_heads} of {bench.head_size}, backend {bench.backend}."
    )

    def measure_case(name: str) -> None:
        if name in SPEEDS:
            for transport in transports:
                speed(run, setup, transport, SPEEDS[name](setup))
        elif emulate:
            EMULATED_ONLY[name](run, setup)
        else:
            run.say(f"The case {name} is left out, since it needs --emulate.")

    with checking_peers(size) if emulate else nullcontext() as check:
        setup = Setup(bench, size, check, tokens, draws, transports, auto_only)
        run.each(measure_case)


if __name__ == "__main__":
    main()
