"""Attention sinks: one more logit in each row's softmax, with no value. It may be infinite."""

import math

import torch
from torch import Tensor

# Online softmax subtracts the row max from itself, which is NaN for infinity, and in a fused
# multiply-add leaves a rounding error that must not overflow. Sinks this large already take all of
# a row's weight from any score whose exponential the dtype can still resolve.
_LARGEST = {torch.float32: 2.0**28, torch.float64: 2.0**57}


def bounded(sinks: Tensor) -> Tensor:
    """The sinks that kernels get."""
    return sinks.clamp(max=_LARGEST[sinks.dtype])


def restore_lse(lse: Tensor, sinks: Tensor) -> None:
    """Undo `bounded` in `lse`, in place: a log-sum-exp is never below one of its logits."""
    lse.clamp_(min=sinks[:, None])


def gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """The gradient of the sinks, from each row's `delta = sum(dout * out) - dlse`."""
    # Where `lse` is infinite, so is the sink, and it has all of the weight or there is none.
    weights = torch.where(lse.isinf(), lse == math.inf, (sinks[:, None] - lse).exp())
    return -(weights * delta).sum((0, 2))
