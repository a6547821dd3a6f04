"""How ranks reach each other: tensors between devices, and the ranks' check between hosts."""

from ring_attention.transport.base import Alone, Transport, all_to_all
from ring_attention.transport.distributed import connect
from ring_attention.transport.errors import LostPeerError

__all__ = ["Alone", "LostPeerError", "Transport", "all_to_all", "connect"]
