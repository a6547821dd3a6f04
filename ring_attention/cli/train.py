"""The `ring-attention train` command, which fits a small decoder to the bytes of some text.

Only the seed and the step decide a batch, so the losses are the same for any arrangement of ranks.
"""

import os
import random
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from ring_attention.checkpoint.single_file import RunFile
from ring_attention.cli.arguments import NamedPath, NumberRange, TokenRange, explaining_errors
from ring_attention.cli.loop import Schedule, StepReport, Trainer
from ring_attention.launch import DEVICES, World, launch
from ring_attention.masks.mask import MAX_LENGTH
from ring_attention.nn import Decoder, cross_entropy, next_token_labels
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.ring import Ring
from ring_attention.text.files import JoinedText
from ring_kernels.choice import BACKENDS, choose
from ring_kernels.contract import Features

COUNT = click.IntRange(min=1)
SIZE = click.IntRange(1, 2**31)
BATCH_TOKENS = 2048  # The default batch size gives a step about this many tokens.
SAVE_EVERY = 100
WARMUP_STEPS = 10
VOCABULARY = 256  # Each byte is a token.
TO_SAVE_MEMORY = "Lower --dim, --layers, --batch-size or --seq-len."


@dataclass(frozen=True)
class Settings:
    """The options that decide the losses. A checkpoint holds them under these names."""

    seq_len: int
    batch_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    learning_rate: float
    seed: int


