"""A model of a schedule's time, by which `strategy="auto"` chooses."""

from typing import NamedTuple

from ring_attention.planning.demand import Demand
from ring_attention.planning.schedule import Schedule, make_schedule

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
    clocks, idle = [0.0] * len(schedule.work[0]), [0] * len(schedule.work[0])
    moved = zip(schedule.received, schedule.sent, strict=True)
    keys = [[a if a > b else b for a, b in zip(*step, strict=True)] for step in moved]
    keys += [idle, idle]
    pair = load.pair_flops / speeds.kernel
    key, gradient = load.key_bytes / speeds.link, load.gradient_bytes / speeds.link

    # Forward, a step hides the next fetch. Backward, the first fetch is bare, own keys come last,
    # and a step hides the next fetch and the previous gradients.
    forward, backward = (pair, _STEP_SECONDS), (pair * BACKWARD_WORK, 2 * _STEP_SECONDS)
    backward_work = [*schedule.work[1:], schedule.work[0]]
    steps = [(forward, work, keys[i + 1], idle) for i, work in enumerate(schedule.work)]
    steps += [(backward, idle, keys[1], idle)]
    steps += [(backward, work, keys[i + 2], keys[i]) for i, work in enumerate(backward_work)]
    for (per_pair, launches), *figures in steps:
        posted = max(clocks)
        for rank, (pairs, fetched, returned) in enumerate(zip(*figures, strict=True)):
            if pairs:
                clocks[rank] += pairs * per_pair + launches
            done = posted + fetched * key + returned * gradient
            if (fetched or returned) and done > clocks[rank]:
                clocks[rank] = done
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
