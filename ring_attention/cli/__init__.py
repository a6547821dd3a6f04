"""The `ring-attention` command. Each subcommand starts in the module of its name."""

import click

from ring_attention.cli.check import check
from ring_attention.cli.finetune import finetune
from ring_attention.cli.plan import plan
from ring_attention.cli.train import train


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ring-attention")
def main() -> None:
    """Exact flash attention for sequences too long for one GPU.

    To use several processes, run: torchrun --nproc-per-node N -m ring_attention COMMAND
    """


main.add_command(check)
main.add_command(finetune)
main.add_command(plan)
main.add_command(train)
