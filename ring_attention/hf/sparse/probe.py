"""What an indexer would score, found without scoring it.

Indexers differ in how they make their queries and keys, and then all compute queries x keys scores
inline. They first hand their keys to their cache. Ours answers with a `Probe`, which takes the
queries from the product with it. In place of keys it has one column for each head, in which only
that head scores 1. So what the indexer goes on to select from is the weight of each head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ring_attention.patching import lacking

_SLACK = 0.03  # Autocast rounds the weights, and then their sum.


class Probe:
    """It stands for an indexer's `keys`, `(batch, m, d)`, and has only what indexers use of them.

    One that `finds_weights` is for queries of `(batch, n, heads, d)`. Any other is for those of
    `(batch, heads, n, d)`, and has no columns.
    """

    queries: Tensor  # `(batch, n, heads, d)`, once the indexer has multiplied them.

    def __init__(self, keys: Tensor, dtype: torch.dtype, finds_weights: bool) -> None:
        self.keys, self._finds_weights = keys[:, :, None].to(dtype), finds_weights
        self.device, self.shape = keys.device, (len(keys), 1, 0, keys.shape[-1])

    def _unchanged(self, *_: int) -> "Probe":
        return self

    transpose = unsqueeze = float = _unchanged

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        if function is not torch.matmul or not isinstance(args[1], Probe):
            raise lacking(f"an indexer passes its keys to {function.__name__}")
        return args[1]._times(args[0])

    def _times(self, queries: Tensor) -> Tensor:
        if not self._finds_weights:
            self.queries = queries.to(self.keys.dtype).transpose(1, 2)
            return queries.new_empty(*queries.shape[:-1], 0)
        self.queries = queries.to(self.keys.dtype)
        heads = queries.shape[2]
        units = torch.eye(heads, dtype=queries.dtype, device=self.device)
        columns = torch.cat([units, _trial_products(heads, units)[:, None]], 1)
        return columns.expand(*queries.shape[:2], -1, -1)


def weights_in(scores: Tensor) -> Tensor:
    """`(batch, n, heads)`, from an indexer's scores of a probe."""
    return scores[..., :-1].float().contiguous()


def check_formula(scores: Tensor) -> None:
    """A probe's last column shows whether a score is the weighted sum of the products' ReLUs."""
    weights = weights_in(scores)
    terms = weights * _trial_products(weights.shape[-1], weights).relu()
    if ((terms.sum(-1) - scores[..., -1]).abs() > _SLACK * terms.abs().sum(-1)).any():
        raise lacking("an indexer's score is no weighted sum of its heads' ReLUs")


def _trial_products(heads: int, like: Tensor) -> Tensor:
    """2 and -3 in turn."""
    return 2 - 5 * (torch.arange(heads, device=like.device) % 2).to(like.dtype)
