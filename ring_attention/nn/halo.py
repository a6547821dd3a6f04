"""`with_halo()`: a causal convolution on a shard, from the few tokens before each of its runs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.nn.shards import check_shard, document_rows, document_starts
from ring_attention.ring import Ring
from ring_attention.torch_helpers import upload


class _HaloPlan(NamedTuple):
    """How to compute the edges: the own tokens within `reach` after a gap or a document's start.

    The pool holds the own tokens that the edges read, those that arrive, and last one of zeros.
    """

    edges: Tensor  # Indices into the shard.
    picked: Tensor  # Likewise: what the edges read, and then what the ranks need, rank after rank.
    picked_counts: list[int]
    arriving_counts: list[int]
    sources: Tensor  # `(rows, extended length)`: each token's place in the pool.
    places: Tensor  # `(rows, edges)`: each edge's place in the extended row.

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self if isinstance(x, Tensor))


def with_halo(function: Callable[[Tensor], Tensor], x: Tensor, ring: Ring, reach: int) -> Tensor:
    """This rank's shard of `function` of each whole document. Differentiable.

    Args:
        function: Maps `(batch, tokens, ...)` to as many tokens, of which each depends on itself and
            on the `reach` before it alone. Before a document's start it sees zeros. It is called
            on the shard as it is, and again on the start of each run, behind that run's halo.
        x: This rank's shard, `(batch, n, ...)`.
        ring: Any layout will do. Each run of consecutive tokens costs up to `2 * reach` more.
        reach: For a causal convolution, `(width - 1) * dilation`.
    """
    with ring.checked():
        check_shard("x", x, ring, 2)
        document_rows(ring, len(x))
        if not isinstance(reach, int) or reach < 0:
            raise ValueError(f"reach is {reach!r}. Pass a number of tokens, 0 or more.")
    batch, held, *sizes = x.shape
    plan = ring.memo(_make_plan, batch, reach)
    read, *sent = x.index_select(1, upload(plan.picked, x.device)).split(plan.picked_counts, 1)
    shapes = [(batch, count, *sizes) for count in plan.arriving_counts]
    compared = {"reach": reach, "the other sizes": (batch, *sizes)}
    (arrived,) = ring.all_to_all((sent, shapes), operation="with_halo()", compared=compared)
    pool = torch.cat([read, *arrived, x.new_zeros(batch, 1, *sizes)], 1)
    edges = _take(function(_take(pool, plan.sources)), plan.places)
    if len(plan.edges) == held:
        return edges
    return function(x).index_copy(1, upload(plan.edges, x.device), edges)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The tokens `index`, `(batch or 1, count)`, of each row of `x`."""
    flat = index + torch.arange(len(x), device="cpu")[:, None] * x.shape[1]
    return (
        x.flatten(0, 1).index_select(0, upload(flat.flatten(), x.device)).unflatten(0, flat.shape)
    )


def _make_plan(ring: Ring, batch: int, reach: int) -> _HaloPlan:
    shards, own, documents = ring.shards, ring.peek_positions(), document_rows(ring, batch)
    run_starts = torch.where(_after_gap(own), own, 0).cummax(0).values
    is_edge = (own - document_starts(documents, own).maximum(run_starts) < reach).any(0)
    edges = own[is_edge]
    is_read = is_edge | torch.isin(own, _missing(edges, reach))

    wanted = _missing(own, reach)
    picked, arriving = [is_read.nonzero()[:, 0]], []
    for theirs in shards:
        needed = _missing(theirs, reach)
        picked.append(torch.searchsorted(own, needed[torch.isin(needed, own)]))
        arriving.append(wanted[torch.isin(wanted, theirs)])
    pooled, order = torch.cat([own[is_read], *arriving]).sort()
    zeros = len(pooled)

    # A run of edges starts at each gap and at each document. `reach` slots go before it.
    starts = document_starts(documents, edges)
    begins = _after_gap(edges) | (starts == edges)
    places = torch.arange(len(edges), device="cpu") + begins.cumsum(1) * reach
    # A convolution cannot run on fewer tokens than its width, as on an empty shard.
    length = max(len(edges) + int(begins.sum(1).max()) * reach, reach + 1)
    sources = torch.full((len(starts), length), zeros, device="cpu")
    sources.scatter_(1, places, order[torch.searchsorted(pooled, edges)].expand_as(places))
    for back in range(1, reach + 1):
        row, edge = (begins & (edges - back >= starts)).nonzero(as_tuple=True)
        before = torch.searchsorted(pooled, edges[edge] - back)
        sources[row, places[row, edge] - back] = order[before]
    counts = [len(x) for x in picked], [len(x) for x in arriving]
    return _HaloPlan(is_edge.nonzero()[:, 0], torch.cat(picked), *counts, sources, places)


def _after_gap(positions: Tensor) -> Tensor:
    return positions.diff(prepend=positions[:1]) != 1


def _missing(positions: Tensor, reach: int) -> Tensor:
    """The positions, ascending, that are within `reach` before `positions` and not among them."""
    firsts = positions[_after_gap(positions)]
    before = (firsts[:, None] - torch.arange(1, reach + 1, device="cpu")).unique()
    return before[(before >= 0) & ~torch.isin(before, positions)]
