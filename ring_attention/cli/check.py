"""`ring-attention check`."""

import atexit
import faulthandler
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import click

from ring_attention.cli.arguments import explaining_errors
from ring_attention.cli.check_model import check_model
from ring_attention.cli.diagnosis import CHECKS, Examination, Finding
from ring_attention.launch import DEVICES, World, launch
from ring_attention.launchers import find_place
from ring_attention.transport.errors import name_ranks
from ring_kernels import trial

_ALLOWANCE = trial.DEADLINE + 60  # Seconds for a check's own work, of which compiling is the most.
_GRACE = 10  # Seconds for a rank to say why it ends, or to end.
_STANDARD_ERROR = 2


@click.command()
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
@click.option(
    "--timeout", type=click.IntRange(1, 86_400), default=60, help="Seconds to wait for a rank."
)
@click.option(
    "--peer-memory/--no-peer-memory",
    default=None,
    help="Whether to try peer memory. By default, only where NVLink joins all GPUs of a node.",
)
@click.option("--model", metavar="NAME_OR_FOLDER", help="Check this Hugging Face model instead.")
def check(device: str, timeout: int, peer_memory: bool | None, model: str | None) -> None:
    """Find out whether this set-up works, and exit with 1 if it does not.

    Shows versions, and each backend's error against float64 or why it is unavailable. Under
    torchrun, srun or mpirun, also the links' speed, each strategy's error, the ring's efficiency
    and overlap, and whether Ring(peer_memory=True) works and is faster. A check that hangs ends
    the command, and is named.

    With --model, it builds a small random copy of that architecture, runs it on a ring of local
    processes on the CPU, and compares it with the unsharded run. No weights are read.
    """
    if model is not None:
        with explaining_errors(""):
            is_a_rank = find_place() is not None
        if device not in ("auto", "cpu") or is_a_rank:
            raise click.UsageError(
                "--model starts its own ranks on the CPU. Run it without a launcher and --device."
            )
        sys.exit(0 if check_model(model, timeout) else 1)
    seconds = timeout + _ALLOWANCE
    with ExitStack() as job:
        with _watched("start", seconds):
            world = job.enter_context(launch(device, timedelta(seconds=timeout)))
        exam = Examination(world, peer_memory)
        for row in CHECKS:
            subject = row.subject.format(size=world.size)
            with _watched(subject, seconds, world):
                if row.applies(exam) and _report(world, subject, row.run(exam)):
                    exam.faults.append(subject)
        with _watched("end", seconds, world):
            job.close()
    world.say(f"Faults found: {len(exam.faults)}." if exam.faults else "No fault found.")
    sys.exit(1 if exam.faults else 0)


def _report(world: World, subject: str, own: Finding) -> bool:
    """Print each version of a finding that some rank has. Returns whether any is a fault."""
    holders: dict[Finding, list[int]] = {}
    for rank, finding in enumerate(world.gather(own)):
        holders.setdefault(Finding(*finding), []).append(rank)
    for finding, ranks in holders.items():
        world.say(_line(subject, finding, ranks if len(holders) > 1 else []))
    return any(finding.fault for finding in holders)


def _line(subject: str, finding: Finding, ranks: list[int]) -> str:
    where = f" [{name_ranks(ranks)}]" if ranks else ""
    return f"{subject:<12} {'FAULT: ' * finding.fault}{finding.text}{where}"


@contextmanager
def _watched(subject: str, seconds: float, world: World | None = None) -> Iterator[None]:
    """If the block raises or hangs, this rank says so by itself, and its process ends with 1.

    No Python thread can end a wait for a GPU, or is sure to run meanwhile. `faulthandler`'s is, and
    it prints where each thread stands.
    """

    def tell(text: str) -> None:
        print(_line(subject, Finding(text, fault=True), [world.rank] if world else []), flush=True)

    def end_in(seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)

    alarm = threading.Timer(seconds, tell, [f"it did not end in {seconds:g} s"])
    alarm.start()
    end_in(seconds + _GRACE)
    try:
        yield
    except Exception as error:
        if world is None and isinstance(error, ValueError | RuntimeError):  # It says what to do.
            raise click.ClickException(str(error)) from error
        traceback.print_exc()
        tell(f"{type(error).__name__}: {error}")
        atexit.register(end_in, _GRACE)  # Closing the group may wait for a transfer that is stuck.
        sys.exit(1)
    finally:
        alarm.cancel()
        faulthandler.cancel_dump_traceback_later()
