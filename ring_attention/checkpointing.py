"""Activation checkpointing that never runs attention, or its ring, a second time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)

from ring_attention.runtime import operators
from ring_attention.runtime.offload import HostCopy, Offload
from ring_attention.runtime.sparse import operators as sparse_operators
from ring_attention.torch_helpers import untraced
from ring_attention.torch_internals import TorchDispatchMode

_OPERATORS = frozenset({operators.forward, sparse_operators.forward, sparse_operators.select})
_Kept = list[list[HostCopy | Tensor]]  # The results of each call of those, in order.


def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep attention's output and log-sum-exp and what `select_keys` chose, and recompute the rest.

    A policy of your own can decide the operators that it cares about, and leave the others to this.
    """
    if operator in _OPERATORS:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def keep_attention() -> tuple[Any, Any]:
    """`policy` as `checkpoint(layer, x, use_reentrant=False, context_fn=keep_attention)` takes it.

    It costs one `(batch, n, heads, dv)` and one `(batch, heads, n)` tensor for each call, and
    the indices of each selection.
    """
    return create_selective_checkpoint_contexts(policy)


@untraced  # Streams and hooks are not traced.
def offloaded(
    function: Callable[..., Any], /, *args: Any, keep_attention: bool = True, **kwargs: Any
) -> Any:
    """`function(*args, **kwargs)` as a checkpoint that waits in pinned host memory.

    The tensors among `args` go to the host while the next such checkpoint computes, and return
    during its backward pass. With `keep_attention`, so do attention's output and log-sum-exp;
    without, attention runs again. Tensors among `kwargs` stay on the device.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    offload = Offload()

    def contexts() -> tuple[Any, Any]:
        kept: _Kept = []
        return _StoreAttention(offload, kept), _LoadAttention(offload, kept)

    try:
        with saved_tensors_hooks(offload.store, offload.load):
            return checkpoint(
                functools.partial(function, **kwargs),
                *args,
                use_reentrant=False,
                context_fn=contexts if keep_attention else noop_context_fn,
            )
    finally:
        offload.end_forward()


class _AttentionMode(TorchDispatchMode):
    """Selective checkpointing would not do: before PyTorch 2.14, no hook sees what it keeps."""

    def __init__(self, offload: Offload, kept: _Kept) -> None:
        super().__init__()
        self.offload, self.kept = offload, kept

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled layer stays compiled, and its graph still calls attention's operator."""
        return True


class _StoreAttention(_AttentionMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        if func in _OPERATORS:
            tensors = [results] if isinstance(results, Tensor) else results
            self.kept.append([self.offload.store(x) for x in tensors])
        return results


class _LoadAttention(_AttentionMode):
    def __enter__(self) -> Any:
        self.calls = iter(self.kept)  # Each backward pass through a retained graph starts anew.
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _OPERATORS:
            return func(*args, **kwargs or {})
        stored = next(self.calls, None)
        if stored is None:
            raise RuntimeError(
                "A checkpointed function called attention() more often when it was recomputed. "
                "Make it do the same both times."
            )
        loaded = tuple(self.offload.load(x) for x in stored)
        return loaded if len(loaded) > 1 else loaded[0]
