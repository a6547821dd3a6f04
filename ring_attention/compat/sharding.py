"""`auto_shard_seq`: from each rank's own batch of whole sequences to shards in rings, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ring_attention.compat.conventions import UsageError, stripe, unstripe
from ring_attention.compat.distributed import (
    all_gather,
    get_rank,
    get_world_size,
    split_by_rank,
)
from ring_attention.ring import Ring


def pad_at_dim(t: Tensor, pad: Sequence[int], *, dim: int = -1, value: float = 0.0) -> Tensor:
    """`t` with `pad = (before, after)` entries of `value` added along `dim`."""
    return nn.functional.pad(t, (0, 0) * (t.dim() - 1 - dim % t.dim()) + tuple(pad), value=value)


def pad_to_multiple(x: Tensor, length: int, pad_value: float = 0) -> tuple[Tensor, int]:
    """`x` with axis 1 padded on the right to a multiple of `length`, and by how much."""
    amount = -x.shape[1] % length
    return pad_at_dim(x, (0, amount), dim=1, value=pad_value) if amount else x, amount


def maybe_pad_seq_and_mask(
    x: Tensor, mask: Tensor | None, seq_size: int
) -> tuple[Tensor, Tensor | None]:
    """`(batch, n, ...)` padded to a multiple of `seq_size` tokens, and a mask that hides that."""
    padded, amount = pad_to_multiple(x, seq_size)
    if amount:
        mask = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
        mask, _ = pad_to_multiple(mask, seq_size, False)
    return padded, mask


def sharded_batch_to_sharded_seq(
    x: Tensor, mask: Tensor | None, seq_size: int
) -> tuple[tuple[Tensor, Tensor | None], Tensor, int]:
    """This rank's `seq_size` tokens of its ring's share of all ranks' batches.

    Returns `(x, mask)` so sharded, each rank's batch size, and the number of rings.
    """
    x, sizes = all_gather(x)
    world, (batch, length) = get_world_size(), x.shape[:2]
    ring_size = length // seq_size
    if length % seq_size or not ring_size or world % ring_size:
        raise UsageError(
            f"{length} tokens in shards of {seq_size} need a ring of {length / seq_size:g} ranks, "
            f"which does not divide the world of {world}. Change ring_seq_size."
        )
    rings = world // ring_size
    if batch % rings:
        raise UsageError(
            f"The ranks' {batch} samples cannot be shared among {rings} rings. "
            f"Make their total a multiple of {rings}, or ring_seq_size smaller."
        )
    ring, member = divmod(get_rank(), ring_size)
    own = slice(ring, None, rings), slice(member * seq_size, (member + 1) * seq_size)
    mask = None if mask is None else all_gather(mask, sizes=sizes)[0][own]
    # The shard is copied, because a view would keep every rank's batch alive.
    return (x[own].clone(), mask), sizes, rings


def sharded_seq_to_sharded_batch(
    logits: Tensor, sizes: Tensor, num_sharded_batches: int = 1
) -> Tensor:
    """The inverse of `sharded_batch_to_sharded_seq`: whole sequences of this rank's samples."""
    shards, _ = all_gather(logits[None], sizes=torch.ones(len(sizes), dtype=torch.int64))
    whole = rearrange(shards, "(g r) b n ... -> (b g) (r n) ...", g=num_sharded_batches)
    return split_by_rank(whole.split(sizes.tolist()))[0]


class AutoShard:
    """One batch in shards: this rank's `x` and `mask`, and the `ring_size` that they need."""

    def __init__(
        self, x: Tensor, mask: Tensor | None, seq_size: int, stripe_size: int | None
    ) -> None:
        self._length, self._seq_size, self._stripe_size = x.shape[1], seq_size, stripe_size
        if _any_rank_masks(x, mask):
            mask = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        x, mask = maybe_pad_seq_and_mask(x, mask, seq_size)
        (self.x, self.mask), self._sizes, self._rings = sharded_batch_to_sharded_seq(
            self._ordered(x), self._ordered(mask), seq_size
        )
        self.ring_size = get_world_size() // self._rings

    def shard(self, x: Tensor, pad_value: float) -> Tensor:
        """This rank's shard of another `(batch, n, ...)` tensor."""
        x, _ = pad_to_multiple(x, self._seq_size, pad_value)
        return sharded_batch_to_sharded_seq(self._ordered(x), None, self._seq_size)[0][0]

    def unshard(self, out: Tensor) -> Tensor:
        """This rank's samples of `out`, whole, in their order and without padding."""
        out = sharded_seq_to_sharded_batch(out, self._sizes, self._rings)
        out = out if self._stripe_size is None else unstripe(out, self._stripe_size)
        return out[:, : self._length]

    def _ordered(self, x: Tensor | None) -> Any:
        return x if x is None or self._stripe_size is None else stripe(x, self._stripe_size)


def _any_rank_masks(x: Tensor, mask: Tensor | None) -> bool:
    """Whether any rank has a mask. All ranks raise if lengths differ or a mask does not fit."""
    misfit = mask is not None and mask.shape != x.shape[:2]
    facts = x.shape[1], mask is not None, misfit
    held = Ring(0).gather(facts, "auto_shard_seq")
    lengths, masked, misfits = map(list, zip(*held, strict=True))
    if len(set(lengths)) > 1:
        raise UsageError(f"The ranks' sequences have lengths {lengths}. Pad them to one length.")
    if any(misfits):
        raise UsageError(
            f"mask has the wrong shape on rank {misfits.index(True)}. Pass (batch, n)."
        )
    return any(masked)
