"""DTensors that are sharded on batch or heads. Each rank attends on its own part of them."""

import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.masks.boundaries import Boundaries, boundary_tensor

_BATCH, _HEADS = 0, 2


def is_dtensor(x: Any) -> bool:
    # No DTensor can exist before its module is loaded, which takes a second.
    if type(x) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(x, DTensor)


def ranks_in_common(mesh: Any, ranks: tuple[int, ...]) -> list[int]:
    """Those of the world's `ranks` that share a dimension of `mesh` with this one, if any do."""
    for dim in range(mesh.ndim):
        common = [r for r in dist.get_process_group_ranks(mesh.get_group(dim)) if r in ranks]
        if len(common) > 1:
            return common
    return []


def spread_of(q: Any, k: Any, v: Any) -> "Spread | None":
    """How `q` is spread over its mesh, or `None` if none of the three is a DTensor."""
    given = {"q": q, "k": k, "v": v}
    plain = [name for name, x in given.items() if not is_dtensor(x)]
    if len(plain) == len(given):
        return None
    if plain:
        raise TypeError(
            f"{plain[0]} is no DTensor, but others are. Pass q, k and v all as one kind."
        )
    if not q.device_mesh == k.device_mesh == v.device_mesh:
        raise ValueError("q, k and v are on different meshes. Put them on one.")
    for name, x in given.items():
        if x.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}. Pass (batch, tokens, heads, size)."
            )
    return Spread(q)


class Spread:
    """The mesh of a DTensor `q`, and which of its dimensions shard the batch and the heads."""

    def __init__(self, q: Any) -> None:
        from torch.distributed.tensor import Shard

        self._mesh, self._batch, self._heads = q.device_mesh, q.shape[_BATCH], q.shape[_HEADS]
        self._cuts: list[int | None] = []  # The dimension of `q` that each of the mesh's shards.
        for placement in q.placements:
            if not (placement.is_replicate() or placement in (Shard(_BATCH), Shard(_HEADS))):
                raise ValueError(
                    f"q has placements {q.placements}. Redistribute it to Shard(0), Shard(2) or "
                    "Replicate(). To share tokens between ranks, pass ring= and that ring's shards."
                )
            self._cuts.append(None if placement.is_replicate() else placement.dim)

    def attended(self, q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's queries, and the keys and values that they read."""
        ways = math.prod([self._mesh.size(i) for i, cut in enumerate(self._cuts) if cut == _HEADS])
        if not (self._batch == len(k) == len(v) and k.shape[_HEADS] == v.shape[_HEADS]):
            raise ValueError(
                f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. "
                "Give all one batch, and k and v the same heads."
            )
        if self._heads % ways or (k.shape[_HEADS] != 1 and k.shape[_HEADS] % ways):
            raise ValueError(
                f"q has {self._heads} heads and k has {k.shape[_HEADS]}, which {ways} ranks cannot "
                "share equally. Use a mesh whose size divides both, or repeat the K/V heads."
            )
        for name, x in (("k", k), ("v", v)):
            if any(
                not (a.is_replicate() or a == b)
                for a, b in zip(x.placements, q.placements, strict=True)
            ):
                raise ValueError(
                    f"{name} has placements {x.placements}. Replicate it, or give it those of q, "
                    f"{q.placements}."
                )
        return q.to_local(), self._own(k, _BATCH, _HEADS), self._own(v, _BATCH, _HEADS)

    def own(self, name: str, x: Any, batch: int | None = None, heads: int | None = None) -> Any:
        """This rank's part of an option `x`, whose batch and heads lie along those dimensions.

        A plain tensor is the whole one, on every rank.
        """
        if not isinstance(x, Tensor):
            return x
        batch, heads = (
            dim % x.dim() if dim is not None and -x.dim() <= dim < x.dim() else None
            for dim in (batch, heads)
        )
        if (batch is not None and x.shape[batch] not in (1, self._batch)) or (
            heads is not None and x.shape[heads] != self._heads
        ):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}. Beside DTensors, pass it for the whole batch "
                f"of {self._batch} and all {self._heads} heads."
            )
        return self._own(x, batch, heads)

    def _own(self, x: Any, batch: int | None, heads: int | None) -> Tensor:
        """Along a dimension that `x` lacks or broadcasts, ranks share it, and gradients add up."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        dims: dict[int | None, int] = {}
        if batch is not None and x.shape[batch] == self._batch:
            dims[_BATCH] = batch
        if heads is not None and x.shape[heads] > 1:
            dims[_HEADS] = heads
        placements = [Shard(dims[cut]) if cut in dims else Replicate() for cut in self._cuts]
        gradients = [
            placement if cut is None or cut in dims else Partial()
            for cut, placement in zip(self._cuts, placements, strict=True)
        ]
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh, run_check=False)
        return x.redistribute(self._mesh, placements).to_local(grad_placements=gradients)

    def own_rows(self, name: str, boundaries: Boundaries | None) -> Tensor | None:
        """This rank's rows of boundaries, if there is one for each row of the batch."""
        if boundaries is None:
            return None
        rows = boundary_tensor(name, boundaries)
        return self.own(name, rows, batch=0) if rows.dim() == 2 and len(rows) > 1 else rows

    def own_seed(self, seed: Tensor) -> Tensor:
        """A seed that replicas share. Each shard has its own, as all count heads from 0."""
        from torch.distributed.tensor import distribute_tensor

        shard = 0
        for index, cut in enumerate(self._cuts):
            if cut is not None:
                shard = shard * self._mesh.size(index) + self._mesh.get_local_rank(index)
        # The shard goes in the high bits, since callers often count seeds up from one number.
        return distribute_tensor(seed.clone(), self._mesh).to_local() ^ (shard << 40)

    def joined(self, x: Tensor, heads: int) -> Tensor:
        """The DTensor of this rank's result `x`, whose heads lie along that dimension."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [
            Replicate() if cut is None else Shard(heads if cut == _HEADS else 0)
            for cut in self._cuts
        ]
        shape = [self._batch, *x.shape[1:]]
        shape[heads] = self._heads
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            x.contiguous(), self._mesh, placements, shape=torch.Size(shape), stride=stride
        )
