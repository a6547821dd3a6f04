"""Making process groups, and breaking one that is beyond repair."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ring_attention.torch_internals import group_timeout

_UNUSED_TAG = 2**31 - 1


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


def cut_gloo(group: dist.ProcessGroup) -> None:
    """Close this rank's gloo connections, if `group` has any, so that peers stop waiting on them.

    gloo has no call for that, but it closes them when a wait times out.
    """
    if "cpu:gloo" not in dist.get_backend_config(group):
        return
    never_sent = [torch.empty(1, device="cpu")]
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv(never_sent, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
