"""A small language model."""

from typing import Any

from torch import Tensor, nn

from ring_attention.masks import Pattern
from ring_attention.nn.self_attention import SelfAttention
from ring_attention.nn.shards import check_layers, check_not_tensor_parallel
from ring_attention.ring import Ring, refuse_shard


class Decoder(nn.Module):
    """A pre-norm transformer decoder. Its `blocks` are the units to shard or checkpoint.

    Args:
        vocabulary: The number of distinct tokens.
        dim: The model's width.
        layers: The number of blocks.
        heads: The number of query heads.
        **options: Arguments for `SelfAttention`, such as `kv_heads`, `window` and `backend`.
    """

    def __init__(self, vocabulary: int, dim: int, layers: int, heads: int, **options: Any) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, dim)
        self.blocks = nn.ModuleList(DecoderBlock(dim, heads, **options) for _ in range(layers))
        self.norm = nn.RMSNorm(dim, eps=1e-6)
        self.to_logits = nn.Linear(dim, vocabulary, bias=False)

    def forward(
        self,
        tokens: Tensor,
        *,
        ring: Ring | None = None,
        key_mask: Tensor | None = None,
        mask: Pattern | None = None,
    ) -> Tensor:
        """Map tokens `(batch, n)` to logits `(batch, n, vocabulary)`.

        In a ring, the tokens, `key_mask` and the logits are this rank's shards. `mask` covers
        the whole sequence, as for `SelfAttention`.
        """
        if ring is None:
            refuse_shard("tokens", tokens)
        elif isinstance(ring, Ring):
            check_layers(ring, self.embedding, self.to_logits)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, ring=ring, key_mask=key_mask, mask=mask)
        return self.to_logits(self.norm(x))


class DecoderBlock(nn.Module):
    """Self-attention, then a feed-forward network, each on a residual branch."""

    def __init__(self, dim: int, heads: int, **options: Any) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(dim, eps=1e-6)
        self.attention = SelfAttention(dim, heads, **options)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(dim, eps=1e-6),
            nn.Linear(dim, 4 * dim, bias=False),
            nn.GELU(),
            nn.Linear(4 * dim, dim, bias=False),
        )

    def forward(
        self,
        x: Tensor,
        *,
        ring: Ring | None = None,
        key_mask: Tensor | None = None,
        mask: Pattern | None = None,
    ) -> Tensor:
        """Map `(batch, n, dim)` to the same shape."""
        if ring is None:
            refuse_shard("x", x)
        elif isinstance(ring, Ring):
            check_not_tensor_parallel(ring, self.feed_forward)
        x = x + self.attention(self.norm(x), ring=ring, key_mask=key_mask, mask=mask)
        return x + self.feed_forward(x)
