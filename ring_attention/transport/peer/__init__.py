"""Transfers between the GPUs of a node on their copy engines, which take no multiprocessor."""

from ring_attention.transport.peer.bookings import Booking, Exchange, Piece
from ring_attention.transport.peer.memory import PeerMemory, SharesMemory

__all__ = ["Booking", "Exchange", "PeerMemory", "Piece", "SharesMemory"]
