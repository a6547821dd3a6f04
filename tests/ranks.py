"""Real processes that start once and run many tests. See the `ranks` fixture."""

import datetime
import multiprocessing
import os
import pickle
import time
import traceback
from contextlib import closing
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class Ranks:
    """A pool of processes whose first `size` form the default process group on request.

    Each process starts by the `method` of `multiprocessing`, and first calls `setup` with its rank.
    """

    def __init__(self, backend="gloo", method="spawn", setup=None):
        self.backend, self._method = backend, method
        self._setup = setup or (take_gpu if backend == "nccl" else None)
        self._workers = []
        self._size = 0

    def run(self, size, function, *args, deadline=120, last_dies=False, **kwargs):
        """Call the module-level `function` on `size` ranks, and return each rank's result.

        Any rank's exception, or the deadline, fails the test and replaces the processes. With
        `last_dies`, the last rank is not waited for, and all are replaced afterwards.
        """
        context = multiprocessing.get_context(self._method)
        while len(self._workers) < size:
            here, there = context.Pipe()
            rank = len(self._workers)
            process = context.Process(target=_serve, args=(there, rank, self._setup), daemon=True)
            process.start()
            self._workers.append((process, here))
        end = time.monotonic() + deadline
        if size != self._size:
            self.leave()
            self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            self._call(size, _join, (self.backend, self._store.port, size), {}, end)
            self._size = size
        answers = self._call(size, function, args, kwargs, end, last_dies)
        if last_dies:
            self.close()
        return answers

    def leave(self):
        """Destroy the default process group, so that the next `run` starts with a new one."""
        self._call(self._size, _leave, (), {}, time.monotonic() + 120)
        self._size = 0

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._size = [], 0

    def _call(self, size, function, args, kwargs, end, last_dies=False):
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:size])}
        answers = [None] * size
        try:
            for pipe in pending:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            if last_dies:
                pending.popitem()
            while pending:
                ready = wait(list(pending), max(0, end - time.monotonic()))
                assert ready, f"ranks {sorted(pending.values())} missed the deadline"
                for pipe in ready:
                    rank = pending.pop(pipe)
                    failure, answers[rank] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {rank} of {size} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return answers


def forked_ranks(setup=None):
    """A pool on gloo for tests that lose a rank, since its processes are replaced in a moment."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
    return closing(Ranks("gloo", "forkserver", setup))


def take_gpu(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # NCCL lets two ranks share a GPU only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _serve(pipe, rank, setup):
    torch.set_num_threads(1)
    os.environ["TEST_RANK"] = str(rank)
    if setup is not None:
        setup(rank)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            answer = pickle.dumps((None, function(*args, **kwargs)))
        except EOFError:
            return
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)


def _join(backend, port, size):
    rank = int(os.environ["TEST_RANK"])
    timeout = datetime.timedelta(seconds=120)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _leave():
    if dist.is_initialized():
        dist.destroy_process_group()
