"""What the planner would do on a ring that need not exist, and what the cost model makes of it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ring_attention.masks import Mask
from ring_attention.planning.cost import (
    BACKWARD_WORK,
    Speeds,
    choose_schedule,
    make_load,
    modelled_seconds,
)
from ring_attention.planning.demand import Demand, find_demand
from ring_attention.planning.layouts import deal, join
from ring_attention.planning.schedule import Schedule, make_schedule


class Setup(NamedTuple):
    """Self-attention over one sequence, and the machines that run it."""

    mask: Mask
    ranks: int
    head_split: int
    heads: int
    kv_heads: int
    head_size: int
    itemsize: int
    speeds: Speeds


class Forecast(NamedTuple):
    """A forward and a backward pass in one layout, with one strategy."""

    layout: str
    demand: Demand
    schedule: Schedule
    automatic: bool  # `strategy="auto"` picks it.
    balance: float  # The mean work of a rank over the most.
    bytes_sent: int  # By the rank that sends most.
    memory: int  # Bytes on the rank that needs most, with inputs, results and gradients.
    seconds: float
    efficiency: float  # Against equal shares of the work and free transfers.


def forecast(setup: Setup, layout: str) -> Iterator[Forecast]:
    """The forecast of each strategy in `layout`."""
    mask, width, d, itemsize = setup.mask, setup.head_split, setup.head_size, setup.itemsize
    positions = join(deal(layout, mask.documents[0][-1], setup.ranks, mask.documents), width)
    load = make_load(1, setup.heads // width, setup.kv_heads // width, d, d, itemsize)
    pairs = [int(mask.intervals(held).diff(dim=1).sum()) for held in positions]
    mean_pairs = sum(pairs) / len(pairs)
    ideal = mean_pairs * load.pair_flops * (1 + BACKWARD_WORK) / setup.speeds.kernel

    choice = choose_schedule(
        find_demand(mask, positions, positions, width), "auto", load, setup.ranks
    )
    samples = max(16, min(1024, 2**22 // len(positions) ** 2))  # More than the planner can afford.
    demand = find_demand(mask, positions, positions, width, samples)

    q_numbers = demand.shard * setup.heads // width * d
    q_bytes, kv_bytes = q_numbers * itemsize, demand.shard * load.key_bytes
    # A head split moves q, K, V and the output in both passes, and then their gradients.
    moved = 2 * q_bytes + kv_bytes
    traded = 3 * moved * (width - 1) // width
    resident = (2 if width == 1 else 4) * moved + q_numbers * max(itemsize, 4)

    for strategy in ("ring", "gather"):
        schedule = make_schedule(demand, strategy)
        keys_in, keys_out = torch.tensor([schedule.received, schedule.sent], device="cpu")
        sent = 2 * keys_out * load.key_bytes + keys_in * load.gradient_bytes
        seconds = modelled_seconds(schedule, load, setup.speeds) + traded / setup.speeds.link
        yield Forecast(
            layout,
            demand,
            schedule,
            automatic=strategy == choice.strategy,
            balance=mean_pairs / max(pairs) if mean_pairs else 1.0,
            bytes_sent=int(sent.sum(0).max()) + traded,
            memory=resident + _buffers(schedule, demand.shard, load.key_bytes, load.gradient_bytes),
            seconds=seconds,
            efficiency=ideal / seconds if seconds else 1.0,
        )


def _buffers(schedule: Schedule, shard: int, key_bytes: int, gradient_bytes: int) -> int:
    """The most that a backward step holds: two blocks, and gradients made, leaving and arriving."""
    held, sent = torch.tensor([schedule.received, schedule.sent], device="cpu")
    coming = held.roll(-1, 0)
    made = torch.cat([torch.full_like(held[:1], shard), held[1:]])
    gradients = made + held.roll(1, 0) + sent.roll(1, 0)
    if schedule.strategy == "gather":  # Own keys stay packed, and their gradients may come early.
        held, gradients = held + shard, gradients + shard * (len(held) > 2)
    return int(((held + coming) * key_bytes + gradients * gradient_bytes).max())
