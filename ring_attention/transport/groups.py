"""Making process groups."""

from collections.abc import Sequence

import torch.distributed as dist

from ring_attention.torch_internals import group_timeout


def own_group(partition: Sequence[Sequence[int]]) -> dist.ProcessGroup:
    """Make a group of each list of ranks, on all ranks together, and return this rank's.

    The groups keep the world's timeout, where PyTorch would give them its default.
    """
    timeout = group_timeout(dist.group.WORLD)
    lists = [list(ranks) for ranks in partition]
    own, _ = dist.new_subgroups_by_enumeration(lists, timeout=timeout)
    assert isinstance(own, dist.ProcessGroup), "every rank is in some list"
    return own


def ring_group(ring_size: int) -> dist.ProcessGroup:
    """This rank's ring, when each `ring_size` neighbouring ranks of the world form one."""
    firsts = range(0, dist.get_world_size(), ring_size)
    return own_group([range(first, first + ring_size) for first in firsts])


def data_group(ring_size: int) -> dist.ProcessGroup:
    """The ranks that have this rank's place in each of those rings."""
    world = dist.get_world_size()
    return own_group([range(place, world, ring_size) for place in range(ring_size)])
