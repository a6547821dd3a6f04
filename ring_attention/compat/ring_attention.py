"""`RingAttention` and `RingTransformer`, with ring-attention-pytorch's parameter names.

That library has their parts in its module of this name too, so `__all__` lists them.
"""

from typing import cast

import torch
from einops import rearrange
from torch import Tensor, nn

from ring_attention.compat.blocks import (
    FeedForward,
    RingRotaryEmbedding,
    RMSNorm,
    apply_rotary_pos_emb,
    rotate_half,
)
from ring_attention.compat.conventions import (
    UsageError,
    checked_stripe_size,
    find_ring,
    ring_place,
    shard_positions,
)
from ring_attention.compat.dense import default_attention, softclamp
from ring_attention.compat.distributed import all_gather, is_distributed
from ring_attention.compat.ring_flash_attention import ring_flash_attn
from ring_attention.compat.sharding import (
    AutoShard,
    maybe_pad_seq_and_mask,
    pad_at_dim,
    pad_to_multiple,
    sharded_batch_to_sharded_seq,
    sharded_seq_to_sharded_batch,
)
from ring_kernels.contract import accumulator_dtype

__all__ = [
    "FeedForward",
    "RMSNorm",
    "RingAttention",
    "RingRotaryEmbedding",
    "RingTransformer",
    "apply_rotary_pos_emb",
    "default_attention",
    "maybe_pad_seq_and_mask",
    "pad_at_dim",
    "pad_to_multiple",
    "rotate_half",
    "sharded_batch_to_sharded_seq",
    "sharded_seq_to_sharded_batch",
    "softclamp",
]


