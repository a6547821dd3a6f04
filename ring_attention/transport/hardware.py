"""What the planner needs to know of this rank's GPU, and the machine that all ranks' GPUs make."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ring_attention.planning.machine import Gpu, Links, Machine, machine_of

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_H100_NVLINKS = 18
# Over PCIe, NCCL gives a peer two channels, and a GPU moves about so many bytes a second.
_PCIE_CHANNELS, _PCIE_RATE = 2, 20e9
_OLDER_SPEED = 0.33  # Of an SM without Hopper's tensor cores, beside one with them.
_FOUR_NETWORK_CHANNELS = (2, 29)  # The first NCCL to give a peer four at 400 Gb/s, and not two.


class Description(NamedTuple):
    """One rank's GPU. It suits JSON."""

    node: str
    multiprocessors: int
    speed: float  # Of each, beside an H100's.
    nvlinks: int
    network_channels: int


def node_name() -> str:
    """The same for the ranks of one node. NCCL also adds the boot id, as pods may share a name."""
    try:
        return f"{socket.gethostname()} {_BOOT_ID.read_text().strip()}"
    except OSError:  # Only Linux has one.
        return socket.gethostname()


def describe(device: torch.device) -> Description:
    node = os.environ.get("NCCL_HOSTID") or node_name()
    default = Description(node, Gpu().multiprocessors, 1.0, _H100_NVLINKS, Links().network_channels)
    if device.type != "cuda" or not torch.cuda.is_available():
        return default
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return default._replace(multiprocessors=gpu.multi_processor_count)
    speed = 1.0 if gpu.major in (9, 10) else _OLDER_SPEED
    has_four = torch.distributed.is_nccl_available() and (
        torch.cuda.nccl.version() >= _FOUR_NETWORK_CHANNELS
    )
    nvlinks = _count_nvlinks(f"GPU-{gpu.uuid}")
    return Description(node, gpu.multi_processor_count, speed, nvlinks, 4 if has_four else 2)


@contextmanager
def open_nvml() -> Iterator[Any]:
    """NVML, or `None` where there is none. A question that it cannot answer ends the block."""
    try:
        import pynvml
    except ImportError:  # It is installed only on Linux, and no result depends on it.
        yield None
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    with suppress(pynvml.NVMLError):
        yield pynvml


def _count_nvlinks(uuid: str) -> int:
    """The GPU's active NVLinks. Where NVML does not say, it is taken to be an H100."""
    with open_nvml() as nvml:
        if nvml is not None:
            handle, count = nvml.nvmlDeviceGetHandleByUUID(uuid), 0
            for link in range(nvml.NVML_NVLINK_MAX_LINKS):
                with suppress(nvml.NVMLError):  # A link that the GPU lacks is an error.
                    state = nvml.nvmlDeviceGetNvLinkState(handle, link)
                    count += state == nvml.NVML_FEATURE_ENABLED
            return count
    return _H100_NVLINKS


def machine_from(ranks: Sequence[Description]) -> Machine:
    """The machine of these `ranks`, each of which is taken to be as weak as the weakest."""
    nodes, *columns = zip(*ranks, strict=True)
    weakest = Description("", *map(min, columns))
    h100, links = Gpu(), Links(network_channels=weakest.network_channels)
    gpu = h100.scaled(weakest.speed * weakest.multiprocessors / h100.multiprocessors)
    if weakest.nvlinks:
        links = links._replace(local=links.local * weakest.nvlinks / _H100_NVLINKS)
    else:
        links = links._replace(local=_PCIE_RATE, local_channels=_PCIE_CHANNELS)
    gpu = gpu._replace(multiprocessors=weakest.multiprocessors)
    return machine_of(nodes)._replace(gpu=gpu, links=links)
