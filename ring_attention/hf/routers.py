"""The load-balancing loss of a mixture of experts, over the whole sequence."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.private_hooks import divert
from ring_attention.hf.running import ShardRun
from ring_attention.hf.shard_notes import notes_of
from ring_attention.hf.support import Head
from ring_attention.nn import sum_over_ring

_FUNCTION = "load_balancing_loss_func"


def share_router_loss(source: ModuleType) -> None:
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


def wants_router_loss(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether the call's keywords, or else the model's configuration, ask for a router loss."""
    asked = inputs.get("output_router_logits")
    return model.config.get_text_config().output_router_logits if asked is None else asked


def with_router_loss(model: Any, stock: Callable[..., Any], run: ShardRun) -> Any:
    """The model's output, unless its router loss would cover one shard alone."""
    notes, inputs = torch.compiler.disable(notes_of)(run.ring), run.inputs
    # `Trainer` multiplies the loss by the world's size, which suits only a sum over tokens.
    if notes.loss_factor > 1 and inputs.get("num_items_in_batch") is not None:
        inputs["num_items_in_batch"] = inputs["num_items_in_batch"] / notes.loss_factor
    outputs = stock(**inputs)
    has_aux_loss = isinstance(outputs.get("aux_loss"), Tensor)
    is_backbone = model.ring_traits.head is Head.NONE  # Its caller would take the loss.
    if run.ring.size > 1 and (has_aux_loss or is_backbone) and not run.router_loss_taken:
        cause, fix = "has a router loss of its own kind", "Set"
        if is_backbone:
            cause, fix = "was called outside its model's forward", "Call model(**shard), or set"
        raise ValueError(
            f"A router loss would cover one shard alone, since {type(model).__name__} {cause}. "
            f"{fix} output_router_logits=False, or in TRL's configuration router_aux_loss_coef=0.0."
        )
    if has_aux_loss:
        outputs.aux_loss = outputs.aux_loss * (not notes.is_filler)
    if outputs.get("loss") is not None:
        outputs.loss = outputs.loss * ((not notes.is_filler) / notes.loss_factor)
    return outputs


def _on_ring(
    run: ShardRun,
    stock: Callable[..., Any],
    gate_logits: Any,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Any:
    if not (isinstance(gate_logits, tuple) and gate_logits):
        return stock(gate_logits, num_experts, top_k, attention_mask)
    run.router_loss_taken = True
    return _loss(sum_over_ring(_sums(gate_logits, top_k, attention_mask), run.ring))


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
