"""What Hopper's kernels are compiled for. Each field reaches the source as a macro."""

import math
from typing import NamedTuple

from torch import Tensor

from ring_kernels.contract import CHUNK_ROWS, Features, Settings
from ring_kernels.cuda.compiler import Architecture, Variant
from ring_kernels.cuda.driver import tensor_map
from ring_kernels.cuda.family import QUERY_TILE, DqWrites, Family, MainKernel, PaddedSizes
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
    stage_out: bool = False  # Whether TMA stores a rounded output, from the buffer of its queries.


class Sharing(NamedTuple):
    """How blocks of the forward kernel work together."""

    cluster: int  # The blocks that share their loads of K and V.
    split_kv: bool  # Whether several blocks may share the keys of one work item.


class BackwardTiling(NamedTuple):
    rows: int  # The keys that a block holds.
    stages: int  # Buffers for Q and dO.
    ds_stages: int = 2  # Buffers for dS. With more, the consumers may drift further apart.
    columns: int = QUERY_TILE  # The queries whose dP and dS a consumer forms at a time.
    held: int = 0  # The columns of V that stay in registers.
    dq_writes: DqWrites = DqWrites.ADD_TO_ZEROS
    cluster: int = 1  # The blocks that share their loads of Q and dO.
    shares_ds: bool = False  # Whether a pair swaps its dS, and each block forms half of dQ.
    rounds_dq: bool = False  # Whether it rounds the tiles of dQ that no other block reaches.


class Narrow(NamedTuple):
    """Forward tiles for masks that show a query few keys, so that work items are short."""

    most_keys: int  # That the average query sees.
    forward: ForwardTiling


class Tilings(NamedTuple):
    padded: PaddedSizes
    forward: ForwardTiling
    backward: BackwardTiling
    paired_speed: float = 1.02  # How much faster blocks iterate if they share their loads.
    paired_backward_speed: float | None = None  # The same for the backward pass, if they gain.
    narrow: Narrow | None = None


# Measured on an H100 and an H200. Other head sizes are padded to the first row that holds them.
TILINGS = [
    Tilings(
        PaddedSizes(64, 64),
        ForwardTiling(3, 96, 3, 2, hold_q=True),
        BackwardTiling(256, 4),
        narrow=Narrow(2000, ForwardTiling(4, 64, 6, 2, stage_out=True)),
    ),
    *(
        Tilings(
            PaddedSizes(size, size),
            ForwardTiling(3, key_tile, stages, 1, hold_q=True),
            BackwardTiling(128, 3, ds_stages=3, held=size),
            paired_speed=1.04,
            narrow=Narrow(3000, ForwardTiling(3, 64, 4, 2, stage_out=True)),
        )
        for size, key_tile, stages in ((80, 80, 4), (96, 64, 5))
    ),
    Tilings(
        PaddedSizes(128, 128),
        ForwardTiling(3, 64, 5, 1),
        BackwardTiling(128, 3, ds_stages=3, held=48),
        paired_speed=1.04,
        paired_backward_speed=1.015,
        narrow=Narrow(3000, ForwardTiling(3, 64, 4, 2, stage_out=True)),
    ),
    Tilings(PaddedSizes(192, 128), ForwardTiling(2, 128, 2, 1), BackwardTiling(128, 2, columns=32)),
    Tilings(
        PaddedSizes(256, 256),
        ForwardTiling(2, 64, 2, 1),
        BackwardTiling(64, 2),
        paired_backward_speed=1.15,
    ),
]
# If the average query sees more keys, zeroing dQ costs less than finding each tile's first writer.
_MOST_KEYS_TO_SPARE_ZEROING = 2100


