"""A mask for people to look at. Attention itself never forms one densely."""

from itertools import pairwise

import torch
from torch import Tensor

from ring_attention.masks.mask import BoundMask
from ring_attention.masks.viewpoint import Viewpoint

MAX_DENSE = 2**31  # Entries, each of one byte.
_TILES = 32  # Along each side of a picture, at most.


def dense(mask: BoundMask, keys: int) -> Tensor:
    """Whether each query sees each of `keys` keys: `(rows, queries, keys)`."""
    shape = mask.rows, mask.length, keys
    if mask.rows * mask.length * keys > MAX_DENSE:
        raise ValueError(
            f"A dense mask of shape {shape} has more than {MAX_DENSE} entries. Use picture()."
        )
    seen = torch.zeros(shape, dtype=torch.bool, device="cpu")
    key = torch.arange(keys, device="cpu")
    for band in mask.intervals(torch.arange(mask.length, device="cpu")).split(mask.rows):
        seen |= (band[:, 0, :, None] <= key) & (key < band[:, 1, :, None])
    return seen


def picture(mask: BoundMask, keys: int, row: int) -> str:
    """One line for each tile of queries, and one character for each tile of keys."""
    if not 0 <= row < mask.rows:
        raise ValueError(f"row is {row}, but the mask has rows 0 to {mask.rows - 1}.")
    tile = max(-(-max(mask.length, keys) // _TILES), 1)
    edges, lines = [*range(0, keys, tile), keys], []
    for first in range(0, mask.length, tile):
        queries = torch.arange(first, min(first + tile, mask.length), device="cpu")
        at = Viewpoint(mask.intervals(queries)[row :: mask.rows].contiguous()).probe(edges)
        marks = []
        for start, stop in pairwise(edges):
            pairs = at[stop].pairs_before - at[start].pairs_before
            marks.append("#" if pairs == len(queries) * (stop - start) else "+" if pairs else ".")
        lines.append(" ".join(marks))
    return "\n".join(lines)
