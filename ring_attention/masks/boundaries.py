"""`cu_seqlens`: the boundaries of packed documents, from any spelling to one checked form."""

import hashlib
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# What users pass as `cu_seqlens`, and its plain form: one tuple for all batch rows, or one each.
Boundaries = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]
Rows = tuple[tuple[int, ...], ...]


class Documents(Rows):
    """Rows of boundaries that, once used, hash and compare in a time that ignores their length."""

    @property
    def tensor(self) -> Tensor:
        """The rows as an int64 CPU tensor. Its memory is shared, and must not be changed."""
        return torch.frombuffer(self._numbers, dtype=torch.int64).view(len(self), -1)

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the rows that is the same in every process."""
        rows = len(self).to_bytes(8, "little")
        return hashlib.sha256(rows + self._numbers.tobytes()).hexdigest()[:32]

    @cached_property
    def _numbers(self) -> "array[int]":
        # A kept tensor would belong to the grad or tracing mode of its first use.
        return array("q", list(chain(*self)))

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Documents):
            return self is other or self.digest == other.digest
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type["Documents"], tuple[Rows]]:
        return Documents, (tuple(self),)


class Numbers(NamedTuple):
    """An int64 tensor as a value that nothing can change, and that belongs to no mode."""

    data: bytes
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Numbers":
        return cls(int64_bytes(tensor), tuple(tensor.shape))

    @property
    def tensor(self) -> Tensor:
        """A new CPU tensor, of numbers that are not empty."""
        return torch.frombuffer(bytearray(self.data), dtype=torch.int64).view(self.shape)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.shape).encode() + self.data).hexdigest()


def int64_bytes(numbers: Tensor) -> bytes:
    """`numbers` in the machine's int64. PyTorch gives a tensor's bytes only through NumPy."""
    data = bytearray(8 * numbers.numel())
    if data:
        torch.frombuffer(data, dtype=torch.int64).view(numbers.shape).copy_(numbers)
    return bytes(data)


def as_documents(rows: Rows) -> Documents:
    """`rows`, which are not checked, as `Documents`."""
    return rows if isinstance(rows, Documents) else Documents(map(tuple, rows))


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
    documents = Documents(map(tuple, torch.atleast_2d(boundaries).tolist()))
    for row in documents:
        if row[0] != 0:
            raise ValueError(f"{name} starts at {row[0]}. Pass boundaries that start at 0.")
        if list(row) != sorted(row):  # Sorting what is in order takes one pass, and no bytecode.
            before, after = next((a, b) for a, b in pairwise(row) if b < a)
            raise ValueError(
                f"{name} falls from {before} to {after}. Pass cumulative lengths, in order."
            )
    return documents


def check_end(name: str, documents: Rows, length: int) -> None:
    """Refuse boundaries that do not cover exactly `length` tokens."""
    for row in documents:
        if row[-1] != length:
            raise ValueError(
                f"{name} ends at {row[-1]}, but the whole sequence has {length} tokens. "
                f"End it at {length}; trailing padding can be a document of its own."
            )
