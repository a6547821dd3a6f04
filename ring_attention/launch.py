"""Setting a process up, alone or under a launcher: its device, its process group, its teardown."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import data_group, per_group, ring_group, when_destroyed
from ring_attention.launchers import Place, find_place, meeting_point, warn_of_idle_tasks
from ring_attention.transport.check.hosts import Hosts
from ring_attention.transport.check.rendezvous import Member, meet
from ring_attention.transport.errors import LostPeerError, name_ranks
from ring_attention.transport.hardware import node_name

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
    """Pick this process's device, and join its job: on NCCL with GPUs, and otherwise on gloo.

    torchrun, srun or mpirun may have started the job. A rank takes the visible GPU of its local
    rank, or its only one. With fewer GPUs than ranks, ranks share them, which is correct but slow,
    and rank 0 warns. A process group that already exists is used as it is, and left standing.

    Args:
        device: One of `DEVICES`; `"auto"` is a CUDA device if there is one, and else the CPU.
        timeout: How long a rank waits for the others. The default is PyTorch's.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"PyTorch finds no {device} device here. Use the device 'auto' or 'cpu'.")

    exists = dist.is_available() and dist.is_initialized()
    place = None if exists else find_place()
    world = World(torch.device(device))
    if place is not None:
        world = _join(place, world.device, timeout)
    elif exists:
        world = World(world.device, dist.get_rank(), dist.get_world_size())
        if device == "cuda":
            _keep_or_take_gpu(world)
    else:
        warn_of_idle_tasks()
    if device == "cuda":
        world = replace(world, device=torch.device("cuda", torch.cuda.current_device()))
    yield world
    # Not after an error: tearing down can wait for ranks that are themselves waiting for this one,
    # whereas exiting makes the launcher stop them.
    if place is not None:
        dist.destroy_process_group()


def _join(place: Place, device: torch.device, timeout: timedelta | None) -> World:
    """Make the default group, and leave torchrun's variables for the libraries that read them."""
    rank, size, on_gpu = place.rank, place.size, device.type == "cuda"
    host, port = meeting_point(place)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR=host, MASTER_PORT=port)
    if on_gpu and place.local_rank is not None:
        _take_gpu(place.local_rank)
    patience = timeout or dist.default_pg_timeout
    try:
        store = _store_at(host, port, patience)
    except dist.DistError as error:
        raise LostPeerError(
            f"Rank {rank} of {size} could not meet the others at {host}, port {port}. All must "
            f"have started, that must be rank 0's host, and the port must be free. MASTER_ADDR and "
            f"MASTER_PORT choose others. ({str(error).splitlines()[0]})"
        ) from error
    # After a restart, torchrun's store still has the addresses of the ranks that it stopped, and
    # PyTorch would try to connect to those.
    member = Member(rank, size, patience.total_seconds())
    fresh = meet(dist.PrefixStore("ring_attention/launch", store), member)
    # NCCL reads neither the current GPU nor its environment before a group's first operation.
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)

    world = World(device, rank, size)
    neighbours = _neighbours(world)
    local_rank = neighbours.index(rank) if place.local_rank is None else place.local_rank
    os.environ["LOCAL_RANK"] = str(local_rank)
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(neighbours)))
    if on_gpu:
        _take_gpu(local_rank)
        sharing = _warn_of_shared_gpus(world)
        if rank in sharing:  # NCCL lets two ranks share a GPU only if they seem to be two hosts.
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        if sharing and len(neighbours) == size:
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return world


# Without torchrun, rank 0 is the store's server. That must outlive a launch, since a faster rank
# may already have connected for the next.
@functools.cache
def _store_at(host: str, port: str, timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store


def may_restart() -> bool:
    """Whether torchrun starts the ranks again if one fails."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def would_hang_on_restart() -> bool:
    """Whether the ranks met without `launch`, in a store that keeps their addresses for ever."""
    is_kept = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return may_restart() and is_kept and not _store_at.cache_info().currsize


def _keep_or_take_gpu(world: World) -> None:
    """For a group of the caller's. `init_process_group` leaves every rank on its first GPU."""
    assert dist.group.WORLD is not None
    bound = dist.group.WORLD.bound_device_id
    if bound is not None and bound.type == "cuda":
        torch.cuda.set_device(bound)
    has_chosen = bound is not None or torch.cuda.current_device() != 0
    if not any(world.gather(has_chosen)) and sharing_ranks(world):
        _take_gpu(_neighbours(world).index(world.rank))
    _warn_of_shared_gpus(world)


def _neighbours(world: World) -> list[int]:
    """The ranks on this node."""
    names = world.gather(node_name())
    return [rank for rank, name in enumerate(names) if name == names[world.rank]]


def _take_gpu(local_rank: int) -> None:
    torch.cuda.set_device(local_rank % torch.cuda.device_count())


def sharing_ranks(world: World) -> list[int]:
    """The ranks whose current GPU is also another's. All ranks ask together."""
    if world.device.type != "cuda":
        return []
    # A count of visible GPUs cannot tell a shared one from a launcher that shows each rank its own.
    gpus = world.gather(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
    users = Counter(gpus)
    return [rank for rank, gpu in enumerate(gpus) if users[gpu] > 1]


def _warn_of_shared_gpus(world: World) -> list[int]:
    sharing = sharing_ranks(world)
    if sharing and world.rank == 0:
        warnings.warn(
            f"Some GPUs serve several ranks ({name_ranks(sharing)}), which is correct but slow. "
            "Start one rank for each GPU, and let each see all GPUs of its node.",
            RuntimeWarning,
            stacklevel=1,
        )
    return sharing
