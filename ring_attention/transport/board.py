"""Messages between hosts, through a key-value store."""

import hashlib
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from ring_attention.transport.base import Collect, lost_peer


class Board:
    """`announce` on a key-value store, in a few small requests a rank while all messages are equal.

    All ranks of a job share one server, which would take seconds if a thousand read each other's
    messages. So each adds its message's checksum to one total, whose remainder counts the ranks.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        # An earlier group of the same name may have left its last keys in this store.
        self._prefix = f"ring_attention/{(store.add('ring_attention/joined', 1) - 1) // size}"
        self._turn, self._stale = 0, rank  # Ranks take turns to delete old keys.

    def announce(self, message: bytes) -> Collect:
        store, size, turn = self._store, self._size, self._turn
        self._turn += 1
        log, total, complete = self._keys(turn)
        store.append(log, f"{self._rank} {message.hex()}\n")  # type: ignore[attr-defined]
        share = self._share(message)
        added = store.add(total, share)
        if last := added % (size + 1) == size:
            store.set(complete, "yes")

        def collect() -> list[bytes]:
            try:
                if not last:
                    store.wait([complete], self._timeout)
                equal = (added if last else store.add(total, 0)) == size * share
            except RuntimeError as error:
                raise lost_peer(self._rank, self._absent(log), error) from error
            while self._stale < turn:  # Every rank is now past those.
                for key in self._keys(self._stale):
                    store.delete_key(key)
                self._stale += size
            return [message] * size if equal else [x for _, x in sorted(self._read(log).items())]

        return collect

    def _keys(self, turn: int) -> list[str]:
        return [f"{self._prefix}/{turn}/{name}" for name in ("log", "total", "complete")]

    def _share(self, message: bytes) -> int:
        """1, plus `size + 1` times as long a checksum as an int64 total has room for."""
        checksum = int.from_bytes(hashlib.sha256(message).digest(), "big")
        return 1 + (self._size + 1) * (checksum % (2**63 // (self._size + 1) ** 2))

    def _read(self, log: str) -> dict[int, bytes]:
        lines = (line.split(" ") for line in self._store.get(log).decode().splitlines())
        return {int(rank): bytes.fromhex(message) for rank, message in lines}

    def _absent(self, log: str) -> Iterable[int]:
        try:
            return range(self._size) - self._read(log).keys()
        except RuntimeError:  # The store has died with the rank that held it.
            return []
