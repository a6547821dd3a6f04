"""Choosing a schedule by the cost model. All ranks choose alike, since nothing is measured."""

from collections.abc import Sequence

from ring_attention.planning.cost import Cost, Load, Model
from ring_attention.planning.demand import Demand
from ring_attention.planning.fabric import WIDE_CHANNELS
from ring_attention.planning.schedule import Schedule, make_schedule, make_waves
from ring_attention.planning.stages import make_stages
from ring_attention.planning.survey import Sample, sample_ranks, survey

# The ring needs less memory, so gathering must take at most this share of its time, or the smaller
# share if its blocks outgrow the ring's by more than `_MUCH_MEMORY` bytes.
_GATHER_MARGIN, _LARGE_GATHER_MARGIN = 0.9, 0.75
_MUCH_MEMORY = 4 * 2**30
# Peer memory is chosen for speed, so there a small gain is enough while it takes little memory.
_PEER_GATHER_MARGIN, _LITTLE_MEMORY = 0.985, 2**30
# A second communicator takes memory too, so it must bring the GPUs' time down to this share.
_WIDE_MARGIN = 0.97
# Waves take host time that a model's other layers may need, so they must come down to this share.
_WAVES_MARGIN = 0.985
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 8  # Every other rank is sampled, within these bounds.
_SAMPLED_QUERIES = 16  # Of each sampled rank.


def choose_schedule(demand: Demand, strategy: str, model: Model) -> Schedule:
    """The schedule of `strategy`, or for `"auto"` the better of the two.

    Only `"auto"` gathers in waves. It does so with peer memory, whose exchanges take little host
    time, and on which a named strategy must give the same bits as on NCCL.
    """
    if strategy == "ring" or (strategy == "gather" and model.fabric.nodes):
        return make_schedule(demand, strategy)
    count = min(max(demand.size // 2, _FEWEST_SAMPLES), _MOST_SAMPLES)
    samples = survey(demand, sample_ranks(demand, count), _SAMPLED_QUERIES)
    # Peer memory has no channels, but its forward launches follow NCCL's, to give the same bits.
    replaced = model.fabric.replaces
    on_nccl = model if replaced is None else model.with_fabric(**replaced._asdict())
    gather, passes = _best_width(make_schedule(demand, "gather"), samples, on_nccl)
    if strategy == "gather":
        return gather
    if model is not on_nccl:
        passes = model.passes(gather, samples)

    extra = _extra_bytes(gather, samples, model.load)
    margin = _LARGE_GATHER_MARGIN if extra > _MUCH_MEMORY else _GATHER_MARGIN
    seconds = sum(cost.seconds for cost in passes)
    if model.fabric.returns_in_batches(len(gather.hops)):  # One block, through peer memory alone.
        margin = _PEER_GATHER_MARGIN if extra < _LITTLE_MEMORY else margin
        waves = make_waves(demand)
        if waves.in_waves and (found := model.seconds(waves, samples)) < _WAVES_MARGIN * seconds:
            gather, seconds = waves, found
    to_beat, ring = seconds / margin, make_schedule(demand, "ring")
    if model.least_ring_seconds(ring, samples) > to_beat:  # That spares timing its many steps.
        return gather
    return gather if model.seconds(ring, samples) > to_beat else ring


def _best_width(
    gather: Schedule, samples: Sequence[Sample], model: Model
) -> tuple[Schedule, Sequence[Cost]]:
    """`gather` on the wide communicator if that pays, which it can only where GPUs wait."""
    stages = make_stages(gather, samples)
    narrow = model.passes_of(stages, samples)
    to_beat = _WIDE_MARGIN * sum(cost.device for cost in narrow)
    can_widen = model.fabric.nodes is None and not model.fabric.copy_engines
    if can_widen and sum(x.device - x.waiting for x in narrow) < to_beat:
        wide = model.with_fabric(width=WIDE_CHANNELS).passes_of(stages, samples)
        if sum(cost.device for cost in wide) < to_beat:
            return gather._replace(width=WIDE_CHANNELS), wide
    return gather, narrow


def _extra_bytes(gather: Schedule, samples: Sequence[Sample], load: Load) -> int:
    """How much more than one shard the largest gathered block takes, with its gradients."""
    extra = (
        sum(len(span) for hop in hops for span in sample.fetched[hop]) - sample.keys
        for hops in gather.hops
        for sample in samples
    )
    return max(extra) * (load.key_bytes + load.gradient_bytes)
