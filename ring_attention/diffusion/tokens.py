"""Which rank holds which of a model's tokens.

A *stream* is one kind of token: latents or text. Each is cut into contiguous shards, and attention
runs on one ring over all streams, joined. A stream with fewer tokens than there are ranks is filled
up with copies of its last one, since diffusers' layers fail on an empty tensor. No query sees such
a copy, and its output is dropped.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.ring import Ring


class Joined(NamedTuple):
    """The tokens that attention sees."""

    ring: Ring
    real: Tensor | None  # Which of this rank's tokens are no copies, unless all ranks' are real.

    @property
    def nbytes(self) -> int:
        return 8 * self.ring.seq_len


class Sharder:
    """Shards and gathers streams over one group. It keeps its rings, and so their plans."""

    def __init__(self, group: Any, **ring_options: Any) -> None:
        self._group, self._ring_options = group, ring_options
        self.ranks = Ring(0, group, **ring_options)  # This checks the options.
        self.rank, self.size = self.ranks.rank, self.ranks.size

    def __deepcopy__(self, memo: object) -> "Sharder":
        return self  # A model's copy, as for an average of its weights, is on the same group.

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Sharder, **self._ring_options), (self._group,)

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens of the stream that `x` holds along `dim`."""
        length = x.shape[dim]
        if self.size == 1 or not length:
            return x
        if length < self.size:
            return x.narrow(dim, min(self.rank, length - 1), 1)
        counts = self._counts(length)
        # A view would keep the whole sequence in memory.
        return x.narrow(dim, sum(counts[: self.rank]), counts[self.rank]).clone()

    def gather(self, x: Tensor, dim: int, length: int) -> Tensor:
        """The whole stream of `length` tokens, from each rank's shard `x`."""
        if self.size == 1:
            return x
        return self.join(length).ring.unshard(x, dim).narrow(dim, 0, length).contiguous()

    def with_whole_gradient(self, value: Any) -> Any:
        """`value`, a model's argument, whose tensors get the mean of the ranks' gradients.

        That is the exact gradient, on every rank, and it is its own mean for DDP or FSDP to take.
        """
        if type(value) in (list, tuple):
            return type(value)(map(self.with_whole_gradient, value))
        if type(value) is dict:
            return {key: self.with_whole_gradient(item) for key, item in value.items()}
        if isinstance(value, Tensor) and value.requires_grad:
            value = value.view_as(value)
            value.register_hook(self._mean)
        return value

    def _mean(self, x: Tensor) -> Tensor:
        """The mean of all ranks' `x`. Each rank sums one part of it, and sends that to all."""
        parts, size = x.flatten().tensor_split(self.size), self.size
        exchange = partial(
            self.ranks.all_to_all, operation="an input's gradient", compared={"shape": x.shape}
        )
        (terms,) = exchange((parts, [parts[self.rank].shape] * size))
        (means,) = exchange(([torch.stack(list(terms)).mean(0)] * size, [p.shape for p in parts]))
        return torch.cat(list(means)).view(x.shape)

    def join(self, *lengths: int) -> Joined:
        """The ring on which each rank holds its shards of these streams, one after the other."""
        return self.ranks.memo(self._make_ring, lengths)

    def _make_ring(self, empty: Ring, lengths: tuple[int, ...]) -> Joined:
        counts = [torch.tensor(self._counts(length), device="cpu") for length in lengths]
        owners = [torch.repeat_interleave(own) for own in counts]
        layout = torch.cat(owners)
        ring = Ring(len(layout), self._group, layout=layout, **self._ring_options)
        real = torch.cat([ranks < n for ranks, n in zip(owners, lengths, strict=True)])
        with torch.inference_mode(False):  # Training may later use the ring that sampling made.
            return Joined(ring, None if real.all() else ring.shard(real, 0))

    def _counts(self, length: int) -> list[int]:
        short, longer = divmod(length and max(length, self.size), self.size)
        return [short + (rank < longer) for rank in range(self.size)]
