"""How ranks reach each other: tensors between devices, and the ranks' check between hosts."""

from ring_attention.transport.base import Alone, LostPeerError, Transport, all_to_all
from ring_attention.transport.distributed import Group, connect

__all__ = ["Alone", "Group", "LostPeerError", "Transport", "all_to_all", "connect"]
