"""The `ring-attention train` command."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from ring_attention.cli.arguments import NamedPath, NumberRange, TokenRange, explaining_errors
from ring_attention.launch import DEVICES, World, launch
from ring_attention.masks.mask import MAX_LENGTH
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.training import checkpoint
from ring_attention.training.joined_text import JoinedText
from ring_attention.training.loop import TO_SAVE_MEMORY, Hyperparameters, Trainer, compute_dtype
from ring_attention.training.text import standard_library
from ring_kernels.choice import BACKENDS, choose
from ring_kernels.contract import Features

COUNT = click.IntRange(min=1)
SIZE = click.IntRange(1, 2**31)
BATCH_TOKENS = 2048  # The default batch size gives a step about this many tokens.
SAVE_EVERY = 100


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
        lines = _run(trainer, steps, path, save_every or SAVE_EVERY)
        _show_progress(world, lines, trainer.step, steps)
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
    """Read the text, fill in the defaults, and resume from `path` if it exists."""
    with world.together():
        data = JoinedText(text or standard_library(), world.say)
        state = checkpoint.load(path) if path and os.path.exists(path) else None
        if path and world.rank == 0:
            checkpoint.check_writable(path)

    rings = world.size // (ring_size or world.size)
    saved_size = state["settings"].get("batch_size") if state else None
    saved_size = saved_size if isinstance(saved_size, int) and saved_size > 0 else None
    default_size = saved_size or max(1, rings, BATCH_TOKENS // options["seq_len"])
    options["batch_size"] = options["batch_size"] or default_size
    heads = options["heads"]
    options["kv_heads"] = options["kv_heads"] or (heads if heads % 2 else heads // 2)
    hyperparameters = Hyperparameters(**options)

    trainer = Trainer(
        world,
        data,
        hyperparameters,
        ring_size=ring_size,
        layout=layout,
        backend=backend,
        peer_memory=peer_memory,
    )
    with world.together():
        if state:
            trainer.restore(state)
        world.say(_describe(trainer, backend, layout))
    return trainer


def _describe(trainer: Trainer, backend: str, layout: str) -> str:
    """The lines that the command prints before its first step."""
    sizes, device = trainer.hyperparameters, trainer.world.device
    dtype, head_size = compute_dtype(device), sizes.dim // sizes.heads
    try:
        kernels = choose(backend, device, Features(dtype, head_size, head_size))
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    chosen = getattr(kernels, "__name__", backend).rpartition(".")[2]  # A backend is a module.
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    return (
        f"{parameters:,} parameters, {len(trainer.text):,} bytes of text, "
        f"{sizes.batch_size} x {sizes.seq_len:,} tokens a step\n"
        f"{trainer.rings} ring(s) of {trainer.ring.size} on {device.type}, {dtype}, "
        f"layout {layout}, backend {chosen}"
        + (f"\nResuming after step {trainer.step}." if trainer.step else "")
    )


def _run(trainer: Trainer, steps: int, path: Path | None, save_every: int) -> Iterator[str]:
    """Train up to `steps`, saving on the way, and yield a line of progress after each step."""
    world = trainer.world
    tokens = trainer.hyperparameters.batch_size * trainer.hyperparameters.seq_len
    seconds = 0.0
    for timed_steps in range(steps - trainer.step):
        report = trainer.advance()
        speed = "-"
        if timed_steps:  # The first step is left out: it compiles kernels and opens connections.
            seconds += report.seconds
            speed = f"{timed_steps * tokens / seconds:,.0f}"
        if path and (report.step % save_every == 0 or report.step == steps):
            with world.together():
                if world.rank == 0:
                    checkpoint.save(path, trainer.state())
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
