"""What `shard_batch` knows of a shard and the model needs, but has no keyword for."""

import inspect
import weakref
from dataclasses import dataclass

from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from ring_attention.hf.private_hooks import source_of
from ring_attention.hf.support import IMPLEMENTATION, needs_only_attention
from ring_attention.ring import Ring


@dataclass
class ShardNotes:
    """They are kept for as long as the shard's `Ring`."""

    given: frozenset[str]  # The entries that the batch had, as against those that were filled in.
    length: int  # Of the batch, which may be shorter than its ring.
    key_mask: Tensor | None = None
    # What a rank divides a sum by, so that the ranks' mean is the mean over the step:
    labelled: float | None = None  # For a sum over its own tokens' unshifted labels.
    rows: float | None = None  # For a sum over the rows, which all ranks of a ring share.
    # From `RingTrainer`:
    loss_factor: int = 1  # What `Trainer` will multiply the model's loss by.
    is_filler: bool = False  # The batch only keeps a ring without samples in step.


_notes: weakref.WeakKeyDictionary[Ring, ShardNotes] = weakref.WeakKeyDictionary()


def keep_notes(ring: Ring, notes: ShardNotes) -> None:
    _notes[ring] = notes


def notes_of(ring: Ring) -> ShardNotes:
    """The notes on the shard of `ring`. In one that was made by hand, nothing was filled in."""
    return _notes.get(ring) or ShardNotes(frozenset(["labels", "position_ids"]), ring.seq_len)


class _NoCache:
    """A shard's `use_cache`, which is false, and catches a model that was not enabled.

    Such a model ignores `ring`, but asks whether to keep a cache. An enabled one never sees this.
    """

    def __bool__(self) -> bool:
        frame = inspect.currentframe()
        asking = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if isinstance(asking, PreTrainedModel) and _ignores_the_ring(asking):
            raise not_enabled(asking)
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NoCache) or other is False

    def __hash__(self) -> int:
        return hash(False)

    def __repr__(self) -> str:
        return "False"


NO_CACHE = _NoCache()


def _ignores_the_ring(model: PreTrainedModel) -> bool:
    """A model or an attention function of the user's own may well pass `ring` to `attention()`."""
    if model.config._attn_implementation == IMPLEMENTATION:
        # It was unpickled, or made from an enabled model's configuration, and so has no wrappers.
        return not needs_only_attention(model)
    attention = AttentionInterface().get(model.config._attn_implementation or "eager")
    is_users = attention and not attention.__module__.startswith(("transformers", __package__))
    return not is_users and source_of(model).__name__.startswith("transformers")


def not_enabled(model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"A shard reached a {type(model).__name__} with its stock attention or its stock "
        "forward, which would take it for the sequence. Call hf.enable() on every model that "
        "gets shards, a reference model or teacher too."
    )
