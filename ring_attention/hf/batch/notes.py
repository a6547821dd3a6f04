"""What is known of a shard's whole batch, and of the other rings' batches in its step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from ring_attention.hf.batch.reading import Extremes
from ring_attention.hf.media.entries import Entries
from ring_attention.ring import Ring
from ring_attention.torch_internals import group_named, version_of


class AsSharded(NamedTuple):
    """A tensor as `shard_batch` returned it."""

    tensor: Tensor
    version: int

    def is_still(self, x: Tensor) -> bool:
        """Whether `x` is that tensor, and nothing has been written to it."""
        return x is self.tensor and version_of(x) == self.version


@dataclass
class ShardNotes:
    """What `shard_batch` knows and the model has no keyword for. It travels on the shard's ring."""

    given: frozenset[str]  # The entries that the batch had, as against those that were filled in.
    length: int  # Of the batch, which may be shorter than its ring.
    compares_models: bool  # Whether checks are on, and some ring of the step has several ranks.
    key_mask: Tensor | None = None
    branch_span: int = 0  # As in `Sequences`.
    extremes: dict[str, Extremes] = field(default_factory=dict)  # Of the batch's ids and labels.
    labels: dict[str, AsSharded] = field(default_factory=dict)
    # Blanks of the kinds of media that this batch lacks, and that another ring has in this pass.
    absent_media: dict[str, Entries] = field(default_factory=dict)
    # The names of the ids or embeddings, the pixels and the sound of each ring in this pass that
    # has other such entries than this batch.
    inputs_of_other_rings: tuple[tuple[str, ...], ...] = ()
    # The groups to average a loss over in turn, where `None` is the world. Without any, its ring.
    loss_groups: tuple[ProcessGroup | None, ...] | None = None
    # What a rank divides a sum by, so that the ranks' mean is the mean over the step:
    labelled: float | None = None  # For a sum over its own tokens' unshifted labels.
    rows: float | None = None  # For a sum over the rows, which all ranks of a ring share.
    # What it multiplies a value by that all ranks of its ring share, to the same end:
    ring_weight: float = 1.0  # For one value in each ring.
    router_weight: float = 1.0  # For a router loss, of which each micro-batch has one.
    is_filler: bool = False  # As in `Sequences`.

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled, but its name can."""
        names = self.loss_groups and [x and x.group_name for x in self.loss_groups]
        return vars(self) | {"loss_groups": names, "labels": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if names := state["loss_groups"]:
            self.loss_groups = tuple(name and group_named(name) for name in names)


def notes_of(ring: Ring) -> ShardNotes:
    """The notes on the shard of `ring`. In one that was cut by hand, nothing was filled in."""
    notes = ring.notes.get("hf")
    return notes or ShardNotes(frozenset(["labels", "position_ids"]), ring.seq_len, ring.size > 1)
