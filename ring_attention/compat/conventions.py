"""ring-attention-pytorch's errors, head pairing, token orders and rings, in our terms."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from ring_attention.groups import per_group, ring_group
from ring_attention.ring import Ring

_RINGS_KEPT = 16


class UsageError(ValueError, AssertionError):
    """A `ValueError` that code written for ring-attention-pytorch's assertions also catches."""


def group_heads(q: Tensor, kv_heads: int) -> Tensor:
    """Reorder the heads of `(batch, n, heads, d)`, so that `h` meets K/V head `h % kv_heads`."""
    if kv_heads < 1 or q.shape[-2] % kv_heads:
        raise UsageError(f"q has {q.shape[-2]} heads and k has {kv_heads}. Use a multiple for q.")
    return rearrange(q, "b n (g h) d -> b n (h g) d", h=kv_heads)


def ungroup_heads(out: Tensor, kv_heads: int) -> Tensor:
    """The inverse of `group_heads`."""
    return rearrange(out, "b n (h g) d -> b n (g h) d", h=kv_heads)


def stripe(x: Tensor, stripe_size: int) -> Tensor:
    """Axis 1 in striped order, where each run of `stripe_size` slots spans the whole sequence."""
    return rearrange(x, "b (i run) ... -> b (run i) ...", i=stripe_size)


def unstripe(x: Tensor, stripe_size: int) -> Tensor:
    """The inverse of `stripe`. It also sorts the tokens of one rank's striped shard."""
    return rearrange(x, "b (run i) ... -> b (i run) ...", i=stripe_size)


def checked_stripe_size(tokens: int, bucket_size: int | None) -> int:
    """The stripe size of a shard of `tokens`. `None` stands for the CUDA order: one stripe."""
    size = max(1, min(tokens, bucket_size or tokens))
    if tokens % size:
        raise UsageError(
            f"A striped shard of {tokens} tokens does not split into buckets of {size}, so it has "
            "no token order. Pass a bucket_size that divides the shard's length."
        )
    return size


def shard_positions(tokens: int, rank: int, size: int, stripe_size: int | None) -> Tensor:
    """The token in each of a rank's slots: striped, or with no `stripe_size` contiguous."""
    slots = torch.arange(rank * tokens, (rank + 1) * tokens, device="cpu")
    if stripe_size is None:
        return slots
    runs = tokens * size // stripe_size
    return slots % stripe_size * runs + slots // stripe_size


def ring_place(ring_size: int | None) -> tuple[int, int]:
    """This process's rank within its ring, and the ring's size. Rings are runs of ranks."""
    world = _world()
    if world is None or world.size() == 1:
        return 0, 1
    size = world.size() if ring_size is None else ring_size
    if size < 1 or world.size() % size:
        raise UsageError(f"ring_size is {size}. Pass a divisor of the world size, {world.size()}.")
    return world.rank() % size, size


def find_ring(tokens: int, ring_size: int | None, stripe_size: int | None) -> Ring | None:
    """The `Ring` whose ranks each hold `tokens` tokens, or `None` for a ring of one."""
    world, (_, size) = _world(), ring_place(ring_size)
    return None if world is None or size == 1 else _rings_of(world)(size, tokens, stripe_size)


def _world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


@per_group
def _rings_of(world: dist.ProcessGroup) -> Callable[[int, int, int | None], Ring]:
    """The maker of one world's rings. It caches them and their groups until that world ends."""
    group_of = functools.cache(ring_group)

    @functools.lru_cache(maxsize=_RINGS_KEPT)
    def make_ring(size: int, tokens: int, stripe_size: int | None) -> Ring:
        group = world if size == world.size() else group_of(size)
        if stripe_size is None:
            return Ring(tokens * size, group, layout="contiguous")
        slot_owners = torch.arange(size, device="cpu").repeat_interleave(tokens)
        return Ring(tokens * size, group, layout=unstripe(slot_owners[None], stripe_size)[0])

    return make_ring
