"""An attention layer's call to its backend, sent round the ring. Its processor stays the stock one.

Every supported processor attends through diffusers' `dispatch_attention_fn`, which is wrapped here.
A `TorchFunctionMode` could catch PyTorch's own function instead, but it slows every operation under
it. That would add half to a layer's host time, which is what limits a ring of short shards.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ring_attention import patching
from ring_attention.diffusion.tokens import Joined
from ring_attention.functional import attention
from ring_attention.interfaces import scaled_dot_product_attention

# The backends that call PyTorch's `scaled_dot_product_attention`, for which a ring can stand in.
_NATIVE = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


@dataclass
class _LayerCall:
    """One call of a layer whose keys are sharded."""

    tokens: Joined
    # This is no field of `_Running`, since a compiled processor's write to that would be lost.
    has_attended: bool = False


class _Running(threading.local):
    """The call that each thread is in."""

    def __init__(self) -> None:
        self.call: _LayerCall | None = None


_running = _Running()


def intercept(module_name: str) -> None:
    """Wrap `dispatch_attention_fn` in a model's file, unless that is done.

    A patch to anything that the ring stands in for is refused, since it would not run.
    """
    from diffusers.models import attention_dispatch  # Importing this package needs no diffusers.

    if not inspect.isbuiltin(F.scaled_dot_product_attention):
        raise _patched("torch.nn.functional.scaled_dot_product_attention")
    for name, backend in patching.attention_functions().items():
        if name in _NATIVE and not patching.is_from(backend, attention_dispatch.__name__):
            raise _patched(f"diffusers' attention backend {name!r}")
    source = sys.modules[module_name]
    found = source.dispatch_attention_fn
    if patching.is_from(found, attention_dispatch.__name__):
        patching.replace_dispatch(source, _wrap(found))
    elif not patching.is_from(found, __name__):
        raise _patched(f"{module_name}.dispatch_attention_fn")


def _patched(what: str) -> ValueError:
    return ValueError(
        f"Something has replaced {what}. The ring attends with its own kernels, and would skip "
        "that replacement. Leave the stock function in place."
    )


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Outside `run_on_ring`, the result does what `stock` does."""
    from diffusers.models import attention_dispatch

    registry = patching.attention_backends()
    native = tuple(map(attention_dispatch.AttentionBackendName, _NATIVE))

    def dispatch_attention_fn(
        *args: Any, backend: Any = None, parallel_config: Any = None, **kwargs: Any
    ) -> Any:
        call = _running.call
        if call is not None and not call.has_attended and parallel_config is None:
            chosen = registry.get_active_backend()[0] if backend is None else backend
            if chosen in native:
                call.has_attended = True
                return _attend(call.tokens, *args, **kwargs)
        return stock(*args, backend=backend, parallel_config=parallel_config, **kwargs)

    return dispatch_attention_fn


def run_on_ring(
    tokens: Joined, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, bool]:
    """The output of a layer's `forward`, and whether its attention ran on the ring.

    Only its first call does. Later ones attend to an IP-Adapter's keys, which all ranks hold whole.
    """
    _running.call = call = _LayerCall(tokens)
    try:
        return forward(*args, **kwargs), call.has_attended
    finally:
        _running.call = None


def _attend(
    tokens: Joined,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function as diffusers calls it: tokens come before heads, as in `attention()`."""
    ring, real = tokens
    if attn_mask is None and real is None and not is_causal:
        return attention(query, key, value, dropout=dropout_p, scale=scale, ring=ring)
    if attn_mask is not None and attn_mask.dim() == 2:  # In diffusers, that is `(batch, keys)`.
        attn_mask = attn_mask[:, None, None]
    if real is not None:
        real = real.to(key.device)
        attn_mask = real if attn_mask is None else attn_mask & real
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options = dropout_p, is_causal, scale, enable_gqa
    return scaled_dot_product_attention(q, k, v, attn_mask, *options, ring=ring).transpose(1, 2)
