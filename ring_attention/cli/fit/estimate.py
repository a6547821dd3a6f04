"""A training step's memory and time on one rank, from a rehearsal and from what FSDP2 adds."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ring_attention.cli.fit.job import Job
from ring_attention.cli.fit.phases import AttentionCost, Phase, Scale, phases_of
from ring_attention.cli.fit.recorder import Attention
from ring_attention.cli.fit.rehearsal import InLayer, Outside, Rehearsal
from ring_attention.masks.boundaries import Rows
from ring_attention.masks.mask import make_mask
from ring_attention.planning.forecast import forecast
from ring_attention.planning.machine import Machine

# A step of AdamW reads a weight, its gradient and two moments, and writes three of them. Clipping
# reads the gradient twice, and writes it.
_OPTIMIZER_ACCESSES = 10


class Estimate(NamedTuple):
    """Bytes are those of one rank."""

    passes: int  # The peak of the forward and the backward pass, with the weights.
    moments: int  # AdamW's.
    nccl: int  # The ring's buffers, outside PyTorch's allocator.
    offloaded: int
    product_seconds: float
    attention_seconds: float
    seconds: float

    @property
    def allocated(self) -> int:
        return self.passes + self.moments


class _Unit(NamedTuple):
    """The bytes of some weights, which FSDP2 gathers together."""

    weights: int
    trained: int

    @staticmethod
    def of(weights: Iterable[nn.Parameter]) -> "_Unit":
        distinct = list(weights)
        trained = sum(x.nbytes for x in distinct if x.requires_grad)
        return _Unit(sum(x.nbytes for x in distinct), trained)


class _Layer(NamedTuple):
    forward: Phase
    backward: Phase
    unit: _Unit


class Estimator:
    """Estimates for one prepared model. The jobs' `lora_rank` and `mlp_tiles` must be its own."""

    def __init__(
        self, rehearsal: Rehearsal, machine: Machine, documents: Rows | None = None
    ) -> None:
        self._rehearsal, self._machine, self._documents = rehearsal, machine, documents
        self._record_layers = functools.cache(rehearsal.layers)
        self._record_outside = functools.cache(rehearsal.outside)

    def estimate(self, job: Job) -> Estimate:
        layers, nccl = self._layers(job)
        outside = self._outside(job)
        whole = _Unit.of(self._rehearsal.model.parameters())
        root = _Unit.of(self._rehearsal.outside_weights)

        passes = _peak(job, outside, layers, root)
        offloaded = sum(layer.forward.activations for layer in layers) * job.save_memory
        phases = [*outside.values(), *(x for layer in layers for x in layer[:2])]
        seconds = sum(phase.seconds for phase in outside.values())
        seconds += self._link_seconds(root.weights + root.trained)
        for forward, backward, unit in layers:  # FSDP2's transfers run beside a layer's work.
            seconds += max(forward.seconds, self._link_seconds(unit.weights))
            seconds += max(backward.seconds, self._link_seconds(unit.weights + unit.trained))
        seconds += _OPTIMIZER_ACCESSES * whole.trained / job.ranks / self._machine.gpu.memory_rate
        return Estimate(
            passes=round(passes + whole.weights / job.ranks),
            moments=2 * whole.trained // job.ranks,
            nccl=nccl,
            offloaded=round(offloaded),
            product_seconds=sum(phase.product_seconds for phase in phases),
            attention_seconds=sum(phase.attention_seconds for phase in phases),
            seconds=seconds,
        )

    def _layers(self, job: Job) -> tuple[list[_Layer], int]:
        """The layers in order, and NCCL's bytes."""
        rehearsal, machine = self._rehearsal, self._machine
        record = self._record_layers(job.ring_size > 1)
        weights = (x for layer in rehearsal.stand_ins for x in layer.parameters())
        scale = Scale(job.tokens / rehearsal.few_tokens, {tuple(sorted(x.shape)) for x in weights})
        nodes = machine.nodes and machine.nodes[: job.ring_size]
        ring = machine._replace(size=job.ring_size, nodes=nodes if nodes and any(nodes) else None)
        cost = functools.partial(_attention_cost, ring, job.seq_len, job.rows, self._documents)
        phases = phases_of(record, scale, rehearsal.is_fused, cost, machine.gpu)
        layers = [
            _Layer(
                phases[InLayer(stand_in, "forward")],
                phases[InLayer(stand_in, "backward")],
                _Unit.of(layer.parameters()),
            )
            for layer, stand_in in rehearsal.stand_ins.items()
        ]
        calls = {operation.attention for operation in record.operations}
        return layers, max((cost(call).nccl for call in calls if call), default=0)

    def _outside(self, job: Job) -> dict[Outside, Phase]:
        record, no_attention = self._record_outside(job.tokens), AttentionCost(0, 0, 0)
        found = phases_of(
            record, Scale(), self._rehearsal.is_fused, lambda _: no_attention, self._machine.gpu
        )
        return {name: found[name] for name in Outside}

    def _link_seconds(self, nbytes: int) -> float:
        """The time to gather or to reduce so many bytes over all ranks, through a ring of links."""
        machine = self._machine
        rate = machine.links.local
        if machine.nodes is not None:  # All of a node's network cards share the transfer.
            rate = min(rate, machine.links.network * len(machine.neighbours(0)))
        return nbytes * (machine.size - 1) / machine.size / rate


