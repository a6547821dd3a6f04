"""`ring-attention plan`: compare layouts, or see whether a model fits, before renting the GPUs."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import click
from click.core import ParameterSource

from ring_attention import masks
from ring_attention.cli import plan_plot
from ring_attention.cli.arguments import NumberRange, require_transformers, tokens
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.masks.boundaries import Rows
from ring_attention.masks.mask import MAX_LENGTH, make_mask
from ring_attention.masks.rules import bind
from ring_attention.planning.forecast import MAX_SHARD, forecast
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.planning.machine import NODE_SIZE, Gpu, Links, Machine, machine_of
from ring_attention.planning.schedule import Load
from ring_attention.planning.workloads import DOCUMENTS, draw_documents, shared_prompt

_NAMED = tuple(layout for layout in LAYOUTS if layout != "auto")
_COUNT = click.IntRange(min=1)
_RANKS = click.IntRange(1, 2**14)
_SIZE = click.IntRange(1, 2**16)
_SPEED = click.FloatRange(1e-6, 1e9)
_H100 = Gpu()
_ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
_COMPLETIONS = 8
_OF_A_MODEL = "gpu_memory lora_rank"
_OF_A_LAYER = (
    "heads kv_heads head_size dtype causal window prompt completions head_split layouts plot"
)


@click.command()
@click.option("--seq-len", type=tokens, default="64k", metavar="TOKENS", help="As 4096, 64k, 1M.")
@click.option("--ranks", type=_RANKS, default=8)
@click.option("--model", metavar="NAME", help="Plan `finetune` of this Hugging Face model.")
@click.option(
    "--gpu-memory", type=NumberRange(0.001, 1e6), default=79.0, help="With --model: a GPU's GiB."
)
@click.option("--lora-rank", type=_SIZE, help="With --model: plan for adapters of this rank.")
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
@click.option("--head-split", default="auto", metavar="auto|RANKS", help="As in Ring.")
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
    model: str | None,
    gpu_memory: float,
    lora_rank: int | None,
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
    head_split: str,
    layouts: Sequence[str],
    tflops: float,
    node_size: int,
    link: float | None,
    network: float | None,
    peer_memory: bool,
    plot: Path | None,
) -> None:
    """Model one layer's forward and backward pass in each layout and strategy.

    With --model, estimate the memory and the time of `finetune`, and find options that fit.
    """
    if not 1 <= seq_len <= MAX_LENGTH:
        raise click.UsageError(f"--seq-len is {seq_len}. Use 1 to {MAX_LENGTH}.")
    for name, speed in (("--tflops", tflops), ("--link", link), ("--network", network)):
        if speed is not None and not math.isfinite(speed):
            raise click.UsageError(f"{name} is {speed}. Use a finite speed.")
    machine = machine_of(rank // node_size for rank in range(ranks))._replace(
        gpu=_H100.scaled(tflops * 1e12 / _H100.forward_flops),
        links=_links(link, network),
        copy_engines=peer_memory,
    )
    if model is not None:
        _refuse_given(_OF_A_LAYER, "describes a single layer. Leave it out, or leave out --model.")
        job = Job(seq_len, ranks, ring_size=ranks, lora_rank=lora_rank)
        _check_job(job, node_size)
        _plan_model(model, job, machine, _packed(documents, seq_len, seed), gpu_memory * GIB)
        return
    _refuse_given(_OF_A_MODEL, "is for a whole model. Name one with --model.")
    if heads % kv_heads:
        raise click.UsageError(f"--kv-heads {kv_heads} must divide --heads {heads}.")
    split = _head_split(head_split, ranks, heads)
    widest = math.gcd(ranks, heads, node_size) if isinstance(split, str) else split
    if (shard := seq_len * widest // ranks) > MAX_SHARD:
        raise click.UsageError(
            f"A rank would attend with {shard:,} queries, and the model takes up to {MAX_SHARD:,}. "
            "Use more --ranks, or a smaller --seq-len or --head-split."
        )
    packed = _packed(documents, seq_len, seed)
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
    load = Load(1, heads, kv_heads, head_size, head_size, _ITEMSIZES[dtype])
    forecasts = [row for layout in layouts for row in forecast(mask, load, machine, layout, split)]

    click.echo(
        f"Modelled, not measured: {seq_len:,} tokens on {ranks:,} ranks, forward and backward"
    )
    click.echo(
        "layout      strategy  steps  split  balance   sent MB  memory MB   NCCL MB    time ms"
        "  efficiency"
    )
    for row in forecasts:
        strategy, (sent, memory, nccl) = row.schedule.strategy + "*" * row.automatic, row.footprint
        click.echo(
            f"{row.layout:<12}{strategy:<8}{row.steps:>7}{row.schedule.head_split:>7}"
            f"{row.balance:>9.2f}{sent / 1e6:>10,.0f}{memory / 1e6:>11,.0f}{nccl / 1e6:>10,.0f}"
            f"{row.seconds * 1e3:>11,.2f}{row.efficiency:>12.2f}"
        )
    click.echo("* The choice of strategy='auto'. Bytes and memory are those of the busiest rank.")
    if plot is not None:
        plan_plot.draw(forecasts, plot)


def _refuse_given(names: str, reason: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT
        if is_given and option.name in names.split():
            raise click.UsageError(f"{option.opts[0]} {reason}")


def _check_job(job: Job, node_size: int) -> None:
    most = MAX_SHARD // NODE_SIZE  # A head split gives a rank its node's queries.
    if not 2 <= job.tokens <= most:
        raise click.UsageError(
            f"A rank would hold {job.tokens:,} tokens, and the estimate takes 2 to {most:,}. "
            "Change --seq-len or --ranks."
        )
    if job.ranks > node_size and job.ranks % node_size:
        raise click.UsageError(f"--node-size {node_size} must divide --ranks {job.ranks}.")


def _plan_model(name: str, job: Job, machine: Machine, packed: Rows | None, gpu: float) -> None:
    require_transformers("--model")
    from ring_attention.cli.fit.report import report

    report(name, job, machine, packed, gpu)


def _packed(documents: str | None, length: int, seed: int) -> Rows | None:
    return None if documents is None else (tuple(_boundaries(documents, length, seed)),)


def _head_split(given: str, ranks: int, heads: int) -> int | str:
    if given == "auto":
        return given
    if not given.isdecimal() or not int(given) or ranks % int(given) or heads % int(given):
        raise click.UsageError(
            f"--head-split {given} must divide --ranks {ranks} and --heads {heads}, or be 'auto'."
        )
    return int(given)


def _links(link: float | None, network: float | None) -> Links:
    links = Links() if link is None else Links(local=link * 1e9, network=link * 1e9)
    return links if network is None else links._replace(network=network * 1e9)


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
