"""Transfers between the GPUs of a node on their copy engines, which take no multiprocessor."""

from ring_attention.transport.peer.memory import Booking, Exchange, PeerMemory, Piece, SharesMemory

__all__ = ["Booking", "Exchange", "PeerMemory", "Piece", "SharesMemory"]
