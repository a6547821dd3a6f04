"""Selections stated densely, from their docs and not their code, and random ones."""

import math

import torch
from torch import Tensor


def covered(indices: Tensor, block: int, keys: int) -> Tensor:
    """Whether each query's blocks have each of so many `keys`: `(batch, heads, queries, keys)`."""
    firsts = indices.long().transpose(1, 2).clamp(max=keys)
    firsts = firsts.masked_fill(firsts < 0, keys)
    edges = firsts.new_zeros(*firsts.shape[:3], keys + 1)
    edges.scatter_add_(3, firsts, torch.ones_like(firsts))
    edges.scatter_add_(3, (firsts + block).clamp(max=keys), -torch.ones_like(firsts))
    return edges.cumsum(3)[..., :keys] > 0


def top_keys(
    q: Tensor,
    k: Tensor,
    top_k: int,
    seen: Tensor,
    *,
    weights: Tensor | None = None,
    activation: str | None = "relu",
    block: int = 1,
    per_head: bool = False,
    forced: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """The indices of `select_keys`, padded to `top_k`.

    `seen` and `forced` are `(batch or 1, queries, keys)`. `starts` has the first key of each
    query's document, `(batch or 1, queries)`.
    """
    (batch, n, heads, _), m = q.shape, k.shape[1]
    k = k.repeat_interleave(heads // k.shape[2], dim=2)
    scores = torch.einsum("bihd,bjhd->bihj", q.double(), k.double())
    scores = scores.relu() if activation else scores
    scores = scores if weights is None else scores * weights[..., None]
    scores = (scores if per_head else scores.sum(2, keepdim=True)) + 0.0  # No -0.0.
    if forced is not None:
        scores = scores.masked_fill(forced[:, :, None], math.inf)
    scores = scores.masked_fill(~seen[:, :, None], -math.inf)

    key = torch.arange(m, device=q.device)
    origins = key.new_zeros(1, 1, 1, 1) if starts is None else starts[..., None, None]
    firsts = (key - (key - origins) % block).clamp(min=0).expand_as(scores)
    by_first = scores.new_full((batch, n, scores.shape[2], m + top_k), -math.inf)
    ranked, order = by_first.scatter_reduce(3, firsts, scores, "amax").sort(
        descending=True, stable=True
    )
    chosen = order[..., :top_k].masked_fill(ranked[..., :top_k] == -math.inf, m).sort().values
    return chosen.masked_fill(chosen == m, -1).int()


def draw_indices(shape: tuple[int, ...], keys: int, seed: int = 0) -> Tensor:
    """Int64 indices in no order, with repeats, and with some that are far out of range."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(-2, keys + 2, shape, generator=generator)
    wild = torch.tensor([-(2**40), -(2**31), 2**31 - 1, 2**32, 2**32 + 1])
    picks = torch.randint(20 * len(wild), shape, generator=generator)
    return torch.where(picks < len(wild), wild[picks % len(wild)], indices)


def draw_indexer(
    batch: int, n: int, m: int, heads: int, d: int, kv_heads: int = 1, seed: int = 0
) -> list[Tensor]:
    """An indexer's q, k and weights, in small integers: every score is exact, and many tie."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, n, heads, d), (batch, m, kv_heads, d), (batch, n, heads)
    return [torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes]
