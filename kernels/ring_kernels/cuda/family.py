"""A family of kernels: all that the host code needs to know of one architecture's sources."""

import abc
import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.contract import Features, Settings
from ring_kernels.cuda.compiler import Architecture, Variant
from ring_kernels.cuda.structs import Source

# The queries in one tile of the backward pass's workspace. `kQueryTile` in `work_item.cuh`.
QUERY_TILE = 64
WARP_ROWS = 16  # A warp's rows of a tile of 64.
_ROW_KERNELS = {  # The file of each, and the threads of its blocks.
    "row_statistics": ("backward_rows.cu", 256),
    "round_dq": ("backward_rows.cu", 128),
    "copy_rows": ("sum_rows.cu", 256),
    "sum_rows": ("sum_rows.cu", 256),
}


class PaddedSizes(NamedTuple):
    padded_d: int
    padded_dv: int

    def holds(self, features: Features) -> bool:
        return features.d <= self.padded_d and features.dv <= self.padded_dv


class DqWrites(enum.IntEnum):
    """How the work items that share a tile of dQ write its fp32 sums."""

    ADD_TO_ZEROS = 0
    FIRST_STORES = 1  # Nothing is zeroed, but each iteration must find out whether it is the first.
    IN_ORDER = 2  # The first stores, and the others add in the order of their keys.


class MainKernel(NamedTuple):
    """A persistent kernel, and the shape of its work items."""

    variant: Variant
    rows: int  # The rows of the band in one item. A query counts once for each head that it has.
    columns: int  # The columns that stream past them in one iteration.
    keys_per_copy: int
    cluster: int = 1  # The blocks that do one item together.
    packs_group: bool = False  # Whether a forward item runs through all heads of a group.
    workers_per_block: int = 1  # Each does work items of its own.
    speed: float = 1.0  # Of its iterations, beside the other kernels that could do the step.
    split_kv: Variant | None = None  # A form that can split an item's keys among several blocks.
    stages_out: bool = False  # Whether TMA stores a rounded output, which then needs `describe`.
    rounds_dq: bool = False  # Whether, as a pass's only step, it writes part of the final dQ.


class Family(abc.ABC):
    """Chooses the main kernels for a call, on one architecture."""

    orders_dq = False  # Whether the backward kernel has a form for `DqWrites.IN_ORDER`.

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    @abc.abstractmethod
    def padded(self, features: Features) -> PaddedSizes:
        """The head sizes that the kernels have room for."""

    @abc.abstractmethod
    def forwards(
        self, features: Features, keys_per_query: float = math.inf, chunked: bool = False
    ) -> list[MainKernel]:
        """The kernels that can do a forward step. Each band takes the one that costs it least.

        The last two arguments are those of `Settings`.
        """

    def dq_writes(self, settings: Settings) -> DqWrites:
        """How all steps of a backward pass write dQ."""
        return DqWrites.ADD_TO_ZEROS

    @abc.abstractmethod
    def backwards(
        self, features: Features, writes: DqWrites = DqWrites.ADD_TO_ZEROS
    ) -> list[MainKernel]:
        """The same as `forwards`, for a backward step."""

    @abc.abstractmethod
    def describe(self, x: Tensor, tokens: int) -> Source:
        """An aligned 16-bit `x`, for a kernel that copies `tokens` of its rows at a time."""

    def macros(self, features: Features, *records: NamedTuple) -> tuple[str, ...]:
        """The compiler options for `features`, and a macro for each field of `records`."""
        values = {
            "bfloat16": features.dtype == torch.bfloat16,
            "d": features.d,
            "dv": features.dv,
            "softcap": features.softcap,
            "key_mask": features.key_mask,
            **self.padded(features)._asdict(),
        }
        for record in records:
            values |= record._asdict()
        return tuple(f"-D{name.upper()}={int(value)}" for name, value in values.items())

    def row_kernel(self, features: Features, name: str) -> Variant:
        """One of the small kernels, which each make one pass over some rows."""
        file, threads = _ROW_KERNELS[name]
        return Variant(self.architecture, file, name, self.macros(features), threads)

    def persistent(self, file: str, name: str, options: tuple[str, ...], threads: int) -> Variant:
        """A main kernel. It takes all the shared memory, so each block has its own SM."""
        architecture = self.architecture
        path = f"{architecture.folder}/{file}"
        return Variant(architecture, path, name, options, threads, architecture.shared_memory)


def padded_queries(n: int) -> int:
    """The queries that the backward pass's workspace has room for."""
    return -(-n // QUERY_TILE) * QUERY_TILE
