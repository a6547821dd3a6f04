"""A model's real forward and backward pass on fake tensors, cut into phases.

A whole pass at its true length would take minutes. So one pass runs a layer of each kind on a few
tokens, and another runs all but the layers on all the tokens.
"""

import itertools
from collections.abc import Callable, Collection, Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from ring_attention import hf
from ring_attention.cli.fit.recorder import Operation, Recorder
from ring_attention.hf.context import Stock
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.structure import layers_of
from ring_attention.patching import wrap_call
from ring_attention.planning.machine import Direction
from ring_attention.planning.program import Manner
from ring_attention.transport.base import PLAIN, Messages, Transport
from ring_attention.transport.check.agreement import Collect, Wait, no_wait

TakeLoss = Callable[[Any, dict[str, Any]], Tensor]  # From a model and a shard.

_CHUNK = 256  # Scans pad their tokens to a multiple of this, or of a divisor.


class Outside(Enum):
    """The phases outside the layers, in their order."""

    EMBEDDING = auto()
    HEAD = auto()
    HEAD_BACKWARD = auto()
    EMBEDDING_BACKWARD = auto()


class InLayer(NamedTuple):
    """A phase of one layer. Its backward pass includes its recomputation."""

    layer: nn.Module
    direction: Direction


class _Unconnected(Transport):
    """A rank whose messages go nowhere, since fake tensors have nothing to send."""

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        return no_wait

    def announce(self, message: bytes) -> Collect:
        return lambda: [message] * self.size


class Rehearsal:
    """It takes over `model`, which is enabled and checkpointed, and on the meta device.

    Attributes:
        stand_ins: For each layer in order, the first of its kind, which runs in its place.
        outside_weights: Those of no layer.
        few_tokens: On how many the layers run. No weight has a size that this divides, nor one of
            its tiles, so a tensor of a weight's shape is that weight's gradient or its copy.
    """

    def __init__(
        self,
        model: Any,
        take_loss: TakeLoss,
        compiled: Collection[nn.Module] = (),
        fuses_softmax: bool = False,
    ) -> None:
        self.model, self._take_loss = model, take_loss
        self._compiled, self._fuses_softmax = compiled, fuses_softmax
        self._vocabulary = enabled_model_in(model).get_output_embeddings().weight.shape[:1]
        self._weights = _leave_meta(model)
        firsts: dict[Hashable, nn.Module] = {}
        layers = layers_of(enabled_model_in(model))
        self.stand_ins = {layer: firsts.setdefault(_kind(layer), layer) for layer in layers}
        in_layers = {x for layer in layers for x in layer.parameters()}
        self.outside_weights = set(model.parameters()) - in_layers
        sizes = {size for x in in_layers for size in x.shape}
        odd = next(n for n in itertools.count(3, 2) if all(size % n for size in sizes))
        self.few_tokens = _CHUNK * odd
        self._other_outputs: dict[nn.Module, int] = {}  # Of the layers that return tuples.
        for layer in layers:
            wrap_call(layer, self._call_layer)

    def layers(self, on_ring: bool) -> Recorder:
        """On a ring, convolutions and scans run in another way than on one device."""
        record = self._run(self.few_tokens, 1 + on_ring, running=set(self.stand_ins.values()))
        for x in self.outside_weights:  # Text gives an encoder of images no gradient.
            x.requires_grad_(x.grad is not None)
        return record

    def outside(self, tokens: int) -> Recorder:
        """It follows `layers`, which shows what a layer returns."""
        return self._run(tokens, 1, running=())

    def is_fused(self, operation: Operation) -> bool:
        """Whether a GPU runs it in one kernel with its neighbours."""
        if isinstance(operation.phase, InLayer):
            return operation.phase.layer in self._compiled
        on_logits = any(x.allocation.shape[1:] == self._vocabulary for x in operation.reads)
        return self._fuses_softmax and on_logits

    def _run(self, tokens: int, ranks: int, running: Collection[nn.Module]) -> Recorder:
        group: Any = _Unconnected(0, ranks)
        ids = torch.zeros(1, ranks * tokens, dtype=torch.int64)
        shard = hf.shard_batch({"input_ids": ids}, group, loss_group=group, check=False)
        self.model.zero_grad()
        recorder = Recorder(self._weights)
        self._recorder, self._running, self._is_backward = recorder, running, False
        self._shared: list[object] = []
        recorder.phase = Outside.EMBEDDING
        # A compiled graph is recomputed to its end.
        with recorder, set_checkpoint_early_stop(not self._compiled):
            loss = self._take_loss(self.model, shard)
            recorder.phase, self._is_backward = Outside.HEAD_BACKWARD, True
            loss.backward()
        return recorder

    def _call_layer(self, layer: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        hidden, stand_in = args[0] if args else kwargs["hidden_states"], self.stand_ins[layer]
        if self._is_backward:
            return stock(*args, **kwargs)
        # What layers share, such as rotary embeddings, must not seem to be freed by each of them.
        others = [x for x in (*args, *kwargs.values()) if x is not hidden]
        self._shared.append(others)
        for x in others:  # Gemma 4 gives each layer an embedding of its own.
            self._begin_at_gradient(x, Outside.EMBEDDING_BACKWARD)
        if self._recorder.phase is Outside.EMBEDDING:
            self._begin_at_gradient(hidden, Outside.EMBEDDING_BACKWARD)
        if layer in self._running:
            self._recorder.phase = InLayer(layer, "forward")
            output = stock(*args, **kwargs)
            if isinstance(hidden := output, tuple):
                hidden, self._other_outputs[layer] = output[0], len(output) - 1
            self._begin_at_gradient(hidden, InLayer(layer, "backward"))
        elif stand_in in self._other_outputs:
            output = hidden, *[None] * self._other_outputs[stand_in]
        else:
            output = hidden
        self._recorder.phase = Outside.HEAD
        return output

    def _begin_at_gradient(self, x: object, phase: Hashable) -> None:
        def begin(_: Tensor) -> None:
            self._recorder.phase = phase

        if isinstance(x, Tensor) and x.requires_grad:
            x.register_hook(begin)


def _leave_meta(model: nn.Module) -> list[Tensor]:
    """Move to the CPU, which has autocast, and return the weights and the buffers of floats.

    Each is one zero, expanded to its shape.
    """
    for x in {*model.parameters(), *model.buffers()}:
        zeros = torch.zeros((), dtype=x.dtype).expand(x.shape)
        torch.utils.swap_tensors(
            x, nn.Parameter(zeros, x.requires_grad) if isinstance(x, nn.Parameter) else zeros
        )
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def _kind(layer: nn.Module) -> Hashable:
    """What layers share if they do the same: their parts, sizes and settings, but for an index."""
    settings = (
        (name, value)
        for part in layer.modules()
        for name, value in vars(part).items()
        if isinstance(value, bool | str) or (isinstance(value, int) and "layer" not in name)
    )
    return *map(type, layer.modules()), *(x.shape for x in layer.parameters()), *settings
