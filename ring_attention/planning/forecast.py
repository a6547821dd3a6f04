"""What the planner would do on a ring that need not exist, and what the cost model makes of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.planning.cost import Cost, Model, Split, make_load
from ring_attention.planning.demand import Demand
from ring_attention.planning.fabric import Rates, fabric_of
from ring_attention.planning.hardware import NODE_SIZE, Hardware
from ring_attention.planning.layouts import deal, deal_for, join
from ring_attention.planning.program import Program, RowBytes
from ring_attention.planning.program_builder import Target
from ring_attention.planning.program_lowering import Programs
from ring_attention.planning.routes import make_plan
from ring_attention.planning.schedule import Schedule
from ring_attention.planning.strategy import choose_schedule
from ring_attention.planning.survey import Sample, sample_ranks, survey, total_pairs

MAX_SHARD = 2**24  # A forecast makes real plans, which take memory in proportion to a shard.
_WHOLE_RING = 64  # A forecast samples all of so many ranks, and a quarter as many of more.
_SAMPLED_QUERIES = 1024  # Of each rank.
_PLANNED_RANKS = 8
_PLANNED_QUERIES = 2**22  # Fewer ranks are planned if they would have more than this in all.


class Setup(NamedTuple):
    """Self-attention over one sequence, and the machines that run it."""

    mask: BoundMask
    ranks: int
    heads: int
    kv_heads: int
    head_size: int
    itemsize: int
    split: Split = Split()
    node_size: int = NODE_SIZE
    rates: Rates = Rates()
    hardware: Hardware = Hardware()
    peer_memory: bool = False


class Prediction(NamedTuple):
    """The modelled time of a forward and a backward pass."""

    strategy: str
    seconds: float
    efficiency: float  # One device's time for the whole sequence, over the ranks and `seconds`.
    forward: Cost
    backward: Cost


class Forecast(NamedTuple):
    """A prediction for one layout and one strategy, with what else there is to know of them."""

    layout: str
    schedule: Schedule
    samples: Sequence[Sample]
    prediction: Prediction
    automatic: bool  # `strategy="auto"` picks it.
    balance: float  # The mean work of a rank over the most.
    bytes_sent: int  # By the rank that sends most.
    memory: int  # Bytes on the rank that needs most, with inputs, results and gradients.


def predict(setup: Setup, layout: str, strategy: str = "auto") -> Prediction:
    """The time and the efficiency of `setup` in `layout`."""
    study = _Study(setup, layout)
    return study.predict(choose_schedule(study.demand, strategy, study.model))


def forecast(setup: Setup, layout: str) -> Iterator[Forecast]:
    """The forecast of each strategy in `layout`. The one that `"auto"` picks is as it runs it."""
    study = _Study(setup, layout)
    choice, most = choose_schedule(study.demand, "auto", study.model), max(study.pairs)
    balance = sum(study.pairs) / len(study.pairs) / most if most else 1.0
    for strategy in ("ring", "gather"):
        automatic = strategy == choice.strategy
        schedule = choice if automatic else choose_schedule(study.demand, strategy, study.model)
        bytes_sent, memory = study.footprint(schedule)
        yield Forecast(
            layout=layout,
            schedule=schedule,
            samples=study.samples,
            prediction=study.predict(schedule),
            automatic=automatic,
            balance=balance,
            bytes_sent=bytes_sent,
            memory=memory,
        )


class _Study:
    """What the forecasts of one layout share."""

    def __init__(self, setup: Setup, layout: str) -> None:
        mask, (width, chunks), d = setup.mask, setup.split, setup.head_size
        if isinstance(mask, WindowMask):  # Its ring knows only the documents.
            shards = join(deal(layout, mask.length, setup.ranks, mask.documents), width)
        else:
            shards = join(deal_for(layout, mask, setup.ranks), width)
        heads, kv_heads = setup.heads // (width * chunks), setup.kv_heads // (width * chunks)
        # Chunks may share a single K/V head.
        load = make_load(mask.rows, heads, max(kv_heads, 1), d, d, setup.itemsize)
        nodes = fabric_of(rank // setup.node_size for rank in range(setup.ranks))
        fabric = nodes._replace(rates=setup.rates)
        fabric = fabric.with_peer_memory() if setup.peer_memory else fabric
        self.model = Model(load, fabric, setup.split, setup.hardware)
        self.demand = Demand(mask, shards, shards)
        self.pairs = total_pairs(self.demand, _SAMPLED_QUERIES)
        count = _WHOLE_RING if len(shards) <= _WHOLE_RING else _WHOLE_RING // 4
        ranks = {*sample_ranks(self.demand, count), self.pairs.index(max(self.pairs))}
        self.samples = survey(self.demand, sorted(ranks), _SAMPLED_QUERIES)

        whole = make_load(mask.rows, setup.heads, setup.kv_heads, d, d, setup.itemsize)
        alone = Model(whole, fabric_of([0]), Split(), setup.hardware)
        self._ideal = alone.seconds_alone(sum(self.pairs), sum(shards.counts)) / setup.ranks

    def predict(self, schedule: Schedule) -> Prediction:
        forward, backward = self.model.passes(schedule, self.samples)
        seconds = forward.seconds + backward.seconds
        return Prediction(schedule.strategy, seconds, self._ideal / seconds, forward, backward)

    @torch.inference_mode()
    def footprint(self, schedule: Schedule) -> tuple[int, int]:
        """The most bytes that a rank sends and that one holds, from the programs of a few."""
        load, (width, chunks) = self.model.load, self.model.split
        shard = max(self.demand.keys.counts)
        rows, size = RowBytes(load.key_bytes, load.gradient_bytes), self.model.fabric.size
        count = max(2, min(_PLANNED_RANKS, _PLANNED_QUERIES // max(shard, 1)))
        sent = workspace = 0
        for rank in sample_ranks(self.demand, count):
            plan = make_plan(self.demand, schedule, rank, range(0, size, width))
            programs = Programs(plan, Target(rank * width, size, rows))
            passes = programs.forward, programs.backward
            sent = max(sent, sum(map(_bytes_sent, passes)))
            workspace = max(workspace, *(program.workspace_bytes for program in passes))

        # A chunk's q, K, V and output. Their gradients are as large, and dQ is summed in fp32.
        tensors = shard * (load.query_bytes + load.key_bytes + load.output_bytes)
        memory = 2 * chunks * tensors + shard * load.sum_bytes + workspace
        if width == 1:
            return sent, memory
        # Forward, a head split trades those tensors. Backward, it trades them and dQ, dK and dV.
        traded = (3 * tensors - shard * load.output_bytes) * (width - 1) // width
        return chunks * (sent + traded), memory + 2 * tensors


def _bytes_sent(program: Program) -> int:
    return sum(parcel.region.nbytes for post in program.posts() for parcel in post.sends)
