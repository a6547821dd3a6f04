"""Every use that the core makes of a private PyTorch name.

PyTorch may rename any of these. Each has a fallback that is slower or that refuses, and is never
wrong. `attention()` keeps working without any of them.
"""

import inspect
import traceback
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
except ImportError:

    class TorchDispatchMode:  # type: ignore[no-redef]
        def __init__(self) -> None:
            raise RuntimeError("This PyTorch has no dispatch modes. Pass keep_attention=False.")


def _assume_so() -> bool:
    return True


_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _assume_so)
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", _assume_so)
_profiler_enabled = getattr(torch.autograd, "_profiler_enabled", _assume_so)
_assert_async = getattr(torch, "_assert_async", None)


def dispatcher_is_watched() -> bool:
    """Whether a dispatch mode or a functorch transform may expect to see each operator."""
    return _dispatch_modes() > 0 or _transforms_active()


def forward_mode_is_on() -> bool:
    """Whether any tensor may carry a forward-mode tangent. Asking each tensor costs far more."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def profiler_is_on() -> bool:
    """Whether a profiler may be recording. An idle range would cost as much as a launch."""
    return _profiler_enabled()


def version_of(x: Tensor) -> int:
    """A number that grows whenever `x` is changed in place. The fallback never does."""
    return 0 if x.is_inference() else getattr(x, "_version", 0)


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of. The fallback knows of none."""
    return getattr(x, "_base", None)


def require(condition: Tensor, message: str) -> None:
    """Fail unless the one-element `condition` holds.

    On a GPU this is a device-side assertion, which is the only check that does not wait for the
    device. Elsewhere it is a `ValueError`.
    """
    if condition.is_cuda and _assert_async is not None:
        _assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def group_timeout(group: Any) -> timedelta:
    """How long a `ProcessGroup` waits for its ranks. The fallback is the timeout of its store."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return group.get_group_store().timeout


def group_named(name: str) -> Any:
    """This process's `ProcessGroup` with the `group_name` `name`, or `None` if none is found."""
    try:
        return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except (AttributeError, RuntimeError):
        return None


def gpu_backend_of(group: Any) -> object:
    """The backend that carries a `ProcessGroup`'s GPU tensors, or `None` if none is found."""
    try:
        return group._get_backend(torch.device("cuda"))
    except (AttributeError, RuntimeError):
        return None


def is_aborting_all_groups() -> bool:
    """Whether this thread is inside PyTorch's abort of the world. The fallback is no."""
    world = torch.distributed.group.WORLD
    return any(
        frame.f_code.co_name == "_abort_process_group"
        and frame.f_locals.get("group") in (None, world)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def can_drive(backend: Any) -> bool:
    """Whether the three functions below work on a bare backend's class, `ProcessGroupNCCL`."""
    return (
        hasattr(backend, "_start_coalescing")
        and hasattr(backend, "_end_coalescing")
        and hasattr(getattr(backend, "Options", None), "_timeout")
    )


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Give the backend that is made with `options` this `timeout`."""
    options._timeout = timeout


def start_coalescing(backend: Any) -> None:
    """Hold back the sends and receives that follow, until `end_coalescing`."""
    backend._start_coalescing()


def end_coalescing(backend: Any) -> "torch.distributed.Work":
    """Launch what was held back since `start_coalescing`, and return one work for all of it."""
    return backend._end_coalescing()
