"""Latent attention's up-projections, moved from the keys and values to the queries and the output.

`q . (key_up @ latent)` is `(q @ key_up) . latent`, so no key is ever expanded for each head. The
queries grow instead, which is why the passes take a run of them at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Projections(NamedTuple):
    """Each head's maps from a latent to its keys and its values: `(heads, size, latent size)`."""

    key_up: Tensor
    value_up: Tensor

    def of_heads(self, heads: slice) -> "Projections":
        return Projections(self.key_up[heads], self.value_up[heads])

    def absorb(self, q: Tensor) -> Tensor:
        """Queries for the latents. Their last columns, such as rotary ones, stay as they are."""
        return _mapped(q, self.key_up)

    def expand(self, out: Tensor) -> Tensor:
        """The heads' output, from the weighted mean of the latents."""
        return _mapped(out.to(self.value_up.dtype), self.value_up.mT)

    def absorb_gradient(self, dout: Tensor) -> Tensor:
        """The backward pass of `expand`."""
        return _mapped(dout, self.value_up)

    def expand_gradient(self, dq: Tensor) -> Tensor:
        """The backward pass of `absorb`."""
        return _mapped(dq, self.key_up.mT)

    def add_gradients(self, q: Tensor, dq: Tensor, out: Tensor, dout: Tensor) -> None:
        """Add to these fp32 sums. `dq` and `out` are the latents', the others the heads'."""
        for sums, own, latent in ((self.key_up, q, dq), (self.value_up, dout, out)):
            _, size, width = sums.shape
            sums += _by_head(own[..., :size]).mT @ _by_head(latent[..., :width].to(own.dtype))


def _mapped(x: Tensor, maps: Tensor) -> Tensor:
    """The first columns of each head of `x` times that head's map, and then the other columns."""
    _, size, width = maps.shape
    found = x.new_empty(*x.shape[:3], width + x.shape[3] - size)
    torch.bmm(_by_head(x[..., :size]), maps, out=_by_head(found)[..., :width])
    found[..., width:] = x[..., size:]
    return found


def _by_head(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)
