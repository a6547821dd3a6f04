"""Which ranks form an accelerator's rings, and the groups over which they communicate."""

import warnings
from typing import NamedTuple

import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed import ProcessGroup

from ring_attention.groups import Group, strided_group
from ring_attention.launch import World, would_hang_on_restart
from ring_attention.launchers import find_place


class Rings(NamedTuple):
    """The rings, as one rank sees them. In one process, all the groups are `None`."""

    size: int  # The number of ranks over which a sequence is spread.
    number: int  # How many rings there are, and so how many batches at a time.
    own: int  # Which of them this rank is in.
    group: ProcessGroup | None = None  # The ranks over which this rank's sequences are spread.
    batch_group: ProcessGroup | None = None  # All those that need this rank's batch.
    data_group: ProcessGroup | None = None  # This rank, and its like in each other ring, in order.
    loss_group: Group = None  # Those whose gradients are averaged, where `None` is the world.
    tp_rank: int = 0  # Its place among the tensor-parallel ranks, which all hold the same shard.


def tp_size_of(accelerator: Accelerator) -> int:
    """The number of neighbouring ranks that share each weight matrix, and so need equal tokens."""
    config = accelerator.parallelism_config
    return config.tp_size if config else 1


def form_rings(accelerator: Accelerator, ring_size: int | None) -> Rings:
    """Rings of `ring_size` neighbouring ranks, or one of all. All ranks call this together.

    With tensor parallelism, the ranks form a grid of `(rings, ring_size, tp_size)`.
    """
    state, tp_size = accelerator.state, tp_size_of(accelerator)
    world = World(state.device, state.process_index, state.num_processes)
    _check_all_are_counted(world.size)
    places = world.size // tp_size
    size = places if ring_size is None else ring_size
    if not isinstance(size, int) or size < 1 or places % size:
        counted = "processes" if tp_size == 1 else "tensor-parallel groups"
        raise ValueError(
            f"ring_size is {ring_size!r}. Pass a divisor of the number of {counted}, {places}, "
            "and start them with torchrun."
        )
    if (mesh := world.mesh(size * tp_size)) is None:
        return Rings(size=1, number=1, own=0)
    if would_hang_on_restart():
        warnings.warn(
            "If torchrun restarts these ranks, they may look for each other at their old addresses "
            "and hang. Enter ring_attention.launch.launch() before you make TrainingArguments or "
            "an accelerator.",
            RuntimeWarning,
            stacklevel=1,
        )
    batch_group = mesh.get_group("ring")
    return Rings(
        size=size,
        number=places // size,
        own=world.rank // (size * tp_size),
        group=batch_group if tp_size == 1 else strided_group(size, tp_size),
        batch_group=batch_group,
        data_group=mesh.get_group("data"),
        loss_group=None if tp_size == 1 else strided_group(places, tp_size),
        tp_rank=world.rank % tp_size,
    )


def _check_all_are_counted(counted: int) -> None:
    """accelerate knows few launchers, and would otherwise run each rank as a job of its own."""
    fix = (
        "Start them with torchrun, or enter ring_attention.launch.launch() first. Without GPUs, "
        "pass use_cpu=True to TrainingArguments or cpu=True to the accelerator, and leave out "
        "DeepSpeed."
    )
    if dist.is_initialized():
        if (size := dist.get_world_size()) != counted:
            raise ValueError(f"There are {size} ranks, but accelerate counts {counted}. {fix}")
    elif place := find_place():
        raise ValueError(
            f"{place.launcher.name} started {place.size} ranks, but they have not met, so each "
            f"would train on its own. {fix} If you do want separate jobs, unset "
            f"{place.launcher.size} in each."
        )
