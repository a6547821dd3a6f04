"""Batches from a tokenizer or collator, and the names of their entries."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ring_attention.torch_internals import base_of

IGNORE = -100  # The label that transformers' losses skip.
LABELS = ("labels", "shift_labels")
FOR_LOSS = (*LABELS, "num_items_in_batch")  # A shard's entries that only a loss reads.
FILLER = "is_filler"  # The entry of a batch that only keeps a ring without samples in step.
CACHES = ("cache", "past_key_values", "cache_params")  # The later two are its older names.


def as_filler(x: Tensor) -> Tensor:
    """`x`, marked so that a batch that a script builds from it is a filler too."""
    x = x.detach()  # The data set's own tensor may be a real sample in the next epoch.
    vars(x)["_ring_filler"] = True
    return x


def is_filler(batch: Mapping[str, Any]) -> bool:
    """Whether `batch` has the entry that says so, or a tensor from `as_filler` or its view."""
    tensors = [x for x in batch.values() if isinstance(x, Tensor)]
    is_marked = any(hasattr(y, "_ring_filler") for x in tensors for y in (x, base_of(x)))
    return is_marked or bool(batch.get(FILLER))


def without_loss(shard: Mapping[str, Any]) -> dict[str, Any]:
    """The entries with which a model runs `shard` and takes no loss."""
    return {name: x for name, x in shard.items() if name not in FOR_LOSS}


def asks_for_cache(inputs: Mapping[str, Any]) -> bool:
    """Whether a model's call passes a cache, or tells the model to make one."""
    return bool(inputs.get("use_cache")) or any(inputs.get(name) is not None for name in CACHES)
