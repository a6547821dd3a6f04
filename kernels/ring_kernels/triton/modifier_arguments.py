"""The arguments that dropout and ALiBi add to a step's main kernels."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ring_kernels.contract import Block, Settings
from ring_kernels.triton import targets
from ring_kernels.triton.bound_kernel import BoundKernel
from ring_kernels.triton.modifiers import draw_words
from ring_kernels.triton.tiles import LARGEST_TILE


class ModifierArguments(NamedTuple):
    """By the names of the kernels' parameters. Those that are left out are `None`."""

    scalars: dict[str, float]
    pointers: dict[str, Tensor]


_NONE = ModifierArguments({}, {})


def modifier_arguments(q: Tensor, block: Block, settings: Settings) -> ModifierArguments:
    """With dropout, this launches the small kernel that draws the step's random words."""
    if block.alibi_slopes is None and not settings.dropout:
        return _NONE
    assert block.positions is not None
    (batch, n, heads, _), device = q.shape, q.device
    key_positions = block.positions.keys.on(device)
    scalars, pointers = arguments = ModifierArguments({}, {})

    if block.alibi_slopes is not None:
        slopes = block.alibi_slopes.contiguous()[:, block.first_head :]
        aligned = block.positions.aligned.on(device)
        scalars.update(slopes_stride=_batch_stride(slopes), aligned_stride=_batch_stride(aligned))
        pointers.update(slopes=slopes, aligned=aligned, key_positions=key_positions)

    if settings.dropout:
        assert block.seed is not None
        target, m = targets.target_of(device), block.k.shape[1]
        draw = _bind_draw(device, target, batch, n, m, heads, block.first_head)
        words = q.new_empty(draw.query_words + draw.key_words, dtype=torch.int64)
        draw.kernel.start(
            {},
            seed=block.seed,
            query_positions=block.positions.queries.on(device),
            key_positions=key_positions,
            words=words,
        )
        scalars.update(threshold=settings.dropout_threshold(), gain=settings.dropout_gain())
        pointers.update(query_words=words, key_words=words[draw.query_words :])
    return arguments


def _batch_stride(x: Tensor) -> int:
    return x.stride(0) if len(x) > 1 else 0


class _Draw(NamedTuple):
    """A bound `draw_words`, and how many pairs of words it writes."""

    kernel: BoundKernel
    query_words: int
    key_words: int


@functools.lru_cache(maxsize=256)
def _bind_draw(
    device: torch.device,
    target: targets.TritonTarget,
    batch: int,
    n: int,
    m: int,
    heads: int,
    first_head: int,
) -> _Draw:
    query_programs = batch * heads * triton.cdiv(n, LARGEST_TILE)
    key_programs = triton.cdiv(m, LARGEST_TILE)
    kernel = BoundKernel(
        draw_words,
        query_programs + key_programs,
        device,
        target.is_nvidia,
        num_warps=2,
        n=n,
        m=m,
        heads=heads,
        first_head=first_head,
        query_programs=query_programs,
    )
    return _Draw(kernel, query_programs * LARGEST_TILE, key_programs * LARGEST_TILE)
