"""An attention layer's call to PyTorch, sent round the ring. Its processor stays the stock one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ring_attention.diffusion.tokens import Joined
from ring_attention.interfaces import scaled_dot_product_attention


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
