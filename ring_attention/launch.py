"""Setting a process up, alone or under torchrun: its device, its process group, its teardown."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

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
        """Every rank's `value`, which must suit JSON. PyTorch's own way needs NumPy and pickle."""
        if self.size == 1:
            return [value]
        data = json.dumps(value).encode()
        length = torch.tensor(len(data), device=self.device)
        dist.all_reduce(length, dist.ReduceOp.MAX)
        own = torch.tensor(list(data.ljust(int(length))), dtype=torch.uint8, device=self.device)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own)
        return [json.loads(bytes(row)) for row in torch.stack(gathered).tolist()]

    def agree(self, **values: Any) -> None:
        """Raise a `ValueError` on every rank unless all pass the same `values`."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs[name] != first[name]:
                    raise ValueError(
                        f"Ranks disagree on {name}: rank 0 has {first[name]} and rank {rank} has "
                        f"{theirs[name]}. Give every rank the same options and the same files."
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank a `ValueError` that any raises in this block, so that none hangs."""
        own = None
        try:
            yield
        except ValueError as error:
            own = error
        messages = self.gather(own and str(own))
        if own:
            raise own
        for rank, message in enumerate(messages):
            if message is not None:
                raise ValueError(f"On rank {rank}: {message}")

    def mesh(self, ring_size: int | None = None) -> DeviceMesh | None:
        """The ranks as data-parallel rings, with dimensions `"data"` and `"ring"`.

        Neighbouring ranks share a ring, and by default all do. One process has no mesh: `None`.
        """
        ring_size = self.size if ring_size is None else ring_size
        if ring_size < 1 or self.size % ring_size:
            raise ValueError(
                f"A ring size of {ring_size} does not divide the number of processes, {self.size}. "
                "Change it, or start a multiple of it with torchrun --nproc-per-node."
            )
        if self.size == 1:
            return None
        shape = (self.size // ring_size, ring_size)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "ring"))


@contextmanager
def launch(device: str = "auto", timeout: timedelta | None = None) -> Iterator[World]:
    """Pick this process's device and, under torchrun, join the job: NCCL on GPUs, otherwise gloo.

    With fewer GPUs than ranks, ranks share them, which is correct but slow. A process group that
    already exists is used as it is, and left standing.

    Args:
        device: One of `DEVICES`; `"auto"` is a CUDA device if there is one, and else the CPU.
        timeout: How long a rank waits for the others. The default is PyTorch's.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"PyTorch finds no {device} device here. Use the device 'auto' or 'cpu'.")

    joining = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if joining:
        if device == "cuda":
            _claim_gpu()
        dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timeout)
    chosen = torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)
    if dist.is_available() and dist.is_initialized():
        yield World(chosen, dist.get_rank(), dist.get_world_size())
    else:
        yield World(chosen)
    # Not after an error: tearing down can wait for ranks that are themselves waiting for this one,
    # whereas exiting makes torchrun stop them.
    if joining:
        dist.destroy_process_group()


def _claim_gpu() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % gpus)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_size > gpus:
        # NCCL lets two ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        if local_size == size:
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
