"""Caches of what calls prepare: plans, jobs and launches. The least recently used make room.

A warm call is bound by the host, and looks up its job and then each of its launches.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from cachetools import LRUCache

from ring_kernels.band import Band

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

LAUNCHES_PER_BAND = 64
_GROWTH = 4  # Kernels later hang tables on a plan, of about three times its own size.
_OVERHEAD = 64 * 2**10  # What any entry is charged for its key and its Python objects.


class _Entry(NamedTuple):
    value: Any
    charge: int


class Cache:
    """Values by key, within a `budget` of bytes. Threads may share it.

    The `always_kept` last used stay whatever their size, so that layers whose masks alternate never
    plan twice, however long they are. With a budget of 0, the cache holds just that many.
    """

    def __init__(self, budget: int = 256 * 2**20, always_kept: int = 4) -> None:
        self._budget, self._always_kept = budget, always_kept
        # With a limit of its own, it would reject a value that is larger than the budget.
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(math.inf, attrgetter("charge"))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The value under `key`, or `None`."""
        try:
            with self._lock:
                return self._entries[key].value  # Its `get` would hash the key once more.
        except KeyError:
            return None

    def put(self, key: Hashable, value: Any, nbytes: int = 0) -> None:
        """Keep `value`, which holds on to about `nbytes` bytes."""
        with self._lock:
            self._entries[key] = _Entry(value, _GROWTH * nbytes + _OVERHEAD)
            while self._entries.currsize > self._budget and len(self._entries) > self._always_kept:
                self._entries.popitem()


class LaunchCache(Generic[Key, Value]):
    """A GPU backend's launches, so that a warm step only fills in addresses.

    They are the results of `prepare(band, key)`, which must not refer to the band, and are freed
    with it.
    """

    def __init__(self, prepare: Callable[[Band, Key], Value]) -> None:
        self._prepare = prepare
        self._by_band: weakref.WeakKeyDictionary[Band, Cache] = weakref.WeakKeyDictionary()

    def get(self, band: Band, key: Key, on_gpu: bool = True) -> Value:
        # A CUDA graph needs tables that are never freed, and a counter of work items of its own.
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return self._prepare(band, key)
        launches = self._by_band.get(band)
        if launches is None:
            launches = self._by_band[band] = Cache(budget=0, always_kept=LAUNCHES_PER_BAND)
        launch = launches.get(key)
        if launch is None:
            launch = self._prepare(band, key)
            launches.put(key, launch)
        return launch


def cache_folder() -> Path:
    """Where binaries and the results of trials outlast a process. It may be missing or locked."""
    if chosen := os.environ.get("RING_ATTENTION_CACHE"):
        return Path(chosen)
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ring-attention"
    )


def current_stream(index: int) -> int:
    """The driver's handle of PyTorch's current stream on GPU `index`: part of a launch's key."""
    return torch.accelerator.current_stream(index).native_handle  # type: ignore[attr-defined]
