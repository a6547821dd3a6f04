"""What each phase of a recorded pass takes on a GPU: its memory and its time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ring_attention.cli.fit.recorder import Allocation, Attention, Operation, Recorder
from ring_attention.planning.machine import Gpu

_FP32_SPEED = 0.07  # Of bf16's. NVIDIA rates an H100 at 67 and 989 TFLOP/s.


@dataclass
class Phase:
    """Its memory is in bytes, over what there was at its start."""

    peak: float = 0
    activations: float = 0  # At its end.
    like_weights: float = 0  # At its end: the gradients of weights.
    product_seconds: float = 0
    attention_seconds: float = 0
    other_seconds: float = 0

    @property
    def growth(self) -> float:
        return self.activations + self.like_weights

    @property
    def seconds(self) -> float:
        return self.product_seconds + self.attention_seconds + self.other_seconds


class AttentionCost(NamedTuple):
    """What a call takes on its ring."""

    workspace: int  # All bytes but those of its inputs, its output and their gradients.
    nccl: int
    seconds: float  # Of both passes.


class Scale(NamedTuple):
    """How the recorded tensors grow to their true size."""

    factor: float = 1
    weight_shapes: Collection[tuple[int, ...]] = ()  # Each with its sizes in ascending order.

    def is_like_a_weight(self, allocation: Allocation) -> bool:
        return tuple(sorted(allocation.shape)) in self.weight_shapes

    def of(self, allocation: Allocation) -> float:
        return 1 if self.is_like_a_weight(allocation) else self.factor


def phases_of(
    record: Recorder,
    scale: Scale,
    is_fused: Callable[[Operation], bool],
    attention_cost: Callable[[Attention], AttentionCost],
    gpu: Gpu,
) -> dict[Hashable, Phase]:
    """Each phase by its name. A product is bound by arithmetic, and all else by memory's rate."""
    operations = record.operations
    freed = {x: len(operations) + 1 if x.freed is None else x.freed for x in record.allocations}
    unwritten = _fuse(operations, freed, is_fused)
    made_at, freed_after = defaultdict(list), defaultdict(list)
    for allocation in freed.keys() - unwritten:
        made_at[allocation.made].append(allocation)
        freed_after[freed[allocation] - 1].append(allocation)

    phases = defaultdict[Hashable, Phase](Phase)

    def add(phase: Phase, allocations: list[Allocation], sign: int) -> None:
        for allocation in allocations:
            if scale.is_like_a_weight(allocation):
                phase.like_weights += sign * allocation.nbytes
            else:
                phase.activations += sign * allocation.nbytes * scale.factor

    for index, operation in enumerate(operations):
        phase, workspace = phases[operation.phase], 0
        if operation.attention is not None:
            workspace, _, seconds = attention_cost(operation.attention)
            phase.attention_seconds += seconds * operation.is_backward
        elif operation.flops:
            rate = gpu.forward_flops * (_FP32_SPEED if operation.itemsize > 2 else 1)
            phase.product_seconds += scale.factor * operation.flops / rate
        else:
            accesses = *operation.reads, *operation.writes
            moved = sum(n * scale.of(x) for x, n in accesses if x not in unwritten)
            phase.other_seconds += moved / gpu.memory_rate
        add(phase, made_at[index], 1)
        if not operation.sums_gradients:
            phase.peak = max(phase.peak, phase.growth + workspace)
        add(phase, freed_after[index], -1)
    return phases


def _fuse(
    operations: list[Operation], freed: dict[Allocation, int], is_fused: Callable[[Operation], bool]
) -> set[Allocation]:
    """The results that a compiler never writes to memory. What they come of is `freed` with them.

    It writes what a product or attention reads or makes, the result of a reduction, and what
    outlives a phase. It computes the others again wherever they are needed.
    """
    written: set[Allocation] = set()
    for operation in operations:
        if operation.flops or operation.attention or not is_fused(operation):
            written.update(x.allocation for x in (*operation.reads, *operation.writes))
        else:
            largest = max((x.nbytes for x in operation.reads), default=0)
            written.update(x for x, nbytes in operation.writes if 8 * nbytes < largest)

    def stays_in_phase(x: Allocation) -> bool:
        last = freed[x] - 1
        return last < len(operations) and operations[last].phase == operations[x.made].phase

    unwritten = set(filter(stays_in_phase, freed.keys() - written))
    for operation in reversed(operations):
        for result in unwritten.intersection(x.allocation for x in operation.writes):
            for source in freed.keys() & {x.allocation for x in operation.reads}:
                freed[source] = max(freed[source], freed[result])
    return unwritten
