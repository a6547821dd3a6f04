"""The shard that this thread's model is running, for the parts that get no `ring` keyword."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ring_attention.ring import Ring


@dataclass
class ShardRun:
    """One forward pass on a shard, or the recomputation of one of its layers."""

    ring: Ring
    inputs: dict[str, Any]  # The model's keywords. A recomputation has none.
    backbone_output: Callable[[], Any] | None = None  # What a classifier's backbone returns.
    has_stock_forward: bool = True  # A user's own may also run the model on other tokens.
    # What has gone through the ring, so that what has not can be refused:
    loss_taken: bool = False
    router_loss_taken: bool = False
    convolutions: int = 0
    scans: int = 0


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
