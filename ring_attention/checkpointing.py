"""Selective activation checkpointing that never runs attention, or its ring, a second time."""

from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from ring_attention.runtime import operators


def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep attention's output and log-sum-exp, and recompute the rest.

    A policy of your own can decide the operators that it cares about, and leave the others to this.
    """
    if operator is operators.forward:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def keep_attention() -> tuple[Any, Any]:
    """`policy` as `checkpoint(layer, x, use_reentrant=False, context_fn=keep_attention)` takes it.

    It costs one `(batch, n, heads, dv)` and one `(batch, heads, n)` tensor for each call.
    """
    return create_selective_checkpoint_contexts(policy)
