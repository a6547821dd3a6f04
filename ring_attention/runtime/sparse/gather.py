"""A selection's keys: all of the band that it lies in, gathered a few K/V heads at a time.

The indices live on the device, so no plan depends on them. The programs are those of the gather
strategy, with the keys in order of position and one launch for all bands of the mask.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.mask import BoundMask, band
from ring_attention.planning.cost import is_all_to_all
from ring_attention.planning.demand import Demand
from ring_attention.planning.gather_plan import GatherPlan
from ring_attention.planning.gather_program import lower_gather
from ring_attention.planning.planner import Programs
from ring_attention.planning.program import Launch, Program
from ring_attention.planning.program_builder import Target
from ring_attention.planning.schedule import Chunks, Schedule
from ring_attention.runtime import interpreter
from ring_attention.runtime.preparation import Rings, Shapes
from ring_attention.runtime.workspace import Keys
from ring_attention.transport.base import Network
from ring_attention.transport.check.agreement import Wait
from ring_kernels import reference
from ring_kernels.band import Band, visible_pairs
from ring_kernels.contract import Block, Rows
from ring_kernels.tables import DeviceTable

_CHUNKS = 4  # Of K/V heads, at most. Two are held at once.

# It gets some heads' keys, the query heads that they serve if not all, and in the backward pass
# where their dK and dV go.
Visit = Callable[[Keys, range | None, Rows | None], None]


class Sight(NamedTuple):
    """What this rank's queries see of the gathered keys, in one band of a mask."""

    band: Band  # In rows.
    # `(batch or 1, 3, queries)`: the positions at which each query's keys start and end, and by how
    # much a position between those exceeds its row.
    positions: DeviceTable


class Gather(NamedTuple):
    """How this rank gets the keys that its queries may select."""

    queries: Tensor  # Their positions.
    keys: Tensor  # Likewise, ascending.
    programs: Programs | None = None  # `None` if there is one device.
    network: Network | None = None

    @property
    def nbytes(self) -> int:
        planned = 0 if self.programs is None else self.programs.plan.nbytes
        return self.queries.nbytes + self.keys.nbytes + planned

    def sights(self, mask: BoundMask) -> list[Sight]:
        """Each band of `mask` in which a query sees a key. `mask` lies within the planned one."""
        if not (len(self.queries) and len(self.keys)):
            return []
        found = []
        for intervals in mask.intervals(self.queries).split(mask.rows):
            rows = band(intervals, self.keys)
            if visible_pairs(rows):
                shift = intervals[:, :1] - rows.ranges[:, :1]
                found.append(Sight(rows, DeviceTable(torch.cat([intervals, shift], dim=1))))
        return found

    def forward(self, name: str, own: Keys, visit: Visit, await_check: Wait) -> None:
        """Have each chunk of the keys visited, if any query sees one. `name` is the job's."""
        if self.programs is not None:
            self._run(name, self.programs.forward, own, _Visiting(visit), await_check)
            return
        await_check()
        if own.k.numel() and len(self.queries):
            visit(own, None, None)

    def backward(self, name: str, own: Keys, visit: Visit, await_check: Wait) -> Rows:
        """As `forward`. It returns the sums of all ranks' dK and dV of the `own` keys."""
        gradients = Rows(own.k.new_zeros(own.k.shape), own.v.new_zeros(own.v.shape))
        if self.programs is not None:
            visiting = _Visiting(visit)
            visiting.gradients = gradients
            self._run(name, self.programs.backward, own, visiting, await_check)
            return gradients
        await_check()
        if own.k.numel() and len(self.queries):
            visit(own, None, gradients)
        return gradients

    def _run(
        self, name: str, program: Program, own: Keys, visiting: "_Visiting", await_check: Wait
    ) -> None:
        assert self.network is not None
        with self.network.running(name, program.direction):
            workspace = self.network.workspace(program.traffic, await_check)
            # The reference copies rows of any width, as a latent's are, in far less time than
            # attending to them takes.
            interpreter.run(program, own, workspace, reference, visiting, None)


class _Visiting(interpreter.Kernels):
    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def launch(self, launch: Launch, block: Block, sums: Rows | None) -> None:
        self._visit(Keys(block.k, block.v, block.key_mask), launch.heads, sums)

    def start(self) -> None:
        pass

    def finish(self) -> None:
        pass


def check_rings(rings: Rings) -> None:
    """Refuse rings whose shards have no known positions, or whose keys would not be gathered."""
    ring = rings.queries
    if ring.transport.size == 1:
        return
    for side in rings:
        side.check_layout_is_known()
    if ring.strategy == "ring":
        raise ValueError(
            "The Ring has strategy='ring', but a selection needs its keys gathered. Make the Ring "
            "with strategy='auto' or 'gather'."
        )
    if ring.head_split not in ("auto", 1):
        raise ValueError(
            f"The Ring has head_split={ring.head_split}, but the heads of a query share their "
            "selected keys, and cannot be split. Make the Ring with head_split='auto'."
        )


def plan_gather(
    mask: BoundMask, rings: Rings | None, shapes: Shapes, chunks: int = _CHUNKS
) -> Gather:
    """The gather of what `mask` shows, in at most so many `chunks`. It may connect the ranks."""
    if rings is None or rings.queries.transport.size == 1 or not shapes.batch:
        queries, own = (torch.arange(x, device="cpu") for x in (shapes.queries, shapes.keys))
        return Gather(queries, own)
    ring, keys = rings.queries, rings.keys.positions
    rank, size = ring.transport.rank, ring.transport.size
    network = ring.transport.network(shapes.device, ring.peer_memory)
    count = min(chunks, shapes.kv_heads)
    by_heads = Chunks("heads", tuple((shapes.kv_heads + index) // count for index in range(count)))
    schedule, demand = Schedule("gather", 1, by_heads, by_heads), Demand(mask, ring.positions, keys)
    ring.schedules[schedule] = None

    plan = GatherPlan(demand, schedule, rank, range(size), selective=True)
    target = Target(rank, shapes.load, network.machine)
    lower = partial(lower_gather, plan, schedule, target, is_all_to_all(demand, network.machine))
    held = [keys.positions(*cut) for cut in plan.blocks[0].cuts]
    positions = torch.cat([keys.positions(rank, range(0)), *held])
    positions = positions.sort().values if keys.interleaved else positions
    return Gather(ring.positions[rank], positions, Programs(plan, lower), network)
