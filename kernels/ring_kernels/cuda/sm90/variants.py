"""What Hopper's kernels are compiled for. Each field reaches the source as a macro."""

from typing import NamedTuple

from torch import Tensor

from ring_kernels.cuda.architecture import Architecture, Variant, macros
from ring_kernels.cuda.driver import tensor_map
from ring_kernels.cuda.family import QUERY_TILE, Family, Features, MainKernel, PaddedSizes
from ring_kernels.cuda.structs import Source

ARCHITECTURE = Architecture(
    capability=(9, 0),
    target="sm_90a",
    folder="sm90",
    least_nvrtc=(12, 3),
    shared_memory=227 * 1024,
    tested=True,
)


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
    turn: int = QUERY_TILE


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


class Sm90Family(Family):
    def padded(self, features: Features) -> PaddedSizes:
        return _tilings(features).padded

    def forward(self, features: Features, group: int, split_kv: bool = False) -> MainKernel:
        padded, tiling, _ = _tilings(features)
        cluster, consumers = 1 if group % 2 else 2, tiling.warpgroups
        # Three consumers keep to one head, because head groups seldom divide by three.
        sharing = Sharing(cluster, consumers == 2 and group % 4 == 0, split_kv)
        heads = consumers if sharing.across_heads else 1
        options = macros(features, padded, tiling, sharing)
        return MainKernel(
            self._with_producer("forward.cu", "fold_keys", options, consumers),
            rows=64 * consumers // heads,
            columns=tiling.key_tile,
            keys_per_copy=tiling.key_tile // cluster,
            cluster=cluster,
            heads=cluster * heads,
        )

    def split_forward(self, features: Features, group: int) -> MainKernel | None:
        """Only where the forward kernel has registers to spare for merging pieces."""
        padded = self.padded(features)
        tight = padded.padded_d == 128 and features.key_mask and group % 2 == 1
        return None if padded.padded_dv == 256 or tight else self.forward(features, group, True)

    def backward(self, features: Features) -> MainKernel:
        padded, _, tiling = _tilings(features)
        file, consumers = ("backward.cu", 2) if tiling.rows > 64 else ("backward_wide.cu", 3)
        options = macros(features, padded, tiling)
        variant = self._with_producer(file, "fold_queries", options, consumers)
        return MainKernel(variant, tiling.rows, tiling.turn, keys_per_copy=tiling.rows)

    def describe(self, x: Tensor, tokens: int) -> Source:
        return tensor_map(x, tokens)

    def _with_producer(
        self, file: str, name: str, options: tuple[str, ...], consumers: int
    ) -> Variant:
        return self.persistent(file, name, options, 128 * (consumers + 1))


def _tilings(features: Features) -> Tilings:
    return next(tilings for tilings in TILINGS if tilings.padded.holds(features))


HOPPER = Sm90Family(ARCHITECTURE)
