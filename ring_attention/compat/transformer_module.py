"""`RingTransformer`, with ring-attention-pytorch's parameter names."""

from typing import cast

import torch
from einops import rearrange
from torch import Tensor, nn

from ring_attention.compat.attention_module import RingAttention, RingModule
from ring_attention.compat.blocks import (
    FeedForward,
    RMSNorm,
)
from ring_attention.compat.conventions import (
    UsageError,
)
from ring_attention.compat.distributed import all_gather, is_distributed
from ring_kernels.contract import accumulator_dtype


class RingTransformer(RingModule):
    """A pre-norm rotary transformer from token ids `(batch, n)` to logits, or to a loss.

    Unlike in `attention()`, query head `h` reads K/V head `h % kv_heads`. Options are those of
    `RingAttention`, but `auto_shard_seq` follows `ring_attn` by default, and `max_lookback_seq_len`
    may be a tuple with one entry for each layer.
    """

    def __init__(
        self,
        *,
        num_tokens: int,
        dim: int,
        depth: int,
        causal: bool = False,
        dim_head: int = 64,
        heads: int = 8,
        ff_mult: float = 4,
        num_grouped_query_heads: int = 1,
        bucket_size: int = 512,
        ring_attn: bool = False,
        striped_ring_attn: bool = False,
        ring_seq_size: int = 512,
        auto_shard_seq: bool | None = None,
        max_lookback_seq_len: tuple[int | None, ...] | int | None = None,
        rotary_embed_theta: float = 10000,
        ignore_index: int = -1,
        force_regular_attn: bool = False,
        use_cuda_kernel: bool | None = None,
        backend: str = "auto",
    ) -> None:
        auto_shard_seq = ring_attn if auto_shard_seq is None else auto_shard_seq
        super().__init__(
            ring_attn=ring_attn,
            striped_ring_attn=striped_ring_attn,
            auto_shard_seq=auto_shard_seq,
            ring_seq_size=ring_seq_size,
            bucket_size=bucket_size,
            use_cuda_kernel=use_cuda_kernel,
        )
        if striped_ring_attn and not (ring_attn and causal):
            raise UsageError("striped_ring_attn needs ring_attn=True and causal=True.")
        lookbacks = max_lookback_seq_len
        lookbacks = lookbacks if isinstance(lookbacks, (tuple, list)) else (lookbacks,) * depth
        if len(lookbacks) != depth:
            raise UsageError(f"max_lookback_seq_len is {lookbacks}. Pass one, or {depth} of them.")
        self.ignore_index = ignore_index

        self.token_emb = nn.Embedding(num_tokens, dim)
        self.rotary_emb = self._make_rotary(dim_head, rotary_embed_theta)
        self.layers = nn.ModuleList()
        for lookback in lookbacks:
            attend = RingAttention(
                dim,
                dim_head=dim_head,
                heads=heads,
                num_grouped_query_heads=num_grouped_query_heads,
                causal=causal,
                bucket_size=bucket_size,
                ring_attn=ring_attn,
                ring_seq_size=ring_seq_size,
                max_lookback_seq_len=lookback,
                striped_ring_attn=striped_ring_attn,
                force_regular_attn=force_regular_attn,
                use_cuda_kernel=use_cuda_kernel,
                backend=backend,
            )
            self.layers.append(nn.ModuleList([attend, FeedForward(dim, ff_mult)]))
        self.to_logits = nn.Sequential(RMSNorm(dim), nn.Linear(dim, num_tokens, bias=False))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        labels: Tensor | None = None,
        return_loss: bool = False,
        force_ring_reduce_off: bool = False,
        ring_size: int | None = None,
    ) -> Tensor:
        """Logits `(batch, n, num_tokens)`, or the mean cross-entropy of `labels` `(batch, n)`.

        `return_loss` without labels predicts each next token. In a ring the loss leaves out masked
        tokens and is the mean over all ranks' labels: averaging gradients, as DDP does, gives its
        gradient.
        """
        in_ring = self.ring_attn and is_distributed() and not force_ring_reduce_off
        label_mask = mask
        if return_loss and labels is None:
            if in_ring and not self.auto_shard_seq:
                self._check_shiftable(x)
            if mask is not None and mask.shape == x.shape:
                mask, label_mask = mask[:, :-1], mask[:, :-1].logical_and(mask[:, 1:])
            x, labels = x[:, :-1], x[:, 1:]
        if in_ring and labels is not None and label_mask is not None:
            labels = labels.masked_fill(label_mask.logical_not(), self.ignore_index)

        shards = self._auto_shard(x, mask) if in_ring and self.auto_shard_seq else None
        if shards is not None:
            x, mask, ring_size = shards.x, shards.mask, shards.ring_size
            labels = None if labels is None else shards.shard(labels, self.ignore_index)

        angles = self.rotary_emb(self._positions(x, in_ring, ring_size))
        x = self.token_emb(x)
        for attend, feed_forward in cast(list[nn.ModuleList], self.layers):
            x = x + attend(
                x,
                mask=mask,
                rotary_emb=angles,
                force_ring_reduce_off=force_ring_reduce_off,
                ring_size=ring_size,
            )
            x = x + feed_forward(x)
        logits = self.to_logits(x)
        if labels is not None:
            return self._loss(logits, labels, in_ring)
        return logits if shards is None else shards.unshard(logits)

    def _check_shiftable(self, x: Tensor) -> None:
        """A shard holds its own labels only if it is contiguous and overlaps the next by one."""
        if self.striped_ring_attn or x.shape[1] != self.ring_seq_size + 1:
            raise UsageError(
                "return_loss cannot find the next tokens in a shard. Shift the whole sequence "
                "before sharding it and pass labels, or use auto_shard_seq=True."
            )

    def _loss(self, logits: Tensor, labels: Tensor, in_ring: bool) -> Tensor:
        logits = rearrange(logits, "b n c -> (b n) c").to(accumulator_dtype(logits.dtype))
        total = nn.functional.cross_entropy(
            logits, labels.flatten(), ignore_index=self.ignore_index, reduction="sum"
        )
        count = (labels != self.ignore_index).sum().to(total)
        if in_ring:
            by_rank, _ = all_gather(torch.stack([total, count])[None])
            total, count = by_rank.sum(0)
        return total / count
