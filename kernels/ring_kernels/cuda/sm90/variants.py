"""What Hopper's kernels are compiled for. Each field reaches the source as a macro."""

import functools
from typing import NamedTuple

from ring_kernels.cuda.architecture import Architecture, Variant, macros

ARCHITECTURE = Architecture(
    name="Hopper",
    capability=(9, 0),
    target="sm_90a",
    folder="sm90",
    least_nvrtc=(12, 3),
    shared_memory=227 * 1024,
)

# The queries in one copy, and in one tile of dQ's sums. `kQueryTile` in `tiles.cuh`.
QUERY_TILE = 64


class Features(NamedTuple):
    bfloat16: bool
    d: int
    dv: int
    softcap: bool = False
    key_mask: bool = False


class PaddedSizes(NamedTuple):
    padded_d: int
    padded_dv: int


class ForwardTiling(NamedTuple):
    warpgroups: int  # Each holds 64 queries.
    key_tile: int  # The keys that stream past them at a time.
    stages: int  # Buffers for K, and for V.
    q_stages: int
    hold_q: bool = False  # Whether Q stays in registers.


class Sharing(NamedTuple):
    """How the forward kernel spreads a group's query heads, and their keys, over blocks."""

    cluster: int  # The blocks that share their loads of K and V.
    across_heads: bool  # Whether a block's two warpgroups hold different heads.
    split_kv: bool  # Whether several blocks may share the keys of one work.


class BackwardTiling(NamedTuple):
    rows: int  # The keys that a block holds.
    stages: int  # Buffers for Q and dO.


class Tilings(NamedTuple):
    padded: PaddedSizes
    forward: ForwardTiling
    backward: BackwardTiling


# Measured on an H100. Other head sizes are padded to the first row that holds them.
TILINGS = [
    Tilings(PaddedSizes(64, 64), ForwardTiling(3, 96, 3, 2, True), BackwardTiling(256, 4)),
    Tilings(PaddedSizes(128, 128), ForwardTiling(2, 128, 3, 1, True), BackwardTiling(128, 3)),
    Tilings(PaddedSizes(192, 128), ForwardTiling(2, 128, 2, 1), BackwardTiling(64, 3)),
    Tilings(PaddedSizes(256, 256), ForwardTiling(2, 80, 2, 1), BackwardTiling(64, 2)),
]


def padded_queries(n: int) -> int:
    """The queries that the backward pass's workspace has room for."""
    return -(-n // QUERY_TILE) * QUERY_TILE


def choose_tilings(features: Features) -> Tilings:
    d, dv = features.d, features.dv
    return next(t for t in TILINGS if d <= t.padded.padded_d and dv <= t.padded.padded_dv)


class MainKernel(NamedTuple):
    """A persistent kernel, and the shape of its works."""

    variant: Variant
    rows: int  # The rows of the band in one work.
    columns: int  # The columns that stream past them in one turn.
    keys_per_copy: int
    cluster: int = 1
    heads: int = 1  # The query heads in one work of the forward kernel.


@functools.cache
def forward_kernel(features: Features, group: int, split_kv: bool = False) -> MainKernel:
    padded, tiling, _ = choose_tilings(features)
    cluster, consumers = 1 if group % 2 else 2, tiling.warpgroups
    # Three consumers keep to one head, because head groups seldom divide by three.
    sharing = Sharing(cluster, consumers == 2 and group % 4 == 0, split_kv)
    heads = consumers if sharing.across_heads else 1
    options = macros(features, padded, tiling, sharing)
    return MainKernel(
        _persistent("sm90/forward.cu", "fold_keys", options, consumers),
        rows=64 * consumers // heads,
        columns=tiling.key_tile,
        keys_per_copy=tiling.key_tile // cluster,
        cluster=cluster,
        heads=cluster * heads,
    )


def can_split_kv(features: Features, group: int) -> bool:
    """Whether the forward kernel has registers to spare for merging pieces."""
    padded = choose_tilings(features).padded
    tight = padded.padded_d == 128 and features.key_mask and group % 2 == 1
    return padded.padded_dv < 256 and not tight


def slot_size(features: Features, main: MainKernel) -> tuple[int, int]:
    """The counters and the floats of one piece of a work, as `join_pieces` lays them out."""
    warps = main.rows * main.heads // 16
    return warps, warps * 32 * (choose_tilings(features).padded.padded_dv // 2 + 4)


@functools.cache
def backward_kernel(features: Features) -> MainKernel:
    padded, _, tiling = choose_tilings(features)
    file, consumers = ("sm90/backward.cu", 2) if tiling.rows > 64 else ("sm90/backward_wide.cu", 3)
    variant = _persistent(file, "fold_queries", macros(features, padded, tiling), consumers)
    return MainKernel(variant, tiling.rows, QUERY_TILE, keys_per_copy=tiling.rows)


def row_kernel(features: Features, name: str) -> Variant:
    """`row_statistics` or `round_dq`, which run before and after a backward pass."""
    options = macros(features, choose_tilings(features).padded)
    threads = {"row_statistics": 512, "round_dq": 128}[name]
    return Variant(ARCHITECTURE, "sm90/backward_rows.cu", name, options, threads)


def _persistent(file: str, name: str, options: tuple[str, ...], consumers: int) -> Variant:
    threads = 128 * (consumers + 1)  # One more warpgroup holds the producer.
    return Variant(ARCHITECTURE, file, name, options, threads, ARCHITECTURE.shared_memory)
