"""One rank's plan: its blocks of keys, the launches on each, and what is sent and received."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from ring_kernels.band import Band, visible_pairs

_BLOCK_BYTES = 1000  # Roughly, for a block's Python objects.


class Message(NamedTuple):
    """Consecutive rows of a block that go to one peer, or that come from it."""

    peer: int
    span: range


class OwnedKeys(NamedTuple):
    """The keys at the indices `span` of `owner`'s shard."""

    owner: int
    span: range


class Part(NamedTuple):
    """One launch."""

    band: Band  # Over the block's keys from `start` to `start + band.keys`.
    start: int
    pairs: float  # About the visible pairs of a batch row. Always positive.

    @property
    def span(self) -> range:
        """Its keys in the block."""
        return range(self.start, self.start + self.band.keys)


class PlannedBlock(Protocol):
    """What both strategies know of a block of keys."""

    @property
    def keys(self) -> int: ...

    @property
    def parts(self) -> Sequence[Part]:
        """A launch for each band of the mask that sees any of the keys."""

    @property
    def cuts(self) -> Sequence[OwnedKeys]:
        """Whose keys it holds, in order. Those of interleaved shards are then sorted."""


Kind = TypeVar("Kind", bound=PlannedBlock, covariant=True)


class Plan(Generic[Kind]):
    """One rank's blocks. All ranks have equally many. Each band takes `band_bytes`."""

    def __init__(self, blocks: Sequence[Kind], band_bytes: int = 0, table_bytes: int = 0) -> None:
        self.blocks = blocks
        parts = [part for block in blocks for part in block.parts]
        self.pairs = sum(part.pairs for part in parts)  # About those of a batch row.
        # About how much memory it holds on to, once all its bands are built. Blocks share them.
        bands = len({part.band for part in parts})
        self.nbytes = bands * band_bytes + table_bytes + _BLOCK_BYTES * len(blocks)


def parts_of(whole: Band, rows: int) -> list[Part]:
    """The launches on a block. `whole` has `rows` rows for each band of the mask in turn."""
    bands, parts = whole.ranges.split(rows), []
    for ranges in bands:
        # Each of several bands gets only its own keys, so that it writes no other key's gradients.
        span = range(whole.keys) if len(bands) == 1 else _keys_seen(ranges)
        if len(span) < whole.keys:
            ranges = ranges.clamp(span.start, span.stop) - span.start
        band = Band(ranges, len(span))
        if pairs := band.memo(visible_pairs):
            parts.append(Part(band, span.start, pairs))
    return parts


def _keys_seen(ranges: Tensor) -> range:
    """From the first key that any query sees to the last."""
    start, end = ranges.unbind(1)
    seen = start < end
    return range(int(start[seen].min()), int(end[seen].max())) if seen.any() else range(0)
