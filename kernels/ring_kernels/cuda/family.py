"""A family of kernels: all that the host code needs to know of one architecture's sources."""

import abc
from typing import NamedTuple

from torch import Tensor

from ring_kernels.cuda.architecture import Architecture, Variant, macros
from ring_kernels.cuda.structs import Source

# The queries in one tile of the backward pass's workspace. `kQueryTile` in `work.cuh`.
QUERY_TILE = 64


class Features(NamedTuple):
    """What a call needs compiled in. Each field reaches the source as a macro."""

    bfloat16: bool
    d: int
    dv: int
    softcap: bool = False
    key_mask: bool = False


class PaddedSizes(NamedTuple):
    padded_d: int
    padded_dv: int

    def holds(self, features: Features) -> bool:
        return features.d <= self.padded_d and features.dv <= self.padded_dv


class MainKernel(NamedTuple):
    """A persistent kernel, and the shape of its works."""

    variant: Variant
    rows: int  # The rows of the band in one work.
    columns: int  # The columns that stream past them in one turn.
    keys_per_copy: int
    cluster: int = 1  # The blocks that do one work together.
    heads: int = 1  # The query heads in one work of the forward kernel.
    teams: int = 1  # The works that one block does at a time.


class Family(abc.ABC):
    """Chooses the main kernels for a call, on one architecture."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    @abc.abstractmethod
    def padded(self, features: Features) -> PaddedSizes:
        """The head sizes that the kernels have room for."""

    @abc.abstractmethod
    def forward(self, features: Features, group: int) -> MainKernel:
        """For `group` query heads to a K/V head."""

    def split_forward(self, features: Features, group: int) -> MainKernel | None:
        """The same kernel with split-KV, if there is one."""
        return None

    @abc.abstractmethod
    def backward(self, features: Features) -> MainKernel: ...

    @abc.abstractmethod
    def describe(self, x: Tensor, tokens: int) -> Source:
        """An aligned 16-bit `x`, for a kernel that copies `tokens` of its rows at a time."""

    def row_kernel(self, features: Features, name: str) -> Variant:
        """`row_statistics` or `round_dq`, which run before and after a backward pass."""
        options = macros(features, self.padded(features))
        threads = {"row_statistics": 512, "round_dq": 128}[name]
        return Variant(self.architecture, "backward_rows.cu", name, options, threads)

    def persistent(self, file: str, name: str, options: tuple[str, ...], threads: int) -> Variant:
        """A main kernel. It takes all the shared memory, so each block has its own SM."""
        architecture = self.architecture
        path = f"{architecture.folder}/{file}"
        return Variant(architecture, path, name, options, threads, architecture.shared_memory)


def padded_queries(n: int) -> int:
    """The queries that the backward pass's workspace has room for."""
    return -(-n // QUERY_TILE) * QUERY_TILE