class RingModule(nn.Module):
    """A module with the options that say how its tokens are spread over ranks."""

    def __init__(
        self,
        *,
        ring_attn: bool,
        striped_ring_attn: bool,
        auto_shard_seq: bool,
        ring_seq_size: int,
        bucket_size: int,
        use_cuda_kernel: bool | None,
    ) -> None:
        super().__init__()
        if ring_attn and ring_seq_size % bucket_size:
            raise UsageError(
                f"ring_seq_size is {ring_seq_size}. Use a multiple of bucket_size, {bucket_size}."
            )
        if auto_shard_seq and not ring_attn:
            raise UsageError("auto_shard_seq needs a ring. Pass ring_attn=True.")
        if use_cuda_kernel and not torch.cuda.is_available():
            raise UsageError("use_cuda_kernel is set, but there is no CUDA device. Leave it out.")
        self.ring_attn, self.striped_ring_attn = ring_attn, striped_ring_attn
        self.auto_shard_seq = auto_shard_seq
        self.ring_seq_size, self.bucket_size = ring_seq_size, bucket_size
        self.use_cuda_kernel = (
            torch.cuda.is_available() if use_cuda_kernel is None else use_cuda_kernel
        )

    def _make_rotary(self, dim_head: int, theta: float) -> RingRotaryEmbedding:
        buckets = max(1, self.ring_seq_size // self.bucket_size)
        return RingRotaryEmbedding(
            dim_head,
            ring=self.ring_attn,
            striped=self.striped_ring_attn,
            buckets=buckets,
            theta=theta,
        )

    def _bucket_size(self, x: Tensor) -> int | None:
        """The bucket size of the striped order. `None` is the CUDA order: one bucket a shard."""
        return None if x.is_cuda and self.use_cuda_kernel else self.bucket_size

    def _stripe_size(self, x: Tensor, tokens: int) -> int | None:
        return checked_stripe_size(tokens, self._bucket_size(x)) if self.striped_ring_attn else None

    def _auto_shard(self, x: Tensor, mask: Tensor | None) -> AutoShard:
        return AutoShard(x, mask, self.ring_seq_size, self._stripe_size(x, self.ring_seq_size))

    def _positions(self, x: Tensor, in_ring: bool, ring_size: int | None) -> Tensor:
        """The position in the whole sequence of each token of `x`."""
        tokens = x.shape[1]
        if not in_ring:
            return torch.arange(tokens, device=x.device)
        return shard_positions(tokens, *ring_place(ring_size), self._stripe_size(x, tokens))


class RingAttention(RingModule):
    """Self-attention on `(batch, n, dim)`: norm, projection, rotary, attention, projection.

    Unlike in `attention()`, query head `h` reads K/V head `h % kv_heads`. With one process there is
    no ring, and tokens are in their natural order. Options not listed are `ring_flash_attn`'s.

    Args:
        num_grouped_query_heads: How many query heads share a K/V head.
        eps: It is accepted, and has no effect.
        ring_attn: Attend across a ring, to which each rank passes its shard.
        auto_shard_seq: Each rank passes its own batch of whole sequences instead, and gets that
            batch's results. They are split over rings in shards of `ring_seq_size` tokens.
        force_regular_attn: Use `default_attention` where it gives the same result, which is
            outside a ring and without a lookback.
        use_cuda_kernel: On a GPU, use the striped order of `ring_flash_attn_cuda`. It does not
            pick the kernels: `backend` does.
    """

    def __init__(
        self,
        dim: int,
        *,
        dim_head: int = 64,
        heads: int = 8,
        num_grouped_query_heads: int = 1,
        causal: bool = False,
        eps: float = 1e-10,
        bucket_size: int = 512,
        ring_attn: bool = False,
        ring_seq_size: int = 512,
        max_lookback_seq_len: int | None = None,
        striped_ring_attn: bool = False,
        auto_shard_seq: bool = False,
        prenorm: bool = True,
        force_regular_attn: bool = False,
        rotary_embed: bool = False,
        rotary_embed_theta: float = 10000,
        use_cuda_kernel: bool | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            ring_attn=ring_attn,
            striped_ring_attn=striped_ring_attn,
            auto_shard_seq=auto_shard_seq,
            ring_seq_size=ring_seq_size,
            bucket_size=bucket_size,
            use_cuda_kernel=use_cuda_kernel,
        )
        if num_grouped_query_heads < 1 or heads % num_grouped_query_heads:
            raise UsageError(
                f"num_grouped_query_heads is {num_grouped_query_heads}. "
                f"Pass a divisor of heads, {heads}."
            )
        self.dim_head, self.heads, self.scale = dim_head, heads, dim_head**-0.5
        self.num_grouped_query_heads, self.eps = num_grouped_query_heads, eps
        self.causal, self.max_lookback_seq_len = causal, max_lookback_seq_len
        self.force_regular_attn, self.backend = force_regular_attn, backend
        kv_heads = heads // num_grouped_query_heads
        self.qkv_head_breakdown = (heads, kv_heads, kv_heads)
        self.to_qkv_split = tuple(count * dim_head for count in self.qkv_head_breakdown)

        self.rotary_embed = (
            self._make_rotary(dim_head, rotary_embed_theta) if rotary_embed else None
        )
        self.to_qkv = nn.Sequential(
            RMSNorm(dim) if prenorm else nn.Identity(),
            nn.Linear(dim, sum(self.to_qkv_split), bias=False),
        )
        self.to_out = nn.Linear(heads * dim_head, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        rotary_emb: Tensor | None = None,
        force_ring_reduce_off: bool = False,
        ring_size: int | None = None,
    ) -> Tensor:
        """Attend over `x`. `mask` is a `(batch, n)` key mask, which is false on padding.

        `rotary_emb` `(tokens, dim_head)` overrides the module's own angles, for the tokens that
        this rank attends from. `force_ring_reduce_off` attends within this rank's tokens alone:
        those of `x`, or with `auto_shard_seq` those of its shard.
        """
        shards = self._auto_shard(x, mask) if self.auto_shard_seq and is_distributed() else None
        in_ring = shards is not None or (
            self.ring_attn and is_distributed() and not force_ring_reduce_off
        )
        if shards is not None:
            x, mask, ring_size = shards.x, shards.mask, shards.ring_size

        ranks = find_ring(0, ring_size, None) if in_ring and not force_ring_reduce_off else None
        if ranks is not None:
            ranks.expect_same_weights(self.parameters(), every_layer=True)
        qkv = rearrange(self.to_qkv(x), "b n (h d) -> b n h d", d=self.dim_head)
        q, k, v = qkv.split(self.qkv_head_breakdown, dim=2)
        if rotary_emb is None and self.rotary_embed is not None:
            rotary_emb = self.rotary_embed(self._positions(x, in_ring, ring_size))
        if rotary_emb is not None:
            q, k = apply_rotary_pos_emb(rotary_emb, q), apply_rotary_pos_emb(rotary_emb, k)

        if self.force_regular_attn and not in_ring and self.max_lookback_seq_len is None:
            out = default_attention(q, k, v, mask, self.causal)
        else:
            out = ring_flash_attn(
                q,
                k,
                v,
                mask=mask,
                causal=self.causal,
                bucket_size=self._bucket_size(x),
                ring_reduce_col=in_ring,
                striped_ring_attn=self.striped_ring_attn,
                max_lookback_seq_len=self.max_lookback_seq_len,
                ring_size=1 if force_ring_reduce_off else ring_size,
                backend=self.backend,
            )
        out = self.to_out(out.flatten(2))
        return out if shards is None else shards.unshard(out)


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
