"""`RingSampler`: a `DistributedSampler` that deals samples to rings."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from ring_attention.launch import World
from ring_attention.launchers import find_place


class RingSampler(DistributedSampler[Any]):
    """A `DistributedSampler` that gives all ranks of a ring the same samples.

    Like it, it repeats a few samples so that all rings get equally many, and shuffles anew after
    `set_epoch`.

    Args:
        dataset: The whole data set, the same on every rank.
        ring_size: The number of neighbouring ranks in a ring, which divides the number of
            processes. The default is all of them.
        options: `DistributedSampler`'s `shuffle`, `seed` and `drop_last`.

    Attributes:
        group: This rank's ring, for `Ring` or `hf.shard_batch`. All ranks make the sampler
            together, since the first one of a size makes the rings' groups.
    """

    def __init__(self, dataset: Dataset[Any], ring_size: int | None = None, **options: Any) -> None:
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if not dist.is_initialized() and find_place():
            raise ValueError(
                "The ranks have not met yet, so each would get all samples. Make the RingSampler "
                "after init_process_group or launch(), or with Lightning in train_dataloader()."
            )
        mesh = World(torch.device("cpu"), rank, size).mesh(ring_size)
        self.group = None if mesh is None else mesh.get_group("ring")
        ring_size = ring_size or size
        super().__init__(dataset, size // ring_size, rank // ring_size, **options)
