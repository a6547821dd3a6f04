"""`ring-attention finetune`: its options. Only a run imports transformers."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from ring_attention.cli.arguments import (
    NamedPath,
    NumberRange,
    TokenRange,
    explaining_errors,
    require_transformers,
)
from ring_attention.cli.loop import DECAYS
from ring_attention.launch import launch
from ring_attention.text.packing import TOO_LONG

POSITIVE = click.IntRange(1, 2**31)
_COMPILER_ERRORS = ("BackendCompilerFailed", "InductorError", "TritonMissing", "GPUTooOldForTriton")


def _rope(value: str) -> str | float:
    if value in ("yarn", "keep"):
        return value
    with suppress(ValueError):
        if 1 < float(value) < 1e30:
            return float(value)
    raise ValueError(f"{value!r} is none of yarn, keep and a base above 1, such as 1e6.")


@click.command(context_settings={"show_default": True})
@click.argument("name")
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--out",
    type=NamedPath(file_okay=False, path_type=Path),
    required=True,
    help="The folder for the tuned model and its checkpoint.",
)
@click.option("--column", show_default="by its format", help="The field of a record.")
@click.option("--raw", is_flag=True, help="Read every file as plain text, even JSON.")
@click.option("--skip-bad", is_flag=True, help="Leave out records and files that cannot be learnt.")
@click.option(
    "--too-long",
    type=click.Choice(TOO_LONG),
    default="stop",
    help="What to do with a document that is longer than a row.",
)
@click.option(
    "--show-rows", type=POSITIVE, help="Print this many rows with their labels, and stop."
)
@click.option("--seq-len", type=TokenRange(min=2), default=32768, help="Tokens in a row, as 64k.")
@click.option(
    "--rope",
    type=_rope,
    metavar="yarn|keep|BASE",
    help="How the model is to take rows past its limit.",
)
@click.option(
    "--batch-size",
    type=POSITIVE,
    show_default="one for each ring and pass",
    help="The number of rows in a step.",
)
@click.option("--accumulate", type=POSITIVE, default=1, help="Take a step in this many passes.")
@click.option(
    "--ring-size", type=POSITIVE, show_default="all ranks", help="The number of ranks in a ring."
)
@click.option(
    "--epochs",
    type=POSITIVE,
    show_default="1, unless --steps is given",
    help="Learn every row this many times.",
)
@click.option("--steps", type=POSITIVE, help="Stop after this step.")
@click.option("--lr", type=NumberRange(0, 1e30), default=2e-5, help="The learning rate.")
@click.option(
    "--warmup",
    type=POSITIVE,
    show_default="20, or a tenth of the epochs' steps if that is less",
    help="The number of steps over which the learning rate rises.",
)
@click.option(
    "--decay",
    type=click.Choice(list(DECAYS)),
    show_default="cosine, or none with --steps and no --epochs",
    help="How the learning rate falls to 0.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**62),
    default=0,
    help="The seed of the rows, their order, dropout and adapters.",
)
@click.option("--held-out", multiple=True, metavar="PATH", help="Report the loss on this data too.")
@click.option(
    "--eval-every",
    type=POSITIVE,
    show_default="--save-every",
    help="The number of steps between held-out losses.",
)
@click.option(
    "--tensorboard",
    type=NamedPath(file_okay=False, path_type=Path),
    help="Write logs for TensorBoard to this folder.",
)
@click.option(
    "--save-every", type=POSITIVE, default=100, help="The number of steps between checkpoints."
)
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to compute."
)
@click.option(
    "--compile/--no-compile",
    default=None,
    show_default="on a GPU, without --mlp-tiles",
    help="Compile the layers.",
)
@click.option("--lora-rank", type=POSITIVE, help="Train LoRA adapters of this rank. It needs peft.")
@click.option("--save-memory", is_flag=True, help="Keep checkpointed activations on the host.")
@click.option("--mlp-tiles", type=POSITIVE, default=1, help="Run each MLP in this many parts.")
@click.option("--peer-memory", is_flag=True, help="Move K and V through peer memory within a node.")
def finetune(**options: Any) -> None:
    """Fine-tune the Hugging Face model NAME on texts or chats.

    PATHS are files and folders of text, JSON, CSV or Parquet, or data sets on the Hub as
    hf:NAME:SPLIT. Run the same command again to resume.
    """
    if options["eval_every"] and not options["held_out"]:
        raise click.UsageError("--eval-every needs data to report on. Add --held-out PATH.")
    require_transformers("finetune")
    from ring_attention.cli.finetune_run import tune

    advice = "Pass --save-memory, --mlp-tiles or --lora-rank, or lower --seq-len or --batch-size."
    with explaining_errors(advice), launch(options["device"]) as world:
        try:
            tune(world, SimpleNamespace(**options))
        except RuntimeError as error:
            if type(error).__name__ not in _COMPILER_ERRORS:
                raise
            cause = str(error).strip().partition("\n\n")[0]
            raise ValueError(
                f"The layers cannot be compiled. Pass --no-compile. {cause}"
            ) from error
