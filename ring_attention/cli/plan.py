"""`ring-attention plan`: compare layouts and strategies before renting the GPUs."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import click

from ring_attention import masks
from ring_attention.cli.arguments import tokens
from ring_attention.masks.mask import MAX_LENGTH, make_mask
from ring_attention.masks.rules import bind
from ring_attention.planning.cost import Split
from ring_attention.planning.fabric import Rates
from ring_attention.planning.forecast import MAX_SHARD, Forecast, Setup, forecast
from ring_attention.planning.hardware import NODE_SIZE, Hardware
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.planning.workloads import DOCUMENTS, draw_documents, shared_prompt
from ring_attention.runtime.head_split import choose_chunks

_NAMED = tuple(layout for layout in LAYOUTS if layout != "auto")
_COUNT = click.IntRange(min=1)
_RANKS = click.IntRange(1, 2**14)
_SIZE = click.IntRange(1, 2**16)
_SPEED = click.FloatRange(1e-6, 1e9)
_H100 = Hardware()
_ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
_LABELLED_RANKS = 16
_COMPLETIONS = 8


@click.command()
@click.option("--seq-len", type=tokens, default="64k", metavar="TOKENS", help="As 4096, 64k, 1M.")
@click.option("--ranks", type=_RANKS, default=8)
@click.option("--heads", type=_SIZE, default=32)
@click.option("--kv-heads", type=_SIZE, default=8)
@click.option("--head-size", type=_SIZE, default=128)
@click.option("--dtype", type=click.Choice(list(_ITEMSIZES)), default="bf16")
@click.option("--causal/--no-causal", default=True)
@click.option("--window", type=tokens, metavar="TOKENS", help="How far a query sees each way.")
@click.option("--documents", help="Packing: 'short' or 'long' to draw them, or lengths: 48k,16k.")
@click.option(
    "--prompt",
    type=tokens,
    metavar="TOKENS",
    help="A prompt that the completions share. They divide the rest of the sequence equally.",
)
@click.option(
    "--completions", type=_SIZE, help=f"Of the shared prompt. The default is {_COMPLETIONS}."
)
@click.option("--seed", default=0, help="For drawn documents.")
@click.option("--head-split", type=_COUNT, default=1)
@click.option("--layout", "layouts", type=click.Choice(_NAMED), multiple=True, default=_NAMED)
@click.option(
    "--tflops",
    type=_SPEED,
    default=_H100.forward_flops / 1e12,
    help="The forward kernel's speed on whole tiles. The backward kernel's follows it.",
)
@click.option("--node-size", type=_COUNT, default=NODE_SIZE, help="How many ranks share a node.")
@click.option(
    "--link",
    type=_SPEED,
    help="A rank's GB/s each way. The default is 300 within a node, and 50 between nodes.",
)
@click.option("--network", type=_SPEED, help="The same, only between nodes: 400 Gb/s is 50.")
@click.option("--peer-memory", is_flag=True, help="Copy within a node, as Ring(peer_memory=True).")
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
    prompt: int | None,
    completions: int | None,
    seed: int,
    head_split: int,
    layouts: Sequence[str],
    tflops: float,
    node_size: int,
    link: float | None,
    network: float | None,
    peer_memory: bool,
    plot: Path | None,
) -> None:
    """Model one layer's forward and backward pass in each layout and strategy."""
    if not 1 <= seq_len <= MAX_LENGTH:
        raise click.UsageError(f"--seq-len is {seq_len}. Use 1 to {MAX_LENGTH}.")
    for name, speed in (("--tflops", tflops), ("--link", link), ("--network", network)):
        if speed is not None and not math.isfinite(speed):
            raise click.UsageError(f"{name} is {speed}. Use a finite speed.")
    if heads % kv_heads:
        raise click.UsageError(f"--kv-heads {kv_heads} must divide --heads {heads}.")
    if ranks % head_split or kv_heads % head_split:
        raise click.UsageError(
            f"--head-split {head_split} must divide --ranks {ranks} and --kv-heads {kv_heads}."
        )
    if (shard := seq_len * head_split // ranks) > MAX_SHARD:
        raise click.UsageError(
            f"A rank would attend with {shard:,} queries, and the model takes up to {MAX_SHARD:,}. "
            "Use more --ranks, or a smaller --seq-len or --head-split."
        )
    packed = None if documents is None else (tuple(_boundaries(documents, seq_len, seed)),)
    if prompt is None and completions is not None:
        raise click.UsageError("--completions share a prompt. Give its length as --prompt.")
    if prompt is not None and (packed is not None or not causal):
        raise click.UsageError(
            "--prompt is one causal tree. Leave out --documents and --no-causal."
        )
    tree = None
    if prompt is not None:
        tree = _shared_prompt(prompt, completions or _COMPLETIONS, seq_len)._rule
    mask = bind(tree, make_mask(seq_len, seq_len, causal, (window, window), packed, None))
    itemsize, split = _ITEMSIZES[dtype], Split()
    if head_split > 1:
        q_bytes, in_ring = seq_len // ranks * heads * head_size * itemsize, head_split < ranks
        chunks = choose_chunks(heads // head_split, kv_heads // head_split, q_bytes, in_ring)
        split = Split(head_split, len(chunks))
    machines = node_size, _rates(link, network), _hardware(tflops)
    setup = Setup(mask, ranks, heads, kv_heads, head_size, itemsize, split, *machines, peer_memory)
    forecasts = [found for layout in layouts for found in forecast(setup, layout)]

    click.echo(
        f"Modelled, not measured: {seq_len:,} tokens on {ranks:,} ranks, forward and backward"
    )
    click.echo("layout      strategy  steps  balance   sent MB  memory MB    time ms  efficiency")
    for row in forecasts:
        strategy = row.schedule.strategy + "*" * row.automatic
        click.echo(
            f"{row.layout:<12}{strategy:<8}{len(row.schedule.hops):>7}{row.balance:>9.2f}"
            f"{row.bytes_sent / 1e6:>10,.0f}{row.memory / 1e6:>11,.0f}"
            f"{row.prediction.seconds * 1e3:>11,.2f}{row.prediction.efficiency:>12.2f}"
        )
    click.echo("* The choice of strategy='auto'. Bytes and memory are those of the busiest rank.")
    if plot is not None:
        _draw(forecasts, plot)


def _rates(link: float | None, network: float | None) -> Rates:
    rates = Rates() if link is None else Rates(nvlink=link * 1e9, network=link * 1e9)
    return rates if network is None else rates._replace(network=network * 1e9)


def _hardware(tflops: float) -> Hardware:
    forward = tflops * 1e12
    backward = forward * _H100.backward_flops / _H100.forward_flops
    return Hardware(forward_flops=forward, backward_flops=backward)


def _boundaries(documents: str, length: int, seed: int) -> list[int]:
    if documents in DOCUMENTS:
        return draw_documents(documents, length, seed)
    try:
        boundaries = [0, *accumulate(map(tokens, documents.split(",")))]
    except ValueError as error:
        raise click.UsageError(f"--documents takes 'short', 'long' or lengths: {error}") from None
    if boundaries[-1] != length:
        raise click.UsageError(f"--documents add up to {boundaries[-1]}, not --seq-len {length}.")
    return boundaries


def _shared_prompt(prompt: int, completions: int, length: int) -> masks.Pattern:
    if prompt + completions > length:
        raise click.UsageError(
            f"--prompt {prompt} leaves no token for each of {completions} completions. "
            f"Use a longer --seq-len than {length}, which counts the prompt and all completions."
        )
    return masks.tree(*shared_prompt(prompt, completions, length))


def _draw(forecasts: Sequence[Forecast], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise click.ClickException("--plot needs: pip install 'ring-attention[plot]'") from None

    figure = Figure(figsize=(11, 1.7 * len(forecasts)), layout="constrained")
    panels = figure.subplots(len(forecasts) // 2, 2, squeeze=False)
    for panel, row in zip(panels.flat, forecasts, strict=True):
        steps, samples = row.schedule.hops, row.samples
        work = [[sum(sample.pairs[hop] for hop in hops) for hops in steps] for sample in samples]
        mean = max(sum(map(sum, work)) / len(work), 1)
        shares = [[pairs / mean for pairs in by_step] for by_step in work]
        image = panel.imshow(shares, cmap="Blues", aspect="auto", vmin=0)
        figure.colorbar(image, label="work / a rank's mean total")
        efficiency = row.prediction.efficiency
        title = f"{row.layout}, {row.schedule.strategy}: modelled efficiency {efficiency:.2f}"
        panel.set(title=title, xlabel="step (in the cells: whose keys)", ylabel="rank")
        panel.locator_params(integer=True, min_n_ticks=1)
        ticks = range(0, len(samples), -(-len(samples) // _LABELLED_RANKS))
        panel.set_yticks(ticks, [str(samples[index].rank) for index in ticks])
        if len(samples[0].pairs) > _LABELLED_RANKS:  # In so small a ring, all ranks are sampled.
            continue
        dark = max(map(max, shares)) / 2
        for rank, sample in enumerate(samples):
            for step, hops in enumerate(steps):
                read = (hop for hop in hops if sample.fetched[hop] or sample.pairs[hop])
                label = " ".join(map(str, sorted((rank - hop) % len(samples) for hop in read)))
                colour = "white" if shares[rank][step] > dark else "black"
                panel.text(step, rank, label, ha="center", va="center", color=colour, size=8)
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot write {path}: {error}") from None
