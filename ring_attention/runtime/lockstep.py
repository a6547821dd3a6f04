"""The identity of a call, by which ranks tell it from another call of the same shape.

The ranks count their group's checks alike, and a call's number in that count is its *ticket*. A
backward pass names the ticket of its forward pass. Any other call names its thread, and the ticket
of the last call on its `Ring`. A ticket is recorded only once the ranks have agreed, so neither a
`Ring` that is never used nor a call that is refused leaves one rank ahead of the others.
"""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch.utils.data import get_worker_info

from ring_attention.runtime.sharding import Sharding
from ring_attention.transport import Transport, agreement
from ring_attention.transport.agreement import Terms
from ring_attention.transport.base import Wait

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")


def _nothing_to_await() -> None:
    """Stands for a check that is over, or off."""


class Admission(NamedTuple):
    """What a rank holds once it has announced its call."""

    ticket: int
    # This raises unless all ranks make the call. Nothing may be sent before it has returned.
    await_check: Wait = _nothing_to_await


UNCHECKED = Admission(ticket=0)


@contextmanager
def taking_part(
    transport: Transport,
    operation: str,
    terms: Terms | None,
    rings: Sequence[Sharding] = (),
    forward_ticket: int | None = None,
) -> Iterator[Admission]:
    """This rank's part in a call that all ranks make. Without `terms`, it is not checked.

    An error inside, other than the ranks' disagreement, leaves the peers with messages that will
    never be matched. So it ends the use of the group on all ranks.
    """
    if transport.size == 1:
        yield UNCHECKED
        return
    callers = _callers(transport)
    if callers.process != os.getpid():
        raise RuntimeError(
            f"{operation.capitalize()} was started in a DataLoader worker or another forked "
            "process, which cannot use its parent's process group. Send the Ring and its shards "
            "to the parent, and make the call there."
        )
    with agreement.exclusively(transport):
        agreement.refuse_if_failed(transport)
        try:
            if terms is None:
                yield UNCHECKED
            elif forward_ticket is None:
                yield _announce(transport, operation, terms, rings, callers.name_this_thread())
            else:
                identity = {"which forward pass it belongs to": f"call {forward_ticket}"}
                wait = agreement.begin(transport, operation, terms, identity)
                yield Admission(agreement.turn(transport), wait)
        except BaseException as error:
            agreement.fail(transport, error)
            raise


def _announce(
    transport: Transport, operation: str, terms: Terms, rings: Sequence[Sharding], thread: str
) -> Admission:
    identity = {"the calling thread": thread}
    if rings:
        identity["which Ring they use"] = " with ".join(map(_name_ring, rings))
    wait = agreement.begin(transport, operation, terms, identity)
    ticket = agreement.turn(transport)

    def await_check() -> None:
        wait()
        for ring in rings:
            ring.last_ticket = ticket

    return Admission(ticket, await_check)


def _name_ring(ring: Sharding) -> str:
    return "a new one" if ring.last_ticket is None else f"the one of call {ring.last_ticket}"


def tell_peers(transport: Transport, error: Exception) -> None:
    """Make the other ranks raise in the call that this rank refuses. A forked child stays quiet."""
    if _callers(transport).process == os.getpid():
        agreement.refuse(transport, error)


def claim(transport: Transport) -> None:
    """Note which process uses `transport`, so that a child that is forked later can tell."""
    _callers(transport)


class _Callers:
    """The process and the threads that make calls on one group."""

    def __init__(self) -> None:
        self.process = os.getpid() if get_worker_info() is None else None
        self._names: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
        # Threads that were alive when another of their name made its first call.
        self._rivals: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def name_this_thread(self) -> str:
        """The thread's name without its digits, which count all threads and so vary by rank."""
        thread = threading.current_thread()
        if thread not in self._names:
            name = _stem(thread)
            namesakes = [other for other in threading.enumerate() if _stem(other) == name]
            if thread in self._rivals or any(other in self._names for other in namesakes):
                raise RuntimeError(
                    f"Two threads named like {thread.name!r} call on one group, so the ranks "
                    "cannot tell their calls apart, and may have mixed up earlier ones. Give each "
                    "thread a group of its own, or a name that differs in more than its digits."
                )
            self._names[thread] = name
            self._rivals.update(namesakes)
        return self._names[thread]


def _stem(thread: threading.Thread) -> str:
    return thread.name.translate(_WITHOUT_DIGITS)


_callers_by_group: weakref.WeakKeyDictionary[Transport, _Callers] = weakref.WeakKeyDictionary()


def _callers(transport: Transport) -> _Callers:
    return _callers_by_group.get(transport) or _callers_by_group.setdefault(transport, _Callers())
