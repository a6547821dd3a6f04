"""Gathering and reducing a value that all ranks of a ring hold alike, once for each ring."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor

from ring_attention.hf.accelerator.rings import Rings
from ring_attention.ring import Ring, checked

_NAME = "RingAccelerator's gather or reduce"
_COMPARED = 2**16  # Of a larger tensor, about so many numbers are compared.
_ONE_VALUE = (
    "A ring counts as one device, and so gives one value. Unshard a shard's values first, with "
    "shard['ring'].unshard, or for a value from every rank, make the call within `with "
    "accelerator.counting_ranks():`."
)


def check_alike(value: Any, rings: Rings, checks: bool) -> None:
    """Raise on every rank if some ring's ranks hold different values, as only one would count."""
    if not checks or rings.size == 1:
        return
    ranks, world = Ring(0, rings.group), Ring(0) if rings.number > 1 else None
    ranks.expect_same("a value that they gather or reduce", _on_host(value), _ONE_VALUE)
    with checked(world):
        ranks.agree(_NAME, {})
    if world is not None:
        world.agree(_NAME, {})


def _on_host(value: Any) -> Any:
    """A GPU's tensors would be compared only at a later check, which a script may never reach."""
    if isinstance(value, Mapping):
        return {key: _on_host(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_on_host, value)]
    if type(value) is not Tensor:
        return value
    return [*value.shape, value.detach().flatten()[:: value.numel() // _COMPARED + 1].cpu()]


def gather_rows(x: Tensor, rings: Rings, device: torch.device) -> Tensor:
    """All rings' rows, in order. They may have different numbers of them, as in a last batch."""
    x = torch.atleast_1d(x)
    if rings.number == 1:
        return x.detach()
    shapes = Ring(0, rings.data_group).gather(list(x.shape), _NAME)
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise ValueError(
            f"The rings gather tensors of the shapes {shapes}, which may differ only in their "
            "first dimension. Call accelerator.pad_across_processes first."
        )
    counts = [shape[0] for shape in shapes]
    padded = x.new_zeros((max(counts), *x.shape[1:]), device=device)
    padded[: len(x)] = x.detach()
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=rings.data_group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)]).to(x.device)


def gather_items(items: Sequence[Any], rings: Rings) -> list[Any]:
    """All rings' items, in one list."""
    if rings.number == 1:
        return list(items)
    parts: list[Any] = [None] * rings.number
    dist.all_gather_object(parts, items, group=rings.data_group)
    return [item for part in parts for item in part]


def reduce_over_rings(x: Tensor, rings: Rings, reduction: str) -> Tensor:
    """As in accelerate, any `reduction` but `"mean"` and `"max"` is a sum."""
    x = x.clone()
    if rings.number > 1:
        operation = dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
        dist.all_reduce(x, operation, group=rings.data_group)
    return x / rings.number if reduction == "mean" else x


def holds_only_tensors(value: Any) -> bool:
    try:
        recursively_apply(lambda x: x, value, error_on_other_type=True)
    except TypeError:
        return False
    return True
