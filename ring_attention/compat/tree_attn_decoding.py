"""ring-attention-pytorch's `tree_attn_decode`, as a call of `decode()`."""

import math

import torch
from torch import Tensor

from ring_attention.compat.conventions import UsageError, group_heads, ring_place, ungroup_heads
from ring_attention.compat.distributed import all_gather_same_dim
from ring_attention.decoding import decode
from ring_attention.ring import Ring

__all__ = ["tree_attn_decode"]

_WHOLE_KEYS = "Pass all the keys on every rank, or each rank's own with shard_kv_seq=False."


@torch.no_grad()
def tree_attn_decode(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    eps: float = 1e-8,
    shard_kv_seq: bool = True,
    use_triton: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Unmasked attention over keys that are spread over all ranks, with no gradient.

    Unlike in `attention()`, heads come first, and query head `h` reads K/V head `h % kv_heads`.

    Args:
        q: `(batch, heads, 1, d)`, the same on every rank.
        k: `(batch, kv_heads, m, d)`.
        v: `(batch, kv_heads, m, dv)`.
        eps: It has no effect, since the softmax's denominator, which it bounds, is at least 1 here.
        shard_kv_seq: Every rank passes all keys and uses its own run of them. Otherwise `k` and `v`
            are this rank's, of any length, or `None` if it has none.
        use_triton: True means `backend="triton"`, and False `backend="reference"`.
        backend: As in `attention()`.

    Returns:
        `(batch, heads, 1, dv)`, the same on every rank.
    """
    if (k is None) != (v is None) or (k is None and shard_kv_seq):
        raise UsageError("k or v is None. Pass both, or neither with shard_kv_seq=False.")
    if shard_kv_seq and k is not None and v is not None:
        rank, size = ring_place(None)
        Ring(0).expect_same("k or v", (k, v), _WHOLE_KEYS, every_layer=True)
        length = math.ceil(k.shape[2] / size)
        k, v = (x[:, :, rank * length : (rank + 1) * length] for x in (k, v))
    else:
        k, v = _own_or_empty(q, k, v)

    if use_triton is not None:
        backend = "triton" if use_triton else "reference"
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = decode(group_heads(q, k.shape[2]), k, v, backend=backend)
    return ungroup_heads(out, k.shape[2]).transpose(1, 2)


def _own_or_empty(q: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, Tensor]:
    """This rank's K and V, or empty ones of the other ranks' shape. Every rank must call it."""
    own = q.new_zeros(2, dtype=torch.int64)
    if v is not None:
        own[0], own[1] = v.shape[1], v.shape[3]
    heads_and_sizes = all_gather_same_dim(own)
    if k is not None and v is not None:
        return k, v
    kv_heads, dv = torch.stack(heads_and_sizes).amax(0).tolist()
    if not kv_heads:
        raise UsageError("k and v are None on every rank. Pass them on at least one.")
    return q.new_empty(len(q), kv_heads, 0, q.shape[-1]), q.new_empty(len(q), kv_heads, 0, dv)
