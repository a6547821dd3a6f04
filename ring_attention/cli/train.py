"""`ring-attention train`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ring_attention.launch import DEVICES, World, launch
from ring_attention.planning.layouts import LAYOUTS
from ring_attention.training import checkpoint
from ring_attention.training.loop import Settings, Trainer, compute_dtype
from ring_attention.training.text import read_texts, standard_library
from ring_kernels.choice import BACKENDS, choose

COUNT = click.IntRange(min=1)
BATCH_TOKENS = 2048  # What the default batch size aims for.


@click.command()
@click.argument("text", nargs=-1, type=click.Path(path_type=Path))
@click.option("--seq-len", type=click.IntRange(min=2), default=512, help="Bytes in a sequence.")
@click.option("--steps", type=COUNT, default=100, help="The step to stop at.")
@click.option("--seed", type=click.IntRange(0, 2**63), default=0, help="Of weights and batches.")
@click.option(
    "--batch-size",
    type=COUNT,
    show_default=f"{BATCH_TOKENS} / seq-len, and at least one for each ring",
    help="Sequences in a step, over all rings.",
)
@click.option("--learning-rate", type=click.FloatRange(0, 1), default=3e-3, help="AdamW's.")
@click.option("--dim", type=COUNT, default=256, help="The model's width.")
@click.option("--layers", type=COUNT, default=2, help="Transformer blocks.")
@click.option("--heads", type=COUNT, default=4, help="Query heads, of size dim / heads.")
@click.option("--kv-heads", type=COUNT, show_default="half the heads, if even", help="K/V heads.")
@click.option(
    "--ring-size",
    type=COUNT,
    show_default="all ranks",
    help="Ranks that share a sequence. Several rings are data-parallel.",
)
@click.option("--layout", type=click.Choice(LAYOUTS), default="auto", help="Who holds which token.")
@click.option("--backend", type=click.Choice(["auto", *BACKENDS]), default="auto", help="Kernels.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
@click.option(
    "--checkpoint",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save to this file, and resume from it if it exists.",
)
@click.option("--save-every", type=COUNT, show_default="100", help="Steps between checkpoints.")
def train(steps: int, device: str, path: Path | None, save_every: int | None, **run: Any) -> None:
    """Train a small transformer on the bytes of TEXT, which is files and folders.

    Without TEXT, it trains on the sources of Python's standard library. Under torchrun, each
    sequence is split over the ranks of a ring.
    """
    if save_every and not path:
        raise click.UsageError("--save-every needs a file to save to. Add --checkpoint FILE.")
    try:
        with launch(device) as world:
            trainer = _prepare(world, path, **run)
            world.agree(steps=steps, save_every=save_every, checkpoint_step=path and trainer.step)
            if trainer.step >= steps:
                world.say(f"'{path}' is already at step {trainer.step}. Raise --steps to go on.")
                return
            _show(world, _run(trainer, steps, path, save_every or 100), steps - trainer.step)
            if path:
                world.say(f"Saved step {trainer.step} to '{path}'.")
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def _prepare(
    world: World,
    path: Path | None,
    text: tuple[Path, ...],
    ring_size: int | None,
    layout: str,
    backend: str,
    **options: Any,
) -> Trainer:
    with world.together():
        data = "\n".join(read_texts(text or standard_library(), world.say)).encode()
        state = checkpoint.load(path) if path and os.path.exists(path) else None
        if path and world.rank == 0:
            checkpoint.check_writable(path)

    rings = world.size // (ring_size or world.size)
    saved_size = state["settings"].get("batch_size") if state else None
    default_size = saved_size or max(1, rings, BATCH_TOKENS // options["seq_len"])
    options["batch_size"] = options["batch_size"] or default_size
    heads = options["heads"]
    options["kv_heads"] = options["kv_heads"] or (heads if heads % 2 else heads // 2)
    settings = Settings(**options)

    trainer = Trainer(world, data, settings, ring_size=ring_size, layout=layout, backend=backend)
    with world.together():
        if state:
            trainer.restore(state)
        world.say(_describe(trainer, backend, layout))
    return trainer


def _describe(trainer: Trainer, backend: str, layout: str) -> str:
    settings, device = trainer.settings, trainer.world.device
    dtype, head_size = compute_dtype(device), settings.dim // settings.heads
    try:
        kernels = choose(backend, device, dtype, head_size, False)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    return (
        f"{parameters:,} parameters, {len(trainer.text):,} bytes of text, "
        f"{settings.batch_size} x {settings.seq_len:,} tokens a step\n"
        f"{trainer.rings} ring(s) of {trainer.ring.size} on {device.type}, {dtype}, "
        f"layout {layout}, backend {getattr(kernels, '__name__', backend).rpartition('.')[2]}"
        + (f"\nResuming after step {trainer.step}." if trainer.step else "")
    )


def _run(trainer: Trainer, steps: int, path: Path | None, save_every: int) -> Iterator[str]:
    """Train and save, with a line for each step."""
    world, tokens = trainer.world, trainer.settings.batch_size * trainer.settings.seq_len
    seconds = 0.0
    for timed in range(steps - trainer.step):
        report = trainer.advance()
        speed = "-"
        if timed:  # The first step compiles kernels and opens connections.
            seconds += report.seconds
            speed = f"{timed * tokens / seconds:,.0f}"
        if path and (report.step % save_every == 0 or report.step == steps):
            with world.together():
                if world.rank == 0:
                    checkpoint.save(path, trainer.state())
        yield (
            f"step {report.step}/{steps}  loss {report.loss:.4f}  {speed} tokens/s  "
            f"peak {report.peak_bytes / 2**30:.2f} GiB"
        )


def _show(world: World, lines: Iterator[str], length: int) -> None:
    if world.rank == 0 and sys.stdout.isatty():
        with click.progressbar(
            lines,
            length=length,
            item_show_func=lambda line: line,
            bar_template="[%(bar)s] %(info)s",
            show_percent=False,
            width=0,
        ) as bar:
            for _ in bar:
                pass
    else:
        for line in lines:
            world.say(line)
