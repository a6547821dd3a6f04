"""The masks that users combine. Query `i` and key `j` are positions in the whole sequence."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Boundaries, boundary_tensor, check_end, read_documents
from ring_attention.masks.mask import MAX_LENGTH, checked_length
from ring_attention.masks.pattern import Pattern, build
from ring_attention.masks.rules import First, Packed, Rule, Window, intervals_rule
from ring_attention.masks.trees import Tree

# One integer for each token or segment, or one such list for each batch row.
Integers = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]


def causal() -> Pattern:
    """Query `i` sees the keys `j <= i`, aligned as for `attention(causal=True)`."""
    return window(None, 0)


def window(left: int | None, right: int | None) -> Pattern:
    """Query `i` sees `i - left <= j <= i + right`, as for `attention(window=(left, right))`."""
    return build(_window, left, right)


def documents(cu_seqlens: Boundaries) -> Pattern:
    """A query sees the keys of its own document, as for `attention(cu_seqlens=...)`."""
    return build(_documents, cu_seqlens)


def first(count: int) -> Pattern:
    """Every query sees the first `count` keys of the whole sequence."""
    return build(_first, count)


def blocks(ids: Integers) -> Pattern:
    """A query sees the keys in its own run of equal `ids`, and none if its id is negative.

    `ids` is `(n,)` or `(batch, n)`. Two runs with the same id are two blocks.
    """
    return build(_blocks, ids)


def tree(lengths: Integers, parents: Integers) -> Pattern:
    """Query `i` sees the keys `j <= i` that lie in its own segment, or in an ancestor of that.

    The sequence is segments of these `lengths`, in depth-first order. `parents` has the index of
    each one's parent, or -1 for a root. Both may have one list for each batch row. The result's
    `position_ids` count along each path from a root.
    """
    return build(_tree, lengths, parents)


def intervals(start: Integers, end: Integers) -> Pattern:
    """Query `i` sees the keys `start[i] <= j < end[i]`.

    Each is `(n,)` or `(batch, n)`, and never falls from one query to the next.
    """
    return build(_intervals, start, end)


def _window(left: Any, right: Any) -> Rule:
    for name, side in (("left", left), ("right", right)):
        if isinstance(side, bool) or not (side is None or isinstance(side, numbers.Integral)):
            raise TypeError(f"{name} is {side!r}. Pass an integer, or None for an open side.")
    return Window(*(None if side is None else int(side) for side in (left, right)))


def _documents(cu_seqlens: Boundaries) -> Rule:
    rows = read_documents("cu_seqlens", boundary_tensor("cu_seqlens", cu_seqlens))
    check_end("cu_seqlens", rows, checked_length("The end of cu_seqlens", rows[0][-1]))
    return Packed(rows)


def _first(count: Any) -> Rule:
    return First(checked_length("count", count))


def _blocks(given: Integers) -> Rule:
    ids = _by_token("ids", given)
    token = torch.arange(ids.shape[1], device="cpu")
    begins, ends = ids != ids.roll(1, 1), ids != ids.roll(-1, 1)
    start = torch.where(begins, token, 0).cummax(1).values
    stop = torch.where(ends, token + 1, len(token)).flip(1).cummin(1).values.flip(1)
    bounds = torch.stack([start, torch.where(ids < 0, start, stop)], dim=1)
    return intervals_rule("blocks", bounds, lists_keys=True)


def _tree(lengths: Integers, parents: Integers) -> Rule:
    by_row, parents_by_row = _by_segment("lengths", lengths), _by_segment("parents", parents)
    if len(parents_by_row) == 1:
        parents_by_row *= len(by_row)
    elif len(by_row) == 1:
        by_row *= len(parents_by_row)
    if len(parents_by_row) != len(by_row):
        raise ValueError(
            f"lengths has {len(by_row)} rows and parents has {len(parents_by_row)}. "
            "For each of them, pass one list for all rows, or one for each."
        )
    checked_length("The sum of lengths", max(sum(map(abs, row)) for row in by_row))
    return Tree(by_row, parents_by_row)


def _intervals(*given: Integers) -> Rule:
    start, end = sides = _by_token("start", given[0]), _by_token("end", given[1])
    if start.shape[1] != end.shape[1] or len({len(start), len(end)} - {1}) > 1:
        raise ValueError(
            f"start and end have shapes {tuple(start.shape)} and {tuple(end.shape)}. "
            "Pass (n,) or (batch, n) for each."
        )
    for name, side in zip(("start", "end"), sides, strict=True):
        for row, query in (side[:, 1:] < side[:, :-1]).nonzero()[:1].tolist():
            before, after = side[row, query : query + 2].tolist()
            raise ValueError(
                f"{name} falls from {before} to {after} at query {query + 1} of row {row}. Pass "
                "intervals that never fall, and join several such masks with |."
            )
    bounds = torch.stack(torch.broadcast_tensors(start, end.maximum(start)), dim=1)
    return intervals_rule("intervals", bounds.clamp(0, MAX_LENGTH), lists_keys=False)


def _by_token(name: str, given: Any) -> Tensor:
    """`given` as int64 `(rows, n)` on the host."""
    try:
        if isinstance(given, (list, tuple)) and given and isinstance(given[0], Tensor):
            given = torch.stack(list(given))
        found = torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} is no tensor or list of integers, with rows of one length: {error}"
        ) from None
    if found.numel() and (found.is_floating_point() or found.is_complex()):
        raise TypeError(f"{name} has dtype {found.dtype}. Pass integers.")
    if found.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {found.dtype}. Pass integers. -1 is the id of no block.")
    if found.dim() not in (1, 2) or (found.dim() == 2 and not len(found)):
        raise ValueError(f"{name} has shape {tuple(found.shape)}. Pass (n,) or (batch, n).")
    return torch.atleast_2d(found).long()


def _by_segment(name: str, given: Any) -> list[list[int]]:
    """`given` as rows, which may differ in length."""
    entry = given[0] if isinstance(given, (list, tuple)) and given else None
    if isinstance(entry, (list, tuple)) or getattr(entry, "shape", ()) != ():
        return [row for each in given for row in _by_token(name, each).tolist()]
    return _by_token(name, given).tolist()
