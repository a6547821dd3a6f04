"""From the layouts and the mask to one rank's plan. All ranks reach the same schedule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ring_attention.masks.mask import BoundMask
from ring_attention.planning.cost import Load, Model, Split
from ring_attention.planning.demand import Demand
from ring_attention.planning.fabric import Fabric, fabric_of
from ring_attention.planning.hardware import NODE_SIZE, Hardware
from ring_attention.planning.layouts import join
from ring_attention.planning.routes import make_plan
from ring_attention.planning.steps import Part, Plan, Step
from ring_attention.planning.strategy import choose_schedule
from ring_kernels.band import Band, visible_pairs


def plan_device(mask: BoundMask, queries: int, keys: int) -> Plan:
    """The plan of a call without a ring."""
    bands, parts = mask.intervals(torch.arange(queries, device="cpu")).int().split(mask.rows), []
    for ranges in bands:
        span = range(keys) if len(bands) == 1 else _keys_seen(ranges)
        if len(span) < keys:
            ranges = ranges.clamp(span.start, span.stop) - span.start
        band = Band(ranges, len(span))
        parts.append(Part(band, span.start, visible_pairs(band)))
    return Plan("ring", [Step(keys, [part for part in parts if part.pairs])], bands[0].nbytes)


def _keys_seen(ranges: Tensor) -> range:
    """From the first key that any query sees to the last."""
    start, end = ranges.unbind(1)
    return range(int(start[start < end].min()), int(end[start < end].max()))


@torch.inference_mode()  # Planning is many small operations, which this makes cheaper.
def plan_rank(
    mask: BoundMask,
    positions: Sequence[Tensor],
    kv_positions: Sequence[Tensor],
    *,
    rank: int,
    head_split: int,
    strategy: str,
    load: Load,
    fabric: Fabric | None = None,
) -> Plan:
    """The plan of `rank`, when each rank holds its `positions` and its `kv_positions`.

    `fabric` connects all the ranks, and must be the same on each. The default is nodes of eight.
    """
    # With a head split, each group of ranks holds one shard, and has a ring for each member.
    size, (shard, member) = len(positions), divmod(rank, head_split)
    queries = join(positions, head_split)
    keys = queries if kv_positions is positions else join(kv_positions, head_split)
    if len(queries) == 1:
        return plan_device(mask, queries.counts[0], keys.counts[0])

    fabric = fabric or fabric_of(r // NODE_SIZE for r in range(size))
    demand = Demand(mask, queries, keys)
    model = Model(load, fabric, Split(head_split), Hardware())
    schedule = choose_schedule(demand, strategy, model)
    return make_plan(demand, schedule, shard, range(member, size, head_split))
