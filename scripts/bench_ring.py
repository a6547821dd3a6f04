"""How much of one device's speed a ring keeps.

    torchrun --nproc-per-node 8 scripts/bench_ring.py    # a real ring
    python scripts/bench_ring.py --emulate 8             # one GPU plays each rank in turn

Efficiency is (the one-device time for the whole sequence / ranks) / the ring's time, for a causal
forward and backward pass.
"""

import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import click
import torch

from ring_attention.launch import World, launch
from ring_attention.planning.workloads import DOCUMENTS, draw_documents
from support import ring_measures as measure
from support.ring_measures import Bench, Case

PARTS = ("causal", "small", "long", "short", "window", "memory", "error", "planning")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COUNT = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--emulate", type=click.IntRange(min=2), help="The ranks to emulate on one device.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS)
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
    default=0.2,
    help="Timed, for each contender.",
)
def main(
    emulate: int | None,
    only: Sequence[str],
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
    with launch(device) as world, torch.autograd.set_multithreading_enabled(False):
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
        report = _emulated if emulate else _real
        parts: dict[str, Callable[[], None]] = {
            part: partial(_speed, world, bench, title, cases, size, report)
            for part, (title, cases) in _cases(tokens, size, draws).items()
        }
        if emulate:
            parts["memory"] = partial(_memory, bench, tokens)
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


def _cases(tokens: int, size: int, draws: int) -> dict[str, tuple[str, list[Case]]]:
    window = Case(tokens, "contiguous", (tokens // 2, 0))
    cases = {
        "causal": (f"causal, {tokens:,} tokens a rank", [Case(tokens)]),
        "small": (f"causal, {tokens // 4:,} tokens a rank", [Case(tokens // 4)]),
        "window": (f"window {tokens // 2:,}, {tokens:,} tokens a rank, contiguous", [window]),
    }
    for kind in DOCUMENTS:
        packings = [draw_documents(kind, tokens * size, seed) for seed in range(draws)]
        title = f"{kind} documents, {tokens:,} tokens a rank"
        cases[kind] = title, [Case(tokens, cu_seqlens=boundaries) for boundaries in packings]
    return cases


def _speed(
    world: World,
    bench: Bench,
    title: str,
    cases: Sequence[Case],
    size: int,
    report: Callable[[Bench, Case, int, str], tuple[float, str, str]],
) -> None:
    """Time what `"auto"` picks for each case, and for the first case the other strategy too."""
    world.say(title)
    efficiencies = []
    for case in cases:
        ideal = measure.one_device_seconds(bench, case, size) / size
        picked = measure.planning(bench, case, 0, size)[1]
        other = "gather" if picked == "ring" else "ring"
        for strategy in ("auto", other) if case is cases[0] else ("auto",):
            seconds, figures, detail = report(bench, case, size, strategy)
            label = f"{picked}*" if strategy == "auto" else strategy
            world.say(
                f"  {label:<8} efficiency {ideal / seconds:.3f}  ideal {ideal * 1e3:.2f}  "
                f"ring {seconds * 1e3:.2f}  {figures}{detail if case is cases[0] else ''}"
            )
            if strategy == "auto":
                efficiencies.append(ideal / seconds)
    world.say(f"  => efficiency {statistics.mean(efficiencies):.3f}")


def _emulated(bench: Bench, case: Case, size: int, strategy: str) -> tuple[float, str, str]:
    found = measure.emulate(bench, case, size, strategy)
    turns = " ".join("{:.2f}+{:.2f}|{:.2f}".format(*(s * 1e3 for s in t)) for t in found.slowest)
    figures = (
        f"= kernels {found.kernels * 1e3:.2f} + between {found.between * 1e3:.2f} + waiting "
        f"{(found.ring - found.kernels - found.between) * 1e3:.2f}  (host {found.host * 1e3:.2f})"
    )
    return found.ring, figures, f"\n    busiest rank, between+kernel|copy: {turns}"


def _real(bench: Bench, case: Case, size: int, strategy: str) -> tuple[float, str, str]:
    compute, transfer, ring = measure.real_seconds(bench, case, strategy)
    return ring, f"compute alone {compute * 1e3:.2f}  transfers alone {transfer * 1e3:.2f}", ""


def _memory(bench: Bench, tokens: int) -> None:
    click.echo(f"peak memory of a rank, causal, {tokens:,} tokens a rank")
    peaks = {size: measure.peak_bytes(bench, Case(tokens), size) for size in (4, 8, 16, 64)}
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
    click.echo(f"a new Ring and its plan, {tokens:,} tokens a rank, median of 15 draws")
    for size in (8, 64):
        for kind in DOCUMENTS:
            cases = [
                Case(tokens, cu_seqlens=draw_documents(kind, tokens * size, s)) for s in range(15)
            ]
            times = [measure.planning(bench, c, i % size, size)[0] for i, c in enumerate(cases)]
            click.echo(f"  => {size} ranks, {kind} documents {statistics.median(times) * 1e3:.2f}")


if __name__ == "__main__":
    main()
