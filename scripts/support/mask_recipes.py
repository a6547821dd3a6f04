"""Random masks as plain lists, each built in two ways: by the library, and densely from its docs.

A recipe is a constructor's name and its arguments, or `"&"` or `"|"` and two recipes.
"""

import operator
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ring_attention import masks

Recipe = Sequence[Any]
_OPERATORS = {"&": operator.and_, "|": operator.or_}


def build_mask(recipe: Recipe) -> masks.Pattern:
    """The library's mask."""
    name, *arguments = recipe
    if name in _OPERATORS:
        return _OPERATORS[name](*map(build_mask, arguments))
    return getattr(masks, name)(*arguments)


def dense_mask(recipe: Recipe, ahead: Tensor) -> Tensor:
    """Bool `(rows, n, m)`. `ahead` has that shape too: how far each key is past the diagonal."""
    name, *arguments = recipe
    if name in _OPERATORS:
        return _OPERATORS[name](*(dense_mask(part, ahead) for part in arguments))
    _, n, m = ahead.shape
    key, seen = torch.arange(m), torch.ones_like(ahead, dtype=torch.bool)
    match name, arguments:
        case "causal", []:
            return ahead <= 0
        case "window", [left, right]:
            return seen & (left is None or ahead >= -left) & (right is None or ahead <= right)
        case "first", [count]:
            return seen & (key < count)
        case "intervals", [start, end]:
            start, end = (torch.tensor(_rows(x))[:, :, None] for x in (start, end))
            return seen & (start <= key) & (key < end)
        case "documents", [bounds]:
            rows = [_squares(n, list(pairwise(row))) for row in _rows(bounds)]
        case "blocks", [ids]:
            rows = [_squares(n, _runs(row)) for row in _rows(ids)]
        case "tree", [lengths, parents]:
            rows = list(map(_ancestry, _rows(lengths), _rows(parents)))
    return seen & torch.stack(rows)


def _rows(given: list[Any]) -> list[list[int]]:
    return given if given and isinstance(given[0], list) else [given]


def _squares(n: int, spans: list[tuple[int, int]]) -> Tensor:
    seen = torch.zeros(n, n, dtype=torch.bool)
    for start, stop in spans:
        seen[start:stop, start:stop] = True
    return seen


def _runs(ids: list[int]) -> list[tuple[int, int]]:
    cuts = [i for i in range(len(ids)) if i == 0 or ids[i] != ids[i - 1]]
    return [(start, stop) for start, stop in pairwise([*cuts, len(ids)]) if ids[start] >= 0]


def _ancestry(lengths: list[int], parents: list[int]) -> Tensor:
    related = torch.eye(len(lengths), dtype=torch.bool)
    for child, parent in enumerate(parents):
        if parent >= 0:
            related[child] |= related[parent]
    segment = torch.repeat_interleave(torch.tensor(lengths))
    return related[segment][:, segment].tril()


def draw_recipe(rng: random.Random, n: int, m: int, batch: int, parts: int) -> Recipe:
    """A mask of so many `parts`, for `n` queries and `m` keys. Some differ between batch rows."""
    if parts > 1:
        left = rng.randint(1, parts - 1)
        sides = (draw_recipe(rng, n, m, batch, count) for count in (left, parts - left))
        return [rng.choice("&||"), *sides]

    def rising(count: int, low: int, high: int) -> list[int]:
        return sorted(rng.randint(low, high) for _ in range(count))

    def sizes(count: int) -> list[int]:
        return [b - a for a, b in pairwise([0, *rising(count - 1, 0, n), n])]

    def bound() -> list[int]:
        shift, steps = rng.randint(-n, m), rng.choice((1, 3, n + 1))
        levels = zip(rising(steps, -2, m + 2), sizes(steps), strict=True)
        stairs = [level for level, size in levels for _ in range(size)]
        pick = rng.choice((min, max, lambda stair, _: stair))
        return [pick(stair, i + shift) for i, stair in enumerate(stairs)]

    def forest(count: int) -> list[int]:
        path, parents = [-1], []
        for index in range(count):
            del path[rng.randint(rng.choice((1, 2, 2)), 4) :]
            parents.append(path[-1])
            path.append(index)
        return parents

    rows, count = range(rng.choice((1, batch or 1))), rng.choice((2, 3, 5, 9))
    listing = ("intervals", *(("documents", "blocks", "tree", "tree") if n == m else ()))
    name = rng.choice(("causal", "window", "stripe", "stripe", "first", *(listing if n else ())))
    match name:
        case "stripe":
            left = rng.randint(-m // 2, m // 2)
            return ["window", left, rng.randint(0, m // 8) - left]
        case "window":
            reach = rng.choice((3, m // 4 + 1, m + 1))
            return [name, *(rng.choice((None, *rising(7, -reach // 2, reach))) for _ in range(2))]
        case "first":
            return [name, rng.choice((1, 4, rng.randint(0, m + 1)))]
        case "intervals":
            return [name, [bound() for _ in rows], [bound() for _ in rows]]
        case "documents":
            return [name, [[0, *rising(count, 0, n), n] for _ in rows]]
        case "blocks":
            runs = ([[rng.randint(-1, 1)] * size for size in sizes(count)] for _ in rows)
            return [name, [[each for run in row for each in run] for row in runs]]
        case "tree":
            return [name, [sizes(count) for _ in rows], [forest(count) for _ in rows]]
    return [name]