class Sm90Family(Family):
    """With `long_only`, calls get the kernels of long sequences however few keys they see."""

    orders_dq = True
    tilings = TILINGS

    def __init__(self, long_only: bool = False) -> None:
        super().__init__(ARCHITECTURE)
        self._long_only = long_only

    def padded(self, features: Features) -> PaddedSizes:
        return self._tilings(features).padded

    def forwards(
        self, features: Features, keys_per_query: float = math.inf, chunked: bool = False
    ) -> list[MainKernel]:
        tilings = self._tilings(features)
        if chunked:
            tiling = tilings.forward._replace(warpgroups=CHUNK_ROWS // QUERY_TILE)
            return [self._forward(features, tiling, cluster=1, may_split=False)]
        narrow = tilings.narrow
        if narrow and keys_per_query <= narrow.most_keys and not self._long_only:
            return [self._forward(features, narrow.forward, cluster=1, may_split=True)]
        # Merging splits takes registers that these forms lack.
        may_split = tilings.padded.padded_dv < 256
        has_options = features.key_mask or features.softcap
        alone_may_split = may_split and not (has_options and tilings.padded.padded_d > 128)
        alone = self._forward(features, tilings.forward, cluster=1, may_split=alone_may_split)
        paired = self._forward(features, tilings.forward, cluster=2, may_split=may_split)
        return [alone, paired._replace(speed=tilings.paired_speed)]

    def dq_writes(self, settings: Settings) -> DqWrites:
        if settings.deterministic:
            return DqWrites.IN_ORDER
        if settings.keys_per_query <= _MOST_KEYS_TO_SPARE_ZEROING and not self._long_only:
            return DqWrites.FIRST_STORES
        return DqWrites.ADD_TO_ZEROS

    def backwards(
        self, features: Features, writes: DqWrites = DqWrites.ADD_TO_ZEROS
    ) -> list[MainKernel]:
        tiling = self._tilings(features).backward
        if features.softcap:  # Its slopes take the registers that would hold V.
            tiling = tiling._replace(held=0)
        # Few tiles of queries see one block's keys alone, unless a block holds many.
        rounds_dq = writes == DqWrites.FIRST_STORES and tiling.rows > 128
        alone = self._backward(features, tiling._replace(dq_writes=writes, rounds_dq=rounds_dq))
        speed = self._tilings(features).paired_backward_speed
        if speed is None or writes != DqWrites.ADD_TO_ZEROS:
            return [alone]
        if tiling.rows == 64:
            tiling = tiling._replace(shares_ds=True, ds_stages=1)
        paired = self._backward(features, tiling._replace(cluster=2))
        return [alone, paired._replace(speed=speed)]

    def describe(self, x: Tensor, tokens: int) -> Source:
        return tensor_map(x, tokens)

    def _tilings(self, features: Features) -> Tilings:
        return next(row for row in self.tilings if row.padded.holds(features))

    def _forward(
        self, features: Features, tiling: ForwardTiling, cluster: int, may_split: bool
    ) -> MainKernel:
        if features.dv % 8:  # TMA needs rows of whole multiples of 16 bytes.
            tiling = tiling._replace(stage_out=False)

        def variant(split_kv: bool) -> Variant:
            options = self.macros(features, tiling, Sharing(cluster, split_kv))
            return self._with_producer("forward.cu", "fold_keys", options, tiling.warpgroups)

        return MainKernel(
            variant(split_kv=False),
            rows=QUERY_TILE * tiling.warpgroups * cluster,
            columns=tiling.key_tile,
            keys_per_copy=tiling.key_tile // cluster,
            cluster=cluster,
            packs_group=True,
            split_kv=variant(split_kv=True) if may_split else None,
            stages_out=tiling.stage_out,
        )

    def _backward(self, features: Features, tiling: BackwardTiling) -> MainKernel:
        file, consumers = ("backward.cu", 2) if tiling.rows > 64 else ("backward_wide.cu", 3)
        options = self.macros(features, tiling)
        return MainKernel(
            self._with_producer(file, "fold_queries", options, consumers),
            rows=tiling.rows * tiling.cluster,
            columns=tiling.columns,
            keys_per_copy=tiling.rows,
            cluster=tiling.cluster,
            rounds_dq=tiling.rounds_dq,
        )

    def _with_producer(
        self, file: str, name: str, options: tuple[str, ...], consumers: int
    ) -> Variant:
        return self.persistent(file, name, options, 128 * (consumers + 1))


HOPPER, LONG_HOPPER = Sm90Family(), Sm90Family(long_only=True)
