"""A call's schedule: its strategy, its head split and its chunks. All ranks must agree on it."""

import functools
from itertools import accumulate, pairwise
from typing import NamedTuple

from ring_attention.planning.machine import Direction

STRATEGIES = ("auto", "ring", "gather")
_ROW_ALIGNMENT = 128  # Bytes. A row that carries a key mask is padded to whole cache lines.
# The bytes of a rank's q from which a head split's second half saves more than it costs the host.
HALVED_BYTES = 32 * 2**20


class Share(NamedTuple):
    """The parts from `start` to `stop`, of so many equal parts."""

    start: int
    stop: int
    of: int

    @property
    def fraction(self) -> float:
        return (self.stop - self.start) / self.of


ALL, NONE = Share(0, 1, 1), Share(0, 0, 1)


class Chunk(NamedTuple):
    """What one launch of a gather has: of the K/V heads, of own keys, and of those that travel."""

    heads: Share
    own: Share
    messages: Share

    @property
    def traffic(self) -> float:
        """Its share of all that travels."""
        return self.heads.fraction * self.messages.fraction


class Chunks(NamedTuple):
    """How one pass of a gather is cut.

    By `"heads"`, each chunk has so many K/V heads. By `"keys"`, it has so many parts of every
    message. Own keys need not be waited for, so they go to the chunks of size 0, if there are any.
    """

    by: str
    sizes: tuple[int, ...]

    @functools.cache  # noqa: B019
    def each(self) -> tuple[Chunk, ...]:
        total, empty = sum(self.sizes), self.sizes.count(0)
        shares = [Share(*ends, total) for ends in pairwise(accumulate(self.sizes, initial=0))]
        if self.by == "heads":
            return tuple(Chunk(share, ALL, ALL) for share in shares)
        if not empty:
            return tuple(Chunk(ALL, share, share) for share in shares)
        own = (Share(index, index + 1, empty) for index in range(empty))
        return tuple(
            Chunk(ALL, NONE, share) if share.fraction else Chunk(ALL, next(own), NONE)
            for share in shares
        )


class Schedule(NamedTuple):
    """What the planner chose for a call. `Ring.schedules` shows these."""

    strategy: str  # "ring" or "gather".
    head_split: int = 1
    forward: Chunks | None = None  # Only a gather has these.
    backward: Chunks | None = None

    def chunks(self, direction: Direction) -> tuple[Chunk, ...]:
        chunks = self.forward if direction == "forward" else self.backward
        return () if chunks is None else chunks.each()


class Row(NamedTuple):
    """One key in a workspace or a message: `(batch, heads, d + dv)`, and any key mask after it."""

    heads: int
    nbytes: int
    holds: str  # "keys" or "gradients", in the input's dtype, or "sums" of gradients in fp32.

    @property
    def wide(self) -> bool:
        return self.holds == "sums"


class Load(NamedTuple):
    """The sizes of a call, other than its tokens."""

    batch: int
    heads: int
    kv_heads: int
    d: int
    dv: int
    itemsize: int
    masked: bool = False  # Whether there is a key mask.

    @property
    def pair_flops(self) -> int:
        """Of a visible pair in the forward pass, over the whole batch."""
        return 2 * self.batch * self.heads * (self.d + self.dv)

    @property
    def query_bytes(self) -> int:
        return self.batch * self.heads * self.d * self.itemsize

    @property
    def output_bytes(self) -> int:
        return self.batch * self.heads * self.dv * self.itemsize

    @property
    def sum_bytes(self) -> int:
        """Of a query's running output in fp32. Its running dQ is taken to be as large."""
        return self.batch * self.heads * self.dv * max(self.itemsize, 4)

    def key_row(self, heads: int | None = None) -> Row:
        """K, V and the key mask, for so many K/V heads or for all."""
        row = self.gradient_row(heads)._replace(holds="keys")
        if not self.masked:
            return row
        return row._replace(nbytes=-(-(row.nbytes + self.batch) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT)

    def gradient_row(self, heads: int | None = None, wide: bool = False) -> Row:
        """dK and dV, likewise."""
        heads, itemsize = heads or self.kv_heads, max(self.itemsize, 4 * wide)
        return Row(
            heads,
            self.batch * heads * (self.d + self.dv) * itemsize,
            "sums" if wide else "gradients",
        )


class HeadShare(NamedTuple):
    """A member's heads under a head split, which run as one or two equal halves."""

    load: Load  # Of each half.
    halves: int
    copies: int  # Each K/V head is repeated so many times, so that the members can share them out.
    shares_keys: bool = False  # Whether both halves read the same single K/V head.


def share_heads(load: Load, width: int, size: int, tokens: int) -> HeadShare:
    """The share of one among `width` members, in a ring of `size` ranks and `tokens` queries."""
    copies = next(count for count in range(1, width + 1) if count * load.kv_heads % width == 0)
    heads, kv_heads = load.heads // width, copies * load.kv_heads // width
    if width > 1 and tokens // size * load.query_bytes >= HALVED_BYTES:
        if kv_heads % 2 == 0:
            return HeadShare(load._replace(heads=heads // 2, kv_heads=kv_heads // 2), 2, copies)
        if kv_heads == 1 and heads % 2 == 0 and width == size:  # No key travels on, so none twice.
            return HeadShare(load._replace(heads=heads // 2, kv_heads=1), 2, copies, True)
    return HeadShare(load._replace(heads=heads, kv_heads=kv_heads), 1, copies)
