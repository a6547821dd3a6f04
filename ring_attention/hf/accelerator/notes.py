"""What `shard_batch` tells the process's accelerator, if it has one.

A `RingAccelerator` learns which micro-batches form a step. A stock `Accelerator` would take each
rank of a ring for a device, so it raises where that would give a wrong result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ring_attention.patching import kept_with_accelerate, wrap_function

_FIX = "Use hf.RingAccelerator in its place"


@dataclass
class Notes:
    """They last as long as accelerate's own state, which all accelerators of a process share."""

    counts_rings: bool = False  # Whether the accelerator is a `RingAccelerator`.
    has_rings: bool = False  # Whether a batch has been spread over several ranks.
    losses_add_up: bool = False  # Whether the model trains on what `shard_batches` returned.
    micro_batches_left: int = 0  # Those of them that have had no backward pass yet.


def current_notes() -> Notes | None:
    return kept_with_accelerate(Notes)


def note_rings() -> None:
    """A batch has been spread over several ranks."""
    if (notes := current_notes()) is not None and not notes.has_rings:
        from accelerate import Accelerator
        from accelerate.scheduler import AcceleratedScheduler

        notes.has_rings = True
        wrap_function(Accelerator, "gather_for_metrics", _gather_for_metrics)
        wrap_function(AcceleratedScheduler, "step", _step_scheduler)


def note_batch() -> None:
    """A batch has been sharded on its own, so its loss is a mean."""
    notes = current_notes()
    if notes is not None and torch.is_grad_enabled() and not notes.micro_batches_left:
        notes.losses_add_up = False


def note_step(micro_batches: int) -> None:
    """A step's micro-batches have been sharded together, so their losses add up to the mean."""
    if (notes := current_notes()) is None or not torch.is_grad_enabled():
        return
    from accelerate.state import GradientState

    steps = GradientState().num_steps
    if not notes.counts_rings and steps > 1 and micro_batches > 1:
        raise ValueError(
            "The losses of hf.shard_batches add up to the step's mean, but accelerate's "
            f"Accelerator would divide them by its gradient_accumulation_steps, {steps}. {_FIX}, "
            "or call hf.shard_batch on each micro-batch."
        )
    notes.losses_add_up, notes.micro_batches_left = True, micro_batches


def _ranks_share_batches(gradient_state: Any) -> bool:
    """A loader that a stock accelerator has prepared gives each rank a batch of its own."""
    notes = current_notes()
    return notes is not None and notes.has_rings and not gradient_state.in_dataloader


def _gather_for_metrics(
    stock: Callable[..., Any], accelerator: Any, input_data: Any, *args: Any, **kwargs: Any
) -> Any:
    is_number = isinstance(input_data, torch.Tensor) and input_data.dim() == 0
    if not is_number and _ranks_share_batches(accelerator.gradient_state):
        raise ValueError(
            "accelerate's Accelerator would gather each sample once for each rank of its ring. "
            f"{_FIX}, or call gather for a value from every rank."
        )
    return stock(accelerator, input_data, *args, **kwargs)


def _step_scheduler(stock: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    steps_for_each_rank = scheduler.step_with_optimizer and not scheduler.split_batches
    if steps_for_each_rank and _ranks_share_batches(scheduler.gradient_state):
        raise ValueError(
            "accelerate's Accelerator would step the scheduler once for each rank, though the "
            f"ranks of a ring share one batch. {_FIX}, or leave the scheduler out of prepare()."
        )
    return stock(scheduler, *args, **kwargs)
