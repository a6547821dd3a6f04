"""`cu_seqlens`: the boundaries of packed documents, from any spelling to one checked form."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

# What users pass as `cu_seqlens`, and its checked form: one tuple for all batch rows, or one each.
Boundaries = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]
Documents = tuple[tuple[int, ...], ...]


def boundary_tensor(name: str, boundaries: Boundaries) -> Tensor:
    """`cu_seqlens` in any of its spellings as one tensor. Short rows end in empty documents."""
    if isinstance(boundaries, Tensor):
        return boundaries
    try:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in boundaries]
        if rows and isinstance(rows[0], (list, tuple)):
            nested: list[list[int]] = [list(row) for row in rows]  # type: ignore[arg-type]
            width = max(len(row) for row in nested)
            rows = [row + row[-1:] * (width - len(row)) for row in nested]
        return torch.tensor(rows, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} is {boundaries!r}. Pass a list or tensor of integers [0, ..., seq_len], "
            "or one such for each batch row."
        ) from error


def read_documents(name: str, boundaries: Tensor) -> Documents:
    """Check `cu_seqlens` and bring it to the host."""
    if boundaries.dim() not in (1, 2) or not boundaries.numel():
        raise ValueError(
            f"{name} has shape {tuple(boundaries.shape)}. Pass [0, ..., seq_len], "
            "or one such for each batch row."
        )
    if boundaries.is_floating_point() or boundaries.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {boundaries.dtype}. Pass integers.")
    documents = tuple(tuple(row) for row in torch.atleast_2d(boundaries).tolist())
    for row in documents:
        if row[0] != 0:
            raise ValueError(f"{name} starts at {row[0]}. Pass boundaries that start at 0.")
        for before, after in pairwise(row):
            if after < before:
                raise ValueError(
                    f"{name} falls from {before} to {after}. Pass cumulative lengths, in order."
                )
    return documents


def check_end(name: str, documents: Documents, length: int) -> None:
    """Refuse boundaries that do not cover exactly `length` tokens."""
    for row in documents:
        if row[-1] != length:
            raise ValueError(
                f"{name} ends at {row[-1]}, but the whole sequence has {length} tokens. "
                f"End it at {length}; trailing padding can be a document of its own."
            )
