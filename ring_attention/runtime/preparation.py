"""All that the first call of its kind works out: its plan, and the job that runs the plan."""

from typing import NamedTuple

import torch

from ring_attention.masks import Mask
from ring_attention.planning.cost import make_load
from ring_attention.planning.planner import plan_device, plan_rank
from ring_attention.runtime.cache import Cache
from ring_attention.runtime.head_split import HeadSplit, Tokens
from ring_attention.runtime.passes import Job
from ring_attention.runtime.sharding import Sharding
from ring_attention.transport import Alone
from ring_kernels.contract import Backend, Settings


class Shapes(NamedTuple):
    """The tensors of a call on this rank."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: torch.dtype
    device: torch.device
    key_mask: bool


class Rings(NamedTuple):
    """How the queries and the keys are spread. The queries' ring decides all else."""

    queries: Sharding
    keys: Sharding


def prepare(
    shapes: Shapes,
    mask: Mask,
    rings: Rings | None,
    backend: Backend,
    settings: Settings,
    plans: Cache,
) -> Job:
    """The job of a call. In a ring this may connect the ranks, so they must have agreed on it."""
    width = 1 if rings is None else rings.queries.head_split
    heads, kv_heads = shapes.heads // width, shapes.kv_heads // width
    load = make_load(shapes.batch, heads, kv_heads, shapes.d, shapes.dv, shapes.dtype.itemsize)
    key = (
        mask if rings is None else (mask, load, None if rings.keys is rings.queries else rings.keys)
    )
    plan = plans.get(key)
    if plan is None:
        if rings is None:
            plan = plan_device(mask, shapes.queries, shapes.keys)
        else:
            plan = plan_rank(
                mask,
                rings.queries.positions,
                rings.keys.positions,
                rank=rings.queries.transport.rank,
                head_split=width,
                strategy=rings.queries.strategy,
                load=load,
            )
        plans.put(key, plan, plan.nbytes)

    transport, split = Alone() if rings is None else rings.queries.transport, None
    if rings is not None and width > 1:
        first = transport.rank // width * width
        members = range(first, first + width)
        queries, keys = (Tokens([side.positions[r] for r in members]) for side in rings)
        split = HeadSplit(transport, members, queries, keys)
    flops_per_pair = load.pair_flops if transport.open(shapes.device) else 0
    busy = [i for i, step in enumerate(plan.steps) if step.band is not None and shapes.batch]
    return Job(plan, busy, transport, backend, settings, flops_per_pair, split)
