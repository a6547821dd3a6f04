"""Which rank holds which token."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ring_attention.masks import Documents

LAYOUTS = ("auto", "contiguous", "striped", "zigzag", "balanced")
_CHUNKS_A_RANK = 64  # The balanced layout's grain: a kernel's tile when a shard has 8,192 tokens.


def deal(
    layout: str | Tensor, length: int, size: int, documents: Documents | None = None
) -> tuple[Tensor, ...]:
    """Each rank's positions, ascending, when `length` tokens go to `size` ranks."""
    if isinstance(layout, Tensor):
        owners = _checked_owners(layout, length, size)
        counts = torch.bincount(owners, minlength=size)
        return torch.argsort(owners, stable=True).split(counts.tolist())

    tokens = torch.arange(length, device="cpu")
    if layout == "auto":
        layout = "zigzag" if documents is None or len(documents[0]) <= 2 else "balanced"
    if layout == "contiguous" or (size == 1 and layout in LAYOUTS):
        return tokens.tensor_split(size)
    if layout == "striped":
        return tuple(tokens[rank::size].contiguous() for rank in range(size))
    if layout == "zigzag":
        chunks = tokens.tensor_split(2 * size)
        return tuple(torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(size))
    if layout == "balanced":
        return _balanced(tokens, size, documents or ((0, length),))
    raise ValueError(
        f"layout={layout!r} is unknown. Use one of {LAYOUTS}, or a tensor of each token's rank."
    )


def _balanced(tokens: Tensor, size: int, documents: Documents) -> tuple[Tensor, ...]:
    """Equal tokens and equal causal work, in about two runs a rank.

    Close the sequence into a circle. The arcs of one shard's length hold the mean work on average,
    and sliding an arc changes its work gradually, so some arc holds just the mean. A rank takes
    that arc, the circle closes over the gap, and the next rank does likewise.
    """
    width = _CHUNKS_A_RANK
    edges = torch.arange(size * width + 1, device="cpu") * len(tokens) // (size * width)
    rows = [_causal_work(edges, edges.new_tensor(row)) for row in documents]
    work = torch.stack(rows).sum(0).diff()
    circle, arcs = torch.arange(size * width, device="cpu"), []
    for remaining in range(size, 0, -1):
        total = work.take(torch.cat([circle, circle[:width]])).cumsum(0)
        share = int(total[-width - 1]) // remaining
        first = int((total[width:] - total[:-width]).sub_(share).abs_().argmin()) + 1
        arc, circle = circle.roll(-first).tensor_split([width])
        arcs.append(arc)

    # Ranks in the order of their tokens, so that neighbours tend to share documents.
    chunks = torch.stack(arcs).sort().values
    chunks = chunks[chunks[:, 0].argsort()]
    jumps = chunks.diff() != 1
    always = jumps.new_ones(size, 1)
    opens, closes = torch.cat([always, jumps], 1), torch.cat([jumps, always], 1)
    bounds = zip(edges[chunks[opens]].tolist(), edges[chunks[closes] + 1].tolist(), strict=True)
    runs = (tokens[start:stop] for start, stop in bounds)
    return tuple(torch.cat(list(islice(runs, count))) for count in opens.sum(1).tolist())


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
