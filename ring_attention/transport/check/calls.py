"""The identity of a call, by which ranks tell it from another call of the same shape.

The ranks count their group's checks alike, and a call's number in that count is its *call id*. A
backward pass names the id of its forward pass. Any other call names its thread, and the id of the
last call on its `Ring`. A recomputation also names an id of the pass that it repeats.

An id is recorded only once the ranks have agreed. So neither a `Ring` that is never used nor a call
that is refused leaves one rank ahead of the others.
"""

import inspect
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from torch.autograd.function import FunctionCtx
from torch.utils.data import get_worker_info
from torch.utils.module_tracker import ModuleTracker

from ring_attention.torch_helpers import untraced
from ring_attention.transport.check.agreement import Checker, Terms, Wait, no_wait
from ring_attention.transport.check.comparison import Left

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_FOREIGN = "Dummy-"  # What Python calls any thread that `threading` did not start.


class Announced(NamedTuple):
    """A call that this rank has announced."""

    call_id: int
    # This raises unless all ranks make the call. Nothing may be sent before it has returned.
    await_check: Wait = no_wait


UNCHECKED = Announced(call_id=0)
_WITHOUT_PEERS = nullcontext(UNCHECKED)


class RingState(Protocol):
    """What the check keeps on a ring."""

    last_call_id: int | None
    fingerprints: list[Left]  # For its next check.


def take_fingerprints(*holders: "CallChecker | RingState") -> list[Left]:
    """Remove the fingerprints that were left on a group or on rings, for a check to carry."""
    taken: list[Left] = []
    for holder in holders:
        if holder.fingerprints:
            left, holder.fingerprints = holder.fingerprints, []
            taken += left
    return taken


class CallChecker(Checker):
    """A check that also knows who calls: which process, thread and autograd function."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._process = os.getpid() if get_worker_info() is None else None
        self.fingerprints: list[Left] = []  # For the next check, whichever ring it is on.
        self._names: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()
        # The threads that were alive when another of their name made its first call.
        self._rivals: WeakSet[threading.Thread] = WeakSet()
        # The ids of the calls that were made in the forward pass of an autograd function.
        self._call_ids: WeakKeyDictionary[FunctionCtx, list[int]] = WeakKeyDictionary()

    def taking_part(
        self,
        operation: str,
        terms: Terms | None,
        rings: Sequence[RingState] = (),
        forward_id: int | None = None,
    ) -> AbstractContextManager[Announced]:
        """This rank's part in a call that all ranks make. Without `terms`, it is not checked.

        The check also carries the fingerprints that were left on the group and on `rings`.

        An error inside, other than the ranks' disagreement, leaves the peers with messages that
        will never be matched. So it ends the use of the group on all ranks.
        """
        if self.size == 1:
            return _WITHOUT_PEERS
        return self._among_peers(operation, terms, rings, forward_id)

    @untraced
    def tell_peers(self, error: Exception) -> None:
        """Make the others raise in the call that this rank refuses. A forked child stays quiet."""
        if not self._is_forked():
            self.refuse(error)

    def _is_forked(self) -> bool:
        """Whether this process only inherited the group, whose connections are its parent's."""
        return self._process != os.getpid()

    @contextmanager
    def _among_peers(
        self,
        operation: str,
        terms: Terms | None,
        rings: Sequence[RingState],
        forward_id: int | None,
    ) -> Iterator[Announced]:
        if self._is_forked():
            raise RuntimeError(
                f"{operation.capitalize()} was started in a DataLoader worker or another forked "
                "process, which cannot use its parent's process group. Send the Ring and its "
                "shards to the parent, and make the call there."
            )
        with self.lock:
            self.raise_if_failed()
            try:
                if terms is None:
                    yield UNCHECKED
                else:
                    yield self._announce_call(operation, terms, rings, forward_id)
            except BaseException as error:
                self.fail(error)
                raise

    def _announce_call(
        self, operation: str, terms: Terms, rings: Sequence[RingState], forward_id: int | None
    ) -> Announced:
        enclosing = _enclosing_functions()
        if forward_id is None:
            identity = {
                "the calling thread": self._name_thread(),
                "which Ring they use": " with ".join(map(_name_ring, rings)),
            }
        else:
            identity = {"which forward pass it belongs to": f"call {forward_id}"}
        # In a function's backward pass, any call but the backward pass of one of its own calls is
        # part of a recomputation, whose new ids do not tell one micro-batch from another.
        originals = [] if enclosing.backward is None else self._call_ids.get(enclosing.backward, [])
        repeated = f"call {originals[0]}" if originals and forward_id not in originals else "none"
        identity["which forward pass is recomputed"] = repeated

        wait = self.begin(operation, terms, identity, take_fingerprints(self, *rings))
        call_id = self.checks
        if forward_id is not None:
            return Announced(call_id, wait)

        def await_check() -> None:
            wait()
            for ring in rings:
                ring.last_call_id = call_id
            for function in enclosing.forward:
                self._call_ids.setdefault(function, []).append(call_id)

        return Announced(call_id, await_check)

    def _name_thread(self) -> str:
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


class Checked:
    """A block whose error makes the other ranks raise in their next check, if there is a check."""

    def __init__(self, checker: CallChecker | None) -> None:
        self._checker = checker

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._checker is not None and isinstance(error, Exception):
            self._checker.tell_peers(error)


def _name_ring(ring: RingState) -> str:
    return "a new one" if ring.last_call_id is None else f"the one of call {ring.last_call_id}"


class _Enclosing(NamedTuple):
    """The contexts of the autograd functions that the current call runs inside."""

    forward: list[FunctionCtx]  # Those that are in their forward pass.
    backward: FunctionCtx | None  # The innermost that is in its backward pass.


def _enclosing_functions() -> _Enclosing:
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
            # A context with a call id is this library's own, and names its forward pass itself.
            if isinstance(ctx, FunctionCtx) and not hasattr(ctx, "call_id"):
                if code.co_name == "backward":
                    return _Enclosing(forward, ctx)
                forward.append(ctx)
        frame = frame.f_back
    return _Enclosing(forward, None)
