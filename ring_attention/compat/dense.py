"""Dense attention, which shares no code with the kernels and so can check them."""

import torch
from einops import einsum, repeat
from torch import Tensor


def softclamp(t: Tensor, value: float) -> Tensor:
    """`t` squashed smoothly into `(-value, value)`."""
    return value * torch.tanh(t / value)


def default_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    softclamp_qk_sim: bool = False,
    softclamp_value: float = 50.0,
) -> Tensor:
    """Dense attention in one process, with the options of `ring_flash_attn`.

    `q` and the result are `(batch, n, heads, d)`, `k` and `v` `(batch, m, kv_heads, d)`, and `mask`
    `(batch, m)`. Unlike in `attention()`, query head `h` reads K/V head `h % kv_heads`.
    """
    _, n, heads, d = q.shape
    _, m, kv_heads, _ = k.shape
    k, v = (repeat(x, "b m h d -> b m (g h) d", g=heads // kv_heads) for x in (k, v))
    scores = einsum(q, k, "b n h d, b m h d -> b h n m") * d**-0.5
    if softclamp_qk_sim:
        scores = softclamp(scores, softclamp_value)

    seen = torch.ones(n, m, dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(m - n)
    if mask is not None:
        seen = seen & mask.bool()[:, None, None]
    weights = torch.where(seen, scores, torch.finfo(scores.dtype).min).softmax(-1) * seen
    return einsum(weights, v, "b h n m, b m h d -> b n h d")
