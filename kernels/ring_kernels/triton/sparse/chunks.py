"""Chunks of queries, which bound the kernels' scratch memory."""

from collections.abc import Iterator
from typing import NamedTuple

SCRATCH_BYTES = 2**30  # About the most that one chunk needs, unless a single query needs more.
_MOST_BATCH_ROWS = 64  # A grid's third side, which has at most 65,535 programs, counts them.


class Chunk(NamedTuple):
    """It indexes a `(batch, queries, ...)` tensor."""

    batch: slice
    queries: slice


def chunks(batch: int, n: int, most: int) -> Iterator[Chunk]:
    """Chunks of at most `most` queries, but at least one: whole batch rows, or parts of one."""
    rows = min(max(most // n, 1), _MOST_BATCH_ROWS)
    size = max(most // 128 * 128 or most, 1) if most < n else n
    for row in range(0, batch, rows):
        for first in range(0, n, size):
            yield Chunk(slice(row, row + rows), slice(first, min(first + size, n)))
