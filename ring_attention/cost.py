"""A model of a schedule's time, by which `strategy="auto"` chooses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.demand import Demand
from ring_attention.schedule import Schedule, make_schedule

BACKWARD_WORK = 2.5  # Five matrix products to the forward's two.
_STEP_SECONDS = 40e-6  # A forward step's launches and merge. A backward step costs twice that.
_GATHER_MARGIN = 0.9  # The ring needs less memory, so gathering must be clearly faster.


class Load(NamedTuple):
    """What the shapes of a call make of a visible pair and of a key, over the whole batch."""

    pair_flops: int  # Forward.
    key_bytes: int  # K and V.
    gradient_bytes: int  # dK and dV.


class Speeds(NamedTuple):
    """One device's kernel, in FLOP/s, and its link, in bytes a second each way."""

    kernel: float
    link: float


def make_load(batch: int, heads: int, kv_heads: int, d: int, dv: int, itemsize: int) -> Load:
    """The load of a call with these shapes, whose elements have `itemsize` bytes."""
    numbers = batch * kv_heads * (d + dv)
    return Load(2 * batch * heads * (d + dv), numbers * itemsize, numbers * max(itemsize, 4))


def modelled_seconds(schedule: Schedule, load: Load, speeds: Speeds) -> float:
    """A forward and a backward pass, if a transfer starts once the slowest rank has posted it."""
    compute = schedule.work.double() * (load.pair_flops / speeds.kernel)
    launches = (schedule.work > 0).double() * _STEP_SECONDS
    keys = torch.maximum(schedule.received, schedule.sent).double() / speeds.link
    fetch, gradients = keys * load.key_bytes, keys * load.gradient_bytes

    # Backward, own keys come last, and a step hides the next fetch and the previous gradients.
    backward = (compute * BACKWARD_WORK + 2 * launches).roll(-1, 0)
    backward_transfers = fetch.roll(-2, 0) + gradients
    backward_transfers[-1] = gradients[-1]
    first_fetch = fetch[1:2]
    return _finish(
        torch.cat([compute + launches, torch.zeros_like(first_fetch), backward]),
        torch.cat([fetch.roll(-1, 0), first_fetch, backward_transfers]),
    )


def _finish(compute: Tensor, transfers: Tensor) -> float:
    """When the last rank is done, given the seconds of each, `(steps, ranks)`."""
    clocks = [0.0] * compute.shape[1]
    for step in zip(compute.tolist(), transfers.tolist(), strict=True):
        posted = max(clocks)
        clocks = [
            max(clock + busy, transfer and posted + transfer)
            for clock, busy, transfer in zip(clocks, *step, strict=True)
        ]
    return max(clocks)


def choose_schedule(demand: Demand, strategy: str, load: Load, ranks: int) -> Schedule:
    """The schedule of `strategy`. All `ranks` choose alike, since nothing here is measured."""
    if strategy != "auto":
        return make_schedule(demand, strategy)
    # An H100, on NVLink within a node of eight and on 400 Gb/s between nodes.
    speeds = Speeds(600e12, 400e9 if ranks <= 8 else 50e9)
    ring, gather = make_schedule(demand, "ring"), make_schedule(demand, "gather")
    ring_seconds, gather_seconds = (modelled_seconds(s, load, speeds) for s in (ring, gather))
    return gather if gather_seconds < _GATHER_MARGIN * ring_seconds else ring
