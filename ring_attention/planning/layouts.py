"""Which rank holds which token."""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Documents
from ring_attention.masks.mask import gaps

LAYOUTS = ("auto", "contiguous", "striped", "zigzag", "balanced")
_CHUNKS_A_RANK = 64  # The balanced layout's grain: a kernel's tile when a shard has 8,192 tokens.
_SLIDES = 4  # The most places at which it looks for each rank's arc.


def deal(
    layout: str | Tensor, length: int, size: int, documents: Documents | None = None
) -> tuple[Tensor, ...]:
    """Each rank's positions, ascending, when `length` tokens go to `size` ranks."""
    if isinstance(layout, Tensor):
        owners = _checked_owners(layout, length, size)
        counts = torch.bincount(owners, minlength=size)
        return torch.argsort(owners, stable=True).split(counts.tolist())

    if layout == "auto":
        layout = "zigzag" if documents is None or len(documents[0]) <= 2 else "balanced"
    if layout == "balanced" and size > 1:
        return _balanced(length, size, documents or ((0, length),))
    tokens = torch.arange(length, device="cpu")
    if layout == "contiguous" or (size == 1 and layout in LAYOUTS):
        return tokens.tensor_split(size)
    if layout == "striped":
        return tuple(tokens[rank::size].contiguous() for rank in range(size))
    if layout == "zigzag":
        chunks = tokens.tensor_split(2 * size)
        return tuple(torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(size))
    raise ValueError(
        f"layout={layout!r} is unknown. Use one of {LAYOUTS}, or a tensor of each token's rank."
    )


def _balanced(length: int, size: int, documents: Documents) -> tuple[Tensor, ...]:
    """Equal tokens and equal causal work, in about two runs a rank.

    Close the sequence into a circle. The arcs of one shard's length hold the mean work on average,
    and sliding an arc changes its work gradually, so some arc holds just the mean. A rank takes
    that arc, the circle closes over the gap, and the next rank does likewise.
    """
    width = _CHUNKS_A_RANK
    edges = torch.arange(size * width + 1, device="cpu") * length // (size * width)
    rows = [_causal_work(edges, edges.new_tensor(row)) for row in documents]
    work = torch.stack(rows).sum(0).diff().tolist()
    circle, arcs = list(range(size * width)), []
    while circle:
        first = _mean_arc(work, width)
        circle, work = circle[first:] + circle[:first], work[first:] + work[:first]
        arcs.append(sorted(circle[:width]))
        del circle[:width], work[:width]

    # Ranks in the order of their tokens, so that neighbours tend to share documents.
    bounds = edges.tolist()
    return tuple(_tokens(chunks, bounds) for chunks in sorted(arcs))


def _mean_arc(work: list[int], width: int) -> int:
    """Where an arc of `width` chunks begins that holds about the mean of the circle's `work`."""
    arcs = [work[first : first + width] for first in range(0, len(work), width)]
    sums = list(map(sum, arcs))
    mean = sum(sums) // len(sums)
    excess = [total - mean for total in sums]
    # Slide an arc onto the next only where the mean lies between them.
    crossings = [i for i in range(-1, len(arcs) - 1) if excess[i] * excess[i + 1] <= 0]
    found = []
    for i in crossings[:_SLIDES]:
        errors = list(map(abs, accumulate(map(sub, arcs[i + 1], arcs[i]), initial=excess[i])))
        least = min(errors)
        found.append((least, i * width + errors.index(least)))
    return min(found)[1]


def _tokens(chunks: list[int], edges: list[int]) -> Tensor:
    """The positions in ascending `chunks`."""
    bounds = [edges[chunk] for chunk in (chunks[0], *gaps(chunks), chunks[-1] + 1)]
    runs = zip(bounds[::2], bounds[1::2], strict=True)
    return torch.cat([torch.arange(start, stop, device="cpu") for start, stop in runs])


def _causal_work(edges: Tensor, boundaries: Tensor) -> Tensor:
    """The visible pairs of all queries before each of `edges`."""
    lengths = boundaries.diff(prepend=boundaries[:1])
    document = torch.searchsorted(boundaries, edges, right=True) - 1
    begun = edges - boundaries[document]
    return ((lengths * (lengths + 1)).cumsum(0)[document] + begun * (begun + 1)) // 2


def _checked_owners(owners: Tensor, length: int, size: int) -> Tensor:
    if owners.is_floating_point() or owners.dtype == torch.bool:
        raise TypeError(f"layout has dtype {owners.dtype}. Pass each token's rank as an integer.")
    if owners.shape != (length,):
        raise ValueError(
            f"layout has shape {tuple(owners.shape)}. Pass one rank for each token: ({length},)."
        )
    owners = owners.to("cpu", torch.int64)
    if len(strays := owners[(owners < 0) | (owners >= size)]):
        raise ValueError(f"layout names rank {int(strays[0])}. Use ranks 0 to {size - 1}.")
    return owners


def join(positions: Sequence[Tensor], head_split: int) -> Sequence[Tensor]:
    """The positions, ascending, of each group of `head_split` neighbouring ranks."""
    if head_split == 1:
        return positions
    groups = (positions[r : r + head_split] for r in range(0, len(positions), head_split))
    return [torch.cat(list(group)).sort().values for group in groups]
