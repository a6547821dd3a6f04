"""How long a process group waits for its ranks."""

from datetime import timedelta

import torch.distributed as dist


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    try:  # There is no public way to read it.
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return group.get_group_store().timeout  # type: ignore[attr-defined]
