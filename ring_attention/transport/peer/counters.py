"""The counters by which the ranks of a node order their copies.

They lie in host memory that all those ranks and their GPUs share. So a watchdog can read and write
them without the GPU, whose queues may all be stuck behind a wait. At 64 bits, none ever wraps.
"""

import ctypes
import enum
import mmap
import os
import tempfile
from pathlib import Path

import torch

from ring_attention.transport.peer.copy_engine import CopyEngine

_LINE = 128  # Bytes. Each counter has a cache line of its own.
_SHARED_FOLDER = Path("/dev/shm")
NEVER = 2**62  # Beyond the number of any exchange.


class Counter(enum.IntEnum):
    """What each rank has. All ranks of a node number its exchanges alike, from 1."""

    POSTED = 0  # By its GPU: the latest exchange for which its slots are free.
    SENT = 1  # By its GPU: the latest exchange whose copies it has finished.
    REFUSED = 2  # By its host: the first exchange that it will never post, or 0.
    DETACHED = 3  # By its host: whether it has let go of its peers' memory for good.


def create_file(ranks: int) -> str:
    """The path of new counters for so many ranks. Remove it once all have opened it."""
    folder = _SHARED_FOLDER if _SHARED_FOLDER.is_dir() else None
    with tempfile.NamedTemporaryFile(prefix="ring_attention-", dir=folder, delete=False) as file:
        pages = -(-(1 + ranks * len(Counter)) * _LINE // mmap.PAGESIZE)
        file.write(b"\1".ljust(pages * mmap.PAGESIZE, b"\0"))  # The first byte is `intact`.
    return file.name


class Counters:
    """The counters at `path`, for the rank that has this `place` among those of its node."""

    def __init__(self, path: str, place: int, engine: CopyEngine) -> None:
        self.place, self._engine = place, engine
        self._file = os.open(path, os.O_RDWR)
        self._page = mmap.mmap(self._file, 0)
        self._words = (ctypes.c_uint64 * (len(self._page) // 8)).from_buffer(self._page)
        self._at_lock(place, os.F_LOCK)  # The system unlocks it when this process ends.
        self._on_gpu = engine.register(ctypes.addressof(self._words), len(self._page))
        self.intact_on_gpu = self._on_gpu.view(torch.bool)[0]

    @property
    def intact(self) -> bool:
        """Whether no rank of the node has given up. Only then did all waits end in order."""
        return bool(self._words[0])

    def give_up(self) -> None:
        self._words[0] = 0

    def read(self, counter: Counter, place: int) -> int:
        return self._words[_offset(counter, place) // 8]

    def write(self, counter: Counter, place: int, value: int) -> None:
        self._words[_offset(counter, place) // 8] = value

    def address(self, counter: Counter, place: int) -> int:
        """Where the GPU finds it."""
        return self._on_gpu.data_ptr() + _offset(counter, place)

    def has_ended(self, place: int) -> bool:
        """Whether the process of another rank has ended, or has closed its counters."""
        try:
            self._at_lock(place, os.F_TEST)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._engine.unregister(ctypes.addressof(self._words))
        os.close(self._file)

    def _at_lock(self, place: int, command: int) -> None:
        os.lseek(self._file, place, os.SEEK_SET)
        os.lockf(self._file, command, 1)


def _offset(counter: Counter, place: int) -> int:
    return (1 + place * len(Counter) + counter) * _LINE
