"""What can be told about keys from the queries' intervals, without building a band."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Probe(NamedTuple):
    """One key, as a rank's queries see it.

    The same queries see all keys of one `level`. So keys form a band in any order in which their
    levels never fall, and it is the band of the same keys in order of position.
    """

    level: int  # How many bounds of the queries' intervals lie at or before the key.
    pairs_before: int  # The visible pairs with earlier keys, over all rows.


class Viewpoint:
    """The queries of one rank, which see `intervals`: `(rows, 2, queries)`."""

    def __init__(self, intervals: Tensor) -> None:
        self.intervals = intervals.int()
        self._sums = intervals.new_zeros(len(intervals), 2, intervals.shape[2] + 1)
        torch.cumsum(intervals, 2, out=self._sums[:, :, 1:])

    def probe(self, positions: Iterable[int]) -> dict[int, Probe]:
        """The probes of the keys at `positions`, by position."""
        keys = list(set(positions))
        table = self.intervals.new_tensor([[keys] * 2] * len(self.intervals))
        passed = torch.searchsorted(self.intervals, table, right=True)
        counts, sums = (x.sum(0).tolist() for x in (passed, self._sums.gather(2, passed)))
        # An interval has `max(key - start, 0) - max(key - stop, 0)` keys before a key.
        return {
            key: Probe(starts + stops, key * (starts - stops) - start_sum + stop_sum)
            for key, starts, stops, start_sum, stop_sum in zip(keys, *counts, *sums, strict=True)
        }
