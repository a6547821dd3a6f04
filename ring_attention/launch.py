"""Setting a process up, alone or under torchrun: its device, its process group, its teardown."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import data_group, per_group, ring_group, when_destroyed
from ring_attention.transport.check.hosts import Hosts
from ring_attention.transport.check.rendezvous import Member, meet

DEVICES = ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class World:
    """This process's device, and its place among all the processes of the job."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def say(self, message: str) -> None:
        """Print `message` once for the whole job."""
        if self.rank == 0:
            print(message, flush=True)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which must suit JSON. It does not wait for the device."""
        return self._gather("World.gather()", value)

    def agree(self, **values: Any) -> None:
        """Raise a `ValueError` on every rank unless all pass the same `values`."""
        first, *others = self._gather("World.agree()", values)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if theirs.get(name) != first.get(name):
                    raise ValueError(
                        f"Ranks disagree on {name}: rank 0 has {first.get(name)} and rank {rank} "
                        f"has {theirs.get(name)}. Give every rank the same options and the same "
                        "files."
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank a `ValueError` that any raises in this block, so that none hangs."""
        try:
            yield
        except ValueError as error:
            self._gather("World.together()", str(error))
            raise
        for rank, message in enumerate(self._gather("World.together()", None)):
            if message is not None:
                raise ValueError(f"On rank {rank}: {message}")

    def mesh(self, ring_size: int | None = None) -> DeviceMesh | None:
        """The ranks as data-parallel rings, with dimensions `"data"` and `"ring"`.

        Neighbouring ranks share a ring, and by default all do. The groups keep the world's timeout.
        Calls with one `ring_size` share them. One process has no mesh: `None`.
        """
        ring_size = self.size if ring_size is None else ring_size
        if ring_size < 1 or self.size % ring_size:
            raise ValueError(
                f"A ring size of {ring_size} does not divide the number of processes, {self.size}. "
                "Change it, or start a multiple of it with torchrun --nproc-per-node."
            )
        if self.size == 1:
            return None
        ranks = torch.arange(self.size, device="cpu").view(-1, ring_size)
        assert dist.group.WORLD is not None
        made = _mesh_groups(dist.group.WORLD)
        if ring_size not in made:
            made[ring_size] = [data_group(ring_size), ring_group(ring_size)]
            for group in made[ring_size]:
                when_destroyed(group, lambda: made.pop(ring_size, None))
        groups = made[ring_size]
        return DeviceMesh.from_group(
            groups, self.device.type, ranks, mesh_dim_names=("data", "ring")
        )

    def flat_mesh(self) -> DeviceMesh | None:
        """All ranks in one dimension, as FSDP wants them, on the world's own group and timeout.

        One process has no mesh: `None`.
        """
        if self.size == 1:
            return None
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, self.device.type)

    def _gather(self, operation: str, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        assert dist.group.WORLD is not None
        return _world_hosts(dist.group.WORLD).gather(operation, value)


# These announcements are apart from those of rings, so that they can report a ring's failure.
_world_hosts = per_group(lambda group: Hosts(group, "world"), Hosts.close)
# A group holds threads and connections until it is destroyed, so each world makes them only once.
_mesh_groups = per_group(lambda world: dict[int, list[dist.ProcessGroup]]())


@contextmanager
def launch(device: str = "auto", timeout: timedelta | None = None) -> Iterator[World]:
    """Pick this process's device and, under torchrun, join the job: NCCL on GPUs, otherwise gloo.

    A rank takes the visible GPU of its local rank, or its only one. With fewer GPUs than ranks,
    ranks share them, which is correct but slow. A process group that already exists is used as it
    is, and left standing.

    Args:
        device: One of `DEVICES`; `"auto"` is a CUDA device if there is one, and else the CPU.
        timeout: How long a rank waits for the others. The default is PyTorch's.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"PyTorch finds no {device} device here. Use the device 'auto' or 'cpu'.")

    joining = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if joining and device == "cuda":
        _join_on_gpu(timeout)
    elif joining:
        _join("gloo", timeout)
    chosen = torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)
    if dist.is_available() and dist.is_initialized():
        yield World(chosen, dist.get_rank(), dist.get_world_size())
    else:
        yield World(chosen)
    # Not after an error: tearing down can wait for ranks that are themselves waiting for this one,
    # whereas exiting makes torchrun stop them.
    if joining:
        dist.destroy_process_group()


def _join(backend: str, timeout: timedelta | None) -> None:
    patience = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    # After a restart, torchrun's store still has the addresses of the ranks that it stopped, and
    # PyTorch would try to connect to those.
    member = Member(rank, size, patience.total_seconds())
    fresh = meet(dist.PrefixStore("ring_attention/launch", store), member)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)


def _join_on_gpu(timeout: timedelta | None) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    index = int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    # NCCL does not read its environment before a group's first operation.
    _join("nccl", timeout)

    # A count of visible GPUs cannot tell a shared one from a launcher that shows each rank its own.
    gpu = str(torch.cuda.get_device_properties(index).uuid)
    gpus = World(torch.device("cuda", index), rank, size).gather(gpu)
    if gpus.count(gpu) > 1:
        # NCCL lets two ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    if len(set(gpus)) < size and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == size:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