def _peak(job: Job, outside: dict[Outside, Phase], layers: list[_Layer], root: _Unit) -> float:
    """The most bytes in both passes, beside this rank's share of the weights.

    FSDP2 keeps the root's weights whole throughout. Beside a layer's whole weights, it holds the
    buffer that they or the next ones arrive in, and the one in which the last gradients leave.
    """
    is_sharded = job.ranks > 1
    # Offloading leaves the device what this layer and the one before it keep.
    away = [0.0, *(layer.forward.activations * job.save_memory for layer in layers[:-1])]
    held, peaks = float(is_sharded * root.weights), []

    def run(phase: Phase, buffers: float = 0) -> None:
        nonlocal held
        peaks.append(held + phase.peak + is_sharded * buffers)
        held += phase.growth

    run(outside[Outside.EMBEDDING], root.weights)
    for (forward, _, unit), leaving in zip(layers, away, strict=True):
        run(forward, 2 * unit.weights)
        held -= leaving
    run(outside[Outside.HEAD])
    run(outside[Outside.HEAD_BACKWARD], layers[-1].unit.weights)
    reducing = 0
    for (_, backward, unit), returning in zip(layers[::-1], away[::-1], strict=True):
        held += returning
        run(backward, 2 * unit.weights + reducing)
        held -= unit.trained - unit.trained / job.ranks
        reducing = unit.trained
    run(outside[Outside.EMBEDDING_BACKWARD], reducing)
    # Now all gradients exist. The root's are copied into one buffer, once its weights have gone.
    held = root.trained + sum(layer.unit.trained for layer in layers) / job.ranks
    run(Phase(), max(root.weights + reducing, root.trained + root.trained / job.ranks))
    return max(peaks)


@functools.cache
def _attention_cost(
    ring: Machine, seq_len: int, rows: int, documents: Rows | None, call: Attention
) -> AttentionCost:
    """With the layout and the strategy that a ring picks by default."""
    load = call.load._replace(batch=rows)
    mask = make_mask(seq_len, seq_len, True, call.window, documents, None)
    chosen = next(row for row in forecast(mask, load, ring, "auto") if row.automatic)
    tensors = load.query_bytes + load.key_row().nbytes + load.output_bytes
    workspace = chosen.footprint.memory - 2 * tensors * seq_len // ring.size
    return AttentionCost(workspace, chosen.footprint.nccl, chosen.seconds)
