"""Dealing a loader's batches to the rings in turn, so that together they see one process's.

Nothing here communicates, since some of it runs in a loader's workers.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ring_attention.hf.accelerator.checksums import checksum


class Dealt(NamedTuple):
    """A ring's batch, on its way from the collator."""

    batch: Any
    own: int  # How many of its samples are the ring's, as against those that only fill a gap.
    checksum: int  # Of what all ranks must have drawn alike.


@dataclass(frozen=True)
class Deal:
    """One ring's part of a round, in which each ring gets a batch."""

    rings: int
    ring: int
    batch_size: int | None  # It is `None` where a batch sampler makes batches of any size.

    def part_of(self, batches: list[list[Any]]) -> tuple[list[Any], int]:
        """The ring's samples in a round, and how many of them are not repeated ones."""
        own = batches[self.ring] if self.ring < len(batches) else []
        # The last round may leave this ring nothing, but it must still take part.
        return own or batches[0][:1], len(own)


class DealtBatchSampler:
    """A ring's batches out of `batches`. It runs ahead of the loop, and notes what it has dealt."""

    def __init__(self, batches: Any, deal: Deal) -> None:
        self._batches, self._deal = batches, deal
        self.checksums: deque[int] = deque()  # Those of the rounds, for the loop to take in turn.
        self.last_own = 0
        # accelerate multiplies these for a loader's `total_batch_size`.
        self.batch_size, self.num_processes = deal.batch_size, deal.rings
        self.drop_last = getattr(batches, "drop_last", False)

    @property
    def sampler(self) -> Any:
        """accelerate seeds it for each epoch, and may replace it."""
        return getattr(self._batches, "sampler", None)

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._batches.sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._batches, "set_epoch"):
            self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        rounds, rest = divmod(len(self._batches), self._deal.rings)
        return rounds + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        self.checksums.clear()
        batches = map(list, self._batches)
        while drawn := list(itertools.islice(batches, self._deal.rings)):
            if self.drop_last and len(drawn) < self._deal.rings:
                return
            self.checksums.append(checksum(drawn))
            indices, self.last_own = self._deal.part_of(drawn)
            yield indices


@dataclass
class DealtCollator:
    """A loader's collator. From a stream, it gets a whole round's samples and takes its ring's."""

    collate: Callable[[Any], Any]
    deal: Deal
    is_streamed: bool
    is_batched: bool  # Otherwise each of the data set's items is a batch already.
    delivery: Any = None  # What the loop's process needs, and no worker.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"delivery": None}

    def __call__(self, samples: list[Any]) -> Dealt:
        drawn, own = 0, len(samples)
        if self.is_streamed:
            drawn, size = checksum(samples), self.deal.batch_size or 1
            batches = [samples[start : start + size] for start in range(0, len(samples), size)]
            samples, own = self.deal.part_of(batches)
        return Dealt(self.collate(samples if self.is_batched else samples[0]), own, drawn)
