"""The shard that this thread's model is running, for the parts that get no `ring` keyword."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.ring import Ring


class HeadRequest:
    """A call's wish to do without whole logits. It travels as the keyword `head_request`.

    It is no dataclass, since FSDP2 would pass on a copy of one.
    """

    def __init__(self, model_name: str, labels: Tensor | None = None, strict: bool = True) -> None:
        self.model_name = model_name
        self.labels = labels  # With these it asks for log-probabilities, and without for the loss.
        self.strict = strict  # Otherwise a model that needs its whole logits gets them.
        # What the run fills in:
        self.head: nn.Module | None = None
        self.vocabulary = 0
        self.log_probs: Tensor | None = None

    def cannot(self, reason: str) -> None:
        """Say why the logits have to be whole."""
        if self.strict:
            raise self.refusal(reason)

    def refusal(self, reason: str) -> ValueError:
        """The error for a model that needs its whole logits."""
        return ValueError(
            f"{self.model_name} {reason}, so its logits cannot be taken a chunk at a time. Call "
            "model(**shard), and use its loss or its logits."
        )


@dataclass
class ShardRun:
    """One forward pass on a shard, or the recomputation of one of its layers."""

    ring: Ring
    inputs: dict[str, Any]  # The model's keywords. A recomputation has none.
    backbone_output: Callable[[], Any] | None = None  # What a classifier's backbone returns.
    has_stock_forward: bool = True  # A user's own may also run the model on other tokens.
    request: HeadRequest | None = None
    # What has gone through the ring, so that what has not can be refused:
    loss_taken: bool = False
    router_loss_taken: bool = False
    convolutions: int = 0
    scans: int = 0

    def is_other(self, x: Any, name: str) -> bool:
        """Whether a forward of the user's own passes `x` on where the shard has something else."""
        given = self.inputs.get(name)
        if self.has_stock_forward or x is given or not isinstance(x, Tensor) or given is None:
            return False
        return not torch.equal(x, given.to(x.device))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.run: ShardRun | None = None


_thread = _Thread()


def current_run() -> ShardRun | None:
    return _thread.run


def within(run: ShardRun | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as a part of `run`, or with `None` of no run."""
    outer, _thread.run = _thread.run, run
    try:
        return function(*args, **kwargs)
    finally:
        _thread.run = outer
