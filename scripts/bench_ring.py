"""How much of one device's speed a ring keeps.

    torchrun --nproc-per-node 8 scripts/bench_ring.py    # a real ring
    python scripts/bench_ring.py --emulate 8             # one GPU plays each rank in turn

Efficiency is (the one-device time for the whole sequence / ranks) / the ring's time, for a causal
forward and backward pass.
"""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import click
import torch

from ring_attention import masks
from ring_attention.cli.ring_speed import mean_seconds, time_ring
from ring_attention.launch import World, launch
from ring_attention.planning.workloads import DOCUMENTS, draw_documents, shared_prompt
from ring_attention.transport.base import Wait
from support import ring_measures as measure
from support.emulation import checking_peers
from support.ring_measures import Bench, RingCase

PARTS = (
    "causal",
    "small",
    "long",
    "short",
    "window",
    "tree",
    "split",
    "memory",
    "error",
    "planning",
)
TRANSPORTS = ("group", "peer")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COUNT = click.IntRange(min=1)
_COMPLETIONS = 8  # They take half of the sequence, and the prompt that they share the other half.


class CaseReport(NamedTuple):
    """One case's seconds, and what else is shown of it."""

    ideal: float
    ring: float
    figures: str
    detail: str = ""


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--emulate", type=click.IntRange(min=2), help="The ranks to emulate on one device.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option(
    "--transport",
    "transports",
    type=click.Choice(TRANSPORTS),
    multiple=True,
    default=TRANSPORTS[:1],
    help="The group's own, which on GPUs is NCCL, or peer memory. Repeat it to compare them.",
)
@click.option("--auto-only", is_flag=True, help="Leave out the strategy that 'auto' does not pick.")
@click.option("--tokens", type=click.IntRange(min=32), default=8192, help="On each rank.")
@click.option("--heads", type=COUNT, default=32)
@click.option("--kv-heads", type=COUNT, default=8)
@click.option("--head-size", type=COUNT, default=128)
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="bf16")
@click.option("--backend", default="auto")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--draws", type=COUNT, default=5, help="Of each kind of documents.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    help="Timed, for each contender.",
)
def main(
    emulate: int | None,
    only: Sequence[str],
    transports: Sequence[str],
    auto_only: bool,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: str,
    backend: str,
    device: str,
    draws: int,
    seconds: float,
) -> None:
    # A model hands its backward pass to autograd's thread once, and not once for each layer.
    with (
        launch(device) as world,
        torch.autograd.set_multithreading_enabled(False),
        ExitStack() as stack,
    ):
        if (emulate is None) == (world.size == 1):
            raise click.UsageError("Either run this under torchrun, or pass --emulate N.")
        torch.manual_seed(world.rank)
        bench = Bench(heads, kv_heads, head_size, DTYPES[dtype], world.device, backend, seconds)
        size = emulate or world.size
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        world.say(
            f"{size} {'emulated' if emulate else 'real'} ranks on {name}, {dtype}, {heads} heads "
            f"on {kv_heads} of {head_size}, backend {backend}. Times in ms. *: strategy='auto'."
        )
        report = partial(_real, world)
        if emulate:
            report = partial(_emulated, size, stack.enter_context(checking_peers(size)))
        parts: dict[str, Callable[[], None]] = {
            part: partial(_speeds, world, bench, title, cases, size, report, transports, auto_only)
            for part, (title, cases) in _cases(
                tokens, size, draws, math.gcd(size, kv_heads)
            ).items()
        }
        if emulate:
            parts["memory"] = partial(_memory, bench, tokens, transports)
            parts["error"] = partial(_error, bench, tokens)
            parts["planning"] = partial(_planning, bench, tokens)

        failed = []
        for part in (part for part in only if part in parts):
            began = time.perf_counter()
            try:
                parts[part]()
            except Exception:
                if not emulate:  # The other ranks would wait for this one.
                    raise
                traceback.print_exc()
                failed.append(part)
            world.say(f"  ({time.perf_counter() - began:.1f} s)")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def _cases(tokens: int, size: int, draws: int, split: int) -> dict[str, tuple[str, list[RingCase]]]:
    window = RingCase(tokens, "contiguous", (tokens // 2, 0))
    prompt = tokens * size // 2
    tree = RingCase(tokens, mask=masks.tree(*shared_prompt(prompt, _COMPLETIONS, tokens * size)))
    cases = {
        "causal": (f"causal, {tokens:,} tokens a rank", [RingCase(tokens)]),
        "small": (f"causal, {tokens // 4:,} tokens a rank", [RingCase(tokens // 4)]),
        "window": (f"window {tokens // 2:,}, {tokens:,} tokens a rank, contiguous", [window]),
        "tree": (
            f"a prompt of {prompt:,} with {_COMPLETIONS} completions, {tokens:,} tokens a rank",
            [tree],
        ),
        "split": (
            f"causal, {tokens // 4:,} tokens a rank, head_split={split}",
            [RingCase(tokens // 4, head_split=split)],
        ),
    }
    for kind in DOCUMENTS:
        packings = [draw_documents(kind, tokens * size, seed) for seed in range(draws)]
        title = f"{kind} documents, {tokens:,} tokens a rank"
        cases[kind] = title, [RingCase(tokens, cu_seqlens=boundaries) for boundaries in packings]
    return cases


def _speeds(
    world: World,
    bench: Bench,
    title: str,
    cases: Sequence[RingCase],
    size: int,
    report: Callable[[Bench, RingCase], CaseReport],
    transports: Sequence[str],
    auto_only: bool,
) -> None:
    for transport in transports:
        peers = transport == "peer"
        world.say(title + ", peer memory" * peers)
        carried = [case._replace(peer_memory=peers) for case in cases]
        _speed(world, bench, carried, size, report, auto_only)


def _speed(
    world: World,
    bench: Bench,
    cases: Sequence[RingCase],
    size: int,
    report: Callable[[Bench, RingCase], CaseReport],
    auto_only: bool,
) -> None:
    """Time what `"auto"` picks for each case, and for the first case the other strategy too."""
    efficiencies = []
    for case in cases:
        if case.mask is not None:
            shares = measure.work_shares(bench, case, size)
            world.say(f"  work from {min(shares):.3f} to {max(shares):.3f} of the mean")
        picked = measure.planning(bench, case, 0, size)[1]
        other = "gather" if picked == "ring" else "ring"
        both = case is cases[0] and case.head_split < size and not auto_only
        for strategy in ("auto", other) if both else ("auto",):
            found = report(bench, case._replace(strategy=strategy))
            label = f"{picked}*" if strategy == "auto" else strategy
            world.say(
                f"  {label:<8} efficiency {found.ideal / found.ring:.3f}  "
                f"ideal {found.ideal * 1e3:.2f}  ring {found.ring * 1e3:.2f}  {found.figures}"
                + (found.detail if case is cases[0] else "")
            )
            if strategy == "auto":
                efficiencies.append(found.ideal / found.ring)
    world.say(f"  => efficiency {statistics.mean(efficiencies):.3f}")


def _emulated(size: int, check: Wait, bench: Bench, case: RingCase) -> CaseReport:
    found = measure.emulate(bench, case, size, check)
    figures = (
        f"(device {found.device * 1e3:.2f}, of which a rank alone {found.alone * 1e3:.2f}; "
        f"host {found.host * 1e3:.2f})"
    )
    routes, events, times = found.busiest
    detail = "\n    busiest rank, [while a transfer is in flight | its time on links, its SMs]: "
    for index, (event, before, after) in enumerate(zip(events, [0, *times], times, strict=False)):
        route = routes[event.transfer]
        ending = f"|{route.seconds * 1e3:.2f},{route.blocks}] "
        opening = "+" if event in events[:index] else "["  # A further batch of the same transfer.
        detail += f"{(after - before) * 1e3:.2f}{opening if event.posts else ending}"
    detail += f"{(times[-1] - [0, *times][-2]) * 1e3:.2f}"
    return CaseReport(found.ideal, found.ring, figures, detail)


def _real(world: World, bench: Bench, case: RingCase) -> CaseReport:
    whole = mean_seconds(world, case.whole_call(bench, world.size), bench.seconds)
    found = time_ring(world, partial(case.call, bench), bench.seconds)
    figures = (
        f"compute alone {max(found.kernels) * 1e3:.2f}  transfers alone "
        f"{found.transfers * 1e3:.2f}  overlap {found.overlap:.2f}  host {found.host * 1e3:.2f}"
    )
    return CaseReport(statistics.median(world.gather(whole)) / world.size, found.ring, figures)


def _memory(bench: Bench, tokens: int, transports: Sequence[str]) -> None:
    for peers in (transport == "peer" for transport in transports):
        title = f"peak memory of a rank (reserved, on a GPU), causal, {tokens:,} tokens a rank"
        click.echo(title + ", peer memory" * peers)
        case = RingCase(tokens, peer_memory=peers)
        peaks = {size: measure.peak_bytes(bench, case, size) for size in (4, 8, 16, 64)}
        click.echo("".join(f"  {size} ranks {peak / 1e6:.1f} MB" for size, peak in peaks.items()))
        click.echo(f"  => most / least {max(peaks.values()) / min(peaks.values()):.3f}")


def _error(bench: Bench, tokens: int) -> None:
    click.echo(f"error against float64 of out, dq, dk, dv, causal, {tokens:,} tokens in all")
    bench = bench._replace(heads=2 * bench.heads // bench.kv_heads, kv_heads=2)
    tensors = bench.tensors(tokens)
    rings = [(1, "ring"), (32, "ring"), (32, "gather")]
    rows = [measure.errors(bench, tensors, *ring) for ring in rings]
    for (size, strategy), row in zip(rings, rows, strict=True):
        click.echo(f"  {size:>2} ranks, {strategy:<7}" + "".join(f" {x:.3e}" for x in row))
    worst = max(x / alone for row in rows[1:] for x, alone in zip(row, rows[0], strict=True))
    click.echo(f"  => worst ratio to one device {worst:.3f}")


def _planning(bench: Bench, tokens: int) -> None:
    click.echo(f"a new layout and its plan, {tokens:,} tokens a rank, median of 15 draws")
    for size in (8, 64):
        for kind in DOCUMENTS:
            cases = [
                RingCase(tokens, cu_seqlens=draw_documents(kind, tokens * size, s))
                for s in range(15)
            ]
            times = [measure.planning(bench, c, i % size, size)[0] for i, c in enumerate(cases)]
            click.echo(f"  => {size} ranks, {kind} documents {statistics.median(times) * 1e3:.2f}")


if __name__ == "__main__":
    main()
