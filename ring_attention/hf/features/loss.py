"""The loss of a causal language model: its `loss_function` gets a shard's shifted labels."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.loss.loss_utils import ForCausalLMLoss

from ring_attention.hf.batch import IGNORE, LABELS
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, current_run
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.features.head import DeferredLogits
from ring_attention.hf.structure import Head, head_of
from ring_attention.nn import next_token_labels, sum_over_ring
from ring_attention.ring import Ring
from ring_attention.torch_helpers import untraced


class CausalLoss(Feature):
    def applies(self, model: Any) -> bool:
        return head_of(model) is Head.CAUSAL

    def unsupported(self, model: Any) -> str | None:
        if getattr(model, "z_loss_coefficient", 0):  # It no longer reads its configuration's.
            return "its z-loss would be a mean over each shard. Load it with z_loss_coefficient=0.0"
        return None

    def install(self, model: Any) -> None:
        if not isinstance(model.loss_function, ShardLoss):
            model.loss_function = ShardLoss(model.loss_function)

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        self.install(model)  # The user may have set another `loss_function` since.
        with run.ring.checked():
            _check_changed_together(run.inputs.get("labels"), run.inputs.get("shift_labels"), run)
        outputs = forward()
        has_loss = getattr(outputs, "loss", None) is not None
        if has_loss and run.setup.has_stock_forward and "loss_taken" not in run.state:
            raise ValueError(
                f"{type(model).__name__} takes its loss in a way of its own, from one shard's "
                "labels. Remove labels from the shard, and call "
                "ring_attention.nn.cross_entropy(logits, shard['shift_labels'])."
            )
        return outputs


@dataclass
class ShardLoss:
    """A model's `loss_function`, which gets a shard's keywords if the model drops them."""

    stock: Callable[..., Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        run = current_run()
        given = dict(zip(("logits", "labels"), args, strict=False)) | kwargs
        if run is not None:
            run.state["loss_taken"] = True
            _check_labels(given.get("labels"), kwargs.get("shift_labels"), run)
            kwargs = _with_the_shards_keywords(kwargs, run)
        if isinstance(logits := given.get("logits"), DeferredLogits):
            if self.stock is not ForCausalLMLoss:
                raise logits.request.refusal("has a loss_function of its own")
            return _causal_loss(*args, **kwargs)

        on_ring = run is not None and run.ring.size > 1
        if self.stock is ForCausalLMLoss or not on_ring or torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        with _ShiftWatch(kwargs["shift_labels"]) as watch:
            loss = self.stock(*args, **kwargs)
        if watch.shifts and not watch.reads_shifted:
            raise ValueError(
                "The model's loss_function shifts its labels, and a shard's neighbours are not the "
                "sequence's. Make it use its keyword shift_labels, which is shifted already."
            )
        return loss


def _check_changed_together(labels: Any, shifted: Any, run: ShardRun) -> None:
    """The loss reads `shift_labels`, and so would ignore a change to `labels` alone."""
    if torch.compiler.is_compiling() or not isinstance(labels, Tensor):
        return
    sharded = notes_of(run.ring).labels
    if len(sharded) < len(LABELS) or not sharded["shift_labels"].is_still(shifted):
        return
    if labels.device == shifted.device and not sharded["labels"].is_still(labels):
        raise ValueError(
            "The shard's labels were changed, but the loss reads its shift_labels, which were not. "
            "Change labels before hf.shard_batch, or change shift_labels too."
        )


def _check_labels(labels: Any, shifted: Any, run: ShardRun) -> None:
    """The shard's `shift_labels` would take the place of other labels in a user's `forward`."""
    is_other = labels is not None and labels is not run.inputs.get("labels")
    is_shards = shifted is None or shifted is run.inputs.get("shift_labels")
    if is_shards and not is_other:  # They may have been changed in place.
        _check_changed_together(labels, run.inputs.get("shift_labels"), run)
    if is_other and is_shards and run.setup.has_users_forward:
        raise ValueError(
            "While a shard runs, loss_function got other labels than the shard's, and they cannot "
            "be shifted within it. Change shift_labels too, and pass them. Take a loss on any "
            "other tokens in a call of their own, outside this forward."
        )


def _with_the_shards_keywords(kwargs: dict[str, Any], run: ShardRun) -> dict[str, Any]:
    if kwargs.get("shift_labels") is None and run.ring.size > 1:
        if run.inputs.get("shift_labels") is None:
            raise ValueError(
                "The shard has labels but no shift_labels, and a shard cannot be shifted. Pass all "
                "that hf.shard_batch returned."
            )
        kwargs = kwargs | {"shift_labels": run.inputs["shift_labels"]}
    if run.inputs.get("num_items_in_batch") is not None:
        kwargs = {"num_items_in_batch": run.inputs["num_items_in_batch"]} | kwargs
    elif kwargs.get("num_items_in_batch") is None and run.ring.size > 1:
        kwargs = kwargs | {"num_items_in_batch": _labels_a_rank(kwargs, run.ring)}
    return kwargs


@untraced
def _labels_a_rank(kwargs: dict[str, Any], ring: Ring) -> Tensor:
    """The divisor of a shard that came without one. Its own count would weigh ranks equally."""
    count = (kwargs["shift_labels"] != kwargs.get("ignore_index", IGNORE)).sum()
    return sum_over_ring(count, ring).clamp(min=1) / ring.size


@torch.compiler.disable
def _causal_loss(*args: Any, **kwargs: Any) -> Tensor:
    """transformers' `ForCausalLMLoss`, for deferred logits."""
    given = inspect.signature(ForCausalLMLoss).bind(*args, **kwargs).arguments
    ignored, labels = given.get("ignore_index", IGNORE), given.get("shift_labels")
    if labels is None:
        labels = next_token_labels(given["labels"], ignored)
    labels = labels.masked_fill(labels == ignored, IGNORE)
    divisor = given.get("num_items_in_batch")
    return given["logits"].loss(labels, (labels != IGNORE).sum() if divisor is None else divisor)


class _ShiftWatch(TorchFunctionMode):
    """Sees whether a loss function shifts labels itself, and whether it reads the shifted ones."""

    def __init__(self, shifted: Tensor) -> None:
        super().__init__()
        self._shifted, self.shifts, self.reads_shifted = shifted, False, False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.reads_shifted |= any(x is self._shifted for x in (*args, *(kwargs or {}).values()))
        x, name = args[0] if args else None, getattr(func, "__name__", "")
        if isinstance(x, Tensor) and x.dtype == torch.int64 and x.shape == self._shifted.shape:
            # A slice or a pad leaves as many rows, each of another length.
            resized = (
                name in ("__getitem__", "narrow", "pad")
                and result.shape[:-1] == x.shape[:-1]
                and abs(result.shape[-1] - x.shape[-1]) == 1
            )
            self.shifts |= resized or name == "roll"
        return result
