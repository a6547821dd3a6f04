"""The tensors that a program's regions name, as views of its workspace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.program import Region
from ring_kernels.contract import Rows, accumulator_dtype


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


def cut_rows(k: Tensor, v: Tensor, dim: int, span: range) -> Rows:
    """The keys, or the heads, `span` of `k` and `v`, or of their gradients."""
    if len(span) == k.shape[dim]:
        return Rows(k, v)
    return Rows(k.narrow(dim, span.start, len(span)), v.narrow(dim, span.start, len(span)))


class Views:
    """Slots that begin at `offsets` of `data`, for keys of these sizes. Their views are kept."""

    def __init__(
        self, data: Tensor, offsets: Sequence[int], dtype: torch.dtype, batch: int, d: int, dv: int
    ) -> None:
        self._offsets, self._batch, self._d, self._dv = offsets, batch, d, dv
        with torch.inference_mode(False):  # They serve later calls in any mode.
            self._flags, self._narrow = data.view(torch.bool), data.view(dtype)
            self._wide = data.view(accumulator_dtype(dtype))
        self._rows: dict[Region, Rows] = {}
        self._numbers: dict[Region, Tensor] = {}

    def rows(self, region: Region) -> Rows:
        found = self._rows.get(region)
        if found is None:
            k, v = self.numbers(region).split_with_sizes([self._d, self._dv], 3)
            found = self._rows[region] = Rows(k, v)
        return found

    def numbers(self, region: Region) -> Tensor:
        """K beside V, or dK beside dV: `(batch, keys, heads, d + dv)`."""
        if region not in self._numbers:
            base, heads = self._wide if region.row.wide else self._narrow, region.row.heads
            unit, head = base.itemsize, self._d + self._dv
            self._numbers[region] = base.as_strided(
                (self._batch, region.rows, heads, head),
                (heads * head, region.row.nbytes // unit, head, 1),
                region.start(self._offsets) // unit,
            )
        return self._numbers[region]

    def mask(self, region: Region) -> Tensor:
        numbers = self._batch * region.row.heads * (self._d + self._dv)
        start = region.start(self._offsets) + numbers * self._narrow.itemsize
        return self._flags.as_strided((self._batch, region.rows), (1, region.row.nbytes), start)
