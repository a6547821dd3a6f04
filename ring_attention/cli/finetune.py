"""`ring-attention finetune`: its options. Only a run imports transformers."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from ring_attention.cli.arguments import NamedPath, NumberRange, TokenRange, explaining_errors
from ring_attention.launch import launch

POSITIVE = click.IntRange(1, 2**31)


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
@click.option("--seq-len", type=TokenRange(min=2), default=32768, help="Tokens in a row, as 64k.")
@click.option(
    "--batch-size",
    type=POSITIVE,
    show_default="one for each ring",
    help="The number of rows in a step.",
)
@click.option(
    "--ring-size", type=POSITIVE, show_default="all ranks", help="The number of ranks in a ring."
)
@click.option("--steps", type=POSITIVE, default=1000, help="Stop after this step.")
@click.option("--lr", type=NumberRange(0, 1e30), default=2e-5, help="The learning rate.")
@click.option(
    "--warmup",
    type=POSITIVE,
    default=20,
    help="The number of steps over which the learning rate rises.",
)
@click.option(
    "--save-every", type=POSITIVE, default=100, help="The number of steps between checkpoints."
)
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to compute."
)
@click.option("--lora-rank", type=POSITIVE, help="Train LoRA adapters of this rank. It needs peft.")
@click.option("--save-memory", is_flag=True, help="Keep checkpointed activations on the host.")
@click.option("--mlp-tiles", type=POSITIVE, default=1, help="Run each MLP in this many parts.")
@click.option("--peer-memory", is_flag=True, help="Move K and V through peer memory within a node.")
def finetune(**options: Any) -> None:
    """Fine-tune the Hugging Face model NAME on texts or chats.

    PATHS are files and folders of text, JSON, CSV or Parquet. Run the same command again to
    resume.
    """
    for package in ("transformers", "accelerate"):
        if find_spec(package) is None:
            raise click.ClickException(
                f"finetune needs {package}. Run: pip install 'ring-attention[hf]'"
            )
    from ring_attention.cli.finetune_run import tune

    advice = "Pass --save-memory, --mlp-tiles or --lora-rank, or lower --seq-len or --batch-size."
    with explaining_errors(advice), launch(options["device"]) as world:
        tune(world, SimpleNamespace(**options))