@click.command()
@click.argument("text", nargs=-1, type=NamedPath(path_type=Path))
@click.option(
    "--seq-len",
    type=TokenRange(2, MAX_LENGTH),
    default=512,
    help="The length of a sequence, in bytes, as 4096, 64k or 1M.",
)
@click.option("--steps", type=COUNT, default=100, help="Stop after this step.")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63),
    default=0,
    help="The seed of the initial weights and of the batches.",
)
@click.option(
    "--batch-size",
    type=SIZE,
    show_default=f"{BATCH_TOKENS} / seq-len, and at least one for each ring",
    help="The number of sequences in a step, over all rings.",
)
@click.option(
    "--learning-rate", type=NumberRange(0, 1), default=3e-3, help="AdamW's learning rate."
)
@click.option("--dim", type=SIZE, default=256, help="The model's width.")
@click.option(
    "--layers", type=click.IntRange(1, 2**12), default=2, help="The number of transformer blocks."
)
@click.option(
    "--heads", type=COUNT, default=4, help="The number of query heads, each of size dim / heads."
)
@click.option(
    "--kv-heads",
    type=COUNT,
    show_default="half the heads, if even",
    help="The number of K/V heads (GQA).",
)
@click.option(
    "--ring-size",
    type=COUNT,
    show_default="all ranks",
    help="The number of ranks that share a sequence. Several rings are data-parallel.",
)
@click.option(
    "--layout", type=click.Choice(LAYOUTS), default="auto", help="Which rank holds which token."
)
@click.option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS]),
    default="auto",
    help="The attention kernels to use.",
)
@click.option("--peer-memory", is_flag=True, help="Move K and V through peer memory within a node.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
@click.option(
    "--checkpoint",
    "path",
    type=NamedPath(dir_okay=False, path_type=Path),
    help="Save to this file, and resume from it if it exists.",
)
@click.option(
    "--save-every",
    type=COUNT,
    show_default=str(SAVE_EVERY),
    help="The number of steps between checkpoints.",
)
def train(steps: int, device: str, path: Path | None, save_every: int | None, **run: Any) -> None:
    """Train a small transformer on the bytes of TEXT, which names files and folders.

    Without TEXT, it trains on the sources of Python's standard library. Under torchrun, each
    sequence is split over the ranks of a ring.
    """
    if save_every and not path:
        raise click.UsageError("--save-every needs a file to save to. Add --checkpoint FILE.")
    with explaining_errors(TO_SAVE_MEMORY), launch(device) as world:
        trainer = _prepare(world, path, **run)
        checkpoint_step = trainer.step if path else None
        world.agree(steps=steps, save_every=save_every, checkpoint_step=checkpoint_step)
        if trainer.step >= steps:
            world.say(f"'{path}' is already at step {trainer.step}. Raise --steps to go on.")
            return
        settings = Settings(**trainer.run["settings"])
        lr, tokens = settings.learning_rate, settings.batch_size * settings.seq_len
        reports = trainer.train(steps, Schedule(lr, WARMUP_STEPS), save_every or SAVE_EVERY)
        _show_progress(world, _progress_lines(reports, steps, tokens), trainer.step, steps)
        if path:
            world.say(f"Saved step {trainer.step} to '{path}'.")


def _prepare(
    world: World,
    path: Path | None,
    text: tuple[Path, ...],
    ring_size: int | None,
    layout: str,
    backend: str,
    peer_memory: bool,
    **options: Any,
) -> Trainer:
    """Read the text, build the model, resume from `path` if it exists, and describe the run."""
    with world.together():
        data = JoinedText(text or _standard_library(), world.say)
        store = RunFile(world, path) if path else None
    rings = world.size // (ring_size or world.size)
    settings = _with_defaults(options, store.saved_settings if store else {}, rings)
    world.agree(**asdict(settings), text=data.digest, ring_size=ring_size, layout=layout)
    mesh = world.mesh(ring_size)
    with world.together():
        _check_sizes(settings, len(data), rings, world)
    group = None if mesh is None else mesh["ring"]
    ring = Ring(settings.seq_len, group, layout=layout, peer_memory=peer_memory)

    torch.manual_seed(settings.seed)
    shape = settings.dim, settings.layers, settings.heads
    model = Decoder(VOCABULARY, *shape, kv_heads=settings.kv_heads, backend=backend)
    model.to(world.device)
    replica = model if mesh is None else DistributedDataParallel(model)
    dtype = _compute_dtype(world.device)

    def losses(batch: Tensor) -> list[Tensor]:
        tokens = batch.to(world.device).long()
        with torch.autocast(world.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = replica(ring.shard(tokens), ring=ring)
        return [cross_entropy(logits, ring.shard(next_token_labels(tokens)))]

    trainer = Trainer(
        world=world,
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95)),
        batch=partial(_draw_batch, data, settings, world.rank // ring.size, rings),
        losses=losses,
        store=store,
        run={"settings": asdict(settings), "text": data.digest},
        if_diverged="Start again with a lower --learning-rate.",
    )
    with world.together():
        trainer.resume()
        chosen = _chosen_backend(backend, world.device, dtype, settings.dim // settings.heads)
    world.say(
        f"{sum(weight.numel() for weight in model.parameters()):,} parameters, {len(data):,} bytes "
        f"of text, {settings.batch_size} x {settings.seq_len:,} tokens a step\n{rings} ring(s) of "
        f"{ring.size} on {world.device.type}, {dtype}, layout {layout}, backend {chosen}"
    )
    if trainer.step:
        world.say(f"Resuming after step {trainer.step}.")
    return trainer


def _standard_library() -> list[Path]:
    """The top-level modules of Python's own library: some megabytes of text that everyone has."""
    return sorted(p for p in Path(sysconfig.get_path("stdlib")).glob("*.py") if p.stat().st_size)


def _with_defaults(options: dict[str, Any], saved: dict[str, Any], rings: int) -> Settings:
    """The settings of a run. A resumed one keeps its batch size, whatever its rings are now."""
    batch_size, heads = saved.get("batch_size"), options["heads"]
    if not isinstance(batch_size, int) or batch_size < 1:
        batch_size = max(1, rings, BATCH_TOKENS // options["seq_len"])
    defaults = {"batch_size": batch_size, "kv_heads": heads if heads % 2 else heads // 2}
    given = {name: value for name, value in options.items() if value is not None}
    return Settings(**defaults | given)


def _check_sizes(settings: Settings, text_bytes: int, rings: int, world: World) -> None:
    """Refuse a run that lacks text or sequences, or that the system would kill for its memory."""
    if text_bytes < settings.seq_len:
        raise ValueError(
            f"The text is too short: {text_bytes:,} bytes for --seq-len {settings.seq_len}. "
            "Pass more text, or a lower --seq-len."
        )
    if settings.batch_size < rings:
        raise ValueError(
            f"--batch-size {settings.batch_size} leaves some of the {rings} rings without "
            "a sequence. Raise it, or raise --ring-size."
        )
    if world.device.type == "cuda":
        memory = torch.cuda.get_device_properties(world.device).total_memory
    elif sys.platform == "win32":
        return
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # Both are lower bounds. A weight comes with a gradient and two moments, all in fp32.
    weights = 16 * settings.layers * 10 * settings.dim**2
    tokens = settings.batch_size * settings.seq_len // world.size
    activations = tokens * (4 * VOCABULARY + 16 * settings.layers * settings.dim)
    if (needed := max(weights, activations)) > memory:
        raise ValueError(
            f"A rank would need more than {needed / 2**30:,.0f} GiB of memory, and has "
            f"{memory / 2**30:,.0f}. {TO_SAVE_MEMORY}"
        )


def _draw_batch(
    text: JoinedText, settings: Settings, ring_index: int, rings: int, step: int
) -> Tensor:
    """One ring's whole sequences for `step`, each of which starts at a random byte."""
    draw, seq_len = random.Random(f"{settings.seed} {step - 1}"), settings.seq_len
    starts = [draw.randint(0, len(text) - seq_len) for _ in range(settings.batch_size)]
    data = bytearray().join(text.read(start, seq_len) for start in starts[ring_index::rings])
    return torch.frombuffer(data, dtype=torch.uint8).view(-1, seq_len)


def _compute_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the matrix products. Weights are always fp32."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def _chosen_backend(backend: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    try:
        kernels = choose(backend, device, Features(dtype, head_size, head_size))
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return getattr(kernels, "__name__", backend).rpartition(".")[2]  # A backend is a module.


def _progress_lines(reports: Iterator[StepReport], steps: int, tokens: int) -> Iterator[str]:
    """A line for each report. A step has `tokens` tokens, over all ranks."""
    seconds = 0.0
    for timed_steps, report in enumerate(reports):
        speed = "-"
        if timed_steps:  # The first step is left out: it compiles kernels and opens connections.
            seconds += report.seconds
            speed = f"{timed_steps * tokens / seconds:,.0f}"
        yield (
            f"step {report.step}/{steps}  loss {report.loss:.4f}  {speed} tokens/s  "
            f"peak {report.peak_bytes / 2**30:.2f} GiB"
        )


def _show_progress(world: World, lines: Iterator[str], done: int, steps: int) -> None:
    """Show `lines` beside a progress bar on a terminal, and otherwise print each of them."""
    if world.rank > 0 or not sys.stdout.isatty():
        for line in lines:
            world.say(line)
        return
    bar_format = "[{bar}] {remaining} left  {desc}"
    with tqdm(initial=done, total=steps, file=sys.stdout, bar_format=bar_format) as bar:
        for line in lines:
            bar.set_description_str(line, refresh=False)
            bar.update()
