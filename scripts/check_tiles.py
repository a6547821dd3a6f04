"""Compile every row of the Triton tile tables, and check the compiler's reports. No GPU is needed.

Each kernel must fit its GPU, and on sm_100 all 16-bit products must use tcgen05. No loop over tiles
may spill registers, but in the rows that are marked as allowed to.
"""

import itertools

import click
import torch

from ring_kernels.triton import tiles
from support.triton_builds import GPUS, OPTIONS, BuildReport, TileRow

# Each row is built bare and with every option. Its two builds share the 16-bit types between them.
DTYPES = {"16": (torch.bfloat16, torch.float16), "32": (torch.float32, torch.float32)}
HEAD_SIZES = ("64", "128", "256", "512")


@click.command(help=__doc__)
@click.option("--gpu", "gpus", multiple=True, type=click.Choice(GPUS), help="Default: all.")
@click.option("--bits", "widths", multiple=True, type=click.Choice(DTYPES), help="Default: both.")
@click.option(
    "--head-size", "sizes", multiple=True, type=click.Choice(HEAD_SIZES), help="Default: all."
)
def main(gpus: tuple[str, ...], widths: tuple[str, ...], sizes: tuple[str, ...]) -> None:
    click.echo("Registers / spills in loops / KiB of shared memory: forward, dQ, dK and dV\n")
    failed = 0
    for gpu, bits, size in itertools.product(gpus or GPUS, widths or DTYPES, sizes or HEAD_SIZES):
        if int(size) not in tiles.HEAD_SIZES[int(bits) // 8]:
            continue
        for dtype, options in zip(DTYPES[bits], ((), OPTIONS), strict=True):
            row = TileRow(gpu, dtype, int(size), options)
            reports = row.reports()
            faults = [fault for report in reports for fault in row.faults(report)]
            name = f"{gpu:<7} {bits} bits, {size:>3}, {'all' if options else ' no'} options"
            notes = ["(may spill)"] if row.may_spill() else []
            click.echo("   ".join([name, *map(_cell, reports), *notes, *faults]))
            failed += bool(faults)
    if failed:
        raise click.ClickException(f"{failed} builds failed. Change their rows in tiles.py.")


def _cell(report: BuildReport) -> str:
    return f"{report.registers:>3} / {report.loop_spills:>3} / {report.shared_memory / 1024:>3.0f}"


if __name__ == "__main__":
    main()
