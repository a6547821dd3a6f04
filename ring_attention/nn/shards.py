"""What layers need of a ring: its documents, checks of shards and weights, and sums over ranks."""

import torch
from torch import Tensor, nn

from ring_attention.ring import Ring


def document_rows(ring: Ring, batch: int) -> tuple[tuple[int, ...], ...]:
    """The boundaries of the ring's documents and its mask's: one row for all, or one for each."""
    rows = ring.unbranched_documents()
    if len(rows) not in (1, batch):
        raise ValueError(
            f"The ring's mask or cu_seqlens has {len(rows)} rows, but the batch has {batch}. Pass "
            "one row for all, or one for each."
        )
    return rows[:1] if len(set(rows)) == 1 else rows


def document_starts(documents: tuple[tuple[int, ...], ...], positions: Tensor) -> Tensor:
    """Where the document of each of `positions` starts: `(rows, len(positions))`."""
    rows = torch.tensor(documents, device="cpu")
    document = torch.searchsorted(rows, positions.expand(len(rows), -1).contiguous(), right=True)
    return rows.gather(1, document - 1)


def check_shard(name: str, x: Tensor, ring: Ring, dimensions: int) -> None:
    """Raise unless `x` is `(batch, this rank's tokens, ...)`, with at least `dimensions`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass this rank's shard, as a tensor.")
    held = ring.shards.counts[ring.rank]
    if x.dim() < dimensions or x.shape[1] != held:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, and rank {ring.rank} holds {held} tokens. Pass "
            f"this rank's shard, with {dimensions} or more dimensions and tokens along the second."
        )
    ring.check_own_shard(name, x)
    ring.check_layout_is_known()


def check_layers(ring: Ring, *layers: nn.Module, every_layer: bool = False) -> None:
    """Have all ranks raise unless each holds `layers` whole, and with the same weights."""
    for layer in layers:
        check_not_tensor_parallel(ring, layer)
    weights = [weight for layer in layers for weight in layer.parameters()]
    ring.expect_same_weights(weights, every_layer=every_layer)


def check_not_tensor_parallel(ring: Ring, module: nn.Module) -> None:
    """Raise if a weight of `module` is spread over ranks of the ring, other than by FSDP2.

    Call it within the forward pass, when any FSDP2 unit around `module` has gathered its weights.
    """
    if hasattr(module, "unshard"):  # It is such a unit itself, and has yet to gather them.
        return
    for weight in module.parameters(recurse=False):
        if (mesh := getattr(weight, "device_mesh", None)) is not None:
            ring.check_apart_from(mesh, f"the weight of a {type(module).__name__}")
    for child in module.children():
        check_not_tensor_parallel(ring, child)


def sum_over_ring(x: Tensor, ring: Ring) -> Tensor:
    """The sum of all ranks' `x`, the same on each. Its backward sums too, as `unshard`'s does.

    Every rank gets every term, so it is meant for small tensors.
    """
    exchange, compared = ([x] * ring.size, [x.shape] * ring.size), {"shape": tuple(x.shape)}
    (terms,) = ring.all_to_all(exchange, operation="sum_over_ring()", compared=compared)
    return torch.stack(list(terms)).sum(0)
