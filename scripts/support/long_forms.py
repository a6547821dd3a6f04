"""Lets small inputs reach both forms of Hopper's backward kernel, under `backend="cuda:long"`."""

from ring_kernels.cuda.sm90.variants import LONG_HOPPER, TILINGS

# At its real speed, a pair of blocks would seldom be chosen for a short band.
_PAIRED_SPEED = 1.2


def pair_short_bands() -> None:
    """Call this before the process's first such step. It changes no other backend."""
    LONG_HOPPER.tilings = [
        row._replace(paired_backward_speed=_PAIRED_SPEED) if row.paired_backward_speed else row
        for row in TILINGS
    ]
