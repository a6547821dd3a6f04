"""An attention layer's call to PyTorch, sent round the ring. Its processor stays the stock one.

A `TorchFunctionMode` catches that call, but also slows every other operation under it. Around a
whole layer it would add half to the layer's host time. So it is on only inside diffusers'
`dispatch_attention_fn`, through which all of the supported processors attend.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ring_attention.diffusion.tokens import Joined
from ring_attention.interfaces import scaled_dot_product_attention


class _Running(threading.local):
    """What each thread is in the middle of."""

    def __init__(self) -> None:
        self.mode: OnRing | None = None  # That of a layer whose keys are sharded.


_running = _Running()


@functools.cache
def intercept(module_name: str) -> None:
    """Wrap `dispatch_attention_fn` in a model's file. Outside `run_on_ring`, nothing changes."""
    names = vars(sys.modules[module_name])
    stock = names["dispatch_attention_fn"]

    def dispatch_attention_fn(*args: Any, **kwargs: Any) -> Any:
        mode = _running.mode
        if mode is None:
            return stock(*args, **kwargs)
        with mode:
            return stock(*args, **kwargs)

    names["dispatch_attention_fn"] = dispatch_attention_fn


def run_on_ring(mode: "OnRing", forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a layer's `forward`, which attends under `mode`."""
    _running.mode = mode
    try:
        return forward(*args, **kwargs)
    finally:
        _running.mode = None


class OnRing(TorchFunctionMode):
    """Runs the first `scaled_dot_product_attention` inside it on the ring.

    Later ones attend to an IP-Adapter's keys, which every rank holds whole.
    """

    def __init__(self, tokens: Joined) -> None:
        super().__init__()
        self.tokens, self.has_attended = tokens, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention and not self.has_attended:
            self.has_attended, function = True, self._attend
        return function(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        ring, real = self.tokens
        if real is not None:
            real = real.to(key.device)
            attn_mask = real if attn_mask is None else attn_mask & real
        return scaled_dot_product_attention(query, key, value, attn_mask, ring=ring, **options)
