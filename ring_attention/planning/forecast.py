"""What the planner would do on a ring that need not exist, and what the cost model makes of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.planning.cost import around_backward, kernel_seconds
from ring_attention.planning.layouts import deal, deal_for
from ring_attention.planning.machine import Machine
from ring_attention.planning.planner import Choice, Problem, choose, make_model, plan_rank
from ring_attention.planning.schedule import Load, Schedule
from ring_attention.planning.survey import Sample, sample_ranks, total_pairs

MAX_SHARD = 2**24  # A forecast makes real plans, which take memory in proportion to a shard.
_WHOLE_RING = 64  # A forecast samples all of so many ranks, and a quarter as many of more.
_SAMPLED_QUERIES = 1024  # Of each rank.
_PLANNED_RANKS = 8
_PLANNED_QUERIES = 2**22  # Fewer ranks are planned if they would have more than this in all.


class Footprint(NamedTuple):
    """Bytes, on the rank that has most of each."""

    sent: int
    memory: int  # With inputs, results and gradients.
    nccl: int  # NCCL's own buffers, outside PyTorch's allocator.


class Forecast(NamedTuple):
    """The modelled forward and backward pass of one layout and one strategy."""

    layout: str
    schedule: Schedule
    automatic: bool  # `strategy="auto"` picks it.
    steps: int
    samples: Sequence[Sample]
    seconds: float
    efficiency: float  # One device's time for the whole sequence, over the ranks and `seconds`.
    balance: float  # The mean work of a rank over the most.
    footprint: Footprint


def forecast(
    mask: BoundMask, load: Load, machine: Machine, layout: str, head_split: int | str = "auto"
) -> Iterator[Forecast]:
    """Self-attention in `layout` with each strategy, at the head split that `"auto"` would have."""
    if isinstance(mask, WindowMask):  # Its ring knows only the documents.
        shards = deal(layout, mask.length, machine.size, mask.documents)
    else:
        shards = deal_for(layout, mask, machine.size)
    problem = Problem(mask, shards, shards, load, machine)
    automatic = choose(problem, "auto", head_split).schedule
    width = automatic.head_split
    ranks = _WHOLE_RING if machine.size <= _WHOLE_RING * width else _WHOLE_RING // 4
    model = make_model(problem, width, ranks, _SAMPLED_QUERIES)
    pairs = total_pairs(model.demand, _SAMPLED_QUERIES)
    balance = sum(pairs) / len(pairs) / max(pairs) if max(pairs) else 1.0
    alone = around_backward(load, machine, mask.length)
    alone += kernel_seconds(load, machine, "forward", sum(pairs), mask.length)
    alone += kernel_seconds(load, machine, "backward", sum(pairs), mask.length)
    for strategy in ("ring", "gather"):
        choice = Choice(choose(problem, strategy, width).schedule, model)
        steps = len(choice.schedule.chunks("backward")) or 1 + max(model.demand.hops, default=0)
        yield Forecast(
            layout=layout,
            schedule=choice.schedule,
            automatic=strategy == automatic.strategy,
            steps=steps,
            samples=model.samples,
            seconds=choice.seconds,
            efficiency=alone / machine.size / choice.seconds,
            balance=balance,
            footprint=_footprint(choice),
        )


def _footprint(choice: Choice) -> Footprint:
    """From the real programs of a few ranks."""
    model = choice.model
    load, machine, width, halves = model.load, model.machine, model.width, model.share.halves
    shard = max(model.demand.keys.counts)
    count = max(2, min(_PLANNED_RANKS, _PLANNED_QUERIES // max(shard, 1)))
    sent = workspace = nccl = 0
    for rank in (shard * width for shard in sample_ranks(model.demand, count)):
        programs = plan_rank(choice, rank)
        passes = programs.forward.traffic, programs.backward.traffic
        exchanges = [exchange for traffic in passes for exchange in traffic.exchanges]
        sent = max(sent, sum(x.nbytes for exchange in exchanges for x in exchange.sends))
        workspace = max(workspace, *(traffic.nbytes for traffic in passes))
        peers = {x.peer for exchange in exchanges for x in (*exchange.sends, *exchange.receives)}
        if any(exchange.manner.all_to_alls for exchange in exchanges):
            peers = set(range(machine.size))
        nccl = max(nccl, _nccl_bytes(machine, rank, peers, width))

    # A half's q, K, V and output. Their gradients are as large, and dQ is summed in fp32.
    tensors = shard * (load.query_bytes + load.key_row().nbytes + load.output_bytes)
    memory = 2 * halves * tensors + shard * load.sum_bytes + workspace
    if width == 1:
        return Footprint(sent, memory, nccl)
    # Forward, a head split moves those tensors. Backward, it moves them and dQ, dK and dV.
    moved = (3 * tensors - shard * load.output_bytes) * (width - 1) // width
    return Footprint(halves * (sent + moved), memory + 2 * tensors, nccl)


def _nccl_bytes(machine: Machine, rank: int, peers: set[int], width: int) -> int:
    """NCCL's buffers for `peers` and for a head split, on the communicators that carry each."""
    nbytes = 0
    if width > 1 and machine.keeps_within_nodes(width):
        node = machine.node_of(rank)
        if machine.nodes is None:
            peers = set(range(machine.size))
        elif not machine.copy_engines:
            nbytes = node.buffer_bytes(node.size - 1)
    else:
        peers = peers | set(range(rank, rank + width))
    by_nccl = [peer for peer in peers if peer != rank and not machine.is_copy(rank, peer)]
    return nbytes + machine.buffer_bytes(len(by_nccl))
