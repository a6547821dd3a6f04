"""All that the first call of its kind works out: its plan, and the job that runs the plan."""

from typing import NamedTuple, cast

import torch

from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.planning.cost import Load, make_load
from ring_attention.planning.fabric import Fabric
from ring_attention.planning.layouts import deal, join
from ring_attention.planning.planner import plan_device, plan_rank
from ring_attention.planning.program import row_bytes
from ring_attention.planning.program_builder import Target
from ring_attention.planning.program_lowering import Programs
from ring_attention.planning.steps import Plan, Step
from ring_attention.runtime.head_split import Chunk, HeadSplit, choose_chunks
from ring_attention.runtime.modifiers import Modifying, Places
from ring_attention.runtime.passes import Job
from ring_attention.runtime.ring_state import Sharding
from ring_attention.runtime.trades import Tokens
from ring_attention.transport import Alone, Transport
from ring_attention.transport.peer import PeerMemory, SharesMemory
from ring_kernels.cache import Cache
from ring_kernels.contract import Backend, Settings, accumulator_dtype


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
    mask: BoundMask,
    rings: Rings | None,
    backend: Backend,
    settings: Settings,
    plans: Cache,
) -> Job:
    """The job of a call. In a ring this may connect the ranks, so they must have agreed on it."""
    dtypes = backend.output_dtype(shapes.dtype), accumulator_dtype(shapes.dtype)
    if rings is None:
        # One band needs no workspace, and then no other size matters.
        key = mask, bool(shapes.batch) if mask.band_count == 1 else shapes
        programs = plans.get(key)
        if programs is None:
            plan = plan_device(mask, shapes.queries, shapes.keys)
            programs = _lower(plan, shapes, Alone(), None)
            plans.put(key, programs, plan.nbytes)
        settings = _with_reach(settings, programs.plan, shapes.queries)
        return Job(programs, Alone(), backend, settings, None, *dtypes)

    transport, peers = rings.queries.transport, None
    if rings.queries.peer_memory:
        peers = cast(SharesMemory, transport).peer_memory(shapes.device)
    fabric = transport.open(shapes.device) if peers is None else peers.fabric
    ring_key = mask, shapes, None if rings.keys is rings.queries else rings.keys
    prepared = plans.get(ring_key)
    if prepared is None:
        prepared = _prepare_ring(shapes, mask, rings, fabric, peers)
        plans.put(ring_key, prepared, prepared.programs.plan.nbytes)
    queries = shapes.queries * rings.queries.head_split
    settings = _with_reach(settings, prepared.programs.plan, queries)
    return Job(
        prepared.programs, transport, backend, settings, prepared.split, *dtypes, peers=peers
    )


def _with_reach(settings: Settings, plan: Plan, queries: int) -> Settings:
    return settings._replace(keys_per_query=plan.pairs / max(1, queries))


def with_places(job: Job, keywords: WindowMask, rings: Rings | None) -> Job:
    """`job` for a call with dropout or ALiBi, whose `keywords` align its queries with its keys."""
    if rings is None:
        sides = [deal("contiguous", length, 1) for length in (keywords.length, keywords.kv_length)]
        shard = 0
    else:
        width = rings.queries.head_split
        sides, shard = [join(side.positions, width) for side in rings], job.transport.rank // width
    queries, keys = sides
    places = Places(job.programs.plan.steps, keywords, queries, keys, shard)
    return job._replace(modifying=Modifying(places))


class _RingPrograms(NamedTuple):
    programs: Programs
    split: HeadSplit | None


def _prepare_ring(
    shapes: Shapes, mask: BoundMask, rings: Rings, fabric: Fabric | None, peers: PeerMemory | None
) -> _RingPrograms:
    ring, split = rings.queries, None
    if ring.head_split > 1 and shapes.batch:
        split, chunk = _split_heads(shapes, rings, peers)
        shapes = shapes._replace(heads=len(chunk.heads), kv_heads=len(chunk.kv_heads))
    plan = plan_rank(
        mask,
        ring.positions,
        rings.keys.positions,
        rank=ring.transport.rank,
        head_split=ring.head_split,
        strategy=ring.strategy,
        load=_load(shapes),
        fabric=fabric,
    )
    if peers is not None:
        fabric = peers.fabric._replace(width=plan.width)
    elif fabric is not None:
        fabric = ring.transport.open(shapes.device, width=plan.width)
    return _RingPrograms(_lower(plan, shapes, ring.transport, fabric), split)


def _split_heads(shapes: Shapes, rings: Rings, peers: PeerMemory | None) -> tuple[HeadSplit, Chunk]:
    """The head split of this rank, and one of its equal chunks."""
    ring = rings.queries
    transport, width = ring.transport, ring.head_split
    first = transport.rank // width * width
    members = range(first, first + width)
    if peers is None:
        transport.open(shapes.device, members)

    def tokens(side: Sharding) -> Tokens:
        return Tokens(transport, peers, members, [side.positions[rank] for rank in members])

    # All ranks must chunk alike, so this counts an average shard.
    token_bytes = shapes.batch * shapes.heads * shapes.d * shapes.dtype.itemsize
    q_bytes = ring.length // transport.size * token_bytes
    in_ring = width < transport.size
    chunks = choose_chunks(shapes.heads // width, shapes.kv_heads // width, q_bytes, in_ring)
    queries = tokens(ring)
    keys = queries if rings.keys is ring else tokens(rings.keys)
    return HeadSplit(members, transport.rank, queries, keys, chunks), chunks[0]


def _load(shapes: Shapes) -> Load:
    sizes = shapes.batch, shapes.heads, shapes.kv_heads, shapes.d, shapes.dv
    return make_load(*sizes, shapes.dtype.itemsize)


def _lower(plan: Plan, shapes: Shapes, transport: Transport, fabric: Fabric | None) -> Programs:
    if not shapes.batch:  # There is nothing to compute or to send.
        plan = Plan(plan.strategy, [Step(shapes.keys)])
    sizes = shapes.batch, shapes.kv_heads, shapes.d, shapes.dv
    rows = row_bytes(*sizes, shapes.dtype.itemsize, shapes.key_mask)
    target = Target(transport.rank, transport.size, rows, fabric, _load(shapes).pair_flops)
    return Programs(plan, target)
