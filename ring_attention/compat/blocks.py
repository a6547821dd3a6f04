"""Norm, feed-forward and rotary embedding, with ring-attention-pytorch's parameter names."""

import torch
from torch import Tensor, nn

from ring_attention.compat.conventions import UsageError, ring_place, shard_positions
from ring_kernels.contract import accumulator_dtype


class RMSNorm(nn.Module):
    """Scales the last axis to a root mean square of 1, and then by `gamma`."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scale = dim**0.5
        self.gamma = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        """Map `(..., dim)` to the same shape."""
        # In fp16 the floor of 1e-12 under the norm is 0, which would turn zero padding into NaN.
        unit = nn.functional.normalize(x.to(accumulator_dtype(x.dtype)), dim=-1).to(x.dtype)
        return unit * self.scale * self.gamma


def FeedForward(dim: int, mult: float = 4) -> nn.Sequential:
    """A norm and a two-layer GELU network, `mult` times as wide inside."""
    inner = int(dim * mult)
    return nn.Sequential(RMSNorm(dim), nn.Linear(dim, inner), nn.GELU(), nn.Linear(inner, dim))


class RingRotaryEmbedding(nn.Module):
    """The angles of rotary position embeddings (RoPE), in at least fp32 even after a cast.

    Args:
        dim: The head size.
        ring: Whether a length given to `forward` is that of this rank's shard.
        striped: Whether shards are striped.
        buckets: The number of buckets in a striped shard. On a GPU it is always one.
        theta: The base of the wavelengths.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        ring: bool = False,
        striped: bool = False,
        buckets: int = 1,
        theta: float = 10000,
    ) -> None:
        super().__init__()
        self.dim, self.theta = dim, theta
        self.ring, self.striped, self.buckets = ring, striped, buckets
        self.register_buffer("inv_freq", self._frequencies(None))

    @property
    def device(self) -> torch.device:
        """The device of the frequencies."""
        return self.inv_freq.device

    @property
    def is_cuda(self) -> bool:
        """Whether the frequencies are on a GPU, where a striped shard is one bucket."""
        return self.inv_freq.is_cuda

    def forward(self, seq: int | Tensor, ring_size: int | None = None) -> Tensor:
        """The `(n, dim)` angles for `seq`, which is `n` positions or the length `n` itself."""
        positions = seq if isinstance(seq, Tensor) else self._positions(seq, ring_size)
        frequencies = self.inv_freq
        if frequencies.itemsize < 4:
            # A cast has rounded them. Undo that, but keep any that a checkpoint has changed.
            exact = self._frequencies(self.device)
            frequencies = torch.where(exact.to(frequencies) == frequencies, exact, frequencies)
        angles = positions.to(frequencies)[:, None] * frequencies
        return torch.cat([angles, angles], dim=-1)

    def _frequencies(self, device: torch.device | None) -> Tensor:
        steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        return self.theta ** -(steps / self.dim)

    def _positions(self, tokens: int, ring_size: int | None) -> Tensor:
        if not self.ring:
            return torch.arange(tokens, device=self.device)
        buckets = 1 if self.is_cuda else self.buckets
        if self.striped and tokens % buckets:
            raise UsageError(f"{tokens} tokens do not split into {buckets} buckets. Pad them.")
        stripe_size = tokens // buckets if self.striped else None
        return shard_positions(tokens, *ring_place(ring_size), stripe_size)


def rotate_half(x: Tensor) -> Tensor:
    """Turn the halves `(a, b)` of the last axis into `(-b, a)`."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([-b, a], dim=-1)


def apply_rotary_pos_emb(pos: Tensor, t: Tensor, head_dim_first: bool = False) -> Tensor:
    """Rotate `t` by the angles `pos`, which are `(n, d)`.

    `t` is `(batch, n, heads, d)`, or with `head_dim_first` `(batch, heads, n, d)`. The result has
    `t`'s dtype.
    """
    angles = pos if head_dim_first else pos[:, None]
    return (t * angles.cos() + rotate_half(t) * angles.sin()).to(t.dtype)
