"""Which rank holds which token."""

import torch
from torch import Tensor

LAYOUTS = ("auto", "contiguous", "striped", "zigzag")


def deal(layout: str | Tensor, length: int, size: int) -> tuple[Tensor, ...]:
    """Each rank's positions, ascending, when `length` tokens go to `size` ranks."""
    if isinstance(layout, Tensor):
        owners = _checked_owners(layout, length, size)
        counts = torch.bincount(owners, minlength=size)
        return torch.argsort(owners, stable=True).split(counts.tolist())

    tokens = torch.arange(length, device="cpu")
    if layout == "contiguous":
        return tokens.tensor_split(size)
    if layout == "striped":
        return tuple(tokens[rank::size].contiguous() for rank in range(size))
    if layout in ("zigzag", "auto"):
        chunks = tokens.tensor_split(2 * size)
        return tuple(torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(size))
    raise ValueError(
        f"layout={layout!r} is unknown. Use one of {LAYOUTS}, or a tensor of each token's rank."
    )


def _checked_owners(owners: Tensor, length: int, size: int) -> Tensor:
    if owners.is_floating_point() or owners.dtype == torch.bool:
        raise TypeError(f"layout has dtype {owners.dtype}. Pass each token's rank as an integer.")
    if owners.shape != (length,):
        raise ValueError(
            f"layout has shape {tuple(owners.shape)}. Pass one rank for each token: ({length},)."
        )
    owners = owners.to("cpu", torch.int64)
    if len(strays := owners[(owners < 0) | (owners >= size)]):
        raise ValueError(f"layout names rank {int(strays[0])}. Use ranks 0 to {size - 1}.")
    return owners
