"""What `shard_batch` knows of a shard and the model needs, but has no keyword for."""

import weakref
from dataclasses import dataclass, field

from torch import Tensor

from ring_attention.hf.tokens import Extremes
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
    extremes: dict[str, Extremes] = field(default_factory=dict)  # Of the batch's ids and labels.
    # From `RingTrainer`:
    loss_factor: int = 1  # What `Trainer` will multiply the model's loss by.
    is_filler: bool = False  # The batch only keeps a ring without samples in step.


_notes: weakref.WeakKeyDictionary[Ring, ShardNotes] = weakref.WeakKeyDictionary()


def keep_notes(ring: Ring, notes: ShardNotes) -> None:
    _notes[ring] = notes


def notes_of(ring: Ring) -> ShardNotes:
    """The notes on the shard of `ring`. In one that was made by hand, nothing was filled in."""
    return _notes.get(ring) or ShardNotes(frozenset(["labels", "position_ids"]), ring.seq_len)
