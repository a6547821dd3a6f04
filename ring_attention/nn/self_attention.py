"""Self-attention with grouped-query heads (GQA) and rotary position embeddings (RoPE)."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ring_attention.functional import attention
from ring_attention.masks import Pattern
from ring_attention.masks.pattern import causal_default
from ring_attention.nn.positions import token_positions
from ring_attention.nn.shards import check_layers
from ring_attention.ring import Ring, checked, refuse_shard
from ring_attention.validation import read_window
from ring_kernels.contract import accumulator_dtype


class SelfAttention(nn.Module):
    """Projections and rotary embeddings around `attention()`.

    Args:
        dim: The width of the input and the output.
        heads: The number of query heads.
        kv_heads: The number of K/V heads, a divisor of `heads`. The default is `heads`.
        head_size: The size of each head. The default is `dim / heads`.
        rotary_base: The base of the rotary embeddings' wavelengths, or `None` to leave them out.
        causal: As for `attention()`. By default the layer is causal, unless the mask is a union
            with `causal()`. Any other mask that says that queries see ahead needs true or false.
        **options: Further arguments for `attention()`, such as `mask`, `softcap` and `backend`.
            `alibi_slopes` moves with the module, and `dropout` applies only in training mode.
    """

    alibi_slopes: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary_base: float | None = 10_000.0,
        causal: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        if heads < 1 or kv_heads < 1 or heads % kv_heads:
            raise ValueError(
                f"There are {heads} heads and {kv_heads} K/V heads. "
                "Make the heads a positive multiple of the K/V heads."
            )
        if head_size is None:
            if dim % heads:
                raise ValueError(f"dim is {dim}. Use a multiple of the {heads} heads.")
            head_size = dim // heads
        if rotary_base is not None and not rotary_base > 0:
            raise ValueError(f"rotary_base is {rotary_base}. Pass a positive number, or None.")
        if rotary_base is not None and head_size % 2:
            raise ValueError(
                f"The head size is {head_size}, but rotary embeddings turn pairs. Use an even one."
            )
        self.head_size, self.rotary_base = head_size, rotary_base
        self.head_counts = [heads, kv_heads, kv_heads]
        self.register_buffer("alibi_slopes", options.pop("alibi_slopes", None))
        self.options = {"causal": causal, **options}
        self.to_qkv = nn.Linear(dim, sum(self.head_counts) * head_size, bias=False)
        self.to_out = nn.Linear(heads * head_size, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        *,
        ring: Ring | None = None,
        key_mask: Tensor | None = None,
        mask: Pattern | None = None,
    ) -> Tensor:
        """Map `(batch, n, dim)` to the same shape.

        In a ring, `x` and the `(batch, n)` `key_mask` are this rank's shards, and the boundaries of
        packed documents come from the ring. `mask` replaces the module's own or the ring's. If it
        has a `tree`, rotary positions count along each path.
        """
        options = {**self.options, "alibi_slopes": self.alibi_slopes}
        if mask is not None:
            options["mask"] = mask
        if not self.training:
            options.pop("dropout", None)
        mask = options.get("mask")
        if ring is None:
            refuse_shard("x", x)
        elif isinstance(ring, Ring):
            check_layers(ring, self.to_qkv, self.to_out, every_layer=True)
            mask = ring.mask if mask is None else mask
        with checked(ring):
            if options["causal"] is None:
                options["causal"] = causal_default(mask) if isinstance(mask, Pattern) else True
            reach, _ = read_window(options.get("window"))
        qkv = rearrange(self.to_qkv(x), "b n (h d) -> b n h d", d=self.head_size)
        q, k, v = qkv.split(self.head_counts, dim=2)
        if self.rotary_base is not None or mask is not None:
            positions = token_positions(x, ring, mask, reach, self.alibi_slopes is not None)
        if self.rotary_base is not None:
            q, k = (rotate(t, positions, self.rotary_base) for t in (q, k))
        out = attention(q, k, v, ring=ring, key_mask=key_mask, **options)
        return self.to_out(rearrange(out, "b n h d -> b n (h d)"))


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Apply RoPE to `x`, which is `(batch, n, heads, d)`, at `positions`, `(n,)` or `(batch, n)`.

    Features `i` and `i + d / 2` turn by `position * base ** (-2i / d)`. The angles are computed in
    at least fp32, because bf16 cannot tell position 257 from 256.
    """
    dtype, d = accumulator_dtype(x.dtype), x.shape[-1]
    frequencies = base ** (torch.arange(0, d, 2, dtype=dtype, device=x.device) / -d)
    angles = rearrange(positions.to(dtype), "... n -> ... n 1 1") * frequencies
    cos, sin = angles.cos(), angles.sin()
    real, imaginary = x.chunk(2, dim=-1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).to(x.dtype)
