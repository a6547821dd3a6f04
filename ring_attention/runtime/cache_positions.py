"""The positions of a K/V cache's tokens: checking them, and finding the keys that a query sees."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.masks import make_mask
from ring_attention.masks.mask import MAX_LENGTH
from ring_attention.runtime.options import Options
from ring_attention.torch_internals import require

_FAR = 2**60  # Farther than any two positions are apart, and still safe to add to one.


def key_ranges(
    q: Tensor,
    k: Tensor,
    query_positions: Tensor | None,
    key_positions: Tensor | None,
    options: Options,
) -> Tensor:
    """Each query's run of this rank's keys, `(batch or 1, 2, n)`, where `key_positions` lives."""
    if query_positions is None or key_positions is None:
        raise ValueError(
            "decode() masks by position, so query_positions, key_positions and window each need "
            "both query_positions and key_positions. Pass both, on ranks with no keys too."
        )
    start, end = _window_offsets((options.window_left, options.window_right))
    keys = _checked_positions("key_positions", key_positions, k)
    queries = _checked_positions("query_positions", query_positions, q).to(keys.device)
    bounds = torch.cat([queries + start, queries + end], dim=-1)
    if keys.dim() == 2:
        bounds = bounds.expand(len(keys), -1)
    ranges = torch.searchsorted(keys.contiguous(), bounds.contiguous(), out_int32=True)
    return ranges.view(len(ranges) if ranges.dim() == 2 else 1, 2, q.shape[1])


@functools.lru_cache(maxsize=64)
def _window_offsets(window: tuple[int | None, int | None]) -> tuple[int, int]:
    """From a causal query's position to that of its first key, and to one past its last."""
    mask = make_mask(_FAR, _FAR, True, window, None, None)
    assert mask.right is not None  # A causal mask is closed on the right.
    return -_FAR if mask.left is None else -mask.left, mask.right + 1


def _checked_positions(name: str, positions: Any, x: Tensor) -> Tensor:
    """The positions of `x`'s tokens as int64 `(tokens,)` or `(batch, tokens)`."""
    batch, tokens = x.shape[:2]
    if not isinstance(positions, Tensor):
        raise TypeError(f"{name} is a {type(positions).__name__}. Pass a tensor of integers.")
    if tokens and (positions.is_floating_point() or positions.dtype == torch.bool):
        raise TypeError(f"{name} has dtype {positions.dtype}. Pass integers.")
    if positions.shape not in ((tokens,), (1, tokens), (batch, tokens)):
        raise ValueError(
            f"{name} has shape {tuple(positions.shape)}. Pass ({tokens},) or ({batch}, {tokens})."
        )
    positions = (positions[0] if positions.shape == (1, tokens) else positions).long()
    if tokens > 1:
        ascending = (positions[..., 1:] >= positions[..., :-1]).all()
        require(ascending, f"{name} is not ascending. Sort the tokens by position.")
    return positions


def distinct_positions(key_positions: Tensor, query_positions: Tensor) -> Tensor:
    """The keys' checked positions as a selection names them: int64 `(batch or 1, m)`."""
    keys = torch.atleast_2d(key_positions).long()
    if keys.numel() and query_positions.numel():
        is_own = (keys > F.pad(keys, (1, 0), value=-1)[:, :-1]) & (keys < MAX_LENGTH)
        is_unseen = keys > query_positions.to(keys.device)[..., -1:]
        require(
            (is_own | is_unseen).all(),
            "A selection names keys by key_positions, but some that a query sees repeat, are "
            "negative or pass 31 bits. Give each key its own, padding included.",
        )
    return keys
