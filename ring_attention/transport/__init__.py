"""How ranks reach each other: tensors between devices, and the ranks' check between hosts."""

from ring_attention.groups import Group
from ring_attention.transport.base import Alone, LostPeerError, Transport, all_to_all
from ring_attention.transport.distributed import connect

__all__ = ["Alone", "Group", "LostPeerError", "Transport", "all_to_all", "connect"]
