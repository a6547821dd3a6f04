"""A NCCL communicator of the ring's own, set up so that its transfers run beside the kernels."""

import sys
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention import torch_internals
from ring_attention.planning.machine import CHANNELS
from ring_attention.transport.base import Messages

# A send's kernel ends once NCCL's proxy thread has its bytes, and only `shutdown` waits until they
# have left the node. A process that ends gives its peers so many seconds to take them.
_LAST_BYTES = 30.0


def can_make_communicator() -> bool:
    """Whether this PyTorch has all that `Communicator` uses."""
    return dist.is_nccl_available() and torch_internals.can_drive(dist.ProcessGroupNCCL)


class Communicator:
    """`size` ranks that meet in `store`. Only they take part in making it, at any time.

    `new_group` would not do: it names a group by counting the groups that the process has made,
    and ranks may have made different numbers.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, channels: int = CHANNELS
    ) -> None:
        # With priority, a transfer takes the first SMs that a kernel's blocks leave.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        # By default NCCL launches clusters of four blocks, which need four free SMs in one GPC.
        # The SMs that a kernel leaves spare are scattered, so the transfer would wait for its end.
        options.config.cga_cluster_size = 1
        # Planning must know how many SMs a transfer takes. See `planning.machine`.
        options.config.min_ctas = options.config.max_ctas = channels
        torch_internals.set_timeout(options, timeout)
        self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
        self._size = size
        self._devices: set[torch.device] = set()
        self._aborted = False

    def connect(self, device: torch.device) -> None:
        """Set NCCL up on `device`. All ranks do so together, so that later only some need to."""
        if device not in self._devices:
            self._backend.eager_connect_single_device(device)
            self._devices.add(device)
            self.device, self._empty = device, torch.empty(0, dtype=torch.uint8, device=device)

    def exchange(self, sends: Messages, receives: Messages) -> dist.Work:
        """Start all the messages in one kernel, behind the work on the current stream."""
        backend = self._backend
        torch_internals.start_coalescing(backend)
        try:
            for peer, buffer in receives:
                backend.recv([buffer], peer, 0)  # type: ignore[attr-defined]
            for peer, buffer in sends:
                backend.send([buffer], peer, 0)  # type: ignore[attr-defined]
        finally:  # Otherwise NCCL would hold back this thread's later calls too, on any group.
            work = torch_internals.end_coalescing(backend)
        return work

    def all_to_alls(self, sends: Messages, receives: Messages, count: int) -> dist.Work:
        """`exchange`, as `count` all-to-alls that all ranks make. That costs the host far less.

        The first message between two ranks goes in the first, and so on. Empty ones fill the gaps.
        """
        calls = list(zip(*(self._by_peer(x, count) for x in (receives, sends)), strict=True))
        backend = self._backend
        if count == 1:
            return backend.alltoall(*calls[0])  # type: ignore[attr-defined]
        torch_internals.start_coalescing(backend)  # A second kernel would find no SM free.
        try:
            for call in calls:
                backend.alltoall(*call)  # type: ignore[attr-defined]
        finally:
            work = torch_internals.end_coalescing(backend)
        return work

    def _by_peer(self, messages: Messages, count: int) -> list[list[Tensor]]:
        lists = [[self._empty] * self._size for _ in range(count)]
        taken = [0] * self._size
        for peer, x in messages:
            lists[taken[peer]][peer] = x
            taken[peer] += 1
        return lists

    def abort(self) -> None:
        """End all transfers now. Streams go on with whatever had arrived, here and on peers."""
        if not self._aborted:
            self._aborted = True
            self._backend.abort()

    def close(self, failed: bool = False) -> None:
        """Free NCCL's memory and threads. If the group has `failed`, wait for no other rank."""
        # PyTorch's watchdog bounds the wait for a transfer. But after a crash, nothing that the
        # process still owes matters, and a transfer may be waiting for a rank that died.
        exiting = not threading.main_thread().is_alive()
        crashed = exiting and (failed or hasattr(sys, "last_value"))
        for device in () if crashed or self._aborted else self._devices:
            try:
                torch.cuda.synchronize(device)
            except RuntimeError:  # The GPU has faulted, so nothing more will leave it.
                failed = True
        if failed or crashed or self._aborted:
            self.abort()
        elif exiting:
            # `shutdown` also waits for the ranks that send through this one's network card, and
            # they may be waiting for this rank, if it leaves in the middle of the job.
            side_by_side([self._backend.shutdown], _LAST_BYTES)
        else:
            self._backend.shutdown()


def side_by_side(actions: Iterable[Callable[[], object]], seconds: float | None = None) -> None:
    """Run each of the `actions` on a thread, and wait for at most so many `seconds` for each."""
    threads = []
    for action in actions:
        thread = threading.Thread(target=action, name="ring_attention NCCL", daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # Some releases of Python 3.12 start no thread at exit.
            action()
    for thread in threads:
        thread.join(seconds)
