"""The padded rows of a batch that all ranks hold, and which ring computes which of them."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.hf.accelerator.rings import Rings
from ring_attention.hf.packing import Branches, Packed, pack
from ring_attention.ring import Ring

_SAME_BATCH = "Under this trainer, all ranks of all rings pass their models the same batch."


class Rows(NamedTuple):
    """A batch's `input_ids` and `attention_mask`, on the CPU."""

    ids: Tensor
    real: Tensor

    @classmethod
    def read(cls, input_ids: Tensor, attention_mask: Tensor | None, checks: bool) -> "Rows":
        """All ranks call this together, and raise unless they have the same tokens."""
        ids = input_ids.cpu().long()
        real = (torch.ones_like(ids) if attention_mask is None else attention_mask.cpu()).bool()
        everyone = Ring(0, check=checks)
        everyone.expect_same("input_ids or attention_mask", [ids, real], _SAME_BATCH)
        everyone.agree("a trainer's call of its model", {})
        if ((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any():
            raise ValueError(
                "attention_mask hides tokens in the middle of a row. Pad on the left or the right."
            )
        return cls(ids, real)

    def sequences(self) -> list[Tensor]:
        """Each row without its padding."""
        return list(self.ids[self.real].split(self.real.sum(1).tolist()))


class Spread(NamedTuple):
    """The rings over which a batch's rows are spread."""

    rings: Rings
    options: dict[str, Any]  # Keywords for each `Ring`.
    device: torch.device  # Where the passes run. FSDP may keep the weights elsewhere.

    @property
    def checks(self) -> bool:
        return bool(self.options.get("check", True))

    def own_groups(self, keys: Iterable[Hashable], lengths: Sequence[int]) -> list[list[int]]:
        """This ring's rows, in groups of one key. Only a group of more than its share is cut."""
        groups: dict[Hashable, list[int]] = {}
        for row, key in enumerate(keys):
            groups.setdefault(key, []).append(row)
        share = math.ceil(len(lengths) / self.rings.number)
        parts = [
            rows[i : i + share] for rows in groups.values() for i in range(0, len(rows), share)
        ]
        own, loads = [], [0] * self.rings.number
        for rows in sorted(parts, key=lambda rows: -sum(lengths[row] for row in rows)):
            ring = loads.index(min(loads))
            loads[ring] += sum(lengths[row] for row in rows)
            if ring == self.rings.own:
                own.append(rows)
        return sorted(own)

    def pack(self, groups: list[Branches], model: Any) -> Packed:
        """A ring without rows gets a few tokens that count for nothing, to stay in step."""
        return pack(groups, model, self.rings.size)

    def shard(self, packed: Packed, labelled: Tensor, next_ids: Tensor) -> dict[str, Any]:
        groups = self.rings.group, self.rings.loss_group
        return packed.shard(labelled, next_ids, self.device, *groups, self.options)

    def total(self, x: Tensor) -> Tensor:
        """The sum of the rings' `x`, for a loss that every rank then takes alike."""
        if self.rings.number == 1:
            return x
        total = x.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.rings.data_group)
        if not x.requires_grad:
            return total
        # Gradients are averaged over the rings, and only this one has that of its own term.
        return total + self.rings.number * (x - x.detach()).nan_to_num()

    def joined(self, own: Tensor, index: Tensor, count: int) -> Tensor:
        """`count` rows, of which this ring has those at `index`, and other rings the rest."""
        whole = own.new_zeros((count, *own.shape[1:]))
        return self.total(whole.index_copy(0, index.to(own.device), own))


def indices(parts: Iterable[Tensor]) -> Tensor:
    """`parts` end to end, of which there may be none."""
    return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *parts])
