"""The load-balancing loss of a mixture of experts, over the whole sequence."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.private_hooks import divert
from ring_attention.hf.running import ShardRun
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
