"""Freeing what was made for a process group when that group is destroyed."""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from ring_attention.transport.untraced import untraced

Value = TypeVar("Value")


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
