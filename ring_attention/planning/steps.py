"""One rank's plan: at each step, its launches and what it sends and receives."""

from collections.abc import Sequence
from typing import NamedTuple

from ring_attention.planning.fabric import CHANNELS
from ring_kernels.band import Band

_STEP_BYTES = 1000  # Roughly, for a step's Python objects.


class Message(NamedTuple):
    """All that one peer gets or gives in one exchange."""

    peer: int
    spans: tuple[range, ...]  # Non-empty runs of keys of the block on this side, in wire order.

    @property
    def keys(self) -> int:
        """The message's length."""
        return sum(map(len, self.spans))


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


class Step(NamedTuple):
    """One block of keys, as it stands on this rank.

    The backward pass runs steps 1 to n - 1 and then step 0. So the exchange beside step `s` holds
    `kv_out`, `kv_in` and `grad_in` of step `s + 1`, and `grad_out` and `grad_home` of step `s - 1`.
    In one exchange a peer gets at most one message, and gives at most one.
    """

    keys: int  # The block's length.
    parts: Sequence[Part] = ()  # Those of one band of the mask are disjoint and ascending.
    relayed: bool = False  # `kv_out` is cut from the previous step's block, not from own keys.
    kv_out: Sequence[Message] = ()
    kv_in: Sequence[Message] = ()  # One span each. In order they tile the block.
    grad_in: Message | None = None  # The running dK and dV of the whole block, to be added to.
    grad_out: Sequence[Message] = ()  # One span each. They tile the block.
    grad_home: Sequence[Message] = ()  # dK and dV of own keys, to be added up.
    cuts: Sequence[OwnedKeys] = ()  # Whose keys a block that arrives holds, in order.


class Plan(NamedTuple):
    """One rank's steps. The first holds its own keys, and all ranks have equally many."""

    strategy: str
    steps: Sequence[Step]
    band_bytes: int = 0  # Of each band. Asking a band would build it.
    width: int = CHANNELS  # Of the communicator that carries it.
    in_waves: bool = False  # As for a `Schedule`.

    @property
    def pairs(self) -> float:
        """About the visible pairs of a batch row, in all steps."""
        return sum(part.pairs for step in self.steps for part in step.parts)

    @property
    def nbytes(self) -> int:
        """About how much memory the plan holds on to, once all its bands are built."""
        bands = {part.band for step in self.steps for part in step.parts}  # Steps share them.
        return len(bands) * self.band_bytes + _STEP_BYTES * len(self.steps)
