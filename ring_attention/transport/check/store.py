"""Announcements through a key-value store, for hosts that have no direct connections."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

import torch.distributed as dist

from ring_attention.transport.check.rendezvous import Member


class Board:
    """An all-gather of messages, in a few small requests a rank while all messages are equal.

    All ranks of a job share one server, which would take seconds if a thousand read each other's
    messages. So each adds `1 + (size + 1) * checksum` of its message to one total. The total's
    remainder by `size + 1` counts the ranks that have arrived, and the messages are equal if the
    total is `size` times a rank's own share. With 3 ranks and a checksum of 5, each adds 21: the
    totals 21, 42 and 63 leave remainders 1, 2 and 3, and 63 is 3 times 21.

    No one else may have used `store`.
    """

    def __init__(self, store: dist.Store, member: Member) -> None:
        self._store, self._member = store, member
        self._round = 0
        self._stale = member.rank  # The next round whose keys this rank deletes.

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, once all have given theirs."""
        store, size, number = self._store, self._member.size, self._round
        self._round += 1
        log, total = _keys(number)
        store.append(log, f"{self._member.rank} {message.hex()}\n")  # type: ignore[attr-defined]
        share = self._share(message)
        added = store.add(total, share)

        def complete() -> bool:
            nonlocal added
            if added % (size + 1) < size:
                added = store.add(total, 0)
            return added % (size + 1) == size

        self._member.poll(complete, lambda: self._absent(log))
        while self._stale < number:  # Every rank has finished the earlier rounds.
            for key in _keys(self._stale):
                with suppress(RuntimeError):  # Not every store can delete.
                    store.delete_key(key)
            self._stale += size
        if added == size * share:
            return [message] * size
        return [theirs for _, theirs in sorted(self._read(log).items())]

    def _share(self, message: bytes) -> int:
        """What this rank adds, with as long a checksum as an int64 total has room for."""
        base = self._member.size + 1
        checksum = int.from_bytes(hashlib.sha256(message).digest(), "big")
        return 1 + base * (checksum % (2**63 // base**2))

    def _read(self, log: str) -> dict[int, bytes]:
        lines = (line.split(" ") for line in self._store.get(log).decode().splitlines())
        return {int(rank): bytes.fromhex(message) for rank, message in lines}

    def _absent(self, log: str) -> Iterable[int]:
        return range(self._member.size) - self._read(log).keys()


def _keys(number: int) -> tuple[str, str]:
    return f"{number}/log", f"{number}/total"
