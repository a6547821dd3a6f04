"""A pass as a program: a flat list of instructions over the slots of one workspace.

`ring_program` and `gather_program` write them, and `runtime.interpreter` runs them. The workspace
stores a block key by key, in the rows of `schedule.Row`, so that any run of its keys is one
contiguous message.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ring_attention.planning.machine import Direction
from ring_attention.planning.schedule import Row
from ring_kernels.band import Band
from ring_kernels.tables import DeviceTable


class Region(NamedTuple):
    """Consecutive rows of a slot."""

    slot: int
    first: int
    rows: int
    row: Row

    @property
    def nbytes(self) -> int:
        return self.rows * self.row.nbytes

    def start(self, offsets: Sequence[int]) -> int:
        """Its first byte in a workspace whose slots begin at `offsets`."""
        return offsets[self.slot] + self.first * self.row.nbytes

    def cut(self, span: range) -> "Region":
        """The rows in `span`, which counts from this region's first."""
        return Region(self.slot, self.first + span.start, len(span), self.row)


class Bytes(NamedTuple):
    """A message in a workspace, and the rank that it goes to or comes from."""

    peer: int
    offset: int
    nbytes: int


class Manner(NamedTuple):
    """What is known of an exchange, by which a transport may carry it more cheaply."""

    # If not 0, every rank posts the exchange, and has at most so many messages for each peer.
    all_to_alls: int = 0
    within_nodes: bool = False  # Whether no rank has a message for another node.
    spared: bool = False  # Whether this rank's kernels leave SMs to it. Other ranks' may not.


class Exchange(NamedTuple):
    """Messages that start together. Those between two ranks match in order."""

    sends: Sequence[Bytes]
    receives: Sequence[Bytes]
    manner: Manner = Manner()


@dataclass(frozen=True, eq=False)
class Traffic:
    """A workspace of `nbytes`, and its exchanges, which all ranks count alike.

    Workspaces that a pass uses at the same time have different names.
    """

    name: str
    nbytes: int
    exchanges: Sequence[Exchange]


class Pack(NamedTuple):
    """Copy the rank's own `keys`, with their values and mask, into the workspace."""

    keys: range
    target: Region


class CopyRows(NamedTuple):
    """Copy the rows that `table` names, with any key mask. A range is those heads of own keys."""

    source: Region | range
    target: Region
    table: DeviceTable


class Mark(NamedTuple):
    """Let the next `Post` start from here, without waiting for the launches in between."""


class AwaitCheck(NamedTuple):
    """Wait until the ranks have agreed on this call. Nothing is sent before."""


class Post(NamedTuple):
    """Start one of the program's exchanges."""

    exchange: int


class AwaitExchange(NamedTuple):
    """Make all that follows wait for an exchange that was posted."""

    exchange: int


class Launch(NamedTuple):
    """Run the backend's step on a block of keys."""

    keys: Region | range  # A range stands for the rank's own keys, which are read where they lie.
    band: Band
    block: int = 0  # Of the plan.
    heads: range | None = None  # The query heads that it serves, if not all.
    spare_sms: int = 0
    first: bool = False  # No launch on these heads came before it in this pass,
    last: bool = False  # or follows it.
    sums: Region | None = None  # Where dK and dV go. `None` is the result of the backward pass.
    add: bool = False  # Whether `sums` already holds gradients.


class StartQueries(NamedTuple):
    """Start the backend's backward pass, before its first launch."""


class FinishQueries(NamedTuple):
    """Round dQ, after the last launch."""


class Zero(NamedTuple):
    """Clear gradients that no launch writes."""

    target: Region


class Add(NamedTuple):
    """Add fp32 gradients that came home."""

    source: Region
    target: Region


class Round(NamedTuple):
    """Round fp32 gradients to the input's dtype."""

    source: Region
    target: Region


class SumRows(NamedTuple):
    """Sum each own key's gradients, as `table` names them, and any fp32 `carry`, in fp32.

    A range as the target stands for those K/V heads of the result.
    """

    source: Region
    target: Region | range
    table: DeviceTable
    carry: Region | None = None


class Finish(NamedTuple):
    """Write the finished dK and dV of own `keys` to the result. Without `sums` they are zero."""

    keys: range
    sums: Region | None


Instruction = (
    Pack
    | CopyRows
    | Mark
    | AwaitCheck
    | Post
    | AwaitExchange
    | Launch
    | StartQueries
    | FinishQueries
    | Zero
    | Add
    | Round
    | SumRows
    | Finish
)


class Turn(NamedTuple):
    """The instructions around one step, or one chunk. Profiles and errors name that step."""

    step: int
    instructions: Sequence[Instruction]


class Program(NamedTuple):
    """One pass on one rank."""

    direction: Direction
    turns: Sequence[Turn]
    launches: int
    offsets: tuple[int, ...]  # Where each slot begins in the workspace, in bytes.
    traffic: Traffic
    # Set if all that the program does is one launch on all own keys, as on one device. A call that
    # short is bound by the host, so the passes make that launch without the interpreter.
    only_band: Band | None
