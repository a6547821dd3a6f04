"""`with_halo()`: a causal convolution on a shard, from the few tokens before each of its runs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.nn.documents import check_shard, document_rows, document_starts
from ring_attention.nn.exchange import Parcels, swap
from ring_attention.ring import Ring, refuse_on_all_ranks
from ring_attention.runtime.unshard import upload


class _HaloPlan(NamedTuple):
    """Indices into the pool: this rank's tokens, those that arrive, and last a token of zeros."""

    sent: Tensor  # The own tokens that the ranks need, rank after rank.
    sent_counts: list[int]
    arriving_counts: list[int]
    sources: Tensor  # `(rows, extended length)`: each token's place in the pool.
    own: Tensor  # `(rows, n)`: each own token's place in the extended row.


def with_halo(function: Callable[[Tensor], Tensor], x: Tensor, ring: Ring, reach: int) -> Tensor:
    """This rank's shard of `function` of each whole document. Differentiable.

    Args:
        function: Maps `(batch, tokens, ...)` to as many tokens, of which each depends on itself and
            on the `reach` before it alone. Before a document's start it sees zeros.
        x: This rank's shard, `(batch, n, ...)`.
        ring: Any layout will do. Each run of consecutive tokens costs `reach` more.
        reach: For a causal convolution, `(width - 1) * dilation`.
    """
    try:
        check_shard("x", x, ring, 2)
        document_rows(ring, len(x))
        if not isinstance(reach, int) or reach < 0:
            raise ValueError(f"reach is {reach!r}. Pass a number of tokens, 0 or more.")
    except Exception as error:
        refuse_on_all_ranks(ring, error)
        raise
    batch, _, *sizes = x.shape
    plan = _plan_of(ring, batch, reach)
    parcels = Parcels(
        x.index_select(1, upload(plan.sent, x.device)).split(plan.sent_counts, 1),
        [(batch, count, *sizes) for count in plan.arriving_counts],
    )
    fields: dict[str, object] = {"reach": reach, "the other sizes": (batch, *sizes)}
    (arrived,) = swap(ring, "with_halo()", fields, parcels)
    pool = torch.cat([x, *arrived, x.new_zeros(batch, 1, *sizes)], 1)
    return _take(function(_take(pool, plan.sources)), plan.own)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The tokens `index`, `(batch or 1, count)`, of each row of `x`."""
    flat = index + torch.arange(len(x), device="cpu")[:, None] * x.shape[1]
    return (
        x.flatten(0, 1).index_select(0, upload(flat.flatten(), x.device)).unflatten(0, flat.shape)
    )


def _plan_of(ring: Ring, batch: int, reach: int) -> _HaloPlan:
    key = _HaloPlan, reach
    plan = ring._sharding.plans.get(key)
    if plan is None:
        plan = _make_plan(ring, batch, reach)
        ring._sharding.plans.put(
            key, plan, plan.sent.nbytes + plan.sources.nbytes + plan.own.nbytes
        )
    return plan


def _make_plan(ring: Ring, batch: int, reach: int) -> _HaloPlan:
    shards, own = ring._sharding.positions, ring.positions
    wanted = _missing(own, reach)
    sent, arriving = [], []
    for theirs in shards:
        needed = _missing(theirs, reach)
        sent.append(torch.searchsorted(own, needed[torch.isin(needed, own)]))
        arriving.append(wanted[torch.isin(wanted, theirs)])
    pooled, order = torch.cat([own, *arriving]).sort()
    zeros = len(pooled)

    # A run starts at each gap and at each document. `reach` slots go before it.
    starts = document_starts(ring, batch, own)
    begins = _after_gap(own) | (starts == own)
    places = torch.arange(len(own), device="cpu") + begins.cumsum(1) * reach
    # A convolution cannot run on fewer tokens than its width, as on an empty shard.
    length = max(len(own) + int(begins.sum(1).max()) * reach, reach + 1)
    sources = torch.full((len(starts), length), zeros, device="cpu")
    sources.scatter_(1, places, torch.arange(len(own), device="cpu").expand_as(places))
    for back in range(1, reach + 1):
        row, token = (begins & (own - back >= starts)).nonzero(as_tuple=True)
        sources[row, places[row, token] - back] = order[
            torch.searchsorted(pooled, own[token] - back)
        ]
    counts = [len(x) for x in sent], [len(x) for x in arriving]
    return _HaloPlan(torch.cat(sent), *counts, sources, places)


def _after_gap(positions: Tensor) -> Tensor:
    return positions.diff(prepend=positions[:1]) != 1


def _missing(positions: Tensor, reach: int) -> Tensor:
    """The positions, ascending, that are within `reach` before `positions` and not among them."""
    firsts = positions[_after_gap(positions)]
    before = (firsts[:, None] - torch.arange(1, reach + 1, device="cpu")).unique()
    return before[(before >= 0) & ~torch.isin(before, positions)]
