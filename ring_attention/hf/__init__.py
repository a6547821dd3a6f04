"""Hugging Face models on a ring: `enable(model)`, then `model(**shard_batch(batch))`."""

import importlib
from typing import TYPE_CHECKING, Any

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "ring_attention.hf needs transformers. Run: pip install 'ring-attention[hf]'"
    ) from error

from ring_attention.hf.completions import completion_log_probs
from ring_attention.hf.enabling import enable
from ring_attention.hf.generation.loop import generate
from ring_attention.hf.memory import save_memory
from ring_attention.hf.scoring import log_probs, loss
from ring_attention.hf.sharding import shard_batch, shard_batches

if TYPE_CHECKING:
    from ring_attention.hf.accelerator.ring_accelerator import RingAccelerator
    from ring_attention.hf.trainer import RingTrainer

__all__ = [
    "RingAccelerator",
    "RingTrainer",
    "completion_log_probs",
    "enable",
    "generate",
    "log_probs",
    "loss",
    "save_memory",
    "shard_batch",
    "shard_batches",
]
# These are imported on first use, because only they need accelerate.
_MODULES = {"RingAccelerator": "accelerator.ring_accelerator", "RingTrainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
