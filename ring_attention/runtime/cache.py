"""Where plans and jobs are kept between calls."""

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

_BUDGET = 256 * 2**20  # Bytes.
_GROWTH = 4  # Kernels later hang tables on a plan, of about three times its own size.
_OVERHEAD = 64 * 2**10  # What any entry is charged for its key and its Python objects.
_ALWAYS_KEPT = 4  # So that layers whose masks alternate never plan twice, however long they are.


@dataclass(slots=True)
class _Entry:
    value: Any
    charge: int
    last_used: int


class Cache:
    """Values by key, within a budget of bytes. The least recently used make room for a new one.

    Threads may share it. Only `put` takes the lock, since `get` changes one integer and no more.
    """

    def __init__(self, budget: int = _BUDGET) -> None:
        self._budget = budget
        self._entries: dict[Hashable, _Entry] = {}
        self._charged = 0
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The value under `key`, or `None`."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = next(self._clock)
        return entry.value

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Keep `value`, which holds on to about `nbytes` bytes."""
        entry = _Entry(value, _GROWTH * nbytes + _OVERHEAD, next(self._clock))
        with self._lock:
            if key in self._entries:
                self._charged -= self._entries[key].charge
            self._entries[key] = entry
            self._charged += entry.charge
            while self._charged > self._budget and len(self._entries) > _ALWAYS_KEPT:
                stalest, _ = min(self._entries.items(), key=lambda item: item[1].last_used)
                self._charged -= self._entries.pop(stalest).charge
