"""`ring-attention check`."""

import sys
from datetime import timedelta

import click

from ring_attention.cli.check_model import check_model
from ring_attention.cli.diagnosis import Finding, examine
from ring_attention.launch import DEVICES, World, launch
from ring_attention.launchers import find_place
from ring_attention.transport.errors import name_ranks


@click.command()
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
@click.option(
    "--timeout", type=click.IntRange(1, 86_400), default=60, help="Seconds to wait for a rank."
)
@click.option("--model", metavar="NAME_OR_FOLDER", help="Check this Hugging Face model instead.")
def check(device: str, timeout: int, model: str | None) -> None:
    """Find out whether this set-up works, and exit with 1 if it does not.

    Shows versions, and each backend's error against float64 or why it is unavailable. Under
    torchrun, also a real ring's error, the speed of its links, its efficiency and overlap, the
    likely cause when those are poor, and whether Ring(peer_memory=True) works and is faster.

    With --model, it builds a small random copy of that architecture, runs it on a ring of local
    processes on the CPU, and compares it with the unsharded run. No weights are read.
    """
    if model is not None:
        if device not in ("auto", "cpu") or find_place() is not None:
            raise click.UsageError(
                "--model starts its own ranks on the CPU. Run it without torchrun and --device."
            )
        sys.exit(0 if check_model(model, timeout) else 1)
    try:
        with launch(device, timedelta(seconds=timeout)) as world:
            faults = sum(_report(world, finding) for finding in examine(world))
            world.say(f"Faults found: {faults}." if faults else "No fault found.")
    except (ValueError, RuntimeError) as error:
        raise click.ClickException(str(error)) from error
    sys.exit(1 if faults else 0)


def _report(world: World, own: Finding) -> bool:
    """Print each version of a finding that some rank has. Returns whether any is a fault."""
    holders: dict[Finding, list[int]] = {}
    for rank, finding in enumerate(world.gather(own)):
        holders.setdefault(Finding(*finding), []).append(rank)
    for (subject, text, fault), ranks in holders.items():
        where = f" [{name_ranks(ranks)}]" if len(holders) > 1 else ""
        world.say(f"{subject:<11}{'FAULT: ' * fault}{text}{where}")
    return any(finding.fault for finding in holders)
