"""The identity of a call, by which ranks tell it from another call of the same shape.

The ranks count their group's checks alike, and a call's number in that count is its *ticket*. A
backward pass names the ticket of its forward pass. Any other call names its thread, and the ticket
of the last call on its `Ring`. A recomputation also names a ticket of the pass that it repeats.

A ticket is recorded only once the ranks have agreed. So neither a `Ring` that is never used nor a
call that is refused leaves one rank ahead of the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from ring_attention.runtime.callers import callers_of, enclosing_functions
from ring_attention.runtime.ring_state import Sharding
from ring_attention.torch_helpers import untraced
from ring_attention.transport import Transport, agreement
from ring_attention.transport.agreement import Terms
from ring_attention.transport.base import Wait, no_wait


class Admission(NamedTuple):
    """What a rank holds once it has announced its call."""

    ticket: int
    # This raises unless all ranks make the call. Nothing may be sent before it has returned.
    await_check: Wait = no_wait


UNCHECKED = Admission(ticket=0)
_WITHOUT_PEERS = nullcontext(UNCHECKED)


def taking_part(
    transport: Transport,
    operation: str,
    terms: Terms | None,
    rings: Sequence[Sharding] = (),
    forward_ticket: int | None = None,
) -> AbstractContextManager[Admission]:
    """This rank's part in a call that all ranks make. Without `terms`, it is not checked.

    An error inside, other than the ranks' disagreement, leaves the peers with messages that will
    never be matched. So it ends the use of the group on all ranks.
    """
    if transport.size == 1:
        return _WITHOUT_PEERS
    return _among_peers(transport, operation, terms, rings, forward_ticket)


@contextmanager
def _among_peers(
    transport: Transport,
    operation: str,
    terms: Terms | None,
    rings: Sequence[Sharding],
    forward_ticket: int | None,
) -> Iterator[Admission]:
    if callers_of(transport).is_forked():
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
            else:
                yield _announce(transport, operation, terms, rings, forward_ticket)
        except BaseException as error:
            agreement.fail(transport, error)
            raise


def _announce(
    transport: Transport,
    operation: str,
    terms: Terms,
    rings: Sequence[Sharding],
    forward_ticket: int | None,
) -> Admission:
    callers, enclosing = callers_of(transport), enclosing_functions()
    if forward_ticket is None:
        identity = {
            "the calling thread": callers.name_thread(),
            "which Ring they use": " with ".join(map(_name_ring, rings)),
        }
    else:
        identity = {"which forward pass it belongs to": f"call {forward_ticket}"}
    # In a function's backward pass, any call but the backward pass of one of its own calls is part
    # of a recomputation, whose new tickets do not tell one micro-batch from another.
    originals = [] if enclosing.backward is None else callers.tickets.get(enclosing.backward, [])
    recomputes = originals and forward_ticket not in originals
    identity["which forward pass is recomputed"] = f"call {originals[0]}" if recomputes else "none"

    wait = agreement.begin(transport, operation, terms, identity)
    ticket = agreement.turn(transport)
    if forward_ticket is not None:
        return Admission(ticket, wait)

    def await_check() -> None:
        wait()
        for ring in rings:
            ring.last_ticket = ticket
        for function in enclosing.forward:
            callers.tickets.setdefault(function, []).append(ticket)

    return Admission(ticket, await_check)


def _name_ring(ring: Sharding) -> str:
    return "a new one" if ring.last_ticket is None else f"the one of call {ring.last_ticket}"


class Checked:
    """A block whose error makes the other ranks of `transport` raise in their next check.

    Without a transport it does nothing, and a forked child stays quiet.
    """

    def __init__(self, transport: Transport | None) -> None:
        self._transport = transport

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._transport is not None and isinstance(error, Exception):
            _tell_peers(self._transport, error)


@untraced
def _tell_peers(transport: Transport, error: Exception) -> None:
    if not callers_of(transport).is_forked():
        agreement.refuse(transport, error)
