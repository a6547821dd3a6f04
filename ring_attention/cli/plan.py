"""`ring-attention plan`: compare layouts and strategies before renting the GPUs."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import click
import torch

from ring_attention.masks import make_mask
from ring_attention.planning.cost import Speeds
from ring_attention.planning.forecast import Forecast, Setup, forecast
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.planning.workloads import DOCUMENTS, draw_documents
from ring_attention.ring import MAX_LENGTH

_NAMED = tuple(layout for layout in LAYOUTS if layout != "auto")
_COUNT = click.IntRange(min=1)
_SPEED = click.FloatRange(min=0, min_open=True)
_ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
_LABELLED_RANKS = 16


def _tokens(text: str) -> int:
    found = re.fullmatch(r"(\d+)([km]?)", text.strip().lower().replace("_", ""))
    if not found:
        raise ValueError(f"{text!r} is no number of tokens. Write, say, 4096, 64k or 1M.")
    return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]


@click.command()
@click.option("--seq-len", type=_tokens, default="64k", metavar="TOKENS", help="As 4096, 64k, 1M.")
@click.option("--ranks", type=_COUNT, default=8)
@click.option("--heads", type=_COUNT, default=32)
@click.option("--kv-heads", type=_COUNT, default=8)
@click.option("--head-size", type=_COUNT, default=128)
@click.option("--dtype", type=click.Choice(list(_ITEMSIZES)), default="bf16")
@click.option("--causal/--no-causal", default=True)
@click.option("--window", type=_tokens, metavar="TOKENS", help="How far a query sees each way.")
@click.option("--documents", help="Packing: 'short' or 'long' to draw them, or lengths: 48k,16k.")
@click.option("--seed", default=0, help="For drawn documents.")
@click.option("--head-split", type=_COUNT, default=1)
@click.option("--layout", "layouts", type=click.Choice(_NAMED), multiple=True, default=_NAMED)
@click.option("--tflops", type=_SPEED, default=600.0, help="The kernel's speed on one device.")
@click.option("--link", type=_SPEED, default=400.0, help="A rank's GB/s each way: 400 Gb/s is 50.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw who computes what at each step, to a .png, .svg or .pdf file.",
)
def plan(
    seq_len: int,
    ranks: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: str,
    causal: bool,
    window: int | None,
    documents: str | None,
    seed: int,
    head_split: int,
    layouts: Sequence[str],
    tflops: float,
    link: float,
    plot: Path | None,
) -> None:
    """Model one layer's forward and backward pass in each layout and strategy."""
    if not 1 <= seq_len <= MAX_LENGTH:
        raise click.UsageError(f"--seq-len is {seq_len}. Use 1 to {MAX_LENGTH}.")
    if not math.isfinite(tflops + link):
        raise click.UsageError(f"--tflops is {tflops} and --link is {link}. Use finite speeds.")
    if heads % kv_heads:
        raise click.UsageError(f"--kv-heads {kv_heads} must divide --heads {heads}.")
    if ranks % head_split or kv_heads % head_split:
        raise click.UsageError(
            f"--head-split {head_split} must divide --ranks {ranks} and --kv-heads {kv_heads}."
        )
    packed = None if documents is None else (tuple(_boundaries(documents, seq_len, seed)),)
    mask = make_mask(seq_len, seq_len, causal, (window, window), packed, None)
    speeds = Speeds(tflops * 1e12, link * 1e9)
    setup = Setup(mask, ranks, head_split, heads, kv_heads, head_size, _ITEMSIZES[dtype], speeds)
    forecasts = [found for layout in layouts for found in forecast(setup, layout)]

    click.echo(
        f"Modelled, not measured: {seq_len:,} tokens on {ranks:,} ranks, forward and backward"
    )
    click.echo("layout      strategy  steps  balance   sent MB  memory MB    time ms  efficiency")
    for row in forecasts:
        strategy = row.schedule.strategy + "*" * row.automatic
        click.echo(
            f"{row.layout:<12}{strategy:<8}{len(row.schedule.hops):>7}{row.balance:>9.2f}"
            f"{row.bytes_sent / 1e6:>10,.0f}{row.memory / 1e6:>11,.0f}{row.seconds * 1e3:>11,.2f}"
            f"{row.efficiency:>12.2f}"
        )
    click.echo("* The choice of strategy='auto'. Bytes and memory are those of the busiest rank.")
    if plot is not None:
        _draw(forecasts, plot)


def _boundaries(documents: str, length: int, seed: int) -> list[int]:
    if documents in DOCUMENTS:
        return draw_documents(documents, length, seed)
    try:
        boundaries = [0, *accumulate(map(_tokens, documents.split(",")))]
    except ValueError as error:
        raise click.UsageError(f"--documents takes 'short', 'long' or lengths: {error}") from None
    if boundaries[-1] != length:
        raise click.UsageError(f"--documents add up to {boundaries[-1]}, not --seq-len {length}.")
    return boundaries


def _draw(forecasts: Sequence[Forecast], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise click.ClickException("--plot needs: pip install 'ring-attention[plot]'") from None

    figure = Figure(figsize=(11, 1.7 * len(forecasts)), layout="constrained")
    panels = figure.subplots(len(forecasts) // 2, 2, squeeze=False)
    for panel, row in zip(panels.flat, forecasts, strict=True):
        work = torch.tensor(row.schedule.work, dtype=torch.float64).T
        share = work / work.sum(1).mean().clamp(min=1)
        image = panel.imshow(share.tolist(), cmap="Blues", aspect="auto", vmin=0)
        figure.colorbar(image, label="work / a rank's mean total")
        title = f"{row.layout}, {row.schedule.strategy}: modelled efficiency {row.efficiency:.2f}"
        panel.set(title=title, xlabel="step (in the cells: whose keys)", ylabel="rank")
        panel.locator_params(integer=True, min_n_ticks=1)
        if len(work) > _LABELLED_RANKS:
            continue
        for rank in range(len(work)):
            for step, hops in enumerate(row.schedule.hops):
                owners = sorted((rank - hop) % len(work) for hop in hops)
                label = " ".join(str(owner) for owner in owners if row.demand.keys[owner][rank])
                colour = "white" if share[rank, step] > share.max() / 2 else "black"
                panel.text(step, rank, label, ha="center", va="center", color=colour, size=8)
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot write {path}: {error}") from None
