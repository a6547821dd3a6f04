"""What layers other than attention need of a ring: its documents, and sums over its ranks."""

import torch
from torch import Tensor

from ring_attention.ring import Ring


def document_rows(ring: Ring, batch: int) -> tuple[tuple[int, ...], ...]:
    """The boundaries of the ring's documents: one row for all of `batch` rows, or one for each."""
    rows = ring.documents
    if len(rows) not in (1, batch):
        raise ValueError(
            f"The ring's cu_seqlens has {len(rows)} rows, but the batch has {batch}. Pass one row "
            "for all, or one for each."
        )
    return rows[:1] if len(set(rows)) == 1 else rows


def document_starts(ring: Ring, batch: int, positions: Tensor) -> Tensor:
    """Where the document of each of `positions` starts: `(batch or 1, len(positions))`."""
    rows = torch.tensor(document_rows(ring, batch), device="cpu")
    document = torch.searchsorted(rows, positions.expand(len(rows), -1).contiguous(), right=True)
    return rows.gather(1, document - 1)


def check_shard(name: str, x: Tensor, ring: Ring, dimensions: int) -> None:
    """Raise unless `x` is `(batch, this rank's tokens, ...)`, with at least `dimensions`."""
    held = ring.shards.counts[ring.rank]
    if x.dim() < dimensions or x.shape[1] != held:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, and rank {ring.rank} holds {held} tokens. Pass "
            f"this rank's shard, with {dimensions} or more dimensions and tokens along the second."
        )


def sum_over_ring(x: Tensor, ring: Ring) -> Tensor:
    """The sum of all ranks' `x`, the same on each. Its backward sums too, as `unshard`'s does.

    Every rank gets every term, so it is meant for small tensors.
    """
    exchange, compared = ([x] * ring.size, [x.shape] * ring.size), {"shape": tuple(x.shape)}
    (terms,) = ring.all_to_all(exchange, operation="sum_over_ring()", compared=compared)
    return torch.stack(list(terms)).sum(0)
