"""From layout and mask to one rank's steps. Pure, on the host, and consistent across ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ring_attention.masks import Mask, band
from ring_kernels.band import Band


class Step(NamedTuple):
    """One block of keys, as it stands on this rank."""

    keys: int
    band: Band | None  # `None` when no query here sees any of them.


Plan = tuple[Step, ...]


def make_plan(
    mask: Mask, positions: Sequence[Tensor], kv_positions: Sequence[Tensor], rank: int
) -> Plan:
    """The steps of `rank`: after `hop` hops it holds the keys of rank `rank - hop`."""
    intervals = mask.intervals(positions[rank])
    steps = []
    for hop in range(len(positions)):
        seen = band(intervals, kv_positions[rank - hop])
        start, end = seen.ranges.unbind(1)
        steps.append(Step(seen.keys, seen if (start < end).any() else None))
    return tuple(steps)
