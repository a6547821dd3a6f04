"""Transports that put a whole ring on one device. Pass one to `Ring` as its group."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ring_attention.transport.base import Collect, Messages, Wait

Result = TypeVar("Result")
Boxes = list[list[queue.SimpleQueue[Any]]]  # By sender and receiver. `None` is a rank's failure.


class PeerFailedError(RuntimeError):
    """Another thread's rank raised."""


class Threaded:
    """A rank that is a thread, and runs while it holds `turn`.

    Data really moves, so results are right; times mean nothing.
    """

    def __init__(self, rank: int, mail: Boxes, notes: Boxes, turn: threading.Semaphore) -> None:
        self.rank, self.size, self._turn = rank, len(mail), turn
        self._mail, self._notes = mail, notes  # Tensors, and announcements.
        self._unread = 0
        self._exchanges = 0
        self.bytes_sent = 0

    def open(self, device: torch.device) -> bool:
        return False

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        number = self._exchanges = self._exchanges + 1
        for peer, x in sends:
            self._mail[self.rank][peer].put((number, x.clone()))
            self.bytes_sent += x.nbytes

        def wait() -> None:
            arrived = self._collect(self._mail, [peer for peer, _ in receives])
            for (peer, buffer), mail in zip(receives, arrived, strict=True):
                # NCCL would hang or corrupt memory on a message that is not paired exactly.
                if (mail[0], mail[1].shape, mail[1].dtype) != (number, buffer.shape, buffer.dtype):
                    raise RuntimeError(f"Ranks {peer} and {self.rank} differ at exchange {number}.")
                buffer.copy_(mail[1])

        return wait

    def announce(self, message: bytes) -> Collect:
        for box in self._notes[self.rank]:
            box.put(message)
        self._unread += 1

        def collect() -> list[bytes]:
            senders, self._unread = [*range(self.size)] * self._unread, 0
            return self._collect(self._notes, senders)[-self.size :]

        return collect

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


class Moment:
    """A point in the work queued on a device's current stream."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record(stream)
        self._host = time.perf_counter()

    def since(self, earlier: "Moment") -> float:
        """Seconds, once the device has passed both."""
        if earlier.event is None or self.event is None:
            return self._host - earlier._host
        return earlier.event.elapsed_time(self.event) / 1e3


class Exchange(NamedTuple):
    """What `Emulated` saw of one exchange."""

    senders: set[int]
    receivers: set[int]
    posted: Moment
    landed: Moment
    needed: Moment  # When the work that hides it was done.


class Emulated:
    """One rank by itself: each message it receives is a copy of as many bytes, on a side stream.

    What arrives is noise, so times and memory are right, and results mean nothing.
    """

    def __init__(self, rank: int, size: int, noise: dict[torch.dtype, Tensor]) -> None:
        self.rank, self.size, self._noise = rank, size, noise
        self._device = next(iter(noise.values())).device
        self._streams = None
        if self._device.type == "cuda":
            # Like NCCL's, the side stream has no priority over the kernels.
            self._streams = torch.cuda.current_stream(), torch.cuda.Stream()
        self.log: list[Exchange] = []

    def open(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def announce(self, message: bytes) -> Collect:
        return lambda: [message] * self.size

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        main, side = self._streams or (None, None)
        sends = [(peer, x.contiguous()) for peer, x in sends]
        posted = landed = Moment(self._device, main)
        if receives:
            if side is not None and posted.event is not None:
                side.wait_event(posted.event)
            with torch.cuda.stream(side):
                for _, x in receives:
                    x.view(-1).copy_(self._noise[x.dtype][: x.numel()])
            landed = Moment(self._device, side)

        def wait() -> None:
            needed = Moment(self._device, main)
            if main is not None and landed.event is not None and receives:
                main.wait_event(landed.event)
            senders, receivers = {peer for peer, _ in receives}, {peer for peer, _ in sends}
            self.log.append(Exchange(senders, receivers, posted, landed, needed))

        return wait
