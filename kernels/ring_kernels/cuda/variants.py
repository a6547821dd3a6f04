"""What a kernel is compiled for. Each field reaches the source as a macro of its name."""

import functools
from typing import NamedTuple

# The queries in one copy, and in one tile of dQ's sums. `kQueryTile` in `tiles.cuh`.
QUERY_TILE = 64


class Features(NamedTuple):
    bfloat16: bool
    d: int
    dv: int
    softcap: bool = False
    key_mask: bool = False


class Padding(NamedTuple):
    padded_d: int
    padded_dv: int


class ForwardTiling(NamedTuple):
    warpgroups: int  # Each holds 64 queries.
    step: int  # The keys that stream past them at a time.
    stages: int  # Buffers for K, and for V.
    q_stages: int
    hold_q: bool = False  # Whether Q stays in registers.


class Sharing(NamedTuple):
    """How the forward kernel spreads a group's query heads, which all read the same K and V."""

    cluster: int  # Over this many blocks.
    across_heads: bool  # And over the two warpgroups of each. Groups seldom divide by three.


class BackwardTiling(NamedTuple):
    rows: int  # The keys that a block holds.
    stages: int  # Buffers for Q and dO.


class Tilings(NamedTuple):
    padding: Padding
    forward: ForwardTiling
    backward: BackwardTiling


# Measured on an H100. Other head sizes are padded to the first row that holds them.
TILINGS = [
    Tilings(Padding(64, 64), ForwardTiling(3, 96, 3, 2, True), BackwardTiling(256, 4)),
    Tilings(Padding(128, 128), ForwardTiling(2, 128, 3, 1, True), BackwardTiling(128, 3)),
    Tilings(Padding(192, 128), ForwardTiling(2, 128, 2, 1), BackwardTiling(64, 3)),
    Tilings(Padding(256, 256), ForwardTiling(2, 80, 2, 1), BackwardTiling(64, 2)),
]


def choose_tilings(features: Features) -> Tilings:
    d, dv = features.d, features.dv
    return next(t for t in TILINGS if d <= t.padding.padded_d and dv <= t.padding.padded_dv)


def macros(*parts: NamedTuple) -> tuple[str, ...]:
    """The compiler options that define the fields of `parts`."""
    return tuple(f"-D{name.upper()}={int(x)}" for p in parts for name, x in p._asdict().items())


class Program(NamedTuple):
    """A main kernel, as the compiler and the launcher need it."""

    file: str
    name: str
    macros: tuple[str, ...]
    threads: int
    rows: int  # Of the band, in one work.
    k_tile: int  # The keys in one copy.
    cluster: int = 1
    heads: int = 1  # In one work of the forward kernel.


@functools.cache
def forward_program(features: Features, group: int) -> Program:
    padding, tiling, _ = choose_tilings(features)
    cluster, count = 1 if group % 2 else 2, tiling.warpgroups
    sharing = Sharing(cluster, across_heads=count == 2 and group % 4 == 0)
    heads = count if sharing.across_heads else 1
    return Program(
        "forward.cu",
        "fold_keys",
        macros(features, padding, tiling, sharing),
        threads=128 * (count + 1),
        rows=64 * count // heads,
        k_tile=tiling.step // cluster,
        cluster=cluster,
        heads=cluster * heads,
    )


@functools.cache
def backward_program(features: Features) -> Program:
    padding, _, tiling = choose_tilings(features)
    file, threads = ("backward.cu", 384) if tiling.rows > 64 else ("backward_wide.cu", 512)
    options = macros(features, padding, tiling)
    return Program(file, "fold_queries", options, threads, tiling.rows, tiling.rows)
