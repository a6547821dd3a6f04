"""Chunks of queries, which bound the kernels' scratch memory."""

from collections.abc import Iterator
from typing import NamedTuple

SCRATCH_BYTES = 2**30  # About the most that one chunk needs, unless a single query needs more.
_MOST_BATCH_ROWS = 64  # A grid's third side, which has at most 65,535 programs, counts them.


class Chunk(NamedTuple):
    """It indexes a `(batch, queries, ...)` tensor."""

    batch: slice
    queries: slice

    def of(self, outer: "Chunk") -> "Chunk":
        """This chunk of `outer`, as one of the whole."""
        batch, queries = (
            slice(y.start + x.start, y.start + x.stop) for x, y in zip(self, outer, strict=True)
        )
        return Chunk(batch, queries)


def fitting(query_bytes: int) -> int:
    """How many queries' scratch fits."""
    return SCRATCH_BYTES // max(query_bytes, 1)


def chunks(batch: int, n: int, most: int) -> Iterator[Chunk]:
    """Chunks of at most `most` queries, but at least one: whole batch rows, or parts of one."""
    rows = min(max(most // n, 1), _MOST_BATCH_ROWS)
    size = max(most // 128 * 128 or most, 1) if most < n else n
    for row in range(0, batch, rows):
        for first in range(0, n, size):
            yield Chunk(slice(row, min(row + rows, batch)), slice(first, min(first + size, n)))
