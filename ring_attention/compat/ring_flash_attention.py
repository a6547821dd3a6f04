"""ring-attention-pytorch's `ring_flash_attn`, as a call of `attention()`."""

from torch import Tensor

from ring_attention import validation
from ring_attention.compat.conventions import (
    UsageError,
    checked_stripe_size,
    find_ring,
    group_heads,
    stripe,
    ungroup_heads,
    unstripe,
)
from ring_attention.functional import attention
from ring_attention.ring import is_shard

__all__ = ["ring_flash_attn", "ring_flash_attn_"]

_WHOLE_KEYS = (
    "If q and k differ in length, each rank must hold all the keys of one batch. For sharded keys, "
    "call attention(..., ring=, kv_ring=). For ranks on their own, pass ring_reduce_col=False."
)


def ring_flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    bucket_size: int | None = 1024,
    ring_reduce_col: bool = False,
    striped_ring_attn: bool = False,
    max_lookback_seq_len: int | None = None,
    ring_size: int | None = None,
    softclamp_qk_sim: bool = False,
    softclamp_value: float = 50.0,
    *,
    backend: str = "auto",
) -> Tensor:
    """Exact attention on the fastest backend for its input, in one process or across a ring.

    Unlike in `attention()`, query head `h` reads K/V head `h % kv_heads`.

    Args:
        q: `(batch, n, heads, d)`, which is also the result's shape.
        k, v: `(batch, m, kv_heads, d)`.
        mask: `(batch, m)`, false where the key is padding. A query that sees no key gives 0.
        causal: Query `i` sees only keys `j <= i + m - n`.
        bucket_size: The reference backend's block length, and part of the striped order, in which
            `None` makes a shard one bucket.
        ring_reduce_col: The tensors are this rank's shards, of one length on all ranks. If `n` is
            not `m`, each rank must hold all keys, which is checked, and there is no ring.
        striped_ring_attn: In a ring of `R` ranks with `c` buckets each, slot `i` of bucket `b` of
            rank `r` holds token `(i * R + r) * c + b`.
        max_lookback_seq_len: With `causal`, a query sees only itself and this many earlier tokens.
        ring_size: How many consecutive ranks form a ring. The default is all of them.
        softclamp_qk_sim: Turn a score `s` into `softclamp_value * tanh(s / softclamp_value)`.
        backend: As in `attention()`.
    """
    validation.check_tensors(q, k, v)
    if max_lookback_seq_len is not None and (not causal or max_lookback_seq_len < 0):
        raise UsageError(
            f"max_lookback_seq_len is {max_lookback_seq_len} with causal={causal}. "
            "Pass causal=True and a length of 0 or more."
        )
    tokens, kv_heads = k.shape[1:3]
    sharded = ring_reduce_col and q.shape[1] == tokens
    if not ring_reduce_col and is_shard(q) and is_shard(k):
        raise UsageError("q and k are shards of a Ring. Call attention(..., ring=ring) on them.")
    if ring_reduce_col and not sharded and (ranks := find_ring(0, ring_size, None)) is not None:
        ranks.expect_same("k, v or mask", (k, v, mask), _WHOLE_KEYS)
        ranks.agree("ring_flash_attn() on whole keys", {})
    stripe_size = None
    if sharded and striped_ring_attn and causal:  # Only a causal mask depends on the order.
        stripe_size = checked_stripe_size(tokens, bucket_size)
        # A Ring needs each rank's tokens in ascending order, and a striped shard's are not.
        q, k, v = (unstripe(x, stripe_size) for x in (q, k, v))
        mask = None if mask is None else unstripe(mask, stripe_size)

    out = attention(
        group_heads(q, kv_heads),
        k,
        v,
        causal=causal,
        window=(max_lookback_seq_len, None),
        key_mask=mask,
        softcap=softclamp_value if softclamp_qk_sim else None,
        ring=find_ring(tokens, ring_size, stripe_size) if sharded else None,
        backend=backend,
        bucket_size=bucket_size,
    )
    out = ungroup_heads(out, kv_heads)
    return out if stripe_size is None else stripe(out, stripe_size)


ring_flash_attn_ = ring_flash_attn
