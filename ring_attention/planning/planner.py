"""From the layouts and the mask to a schedule, which all ranks reach alike, and its programs.

The cost model is coarse, so an option that takes more memory must beat a plainer one by a margin.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.mask import BoundMask
from ring_attention.planning import ring_program
from ring_attention.planning.cost import Model, is_all_to_all, least_network_seconds
from ring_attention.planning.demand import Demand
from ring_attention.planning.gather_plan import GatherPlan
from ring_attention.planning.gather_program import lower_gather
from ring_attention.planning.layouts import join
from ring_attention.planning.machine import DIRECTIONS, Direction, Machine
from ring_attention.planning.plan import OwnedKeys, Plan, PlannedBlock, parts_of
from ring_attention.planning.program import Program
from ring_attention.planning.program_builder import Target
from ring_attention.planning.ring_plan import Step, plan_ring
from ring_attention.planning.schedule import Chunk, Chunks, Load, Schedule, share_heads
from ring_attention.planning.survey import sample_ranks, survey
from ring_kernels.band import Band

HELD_SHARDS = 12  # The most that two chunks of a gather hold at once, in shards of all heads.
# A gather that holds more than so many bytes must take at most this share of the ring's time.
_MUCH_MEMORY, _GATHER_MARGIN = 2**29, 0.9
_SPLIT_MARGIN = 0.95  # Likewise, for a head split.
# The ways to cut a pass by keys: with own keys apart, and where heads are too few.
_OWN_APART = {"forward": ((0, 1), (0, 1, 1)), "backward": ((0, 1, 0), (0, 1, 1, 0))}
_KEY_SHARES = ((1, 1), (1, 2, 1), (1, 6, 1), (1, 3, 3, 1))
_HOST_WEIGHT = 0.05  # A host that keeps up has other work too, so its time still counts this much.
_SAMPLED_RANKS, _SAMPLED_QUERIES = 4, 32  # Beside the busiest ranks, and the queries of each.


class Programs:
    """A plan, and the programs of its two passes. Inference never pays for the backward one."""

    def __init__(self, plan: Plan[PlannedBlock], lower: Callable[[Direction], Program]) -> None:
        self.plan, self._lower = plan, lower
        self.forward = lower("forward")

    @cached_property
    def backward(self) -> Program:
        with torch.inference_mode():
            return self._lower("backward")


class Problem(NamedTuple):
    """What a ring is asked to do. It is the same on all ranks."""

    mask: BoundMask
    positions: Sequence[Tensor]  # Of each rank's queries, and of its keys.
    kv_positions: Sequence[Tensor]
    load: Load
    machine: Machine


class Choice(NamedTuple):
    """A schedule, and the model of the head split that it has."""

    schedule: Schedule
    model: Model

    @property
    def seconds(self) -> float:
        return self.model.seconds(self.schedule)


def plan_device(mask: BoundMask, queries: int, keys: int, load: Load) -> Programs:
    """The programs of a call without a ring."""
    parts = []
    if load.batch:
        intervals = mask.intervals(torch.arange(queries, device="cpu"))
        parts = parts_of(Band(intervals.int(), keys), mask.rows)
    plan = Plan([Step(OwnedKeys(0, range(keys)), parts)], band_bytes=8 * mask.rows * queries)
    return _on_a_ring(plan, Target(0, load, Machine(1, on_host=True)))


@torch.inference_mode()  # Planning is many small operations, which this makes cheaper.
def plan_rank(choice: Choice, rank: int) -> Programs:
    """The programs of `rank`."""
    schedule, model = choice
    demand, load, machine = model.demand, model.load, model.machine
    # With a head split, each group of ranks holds one shard, and has a ring for each member.
    shard, member = divmod(rank, schedule.head_split)
    peers, target = range(member, machine.size, schedule.head_split), Target(rank, load, machine)
    if demand.size == 1:
        return plan_device(demand.mask, demand.queries.counts[0], demand.keys.counts[0], load)
    if schedule.strategy == "ring" or not demand.hops:
        return _on_a_ring(plan_ring(demand, shard, peers), target)
    plan, together = GatherPlan(demand, schedule, shard, peers), is_all_to_all(demand, machine)
    return Programs(plan, partial(lower_gather, plan, schedule, target, together))


def _on_a_ring(plan: Plan[Step], target: Target) -> Programs:
    return Programs(plan, partial(_lower_ring, plan.blocks, target))


def _lower_ring(steps: Sequence[Step], target: Target, direction: Direction) -> Program:
    lower = ring_program.lower_forward if direction == "forward" else ring_program.lower_backward
    return lower(steps, target)


@torch.inference_mode()
def choose(problem: Problem, strategy: str = "auto", head_split: int | str = "auto") -> Choice:
    """The best schedule that has this `strategy` and this `head_split`, either may be `"auto"`."""
    if isinstance(head_split, int):
        return _choose_strategy(make_model(problem, head_split), strategy)
    load, machine, demand = problem.load, problem.machine, _demand(problem, 1)
    plain = cache(lambda: _choose_strategy(make_model(problem, demand), strategy))
    if machine.on_host:
        return plain()
    if machine.nodes is None:
        # There a split would leave a named strategy nothing to do. And as little hides its own
        # traffic, it must at least halve the bytes that move.
        token = load.query_bytes + load.key_row().nbytes + load.output_bytes
        gathered = plain().model.block_keys * load.key_row().nbytes
        if strategy != "auto" or gathered <= 2 * token * max(demand.queries.counts):
            return plain()
    splits = (_choose_strategy(make_model(problem, x), strategy) for x in _head_splits(problem))
    best = min(splits, key=lambda choice: choice.seconds, default=None)
    if best is None:
        return plain()
    to_beat = best.seconds / _SPLIT_MARGIN  # The bound spares modelling every rank of many nodes.
    is_worth_it = (
        least_network_seconds(demand, load, machine) > to_beat or plain().seconds > to_beat
    )
    return best if is_worth_it else plain()


def make_model(
    problem: Problem,
    split: int | Demand,
    ranks: int = _SAMPLED_RANKS,
    points: int = _SAMPLED_QUERIES,
) -> Model:
    """The model of a head `split`, from `points` queries of about so many `ranks`."""
    demand = _demand(problem, split) if isinstance(split, int) else split
    samples, size = survey(demand, sample_ranks(demand, ranks), points), problem.machine.size
    share = share_heads(problem.load, size // demand.size, size, problem.mask.length)
    return Model(demand, samples, share, problem.machine)


def _demand(problem: Problem, width: int) -> Demand:
    queries = keys = join(problem.positions, width)
    if problem.kv_positions is not problem.positions:
        keys = join(problem.kv_positions, width)
    return Demand(problem.mask, queries, keys)


def _head_splits(problem: Problem) -> list[int]:
    """The widest split that stays within nodes, and the widest that repeats no K/V head."""
    common = math.gcd(problem.load.heads, problem.machine.size)
    divisors = (width for width in range(common, 0, -1) if common % width == 0)
    widest = next(filter(problem.machine.keeps_within_nodes, divisors))
    return sorted({math.gcd(widest, problem.load.kv_heads), widest} - {1})


def _choose_strategy(model: Model, strategy: str) -> Choice:
    ring = Choice(Schedule("ring", model.width), model)
    if strategy == "ring" or (strategy == "auto" and not model.demand.hops):
        return ring
    gather = Choice(_choose_chunks(model), model)
    if strategy == "gather":
        return gather
    held = model.block_keys * _held(gather.schedule.chunks("backward"))
    is_large = held * model.load.key_row().nbytes > _MUCH_MEMORY
    to_beat = gather.seconds / (_GATHER_MARGIN if is_large else 1)
    # The bound spares timing the many steps of a large ring.
    return gather if model.least_ring_seconds() > to_beat or ring.seconds > to_beat else ring


def _choose_chunks(model: Model) -> Schedule:
    """The fastest gather that holds few enough keys."""
    most = HELD_SHARDS * max(*model.demand.keys.counts, 1) / max(model.block_keys, 1)
    forward, backward = (
        {x: model.cost(way, x) for x in _ways_to_cut(model.load.kv_heads, most, way)}
        for way in DIRECTIONS
    )

    totals = {(x, y): a.then(b) for x, a in forward.items() for y, b in backward.items()}
    best, _ = min(totals.items(), key=lambda x: x[1].seconds + _HOST_WEIGHT * x[1].host)
    return Schedule("gather", model.width, *best)


def _ways_to_cut(heads: int, most: float, direction: Direction) -> list[Chunks]:
    """The chunks of a pass that hold at `most` such a share of its keys at once."""
    largest = heads if most >= 1 else int(most / 2 * heads)
    counts = list(_head_counts(heads, largest, direction))
    by_keys = [*_OWN_APART[direction], *(_KEY_SHARES if heads <= 2 or not counts else ())]
    ways = [*(Chunks("heads", x) for x in counts), *(Chunks("keys", x) for x in by_keys)]
    return [x for x in ways if _held(x.each()) <= most] or [
        Chunks("keys", (1,) * math.ceil(2 / most))
    ]


def _held(chunks: Sequence[Chunk]) -> float:
    """The largest share of a pass's messages that two neighbouring chunks have."""
    return max(map(sum, pairwise([0.0, *(chunk.traffic for chunk in chunks)])))


def _head_counts(heads: int, most: int, direction: Direction) -> Iterator[tuple[int, ...]]:
    """Ways to deal `heads` to chunks of at `most` so many.

    Nothing hides the first chunk's fetch, or the return of the last one's gradients. So those are
    small, and the chunks between them may grow by steps.
    """
    eighth = -(-heads // 8)
    for start in ((), (eighth,), (2 * eighth,), (3 * eighth,), (eighth, 2 * eighth)):
        end = start[:1] if direction == "backward" else ()
        middle = heads - sum(start) - sum(end)
        if middle > 0 and max(start, default=1) <= most:
            fewest = -(-middle // most)
            for count in range(fewest, min(fewest + 1, middle) + 1):
                yield *start, *((middle + index) // count for index in range(count)), *end
