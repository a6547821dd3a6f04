"""Gathering tensors from all ranks. Without a process group, the world is this one process."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ring_attention.compat.conventions import UsageError, ring_place
from ring_attention.ring import Ring


def get_rank() -> int:
    """This process's rank in the world."""
    return ring_place(None)[0]


def get_world_size() -> int:
    """The number of processes."""
    return ring_place(None)[1]


def is_distributed() -> bool:
    """Whether there is more than one process."""
    return get_world_size() > 1


def pad_dim_to(t: Tensor, length: int, dim: int = 0) -> Tensor:
    """`t` with zeros added along `dim`, up to `length`."""
    return nn.functional.pad(t.movedim(dim, -1), (0, length - t.shape[dim])).movedim(-1, dim)


def has_only_one_value(t: Tensor) -> Tensor:
    """Whether all entries of the 1-D `t` are equal."""
    return (t == t[0]).all()


def all_gather_same_dim(t: Tensor) -> list[Tensor]:
    """Every rank's `t`, all of one shape, in rank order. It has no gradient."""
    own = t.detach().clone(memory_format=torch.contiguous_format)
    return list(_gather(own, [t.shape] * get_world_size()))


def gather_sizes(t: Tensor, *, dim: int) -> Tensor:
    """Every rank's `t.shape[dim]`: `(world size,)`."""
    return torch.stack(all_gather_same_dim(t.new_full((), t.shape[dim], dtype=torch.int64)))


def all_gather(x: Tensor, dim: int = 0, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Every rank's `x` joined along `dim`, and their sizes there, which may be given if known.

    A rank's gradient is the sum, over all ranks, of the gradients of its piece.
    """
    x = x.movedim(dim, 0)
    if sizes is None:
        shapes = Ring(0).gather(tuple(x.shape), "all_gather()")
        if any(shape[1:] != shapes[0][1:] for shape in shapes):
            raise UsageError(
                f"The ranks' tensors have shapes {shapes}, with dim {dim} moved first. "
                "Make them agree in every other dimension."
            )
        sizes = torch.tensor([shape[0] for shape in shapes], device=x.device)
    pieces = _gather(x, [(size, *x.shape[1:]) for size in sizes.tolist()])
    return torch.cat(list(pieces)).movedim(0, dim), sizes


def all_gather_variable_dim(
    t: Tensor, dim: int = 0, sizes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`all_gather` with no gradient."""
    return all_gather(t.detach(), dim, sizes)


class AllGather(nn.Module):
    """`all_gather` along a fixed dimension."""

    def __init__(self, *, dim: int = 0) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Every rank's `x` joined along `dim`, and their `(world size,)` sizes there."""
        return all_gather(x, self.dim, sizes)


def split_by_rank(x: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """This rank's element of `x`, and the leading sizes of all its elements."""
    own = x[get_rank()]
    return own, torch.tensor([len(piece) for piece in x], device=own.device)


def _gather(x: Tensor, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Every rank's `x`, which have these `shapes`. Differentiable."""
    (pieces,) = Ring(0, check=False).all_to_all(([x] * len(shapes), shapes))
    return pieces
