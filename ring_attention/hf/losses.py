"""A causal language model's `loss_function`, on a shard."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.loss.loss_utils import ForCausalLMLoss

from ring_attention.hf.deferred import DeferredLogits
from ring_attention.hf.running import ShardRun, current_run
from ring_attention.hf.tokens import IGNORE
from ring_attention.nn import next_token_labels

_OWN_LOOP = (
    "Remove labels from the shard, and call ring_attention.nn.cross_entropy(logits, "
    "shard['shift_labels'])"
)


@dataclass
class ShardLoss:
    """A model's `loss_function`, which gets a shard's keywords if the model drops them."""

    stock: Callable[..., Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        run = current_run()
        given = dict(zip(("logits", "labels"), args, strict=False)) | kwargs
        logits, labels = given.get("logits"), given.get("labels")
        on_shard = run is not None and not run.is_other(labels, "labels")
        if run is not None and on_shard:
            run.loss_taken = True
            kwargs = _with_the_shards_keywords(kwargs, run)
        if isinstance(logits, DeferredLogits):
            if self.stock is ForCausalLMLoss:
                return _causal_loss(*args, **kwargs)
            whole = logits.whole("has a loss_function of its own")
            args = tuple(whole if x is logits else x for x in args)
            kwargs = {name: whole if x is logits else x for name, x in kwargs.items()}

        on_ring = run is not None and on_shard and run.ring.size > 1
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


def take_loss_on_shards(model: Any) -> None:
    """Wrap the `loss_function` of `model`, which its user may set again at any time."""
    if not isinstance(model.loss_function, ShardLoss):
        model.loss_function = ShardLoss(model.loss_function)


def check_loss(model: Any, outputs: Any, run: ShardRun) -> None:
    """Refuse a loss that one of transformers' models did not take through its `loss_function`."""
    if run.has_stock_forward and not run.loss_taken and getattr(outputs, "loss", None) is not None:
        raise ValueError(
            f"{type(model).__name__} takes its loss in a way of its own, from one shard's labels. "
            f"{_OWN_LOOP}."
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
    return kwargs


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
