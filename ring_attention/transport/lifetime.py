"""Freeing what was made for a process group when that group is destroyed."""

import weakref
from collections.abc import Callable

import torch.distributed as dist


def when_destroyed(group: dist.ProcessGroup, action: Callable[[], object]) -> None:
    """Run `action` when `destroy_process_group` removes `group`, or else when the process exits.

    PyTorch has no hook for that, and a weak reference to the group is of no use to a cache whose
    values refer to it. But PyTorch keeps the Python object of a group's store for exactly as long
    as the group is registered, so this watches that object. Do not keep it yourself: keep a
    `PrefixStore` over it.
    """
    store = weakref.ref(group.get_group_store())
    weakref.finalize(store() or group, action)
