"""Who makes a call on a group: which process, which thread, and inside which autograd function."""

import inspect
import os
import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch.autograd.function import FunctionCtx
from torch.utils.data import get_worker_info
from torch.utils.module_tracker import ModuleTracker

from ring_attention.transport import Transport

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_FOREIGN = "Dummy-"  # What Python calls any thread that `threading` did not start.


class Callers:
    """What this process remembers of the callers of one group."""

    def __init__(self) -> None:
        self._process = os.getpid() if get_worker_info() is None else None
        self._names: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()
        # The threads that were alive when another of their name made its first call.
        self._rivals: WeakSet[threading.Thread] = WeakSet()
        # The tickets of the calls that were made in the forward pass of an autograd function.
        self.tickets: WeakKeyDictionary[FunctionCtx, list[int]] = WeakKeyDictionary()

    def is_forked(self) -> bool:
        """Whether this process only inherited the group, whose connections are its parent's."""
        return self._process != os.getpid()

    def name_thread(self) -> str:
        """This thread's name without its digits, which count all threads and so vary by rank."""
        thread = threading.current_thread()
        if thread not in self._names:
            name = _stem(thread)
            if name == _FOREIGN and ModuleTracker().is_bw:
                return name  # On a GPU, autograd has a thread of its own, which is no rival.
            namesakes = [other for other in threading.enumerate() if _stem(other) == name]
            if thread in self._rivals or any(other in self._names for other in namesakes):
                raise RuntimeError(
                    f"Two threads named like {thread.name!r} call on one group, so the ranks "
                    "cannot tell their calls apart, and may have mixed up earlier ones. Keep each "
                    "group to one thread, or give threads names that differ in more than digits."
                )
            self._names[thread] = name
            self._rivals.update(namesakes)
        return self._names[thread]


def _stem(thread: threading.Thread) -> str:
    return thread.name.translate(_WITHOUT_DIGITS)


_by_group: WeakKeyDictionary[Transport, Callers] = WeakKeyDictionary()


def callers_of(transport: Transport) -> Callers:
    """The callers of a group. The process that asks first is taken for its owner."""
    return _by_group.get(transport) or _by_group.setdefault(transport, Callers())


class Enclosing(NamedTuple):
    """The contexts of the autograd functions that the current call runs inside."""

    forward: list[FunctionCtx]  # Those that are in their forward pass.
    backward: FunctionCtx | None  # The innermost that is in its backward pass.


def enclosing_functions() -> Enclosing:
    """Find them on the Python stack, since PyTorch does not say which function is running.

    A reentrant checkpoint and a compiled graph are such functions. When their backward pass
    recomputes attention, their context is all that links it to the original call.
    """
    forward: list[FunctionCtx] = []
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",):
            ctx = frame.f_locals.get("ctx")
            # A context with a ticket is this library's own, and names its forward pass itself.
            if isinstance(ctx, FunctionCtx) and not hasattr(ctx, "ticket"):
                if code.co_name == "backward":
                    return Enclosing(forward, ctx)
                forward.append(ctx)
        frame = frame.f_back
    return Enclosing(forward, None)
