"""A pool of ranks on this machine: processes that start once, and then run many functions.

`ring-attention check --model`, the scripts and the tests all start their ranks here. A rank that
raises, dies or is late costs the whole pool, since the others may be waiting for it. The next call
then starts new processes.
"""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_HOST = "127.0.0.1"


class RankError(RuntimeError):
    """A rank raised, died or missed the deadline. If it raised, the cause holds its traceback."""


class _Failure(NamedTuple):
    summary: str
    traceback: str


class LocalRanks:
    """Processes of one thread each, whose first few form the default process group on request.

    Args:
        backend: `"gloo"`, or `"nccl"`, whose ranks share GPUs if there are too few.
        setup: Each new process first calls this with its rank.
        preload: Modules for a server to import once, from which the processes then fork in a
            moment. Without any, each process starts afresh.
        timeout: The seconds for which a rank waits for the others.
    """

    def __init__(
        self,
        backend: str = "gloo",
        setup: Callable[[int], None] | None = None,
        preload: Sequence[str] = (),
        timeout: float = 120,
    ) -> None:
        self.backend, self._timeout, self._preload = backend, timeout, list(preload)
        self._setup = setup or (take_gpu if backend == "nccl" else None)
        self._processes: list[Any] = []
        self._pipes: list[Any] = []
        self.size = 0  # Of the process group, or 0 if there is none.

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(
        self,
        size: int,
        function: Callable[..., Any],
        *args: Any,
        deadline: float | None = 120,
        last_dies: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Call the module-level `function` on `size` ranks, and return each rank's result.

        Each has `deadline` seconds to answer. With `last_dies`, the last rank is not waited for,
        its result is `None`, and all the processes are replaced afterwards.
        """
        while len(self._processes) < size:
            self._start(len(self._processes))
        if size != self.size:
            self.leave()
            # On a socket of its own making, the store would listen to other machines too.
            listener = socket.create_server((_HOST, 0))
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                _HOST, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            join = partial(_join, self.backend, port, size, timedelta(seconds=self._timeout))
            self._call([partial(join, rank) for rank in range(size)], deadline)
            self.size = size
        answers = self._call([partial(function, *args, **kwargs)] * size, deadline, last_dies)
        if last_dies:
            self.close()
        return answers

    def leave(self) -> None:
        """Destroy the default process group, so that the next `run` starts with a new one."""
        self._call([_leave] * self.size, self._timeout)
        self.size = 0

    def close(self) -> None:
        """End the processes."""
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes, self.size = [], [], 0

    def _start(self, rank: int) -> None:
        context: Any = multiprocessing.get_context("forkserver" if self._preload else "spawn")
        if self._preload:
            context.set_forkserver_preload(self._preload)
        here, there = context.Pipe()
        with there:
            process = context.Process(target=_serve, args=(there, rank, self._setup), daemon=True)
            process.start()
        self._processes.append(process)
        self._pipes.append(here)

    def _call(
        self, calls: Sequence[Callable[[], Any]], deadline: float | None, last_dies: bool = False
    ) -> list[Any]:
        """Give each rank its call, and collect the answers as they come."""
        began, answers, pending = time.monotonic(), [None] * len(calls), {}
        try:
            for rank, call in enumerate(calls):
                self._pipes[rank].send_bytes(pickle.dumps(call))
                pending[self._pipes[rank]] = rank
            if last_dies:
                pending.popitem()
            while pending:
                left = None if deadline is None else max(0, began + deadline - time.monotonic())
                if not (ready := wait(list(pending), left)):
                    late = ", ".join(map(str, pending.values()))
                    raise RankError(f"No answer came from rank {late} within {deadline:g} s.")
                rank = pending.pop(ready[0])
                answer = answers[rank] = pickle.loads(self._pipes[rank].recv_bytes())
                if isinstance(answer, _Failure):
                    cause = RuntimeError(answer.traceback)
                    raise RankError(f"Rank {rank} raised {answer.summary}") from cause
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise RankError(f"Rank {rank} died.") from None
            raise
        return answers


def take_gpu(rank: int) -> None:
    """Give this process a GPU. NCCL lets two ranks share one only if they seem to be two hosts."""
    host, index = divmod(rank, torch.cuda.device_count())
    torch.cuda.set_device(index)
    os.environ.update(NCCL_HOSTID=f"host{host}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _serve(pipe: Connection, rank: int, setup: Callable[[int], None] | None) -> None:
    torch.set_num_threads(1)
    if setup is not None:
        setup(rank)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            # The pipe's own pickler would share tensors' memory, which a killed rank takes along.
            answer = pickle.dumps(pickle.loads(request)())
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            answer = pickle.dumps(_Failure(f"{summary}: {error}", traceback.format_exc()))
        pipe.send_bytes(answer)


def _join(backend: str, port: int, size: int, timeout: timedelta, rank: int) -> None:
    store = dist.TCPStore(_HOST, port, timeout=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
