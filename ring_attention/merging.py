"""`merge()`: one softmax over the keys of several calls of `attention()`."""

from typing import Any

import torch
from torch import Tensor

from ring_attention import validation


def merge(*parts: tuple[Tensor, Tensor], sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of attention over the keys of all `parts`. Differentiable.

    It works on each query by itself, so it needs no ring. A key that two parts have counts twice.

    Args:
        parts: What `attention(..., return_lse=True)` returned for the same queries. In any of them
            a query may have seen no key.
        sinks: `(heads,)`, as in `attention()`. Give them here or to one part, and not to both.
    """
    _check(parts)
    (first, statistics), logits = parts[0], [lse for _, lse in parts]
    if sinks is not None:
        logits.append(validation.read_sinks(sinks, first)[:, None].expand_as(statistics))
    stacked, limits = torch.stack(logits), torch.finfo(statistics.dtype)
    # Infinities would give NaN. Where no part saw a key, equal weights fall on outputs of 0.
    finite, largest = stacked.clamp(limits.min, limits.max), stacked.detach().amax(0)
    weights = finite.softmax(0).mT[..., None]
    out = first * weights[0]
    for (other, _), weight in zip(parts[1:], weights[1:], strict=False):
        out = torch.addcmul(out, other, weight)
    return out.to(first.dtype), torch.where(largest.isinf(), largest, finite.logsumexp(0))


def _check(parts: tuple[Any, ...]) -> None:
    pairs = all(
        isinstance(part, (tuple, list))
        and len(part) == 2
        and all(isinstance(x, Tensor) for x in part)
        for part in parts
    )
    if not (parts and pairs):
        raise TypeError("merge() takes pairs of tensors. Pass attention(..., return_lse=True)'s.")
    shape = parts[0][0].shape
    for out, lse in parts:
        if len(shape) != 4 or out.shape != shape or lse.shape != (shape[0], shape[2], shape[1]):
            raise ValueError(
                f"A part has shapes {tuple(out.shape)} and {tuple(lse.shape)}, and the first one's "
                f"output has {tuple(shape)}. Pass (batch, n, heads, dv) and (batch, heads, n) for "
                "each, with the same sizes."
            )
