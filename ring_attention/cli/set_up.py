"""The software and the hardware of this rank, as a bug report needs them."""

import os
import platform
from importlib import metadata

import torch

from ring_attention.launch import World
from ring_attention.transport.hardware import node_name, open_nvml

_SETTINGS = (
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "CUDA_",
    "PYTORCH_",
    "TRITON_INTERPRET",
    "RING_ATTENTION_",
)


def versions() -> str:
    def version(package: str) -> str:
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return f"{package} not installed"

    kernels = map(version, ("triton", "nvidia-cudnn-frontend"))
    packages = version("ring-attention"), f"torch {torch.__version__}", *kernels
    return ", ".join([*packages, f"Python {platform.python_version()}", platform.platform()])


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    facts = [gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB"]
    if torch.version.hip:
        facts += [f"ROCm {torch.version.hip}"]
    else:
        facts += [f"sm_{gpu.major}{gpu.minor}", f"CUDA {torch.version.cuda}"]
        with open_nvml() as nvml:
            if nvml is not None:
                facts.append(f"driver {nvml.nvmlSystemGetDriverVersion()}")
    if torch.distributed.is_nccl_available():
        facts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    return ", ".join(facts)


def settings() -> str:
    """The variables that change how the ring or its kernels run."""
    found = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_SETTINGS)]
    return " ".join(sorted(found)) or "none"


def has_nvlink_to_all(world: World) -> bool:
    """Whether NVML reports NVLink between every two GPUs of each node. All ranks ask together."""
    if world.device.type != "cuda":
        return False
    node, gpu = node_name(), f"GPU-{torch.cuda.get_device_properties(world.device).uuid}"
    peers = {theirs for name, theirs in world.gather([node, gpu]) if name == node} - {gpu}
    linked = False
    with open_nvml() as nvml:
        if nvml is not None:
            own, *others = map(nvml.nvmlDeviceGetHandleByUUID, [gpu, *peers])
            kind = nvml.NVML_P2P_CAPS_INDEX_NVLINK
            states = {nvml.nvmlDeviceGetP2PStatus(own, other, kind) for other in others}
            linked = states <= {nvml.NVML_P2P_STATUS_OK}
    return all(world.gather(linked))
