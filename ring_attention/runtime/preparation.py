"""All that the first call of its kind works out: its programs, and the job that runs them."""

from typing import NamedTuple

import torch

from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.planning.layouts import deal, join
from ring_attention.planning.planner import Problem, Programs, choose, plan_device, plan_rank
from ring_attention.planning.schedule import Load
from ring_attention.runtime.all_to_all import Tokens
from ring_attention.runtime.head_split import HeadSplit
from ring_attention.runtime.modifiers import Modifying, Places
from ring_attention.runtime.passes import Job
from ring_attention.runtime.ring_state import Sharding
from ring_attention.transport import Alone
from ring_attention.transport.base import Network
from ring_kernels.cache import Cache
from ring_kernels.contract import Backend, Settings, accumulator_dtype

_ALONE = Alone()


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

    @property
    def load(self) -> Load:
        sizes = self.batch, self.heads, self.kv_heads, self.d, self.dv
        return Load(*sizes, self.dtype.itemsize, self.key_mask)


class Rings(NamedTuple):
    """How the queries and the keys are spread. The queries' ring decides all else."""

    queries: Sharding
    keys: Sharding


class _Planned(NamedTuple):
    programs: Programs
    split: HeadSplit | None = None


def prepare(
    shapes: Shapes,
    mask: BoundMask,
    rings: Rings | None,
    backend: Backend,
    settings: Settings,
    plans: Cache,
) -> Job:
    """The job of a call. In a ring this may connect the ranks, so they must have agreed on it."""
    key: tuple[object, ...]
    if rings is None or rings.queries.transport.size == 1 or not shapes.batch:
        # One band needs no workspace, and then no other size matters.
        rings, network = None, _ALONE.network(shapes.device)
        key = mask, None if mask.band_count == 1 and shapes.batch else shapes
    else:
        network = rings.queries.transport.network(shapes.device, rings.queries.peer_memory)
        key = mask, shapes, None if rings.keys is rings.queries else rings.keys
    planned = plans.get(key)
    if planned is None:
        if rings is None:
            planned = _Planned(plan_device(mask, shapes.queries, shapes.keys, shapes.load))
        else:
            planned = _plan_ring(shapes, mask, rings, network)
        plans.put(key, planned, planned.programs.plan.nbytes)
    programs, split = planned
    queries = shapes.queries if split is None else split.queries.total
    settings = settings._replace(keys_per_query=programs.plan.pairs / max(1, queries))
    dtypes = backend.output_dtype(shapes.dtype), accumulator_dtype(shapes.dtype)
    return Job(programs, network, backend, settings, split, *dtypes)


def with_places(job: Job, keywords: WindowMask, rings: Rings | None) -> Job:
    """`job` for a call with dropout or ALiBi, whose `keywords` align its queries with its keys."""
    if rings is None:
        sides = [deal("contiguous", length, 1) for length in (keywords.length, keywords.kv_length)]
        shard = 0
    else:
        width = 1 if job.split is None else job.split.width
        sides = [join(side.positions, width) for side in rings]
        shard = rings.queries.transport.rank // width
    queries, keys = sides
    places = Places(job.programs.plan.blocks, keywords, queries[shard], keys)
    return job._replace(modifying=Modifying(places))


def _plan_ring(shapes: Shapes, mask: BoundMask, rings: Rings, network: Network) -> _Planned:
    ring, machine = rings.queries, network.machine
    problem = Problem(mask, ring.positions, rings.keys.positions, shapes.load, machine)
    choice = choose(problem, ring.strategy, ring.head_split)
    ring.schedules[choice.schedule] = None
    rank, width = ring.transport.rank, choice.schedule.head_split
    programs = plan_rank(choice, rank)
    if width == 1:
        return _Planned(programs)

    members, manner = range(rank - rank % width, rank - rank % width + width), choice.model.manner
    if manner.within_nodes:
        ring.transport.open(shapes.device, within_nodes=True)
    queries = keys = Tokens(network, rank, members, ring.positions, manner)
    if rings.keys is not ring:
        keys = Tokens(network, rank, members, rings.keys.positions, manner)
    return _Planned(programs, HeadSplit(members.index(rank), queries, keys, choice.model.share))
