"""The check that all ranks make the same call, before any of them sends a tensor.

Ranks that differ would hang, or worse, pair messages that do not belong together. The check runs
between the hosts, so a GPU keeps working through its queue meanwhile.

Each rank announces one message for each check: a digest of its call, or the reason why it will not
take part. Only if digests differ do the ranks exchange their fields, to say what differs.
"""

import hashlib
import json
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ring_attention.torch_helpers import untraced
from ring_attention.transport.base import Collect, LostPeerError, Wait
from ring_attention.transport.differences import describe_differences

_REFUSED = b"refused: "
_FAILED = b"failed: "
_VALUE = b"value: "
_KNOWN = "_known_to_ranks"  # An error's attribute: the check in which each group heard of it.

Error = TypeVar("Error", bound=Exception)


class Announcer(Protocol):
    """The part of a `Transport` that the check needs."""

    rank: int
    size: int

    def announce(self, message: bytes) -> Collect: ...


class DisagreementError(ValueError):
    """The ranks' calls differ, or one was refused. Nothing was sent, so the group stays usable."""


class Terms:
    """What all ranks must have in common for a call, by name. Keep it: it is hashed only once."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self.fields = dict(fields)
        self.digest = _digest(repr(self.fields))


@dataclass
class _History:
    """What the check remembers of one group."""

    turn: int = 0
    failure: str | None = None
    lock: "threading.RLock" = field(default_factory=threading.RLock)


_histories: weakref.WeakKeyDictionary[Announcer, _History] = weakref.WeakKeyDictionary()


def begin(
    transport: Announcer, operation: str, terms: Terms, identity: Mapping[str, object]
) -> Wait:
    """Announce a call, and return the wait that raises on every rank unless all make that call.

    `identity` holds the few small values that change from call to call. Call the wait before
    anything else is announced or sent on this group.
    """
    refuse_if_failed(transport)
    digest = _digest(f"{operation} {terms.digest} {identity!r}").encode()
    collect = _take_turn(transport, digest)

    def wait() -> None:
        answers = _answers(transport, operation, collect)
        if answers.count(digest) != len(answers):
            raise _disagreement(transport, operation, {**terms.fields, **identity})

    return wait


@untraced
def agree(transport: Announcer, operation: str, fields: Mapping[str, object]) -> None:
    """Raise on every rank unless all give the same arguments, and none calls `refuse` instead."""
    with exclusively(transport):
        begin(transport, operation, Terms(fields), {})()


@untraced
def gather(transport: Announcer, operation: str, value: Any) -> list[Any]:
    """Every rank's `value`, which must suit JSON.

    Like `agree`, it raises on every rank if one is in another `operation`, refuses or has failed.
    """
    label = _VALUE + _digest(operation).encode()
    with exclusively(transport):
        refuse_if_failed(transport)
        with refusing(transport):
            own = label + json.dumps(value).encode()
        answers = _answers(transport, operation, _take_turn(transport, own))
        if not all(answer.startswith(label) for answer in answers):
            raise _disagreement(transport, operation, {})
    return [json.loads(answer.removeprefix(label)) for answer in answers]


def turn(transport: Announcer) -> int:
    """How many checks this group has begun. A refusal counts as one, so all ranks count alike."""
    return _history(transport).turn


def exclusively(transport: Announcer) -> "threading.RLock":
    """The lock to hold from `begin` to a call's last transfer, if threads may share the group.

    Without it, two calls that pass their checks could still interleave their messages.
    """
    return _history(transport).lock


def refuse(transport: Announcer, error: Exception) -> None:
    """Make the other ranks raise in the call in which this one met `error`. It does not wait.

    An error that the group's ranks know of is not told again, so blocks that tell may be nested.
    """
    if _history(transport).failure is None and not _is_known(transport, error):
        _take_turn(transport, _REFUSED + _encode(str(error)))
        _mark_known(transport, error)


@contextmanager
def refusing(transport: Announcer) -> Iterator[None]:
    """`refuse` any error that is raised inside."""
    try:
        yield
    except Exception as error:
        refuse(transport, error)
        raise


def fail(transport: Announcer, error: BaseException) -> None:
    """This rank met `error` inside a pass: make every later call on the group raise, on all ranks.

    Its peers are left with messages that it will never match, so the group is beyond repair. The
    exception is a `DisagreementError`, which all ranks raise before they send anything.
    """
    if transport.size > 1 and not isinstance(error, DisagreementError):
        cause = f"{type(error).__name__}: {error}"
        _give_up(transport, f"rank {transport.rank} failed inside an earlier call ({cause})")


def refuse_if_failed(transport: Announcer) -> None:
    """Raise if this rank knows that the group has failed. It asks no other rank."""
    if (failure := _history(transport).failure) is not None:
        raise LostPeerError(
            f"This group can no longer be used, because {failure}. Restart the job, or make a new "
            "process group on all ranks."
        )


def _history(transport: Announcer) -> _History:
    return _histories.get(transport) or _histories.setdefault(transport, _History())


def _mark_known(transport: Announcer, error: Error) -> Error:
    """Note on `error` that all ranks of the group raise it in the current check."""
    vars(error).setdefault(_KNOWN, {})[id(transport)] = turn(transport)
    return error


def _is_known(transport: Announcer, error: BaseException | None) -> bool:
    """Whether the group's last check told of `error`, or of the error that caused it."""
    while error is not None:
        if vars(error).get(_KNOWN, {}).get(id(transport)) == turn(transport):
            return True
        error = error.__cause__
    return False


