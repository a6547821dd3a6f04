"""The memory of one pass: a single allocation, and the tensors that a program's regions name."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from ring_attention.planning.program import Parcel, Program, Region
from ring_attention.transport.base import Messages
from ring_kernels.contract import accumulator_dtype


class Keys(NamedTuple):
    """K, V and the key mask of a run of keys."""

    k: Tensor
    v: Tensor
    mask: Tensor | None

    def cut(self, span: range) -> "Keys":
        if len(span) == self.k.shape[1]:
            return self
        k, v, mask = (x if x is None else x.narrow(1, span.start, len(span)) for x in self)
        return Keys(k, v, mask)  # type: ignore[arg-type]


class KeyGradients(NamedTuple):
    """dK and dV of a run of keys."""

    dk: Tensor
    dv: Tensor

    def cut(self, span: range) -> "KeyGradients":
        if len(span) == self.dk.shape[1]:
            return self
        return KeyGradients(*(x.narrow(1, span.start, len(span)) for x in self))


def allocate(nbytes: int, device: torch.device) -> Tensor:
    """Bytes for messages, which the allocator may reuse as soon as they are let go.

    PyTorch's NCCL backend marks what it sends and receives as in use on its own stream, and the
    allocator then withholds that memory until the GPU gets there. With the host many layers ahead,
    each would take new memory. The mark does not reach through DLPack, and is not needed: a pass
    makes its own stream wait for every transfer before it lets go.
    """
    memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return from_dlpack(to_dlpack(memory)) if memory.is_cuda and nbytes else memory


class Workspace:
    """The slots of `program`, in `memory`, for blocks like `own`. Views recur, so they are kept."""

    def __init__(self, program: Program, own: Keys, memory: Tensor) -> None:
        self._offsets, self._masked = program.offsets, own.mask is not None
        self._batch, _, self._heads, self._d = own.k.shape
        self._dv = own.v.shape[3]
        self._bytes = memory
        self._narrow = self._bytes.view(own.k.dtype)
        self._wide = self._bytes.view(accumulator_dtype(own.k.dtype))
        self._byte_views: dict[Region, Tensor] = {}
        self._sum_views: dict[Region, Tensor] = {}
        self._packing_views: dict[Region, Tensor] = {}
        self._key_views: dict[Region, Keys] = {}
        self._gradient_views: dict[Region, KeyGradients] = {}

    def messages(self, parcels: Sequence[Parcel]) -> Messages:
        return [(peer, self.bytes(region)) for peer, region in parcels]

    def bytes(self, region: Region) -> Tensor:
        if region not in self._byte_views:
            self._byte_views[region] = self._flat(self._bytes, region)
        return self._byte_views[region]

    def keys(self, region: Region) -> Keys:
        if region not in self._key_views:
            k = self._heads_of(self._narrow, region, 0, self._d)
            v = self._heads_of(self._narrow, region, self._d, self._dv)
            self._key_views[region] = Keys(k, v, self._mask(region) if self._masked else None)
        return self._key_views[region]

    def gradients(self, region: Region) -> KeyGradients:
        if region not in self._gradient_views:
            dk = self._heads_of(self._wide, region, 0, self._d)
            dv = self._heads_of(self._wide, region, self._d, self._dv)
            self._gradient_views[region] = KeyGradients(dk, dv)
        return self._gradient_views[region]

    def sums(self, region: Region) -> Tensor:
        """dK and dV together, as one contiguous run of numbers."""
        if region not in self._sum_views:
            self._sum_views[region] = self._flat(self._wide, region)
        return self._sum_views[region]

    def pack(self, own: Keys, region: Region) -> None:
        """Copy `own` into `region`."""
        if region not in self._packing_views:
            self._packing_views[region] = self._heads_of(
                self._narrow, region, 0, self._d + self._dv
            )
        torch.cat([own.k, own.v], dim=3, out=self._packing_views[region])
        if own.mask is not None:
            self._mask(region).copy_(own.mask)

    def _start(self, region: Region) -> int:
        return region.start(self._offsets)

    def _flat(self, base: Tensor, region: Region) -> Tensor:
        unit = base.itemsize
        return base.as_strided((region.nbytes // unit,), (1,), self._start(region) // unit)

    def _heads_of(self, base: Tensor, region: Region, column: int, size: int) -> Tensor:
        """`(batch, keys, kv_heads, size)`, from `column` on in each head's `d + dv` numbers."""
        unit, head = base.itemsize, self._d + self._dv
        return base.as_strided(
            (self._batch, region.rows, self._heads, size),
            (self._heads * head, region.row_bytes // unit, head, 1),
            self._start(region) // unit + column,
        )

    def _mask(self, region: Region) -> Tensor:
        numbers = self._batch * self._heads * (self._d + self._dv)
        start = self._start(region) + numbers * self._narrow.itemsize
        flags = self._bytes.view(torch.bool)
        return flags.as_strided((self._batch, region.rows), (1, region.row_bytes), start)
