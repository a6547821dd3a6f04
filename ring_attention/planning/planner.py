"""From the layouts and the mask to one rank's plan. All ranks reach the same schedule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ring_attention.masks import Mask
from ring_attention.planning.cost import Load, choose_schedule
from ring_attention.planning.demand import find_demand
from ring_attention.planning.fabric import Fabric, fabric_of
from ring_attention.planning.layouts import join
from ring_attention.planning.steps import Plan, make_plan, plan_alone


def plan_device(mask: Mask, queries: int, keys: int) -> Plan:
    """The plan of a call without a ring."""
    return plan_alone(mask.intervals(torch.arange(queries, device="cpu")), keys)


@torch.inference_mode()  # Planning is many small operations, which this makes cheaper.
def plan_rank(
    mask: Mask,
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
    size = len(positions)
    if size == 1:
        return plan_alone(mask.intervals(positions[0]), len(kv_positions[0]))

    # With a head split, each group of ranks holds one shard, and has a ring for each member.
    shard, member = divmod(rank, head_split)
    queries = join(positions, head_split)
    keys = queries if kv_positions is positions else join(kv_positions, head_split)
    demand = find_demand(mask, queries, keys, head_split)
    fabric = fabric or fabric_of(r // 8 for r in range(size))
    schedule = choose_schedule(demand, strategy, load, size if fabric.nodes else 1)
    peers = range(member, size, head_split)
    return make_plan(demand, schedule, mask.intervals(queries[shard]), keys, shard, peers)
