"""The layouts: which rank holds which token."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add, sub
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Documents, Rows, as_documents
from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.planning.machine import NODE_SIZE
from ring_attention.planning.shards import Shards, StripedShards, run_shards, shards_of

LAYOUTS = ("auto", "contiguous", "striped", "zigzag", "balanced")
_CHUNKS_A_RANK = 64  # The balanced layout's grain: a kernel's tile when a shard has 8,192 tokens.
_SLIDES = 4  # The most places at which it looks for an arc.
_ONE_AT_A_TIME = 8  # Up to so many ranks, or nodes, take their arcs in turn. More are halved first.
# "auto" keeps shards contiguous while the busiest has at most so many times the mean work. Under a
# window only the first ranks have less, and each further run would need another window of keys.
_EXCESS, _WINDOW_EXCESS = 1.02, 1.15


def deal_for(layout: str | Tensor, mask: BoundMask, size: int, windowed: bool = False) -> Shards:
    """`deal`, where `"auto"` and `"balanced"` go by the work of `mask`. It may be `windowed`."""
    length = mask.length
    if isinstance(layout, Tensor) or layout not in ("auto", "balanced") or size == 1 or not length:
        return deal(layout, length, size)
    if isinstance(mask, WindowMask) and (mask.left, mask.right) == (None, 0):
        return deal(layout, length, size, mask.documents)
    table = mask.table() if isinstance(mask, WindowMask) else mask
    work = table.pairs_before(_chunk_edges(length, size)).diff()
    if layout == "auto":
        shards = work.view(size, -1).sum(1).double()
        if shards.max() <= shards.mean() * (_WINDOW_EXCESS if windowed else _EXCESS):
            return deal("contiguous", length, size)
    return run_shards(_balanced(length, work))


def deal(layout: str | Tensor, length: int, size: int, documents: Rows | None = None) -> Shards:
    """Each rank's positions when `length` tokens are sharded over `size` ranks."""
    if isinstance(layout, Tensor):
        owners = _checked_owners(layout, length, size)
        counts = torch.bincount(owners, minlength=size)
        return shards_of(torch.argsort(owners, stable=True).split(counts.tolist()))

    if layout == "auto":
        layout = "zigzag" if documents is None or len(documents[0]) <= 2 else "balanced"
    if layout == "contiguous" or (size == 1 and layout in LAYOUTS):
        return run_shards([chunk] for chunk in _chunks(length, size))
    if layout == "balanced":
        return _balanced_documents(as_documents(documents or ((0, length),)), length, size)
    if layout == "striped":
        return StripedShards(1, tuple(map(len, _chunks(length, size))))
    if layout == "zigzag":
        chunks = _chunks(length, 2 * size)
        return run_shards([chunks[rank], chunks[-1 - rank]] for rank in range(size))
    raise ValueError(
        f"layout={layout!r} is unknown. Use one of {LAYOUTS}, or a tensor of each token's rank."
    )


def _chunks(length: int, count: int) -> list[range]:
    """The sequence in `count` runs, of which the first are a token longer if need be."""
    short, longer = divmod(length, count)
    edges = [index * short + min(index, longer) for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _chunk_edges(length: int, size: int) -> Tensor:
    chunks = size * _CHUNKS_A_RANK
    return torch.arange(chunks + 1, device="cpu") * length // chunks


def _balanced_documents(documents: Documents, length: int, size: int) -> Shards:
    """Equal tokens and equal causal work, with few documents cut."""
    edges = _chunk_edges(length, size)
    work = reduce(add, (_causal_pairs_before(edges, row) for row in documents.tensor))
    return run_shards(_balanced(length, work.diff()))


def _balanced(length: int, work: Tensor) -> list[list[range]]:
    """Equal tokens and equal shares of the chunks' `work`, in about two runs a rank.

    Close the sequence into a circle. The arcs of one length hold their share of the work on
    average, and sliding an arc changes its work gradually, so some arc holds just its share. Cut
    that arc out, close both it and the rest into circles, and go on until each is one shard. Nodes
    take their arcs first, so that a document lies on as few of them as its work allows.
    """
    chunks, node = len(work), NODE_SIZE * _CHUNKS_A_RANK
    whole = _Circle([range(chunks)], work.tolist())
    nodes = _in_order(_share_out(whole, node)) if chunks % node == 0 else [whole]
    held = (shard for circle in nodes for shard in _in_order(_share_out(circle, _CHUNKS_A_RANK)))
    return [
        [range(run.start * length // chunks, run.stop * length // chunks) for run in shard.runs]
        for shard in held
    ]


class _Circle(NamedTuple):
    """Runs of chunks, and the work of each chunk."""

    runs: list[range]
    work: list[int]


def _in_order(circles: Iterable[_Circle]) -> list[_Circle]:
    """In the order of their tokens, so that neighbours tend to share documents."""
    return sorted(circles, key=lambda circle: min(run.start for run in circle.runs))


def _share_out(circle: _Circle, width: int) -> Iterator[_Circle]:
    """`circle` in equal shares of `width` chunks."""
    runs, work = circle
    shares = len(work) // width
    if shares == 1:
        yield circle
        return
    takers = 1 if shares <= _ONE_AT_A_TIME else shares // 2
    first, count = _fair_arc(work, takers, width) % len(work), takers * width
    behind, ahead = _split(runs, first)
    arc, rest = _split(ahead + behind, count)
    work = work[first:] + work[:first]
    yield from _share_out(_Circle(arc, work[:count]), width)
    yield from _share_out(_Circle(rest, work[count:]), width)


def _split(runs: list[range], count: int) -> tuple[list[range], list[range]]:
    """The first `count` chunks of `runs`, and the others."""
    head, tail = [], []
    for run in runs:
        head.append(run[:count])
        tail.append(run[count:])
        count = max(count - len(run), 0)
    return list(filter(None, head)), list(filter(None, tail))


def _fair_arc(work: list[int], takers: int, width: int) -> int:
    """Where an arc of `takers` times `width` chunks begins that holds its share of `work`."""
    shards = [work[first : first + width] for first in range(0, len(work), width)]
    count = len(shards)
    totals = list(accumulate(list(map(sum, shards)) * 2, initial=0))  # Twice round the circle.
    share = totals[count] * takers // count
    excess = [totals[i + takers] - totals[i] - share for i in range(count)]
    # Slide an arc by one shard, chunk by chunk, only where its excess changes sign on the way.
    crossings = [i for i in range(-1, count - 1) if excess[i] * excess[i + 1] <= 0]
    found = []
    for i in crossings[:_SLIDES]:
        changes = map(sub, shards[(i + takers) % count], shards[i])
        errors = list(map(abs, accumulate(changes, initial=excess[i])))
        least = min(errors)
        found.append((least, i * width + errors.index(least)))
    return min(found)[1]


def _causal_pairs_before(edges: Tensor, boundaries: Tensor) -> Tensor:
    """The visible pairs of the queries before each of `edges`."""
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


def join(positions: Sequence[Tensor], head_split: int) -> Shards:
    """The shards of each group of `head_split` neighbouring ranks."""
    shards = positions if isinstance(positions, Shards) else shards_of(positions)
    return shards if head_split == 1 else shards.joined(head_split)
