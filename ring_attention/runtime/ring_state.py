"""The inside of a `Ring`: who holds which token, and the plans made for that."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from ring_attention.masks.boundaries import Documents
from ring_attention.masks.rules import Rule
from ring_attention.planning.schedule import Schedule
from ring_attention.planning.shards import Shards
from ring_attention.transport import Transport
from ring_attention.transport.check.comparison import Left
from ring_kernels.cache import Cache

POOLED = "pooled"  # The note on a ring whose positions are groups of another ring's tokens.
_LAYOUTS_KEPT = 256
# Each group's latest layouts that were asked for. Shards may be cut by one ring for an equal one.
_asked_layouts: WeakKeyDictionary[Transport, dict[Shards, None]] = WeakKeyDictionary()


@dataclass(eq=False)
class Sharding:
    """The inside of a `Ring`, which operators reach through its handle."""

    transport: Transport
    length: int
    positions: Shards
    documents: Documents | None
    strategy: str
    head_split: int | str
    layout: str  # Its name, or a tensor's checksum.
    check: bool
    mask: Rule | None = None
    peer_memory: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    fingerprints: list[Left] = field(default_factory=list)  # For the next check on this ring.
    layout_is_known: bool = True  # Whether it was named, or its positions were asked for.

    # What this process has done with the ring. A pickle leaves these behind.
    jobs: Cache = field(default_factory=Cache, init=False)
    plans: Cache = field(default_factory=Cache, init=False)
    schedules: dict[Schedule, None] = field(default_factory=dict, init=False)  # An ordered set.
    last_call_id: int | None = field(default=None, init=False)  # See `transport.check.calls`.

    @cached_property
    def landmarks(self) -> tuple[int, ...]:
        """The sequence's length, the shard's, and a few of its positions, to tell layouts apart."""
        rank = self.transport.rank
        count = self.positions.counts[rank]
        indices = [(count - 1) * eighth // 8 for eighth in range(9)] if count else []
        return self.length, count, *(self.positions.position(rank, index) for index in indices)

    def note_layout_asked(self) -> None:
        if not self.layout_is_known:
            self.layout_is_known = True
            asked = _asked_layouts.setdefault(self.transport, {})
            asked[self.positions] = asked.pop(self.positions, None)
            if len(asked) > _LAYOUTS_KEPT:
                del asked[next(iter(asked))]

    def check_layout_is_known(self) -> None:
        """Refuse shards that cannot have been cut for this ring, since no one asked it how."""
        if self.layout_is_known or self.positions in _asked_layouts.get(self.transport, ()):
            return
        held = map(self.positions.runs_of, range(self.transport.size))
        starts = [run.start for runs in held for run in runs]
        if starts != sorted(starts):  # Contiguous shards are what anyone would cut by hand.
            raise ValueError(
                "This Ring chose its own layout, which is not contiguous, and neither ring.shard "
                "nor ring.positions was used, so these shards were cut for another. Cut them with "
                "ring.shard(x), or name their layout: Ring(..., layout='contiguous') for "
                "x.chunk(size)[rank]."
            )

    def placement(self) -> dict[str, object]:
        """What decides the positions, in the words of an error about ranks that disagree."""
        return {
            "seq_len": self.length,
            "layout": self.layout,
            "the ring's cu_seqlens": self.documents,
            "the ring's mask": self.mask,
        }
