"""A whole ring in one process, with a thread for each rank. Pass a `Threaded` to `Ring`."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ring_attention.planning.program import Manner
from ring_attention.transport.base import PLAIN, Messages, Transport, mark_stream
from ring_attention.transport.check.agreement import Collect, Wait

Result = TypeVar("Result")
Boxes = list[list[queue.SimpleQueue[Any]]]  # By sender and receiver. `None` is a rank's failure.


class PeerFailedError(RuntimeError):
    """Another thread's rank raised."""


class _Parcel(NamedTuple):
    """A message's copy. A pass may post it on another stream than the one on which it waits."""

    data: Tensor
    copied: torch.Event | None

    def open(self) -> Tensor:
        """The data, for work on the current stream."""
        if self.copied is not None:
            stream = torch.accelerator.current_stream(self.data.device)
            stream.wait_event(self.copied)
            self.data.record_stream(stream)
        return self.data


class Threaded(Transport):
    """A rank that is a thread, and runs while it holds `turn`.

    Data really moves, so results are right; times mean nothing.
    """

    def __init__(self, rank: int, mail: Boxes, notes: Boxes, turn: threading.Semaphore) -> None:
        super().__init__(rank, len(mail))
        self._turn = turn
        self._mail, self._notes = mail, notes  # Parcels, and announcements.
        self._unread = 0
        self._posted: list[Messages] = []  # Receives that have not been waited for.
        self.bytes_sent = 0

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        parcels = [_Parcel(x.clone(), mark_stream(x.device)) for _, x in sends]
        for (peer, x), parcel in zip(sends, parcels, strict=True):
            self._mail[self.rank][peer].put(parcel)
            self.bytes_sent += x.nbytes
        self._posted.append(receives)

        def wait() -> None:
            while parcels:  # Only then may their sources be overwritten.
                parcels.pop().open()
            # Messages match in the order of posting, whichever exchange is waited for first.
            while any(earlier is receives for earlier in self._posted):
                self._receive(self._posted.pop(0))

        return wait

    def announce(self, message: bytes) -> Collect:
        for box in self._notes[self.rank]:
            box.put(message)
        self._unread += 1

        def collect() -> list[bytes]:
            senders, self._unread = [*range(self.size)] * self._unread, 0
            return self._collect(self._notes, senders)[-self.size :]

        return collect

    def _receive(self, receives: Messages) -> None:
        arrived = self._collect(self._mail, [peer for peer, _ in receives])
        for (peer, buffer), x in zip(receives, map(_Parcel.open, arrived), strict=True):
            # NCCL would hang or corrupt memory on a message that is not paired exactly.
            if (x.shape, x.dtype) != (buffer.shape, buffer.dtype):
                raise RuntimeError(f"Rank {self.rank} expects another message from rank {peer}.")
            buffer.copy_(x)

    def _collect(self, boxes: Boxes, senders: list[int]) -> list[Any]:
        arrived = []
        self._turn.release()
        try:
            for peer in senders:
                arrived.append(boxes[peer][self.rank].get(timeout=300))
                if arrived[-1] is None:
                    raise PeerFailedError
        finally:
            self._turn.acquire()
        return arrived


def run_threads(size: int, function: Callable[[Threaded], Result]) -> list[Result]:
    """Each rank's result of `function`, in a ring of `size` threads."""
    mail: Boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    notes: Boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    turn = threading.Semaphore()

    def run(rank: int) -> Result:
        try:
            # Autograd has one thread for each GPU, in which ranks could not wait for each other.
            with turn, torch.autograd.set_multithreading_enabled(False):
                return function(Threaded(rank, mail, notes, turn))
        except BaseException:
            for box in (*mail[rank], *notes[rank]):
                box.put(None)
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:
        if not isinstance(future.exception(), PeerFailedError):
            future.result()
    if not all(box.empty() for row in mail for box in row):
        raise RuntimeError("A message was sent and never received.")
    return [future.result() for future in futures]
