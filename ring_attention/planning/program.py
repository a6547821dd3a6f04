"""A pass as a program: a flat list of instructions over the slots of one workspace.

`program_lowering` writes them, and `runtime.interpreter` runs them. The workspace stores a block
key by key, so that any run of its keys is one contiguous message:

    a row of K/V:        (batch, kv_heads, d + dv) in the input's dtype, then the key mask, if any
    a row of gradients:  (batch, kv_heads, d + dv) in fp32
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ring_kernels.band import Band

ROW_ALIGNMENT = 128  # Bytes. A row that carries a key mask is padded to whole cache lines.
FEWEST_SUMMED = 3  # From so many messages for the same keys, a `Sum` moves less than their `Add`s.


class RowBytes(NamedTuple):
    """The size of one key's row in the workspace and on the wire."""

    keys: int
    gradients: int


def row_bytes(batch: int, kv_heads: int, d: int, dv: int, itemsize: int, masked: bool) -> RowBytes:
    """The rows of a call with these shapes, whose elements have `itemsize` bytes."""
    numbers = batch * kv_heads * (d + dv)
    keys = numbers * itemsize
    if masked:
        keys = -(-(keys + batch) // ROW_ALIGNMENT) * ROW_ALIGNMENT
    return RowBytes(keys, numbers * max(itemsize, 4))


class Region(NamedTuple):
    """Consecutive rows of a slot."""

    slot: int
    first: int
    rows: int
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def start(self, offsets: Sequence[int]) -> int:
        """Its first byte in a workspace whose slots begin at `offsets`."""
        return offsets[self.slot] + self.first * self.row_bytes

    def cut(self, span: range) -> "Region":
        """The rows in `span`, which counts from this region's first."""
        return Region(self.slot, self.first + span.start, len(span), self.row_bytes)


class Parcel(NamedTuple):
    """The rows that go to one peer in an exchange, or that come from it."""

    peer: int
    region: Region


class Pack(NamedTuple):
    """Copy the rank's own `keys`, with their values and mask, into the workspace."""

    keys: range
    target: Region


class Join(NamedTuple):
    """Copy `sources` end to end, so that they travel as one message."""

    sources: Sequence[Region]
    target: Region


class Mark(NamedTuple):
    """Let the next `Post` start from here, without waiting for the launches in between."""


class AwaitCheck(NamedTuple):
    """Wait until the ranks have agreed on this call. Nothing is sent before."""


class Post(NamedTuple):
    """Start an exchange, or send a further batch of its messages."""

    sends: Sequence[Parcel]
    receives: Sequence[Parcel]
    width: int  # The channels of the communicator that carries it.
    exchange: int = 0  # Its index among those of the pass, which all ranks count alike.
    batch: int = 0  # Only peer memory takes several. The first has all the receives.


class Launch(NamedTuple):
    """Run the backend's step on a block of keys."""

    keys: Region | range  # A range stands for the rank's own keys, which are read where they lie.
    band: Band
    spare_sms: int = 0
    last: bool = False  # No launch follows in this pass.
    sums: Region | None = None  # Where dK and dV go. `None` is the result of the backward pass.
    add: bool = False  # Whether `sums` already holds gradients.
    borrowed_sms: int = 0  # As for a `Block`.


class AwaitExchange(NamedTuple):
    """Make all that follows wait for the exchange that was posted."""


class Zero(NamedTuple):
    """Clear gradients that no launch writes."""

    target: Region


class Add(NamedTuple):
    """Add gradients that came home."""

    source: Region
    target: Region


class Sum(NamedTuple):
    """Write the sum of several messages of gradients, which lie end to end in `source`."""

    source: Region
    target: Region


class Finish(NamedTuple):
    """Write the finished dK and dV of own `keys` to the result. Without `sums` they are zero."""

    keys: range
    sums: Region | None


Instruction = (
    Pack | Join | Mark | AwaitCheck | Post | Launch | AwaitExchange | Zero | Add | Sum | Finish
)


class Turn(NamedTuple):
    """The instructions around one step of the plan. Profiles and errors name that step."""

    step: int
    instructions: Sequence[Instruction]


class Program(NamedTuple):
    """One pass on one rank."""

    direction: str  # "forward" or "backward".
    turns: Sequence[Turn]
    launches: int
    offsets: Sequence[int]  # Where each slot begins in the workspace, in bytes.
    workspace_bytes: int
    # Set if all that the program does is one launch on all own keys, as on one device. A call that
    # short is bound by the host, so the passes make that launch without the interpreter.
    only_band: Band | None
    exchanges: int  # With those in which this rank has no message.

    def posts(self) -> Iterator[Post]:
        return (x for turn in self.turns for x in turn.instructions if isinstance(x, Post))
