"""Mixtures of experts: their routers' load-balancing loss, over the whole sequence."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, Stock, divert
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.structure import Head, head_of
from ring_attention.nn import sum_over_ring
from ring_attention.patching import source_of

_FUNCTION = "load_balancing_loss_func"


class RouterLoss(Feature):
    def applies(self, model: Any) -> bool:
        has_setting = hasattr(model.config.get_text_config(), "output_router_logits")
        has_routers = has_setting or hasattr(source_of(model), _FUNCTION)
        return has_routers and head_of(model) in (Head.CAUSAL, Head.NONE)

    def install(self, model: Any) -> None:
        self.is_backbone = head_of(model) is Head.NONE  # Its caller would take the loss.
        _share_loss(source_of(model))
        # TRL takes Mixtral's router loss for every model.
        _share_loss(importlib.import_module("transformers.models.mixtral.modeling_mixtral"))

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        inputs, asked = run.inputs, run.inputs.get("output_router_logits")
        if asked is None:
            asked = getattr(model.config.get_text_config(), "output_router_logits", False)
        if not asked:
            return forward()
        notes = torch.compiler.disable(notes_of)(run.ring)
        # The model adds both losses. Their sum gets the router's weight, and the divisor undoes
        # that for the labels.
        divisor = inputs.get("num_items_in_batch")
        weight = 1 if divisor is None else notes.router_weight
        if divisor is not None and weight != 1:
            inputs["num_items_in_batch"] = divisor * weight
        outputs = forward()
        has_aux_loss = isinstance(outputs.get("aux_loss"), Tensor)
        is_shared = run.ring.size == 1 or "router_loss_taken" in run.state
        if (has_aux_loss or self.is_backbone) and not is_shared:
            raise self._unshared(model)
        if has_aux_loss:
            outputs.aux_loss = outputs.aux_loss * (not notes.is_filler)
        if outputs.get("loss") is not None:
            outputs.loss = outputs.loss * (0 if notes.is_filler else weight)
        return outputs

    def _unshared(self, model: Any) -> ValueError:
        cause, fix = "has a router loss of its own kind", "Set"
        if self.is_backbone:
            cause, fix = "was called outside its model's forward", "Call model(**shard), or set"
        return ValueError(
            f"A router loss would cover one shard alone, since {type(model).__name__} {cause}. "
            f"{fix} output_router_logits=False, or in TRL's configuration router_aux_loss_coef=0.0."
        )


def _share_loss(source: ModuleType) -> None:
    """Divert the router loss of a model's file, if it is the usual one. Any other gets refused."""
    stock = getattr(source, _FUNCTION, None)
    if stock is None:
        return
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 6, 4, generator=generator, device="cpu", dtype=torch.float32).unbind()
    for mask in (None, torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")):
        try:
            theirs = stock(logits, 4, 2, mask)
        except (TypeError, ValueError, RuntimeError):
            return
        if not torch.allclose(theirs, _loss(_sums(logits, 2, mask))):
            return
    divert(source, _FUNCTION, _on_ring)


def _on_ring(
    run: ShardRun,
    stock: Stock,
    gate_logits: Any,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Any:
    if not (isinstance(gate_logits, tuple) and gate_logits):
        return stock(gate_logits, num_experts, top_k, attention_mask)
    run.state["router_loss_taken"] = True
    return router_loss(gate_logits, top_k, attention_mask, lambda x: sum_over_ring(x, run.ring))


def router_loss(
    layers: tuple[Tensor, ...], top_k: int, counts: Tensor | None, total: Callable[[Tensor], Tensor]
) -> Tensor:
    """The loss where each token counts `counts` times, and `total` adds up the ranks' sums."""
    return _loss(total(_sums(layers, top_k, counts)))


def _sums(layers: tuple[Tensor, ...], top_k: int, mask: Tensor | None) -> Tensor:
    """`(3, experts)`, over all layers' real tokens: choices, probabilities, and those tokens."""
    device, sums = layers[0].device, []
    for logits in layers:
        probabilities = logits.to(device).softmax(-1).float()
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        real = torch.ones_like(chosen[:, :1]) if mask is None else mask.reshape(-1, 1).to(chosen)
        totals = (chosen * real).sum(0), (probabilities * real).sum(0)
        sums.append(torch.stack([*totals, real.sum().expand_as(totals[0])]))
    return torch.stack(sums).sum(0)


def _loss(sums: Tensor) -> Tensor:
    choices, probabilities, tokens = sums
    return (choices / tokens * probabilities / tokens).sum() * len(tokens)
