"""Zig-zag sharding, and attention over gathered keys under a dense mask."""

from collections.abc import Callable
from typing import NamedTuple

from einops import repeat
from torch import Tensor, nn

from ring_attention.compat.distributed import (
    all_gather,
    get_world_size,
    pad_dim_to,
    split_by_rank,
)
from ring_attention.ring import Ring

__all__ = ["ShardOutput", "zig_zag_attn", "zig_zag_pad_seq", "zig_zag_shard"]


class ShardOutput(NamedTuple):
    """This rank's tokens, their indices, and the indices of all ranks joined in rank order."""

    local_sequence: Tensor
    query_positions: Tensor
    key_value_positions: Tensor


def zig_zag_pad_seq(t: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Pad `n` of `(..., n, d)` to a multiple of twice the world size. Also return the inverse."""
    length = t.shape[-2]
    padded = pad_dim_to(t, length + -length % (2 * get_world_size()), dim=-2)
    return padded, lambda out: out[..., :length, :]


def zig_zag_shard(
    t: Tensor, all_gather_batch: bool = False
) -> tuple[ShardOutput, Callable[[Tensor], Tensor]]:
    """This rank's two chunks of `(..., n, d)`, and a function that joins such shards again.

    With `all_gather_batch`, the ranks' batches are joined first, and parted again at the end.
    """
    sizes = None
    if all_gather_batch:
        t, sizes = all_gather(t)
    ring = Ring(t.shape[-2], layout="zigzag")
    positions = ring.positions.to(t.device, copy=True)

    def inverse(local: Tensor) -> Tensor:
        whole = ring.unshard(local, dim=-2)
        if sizes is None:
            return whole
        own_batch, _ = split_by_rank(whole.split(sizes.tolist()))
        return own_batch

    all_positions, _ = all_gather(positions)
    return ShardOutput(ring.shard(t, dim=-2), positions, all_positions), inverse


def zig_zag_attn(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, attn_mask: Tensor | None = None
) -> Tensor:
    """PyTorch's attention of this rank's queries over the keys of all ranks, in rank order.

    Tensors are `(batch, heads, tokens, size)`, and query head `h` reads K/V head `h % kv_heads`.
    It is not causal by itself: the columns of `attn_mask` follow `key_value_positions`.
    """
    k, sizes = all_gather(k, dim=-2)
    v, _ = all_gather(v, dim=-2, sizes=sizes)
    k, v = (repeat(x, "b h m d -> b (g h) m d", g=q.shape[1] // x.shape[1]) for x in (k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout)
