"""`ring_flash_attn_cuda`, which differs from `ring_flash_attn` only in its striped order."""

from torch import Tensor

from ring_attention.compat.ring_flash_attention import ring_flash_attn

__all__ = ["ring_flash_attn_cuda", "ring_flash_attn_cuda_"]


def ring_flash_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    bucket_size: int = 1024,
    ring_reduce_col: bool = False,
    striped_ring_attn: bool = False,
    max_lookback_seq_len: int | None = None,
    ring_size: int | None = None,
    softclamp_qk_sim: bool = False,
    softclamp_value: float = 50.0,
    *,
    backend: str = "auto",
) -> Tensor:
    """`ring_flash_attn`, except that striped slot `i` of rank `r` holds token `i * ring_size + r`.

    `q` and the result are `(batch, n, heads, d)`, `k` and `v` `(batch, m, kv_heads, d)`, and `mask`
    `(batch, m)`. It runs on any device, in the input's dtype. Unlike in `attention()`, query head
    `h` reads K/V head `h % kv_heads`.
    """
    return ring_flash_attn(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        bucket_size=None if striped_ring_attn else bucket_size,
        ring_reduce_col=ring_reduce_col,
        striped_ring_attn=striped_ring_attn,
        max_lookback_seq_len=max_lookback_seq_len,
        ring_size=ring_size,
        softclamp_qk_sim=softclamp_qk_sim,
        softclamp_value=softclamp_value,
        backend=backend,
    )


ring_flash_attn_cuda_ = ring_flash_attn_cuda
