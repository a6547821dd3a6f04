"""PyTorch's process groups: making those of rings, and keeping a value while a group lives."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ring_attention import patching
from ring_attention.torch_helpers import untraced
from ring_attention.torch_internals import gpu_backend_of, group_timeout, is_aborting_all_groups

Group = dist.ProcessGroup | DeviceMesh | None
Value = TypeVar("Value")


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


def strided_group(size: int, stride: int) -> dist.ProcessGroup:
    """This rank's group, when each `size` ranks that are `stride` apart form one. It is cached."""
    assert dist.group.WORLD is not None
    made, key = _strided_groups(dist.group.WORLD), (size, stride)
    if key not in made:
        span = size * stride
        firsts = [rank for rank in range(dist.get_world_size()) if rank % span < stride]
        made[key] = own_group([range(first, first + span, stride) for first in firsts])
        when_destroyed(made[key], lambda: made.pop(key))
    return made[key]


def groups_of(group: Group) -> list[dist.ProcessGroup | None]:
    """The groups to communicate over in turn: one for each dimension of a mesh."""
    return [*group.get_all_groups()] if isinstance(group, DeviceMesh) else [group]


def per_group(
    make: Callable[[dist.ProcessGroup], Value],
    close: Callable[[Value], object] = lambda value: None,
) -> Callable[[dist.ProcessGroup], Value]:
    """`make`, cached for each group. When a group is destroyed, its value is closed and dropped."""
    values: dict[dist.ProcessGroup, Value] = {}
    lock = threading.RLock()

    @untraced
    def value_of(group: dist.ProcessGroup) -> Value:
        with lock:
            if group not in values:
                values[group] = make(group)
                when_destroyed(group, lambda: close(values.pop(group)))
            return values[group]

    return value_of


def when_destroyed(group: dist.ProcessGroup, action: Callable[[], object]) -> None:
    """Run `action` when `destroy_process_group` removes `group`, or else when the process exits.

    PyTorch has no hook for that, and a weak reference to the group is of no use to a cache whose
    values refer to it. But PyTorch keeps the Python object of a group's store for exactly as long
    as the group is registered, so this watches that object. Do not keep it yourself: keep a
    `PrefixStore` over it.
    """
    store = weakref.ref(group.get_group_store())
    weakref.finalize(store() or group, action)


def when_aborted(group: dist.ProcessGroup, action: Callable[[], object]) -> None:
    """Run `action` just before `group` or its NCCL backend is aborted, or all groups are."""
    patching.precede_abort(dist.ProcessGroup, _before_abort)
    if dist.is_nccl_available():
        patching.precede_abort(dist.distributed_c10d.ProcessGroupNCCL, _before_abort)
    _abort_actions[group] = action
    when_destroyed(group, lambda: _abort_actions.pop(group, None))


def _before_abort(target: object) -> None:
    # The first group to be aborted may have kernels that are queued behind any other's.
    all_of_them = is_aborting_all_groups()
    for group in list(_abort_actions):
        is_hit = all_of_them or target is group or target is gpu_backend_of(group)
        if is_hit and (action := _abort_actions.pop(group, None)):
            action()


_abort_actions: dict[dist.ProcessGroup, Callable[[], object]] = {}
_strided_groups = per_group(lambda world: dict[tuple[int, int], dist.ProcessGroup]())
