"""Sequences as one row without padding, in which what several of them start with stands once."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import masks
from ring_attention.groups import Group
from ring_attention.hf.batch import IGNORE
from ring_attention.hf.model.supported import follows_branches
from ring_attention.hf.sharding import shard_batch


class Branches(NamedTuple):
    """Sequences of token ids on the CPU, whose first `shared` tokens are the same."""

    sequences: list[Tensor]
    shared: int = 0

    @property
    def tokens(self) -> int:
        """How many there are, if the shared ones count once."""
        return self.shared + sum(len(ids) - self.shared for ids in self.sequences)


class Packed(NamedTuple):
    """One row for a model, whose sequences are the branches of a tree or else documents."""

    input_ids: Tensor
    places: list[Tensor]  # For each sequence, where each of its tokens stands in the row.
    documents: list[int]  # Their lengths. A tree is one.
    tree: masks.Pattern | None

    def shard(
        self,
        labelled: Tensor,
        next_ids: Tensor,
        device: torch.device,
        group: Group,
        loss_group: Group,
        ring_options: dict[str, Any],
    ) -> dict[str, Any]:
        """This rank's shard, in which the tokens at the places `labelled` predict `next_ids`."""
        shift_labels = torch.full_like(self.input_ids, IGNORE)
        shift_labels[labelled] = next_ids
        batch = {
            "input_ids": self.input_ids.to(device),
            "shift_labels": shift_labels,
            "cu_seq_lens_q": torch.tensor([0, *accumulate(self.documents)], device="cpu"),
        }
        return shard_batch(batch, group, loss_group=loss_group, mask=self.tree, **ring_options)


def pack(groups: Sequence[Branches], model: Any, ranks: int) -> Packed:
    """A row with a token for each of `ranks`. A model that cannot follow a tree gets copies."""
    shares = any(group.shared and len(group.sequences) > 1 for group in groups)
    is_tree = shares and follows_branches(model, max(group.tokens for group in groups))
    segments: list[Tensor] = []
    parents, places, end = [], [], 0

    def add(ids: Tensor, parent: int = -1) -> Tensor:
        nonlocal end
        segments.append(ids)
        parents.append(parent)
        end += len(ids)
        return torch.arange(end - len(ids), end, device="cpu")

    for sequences, shared in groups:
        if is_tree:
            root, trunk = len(segments), add(sequences[0][:shared])
            places += [torch.cat([trunk, add(ids[shared:], root)]) for ids in sequences]
        else:
            places += [add(ids) for ids in sequences]
    if end < ranks:
        add(torch.zeros(ranks - end, dtype=torch.int64, device="cpu"))
    lengths = [len(ids) for ids in segments]
    if is_tree:
        return Packed(torch.cat(segments), places, [end], masks.tree(lengths, parents))
    return Packed(torch.cat(segments), places, lengths, None)
