"""The inside of a `Ring`: who holds which token, and the plans made for that."""

from dataclasses import dataclass, field
from typing import Any

from ring_attention.masks.boundaries import Documents
from ring_attention.masks.rules import Rule
from ring_attention.planning.shards import Shards
from ring_attention.transport import Transport
from ring_kernels.cache import Cache


@dataclass(eq=False)
class Sharding:
    """The inside of a `Ring`, which operators reach through its handle."""

    transport: Transport
    length: int
    positions: Shards
    documents: Documents | None
    strategy: str
    head_split: int
    layout: str  # Its name, or a tensor's checksum.
    check: bool
    mask: Rule | None = None
    peer_memory: bool = False
    notes: dict[str, Any] = field(default_factory=dict)

    # What this process has done with the ring. A pickle leaves these behind.
    jobs: Cache = field(default_factory=Cache, init=False)
    plans: Cache = field(default_factory=Cache, init=False)
    last_call_id: int | None = field(default=None, init=False)  # See `transport.check.calls`.

    def placement(self) -> dict[str, object]:
        """What decides the positions, in the words of an error about ranks that disagree."""
        return {
            "seq_len": self.length,
            "layout": self.layout,
            "the ring's cu_seqlens": self.documents,
            "the ring's mask": self.mask,
        }
