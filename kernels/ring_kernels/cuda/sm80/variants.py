"""What these kernels are compiled for. Each field of a tiling reaches the source as a macro."""

import math
from ctypes import c_uint8, c_void_p
from typing import NamedTuple

from torch import Tensor

from ring_kernels.contract import Features
from ring_kernels.cuda.compiler import Architecture
from ring_kernels.cuda.family import DqWrites, Family, MainKernel, PaddedSizes
from ring_kernels.cuda.structs import Source, Strides, Struct, fields

_LARGE, _SMALL = 163 * 1024, 99 * 1024
ARCHITECTURES = [
    Architecture((8, 0), "sm_80", "sm80", least_nvrtc=(12, 3), shared_memory=_LARGE),
    Architecture((8, 6), "sm_86", "sm80", least_nvrtc=(12, 3), shared_memory=_SMALL),
    Architecture((8, 9), "sm_89", "sm80", least_nvrtc=(12, 3), shared_memory=_SMALL),
    Architecture((12, 0), "sm_120", "sm80", least_nvrtc=(12, 8), shared_memory=_SMALL),
]


class ForwardTiling(NamedTuple):
    workers: int  # In a block. Each does work items of its own.
    warpgroups: int  # In a worker.
    slabs: int  # Of 64 queries, for each warpgroup.
    key_tile: int  # The keys that stream past them at a time.
    held: int  # The columns of Q that stay in registers.


class BackwardTiling(NamedTuple):
    rows: int  # The keys that a block holds.
    columns: int  # The queries that pass them at a time.
    held: int  # The columns of K that stay in registers.


class Tilings(NamedTuple):
    padded: PaddedSizes
    forward: ForwardTiling
    small_forward: ForwardTiling  # It fits the smaller shared memory.
    lean_forward: ForwardTiling  # It also leaves registers for a softcap or a key mask.
    backward: BackwardTiling
    lean_backward: BackwardTiling  # It fits the smaller shared memory, or a softcap's registers.


# Measured on an H100. Other head sizes are padded to the first row that holds them.
TILINGS = [
    Tilings(
        PaddedSizes(64, 64),
        forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=96, held=64),
        small_forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=96, held=64),
        lean_forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=64, held=64),
        backward=BackwardTiling(rows=128, columns=64, held=64),
        lean_backward=BackwardTiling(rows=192, columns=32, held=64),
    ),
    Tilings(
        PaddedSizes(128, 128),
        forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=48, held=64),
        small_forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=32, held=64),
        lean_forward=ForwardTiling(workers=2, warpgroups=1, slabs=2, key_tile=32, held=64),
        backward=BackwardTiling(rows=128, columns=32, held=0),
        lean_backward=BackwardTiling(rows=128, columns=32, held=0),
    ),
    Tilings(
        PaddedSizes(256, 256),
        forward=ForwardTiling(workers=1, warpgroups=2, slabs=1, key_tile=32, held=256),
        small_forward=ForwardTiling(workers=1, warpgroups=2, slabs=1, key_tile=32, held=256),
        lean_forward=ForwardTiling(workers=1, warpgroups=2, slabs=1, key_tile=32, held=192),
        backward=BackwardTiling(rows=64, columns=32, held=0),
        lean_backward=BackwardTiling(rows=64, columns=16, held=128),
    ),
]


class StridedSource(Struct):
    """What a `Source` holds for these kernels."""

    __slots__ = ()
    _fields_ = fields(data=c_void_p, strides=Strides, unused=c_uint8 * 96)


class Sm80Family(Family):
    def padded(self, features: Features) -> PaddedSizes:
        return _tilings(features).padded

    def forwards(
        self, features: Features, keys_per_query: float = math.inf, chunked: bool = False
    ) -> list[MainKernel]:
        tilings = _tilings(features)
        tiling = tilings.small_forward if self._is_small else tilings.forward
        if features.softcap or features.key_mask:
            tiling = tilings.lean_forward
        options = self.macros(features, tiling)
        threads = 128 * tiling.warpgroups * tiling.workers
        main = MainKernel(
            self.persistent("forward.cu", "fold_keys", options, threads),
            rows=64 * tiling.slabs * tiling.warpgroups,
            columns=tiling.key_tile,
            keys_per_copy=tiling.key_tile,
            workers_per_block=tiling.workers,
        )
        return [main]

    def backwards(
        self, features: Features, writes: DqWrites = DqWrites.ADD_TO_ZEROS
    ) -> list[MainKernel]:
        tilings = _tilings(features)
        tiling = tilings.lean_backward if features.softcap or self._is_small else tilings.backward
        if features.softcap and tilings.padded.padded_d == 128:  # Its row sums take registers too.
            tiling = tiling._replace(columns=16)
        options = self.macros(features, tiling)
        variant = self.persistent("backward.cu", "fold_queries", options, threads=256)
        return [MainKernel(variant, tiling.rows, tiling.columns, keys_per_copy=tiling.rows)]

    def describe(self, x: Tensor, tokens: int) -> Source:
        strides = Strides(*(x.itemsize * stride for stride in x.stride()[:3]))
        return Source.from_buffer_copy(StridedSource(x.data_ptr(), strides))

    @property
    def _is_small(self) -> bool:
        return self.architecture.shared_memory < _LARGE


def _tilings(features: Features) -> Tilings:
    return next(tilings for tilings in TILINGS if tilings.padded.holds(features))