def _take_turn(transport: Announcer, message: bytes) -> Collect:
    history = _history(transport)
    with history.lock:
        history.turn += 1
        return transport.announce(message)


def _give_up(transport: Announcer, failure: str) -> None:
    history = _history(transport)
    if history.failure is not None:
        return
    history.failure = failure
    with suppress(RuntimeError):  # The peers may be gone, and the first error matters more.
        transport.announce(_FAILED + _encode(failure))
    if abort := getattr(transport, "abort", None):  # A stand-in has no transfers to cancel.
        abort()


def _answers(transport: Announcer, operation: str, collect: Collect) -> list[bytes]:
    """Every rank's message, or an error if some rank is lost, has failed or has refused."""
    try:
        answers = collect()
    except LostPeerError as error:
        _give_up(transport, f"an earlier check was never completed ({error})")
        raise LostPeerError(f"Before {operation}: {error}") from error.__cause__
    distinct = dict.fromkeys(answers)
    for answer in distinct:
        if answer.startswith(_FAILED):
            _give_up(transport, answer.removeprefix(_FAILED).decode())
            refuse_if_failed(transport)
    for answer in distinct:
        if answer.startswith(_REFUSED):
            rank, reason = answers.index(answer), answer.removeprefix(_REFUSED).decode()
            refused = DisagreementError(f"The input of rank {rank} was refused: {reason}")
            raise _mark_known(transport, refused)
    return answers


def _disagreement(
    transport: Announcer, operation: str, fields: Mapping[str, object]
) -> DisagreementError:
    """The error that says what differs. All ranks call this together, to exchange their fields."""
    own = {name: str(value) for name, value in {"what to run": operation, **fields}.items()}
    answers = _answers(transport, operation, transport.announce(json.dumps(own).encode()))
    differences = describe_differences([json.loads(answer) for answer in answers])
    error = DisagreementError(
        f"The ranks of a ring disagree on {differences or 'the kinds of their arguments'}. Give "
        "them all the same batch and options, and run every forward and backward pass on all of "
        "them, in the same order."
    )
    return _mark_known(transport, error)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _digest(text: str) -> str:
    return hashlib.blake2b(_encode(text), digest_size=16).hexdigest()
