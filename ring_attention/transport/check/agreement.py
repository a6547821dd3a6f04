"""The check that all ranks make the same call, before any of them sends a tensor.

Ranks that differ would hang, or worse, pair messages that do not belong together. The check runs
between the hosts, so a GPU keeps working through its queue meanwhile.

Each rank announces one message for each check: a digest of its call, or the reason why it will not
take part. Only if digests differ do the ranks exchange their fields, to say what differs. Any
fingerprints of tensors follow the digest: see `comparison.py`.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ring_attention.torch_helpers import untraced
from ring_attention.transport.check.comparison import Comparison, Left
from ring_attention.transport.errors import DisagreementError, LostPeerError, describe_differences

_REFUSED = b"refused: "
_FAILED = b"failed: "
_VALUE = b"value: "
_KNOWN = "_known_to_ranks"  # An error's attribute: the check in which each group heard of it.

Error = TypeVar("Error", bound=Exception)
Wait = Callable[[], None]
Collect = Callable[[], list[bytes]]


def no_wait() -> None:
    """The `Wait` for something that is already over."""


class Terms:
    """What all ranks must have in common for a call, by name. Keep it: it is hashed only once."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self.fields = dict(fields)
        self.digest = _digest(repr(self.fields))


class Checker:
    """One rank's end of a group's check. A subclass says how messages reach the other hosts."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.checks = 0  # How many have begun. A refusal counts as one, so all ranks count alike.
        # Threads that share the group hold this from `begin` to a call's last transfer. Without it,
        # two calls that pass their checks could still interleave their messages.
        self.lock = threading.RLock()
        self._failure: str | None = None
        self._comparison = Comparison(size)

    def announce(self, message: bytes) -> Collect:
        """Tell all ranks `message` over the host, and return the call that waits for all theirs.

        Every rank must announce, but need not wait.
        """
        raise NotImplementedError

    def abort(self) -> None:
        """The group has failed: let peers stop waiting for this rank's transfers."""

    def begin(
        self,
        operation: str,
        terms: Terms,
        identity: Mapping[str, object],
        fingerprints: Sequence[Left] = (),
    ) -> Wait:
        """Announce a call, and return the wait that raises on every rank unless all make it.

        `identity` holds the few small values that change from call to call. Call the wait before
        anything else is announced or sent on this group.
        """
        self.raise_if_failed()
        digest = _digest(f"{operation} {terms.digest} {identity!r}").encode()
        check = self.checks + 1
        collect = self._begin_check(digest + self._comparison.report(check, fingerprints))

        def wait() -> None:
            try:
                answers = self._answers(operation, collect)
                if answers.count(digest) == len(answers):
                    return
                if not all(answer.startswith(digest) for answer in answers):
                    raise self._disagreement(operation, {**terms.fields, **identity})
                self._comparison.settle(check, [answer[len(digest) :] for answer in answers])
            except DisagreementError as error:
                self._comparison.cancel(check)
                self._mark_known(error)
                raise

        return wait

    @untraced
    def agree(
        self, operation: str, fields: Mapping[str, object], fingerprints: Sequence[Left] = ()
    ) -> None:
        """Raise on every rank unless all give the same arguments, and none calls `refuse`."""
        with self.lock:
            self.begin(operation, Terms(fields), {}, fingerprints)()

    @untraced
    def gather(self, operation: str, value: Any) -> list[Any]:
        """Every rank's `value`, which must suit JSON.

        Like `agree`, it raises on all ranks if one is in another `operation`, refuses or has
        failed.
        """
        label = _VALUE + _digest(operation).encode()
        with self.lock:
            self.raise_if_failed()
            try:
                own = label + json.dumps(value).encode()
            except Exception as error:
                self.refuse(error)
                raise
            answers = self._answers(operation, self._begin_check(own))
            if not all(answer.startswith(label) for answer in answers):
                raise self._disagreement(operation, {})
        return [json.loads(answer.removeprefix(label)) for answer in answers]

    def refuse(self, error: Exception) -> None:
        """Make the other ranks raise in the call in which this one met `error`, without waiting.

        An error that the ranks know of is not told again, so blocks that tell may be nested.
        """
        if self._failure is None and not self._is_known(error):
            self._begin_check(_REFUSED + _encode(str(error)))
            self._mark_known(error)

    def fail(self, error: BaseException) -> None:
        """This rank met `error` inside a pass: make every later call raise, on all ranks.

        Its peers are left with messages that it will never match, so the group is beyond repair.
        The exception is a `DisagreementError`, which all ranks raise before they send anything.
        """
        if self.size > 1 and not isinstance(error, DisagreementError):
            cause = f"{type(error).__name__}: {error}"
            self._give_up(f"rank {self.rank} failed inside an earlier call ({cause})")

    def raise_if_failed(self) -> None:
        """Raise if this rank knows that the group has failed. It asks no other rank."""
        if (failure := self._failure) is not None:
            raise LostPeerError(
                f"This group can no longer be used, because {failure}. Restart the job, or make a "
                "new process group on all ranks."
            )

    def _mark_known(self, error: Error) -> Error:
        """Note on `error` that all ranks of the group raise it in the current check."""
        vars(error).setdefault(_KNOWN, {})[id(self)] = self.checks
        return error

    def _is_known(self, error: BaseException | None) -> bool:
        """Whether the group's last check told of `error`, or of the error that caused it."""
        while error is not None:
            if vars(error).get(_KNOWN, {}).get(id(self)) == self.checks:
                return True
            error = error.__cause__
        return False

    def _begin_check(self, message: bytes) -> Collect:
        with self.lock:
            self.checks += 1
            return self.announce(message)

    def _give_up(self, failure: str) -> None:
        if self._failure is not None:
            return
        self._failure = failure
        with suppress(RuntimeError):  # The peers may be gone, and the first error matters more.
            self.announce(_FAILED + _encode(failure))
        self.abort()

    def _answers(self, operation: str, collect: Collect) -> list[bytes]:
        """Every rank's message, or an error if some rank is lost, has failed or has refused."""
        try:
            answers = collect()
        except LostPeerError as error:
            self._give_up(f"an earlier check was never completed ({error})")
            raise LostPeerError(f"Before {operation}: {error}") from error.__cause__
        distinct = dict.fromkeys(answers)
        for answer in distinct:
            if answer.startswith(_FAILED):
                self._give_up(answer.removeprefix(_FAILED).decode())
                self.raise_if_failed()
        for answer in distinct:
            if answer.startswith(_REFUSED):
                rank, reason = answers.index(answer), answer.removeprefix(_REFUSED).decode()
                refused = DisagreementError(f"The input of rank {rank} was refused: {reason}")
                raise self._mark_known(refused)
        return answers

    def _disagreement(self, operation: str, fields: Mapping[str, object]) -> DisagreementError:
        """The error that says what differs. All ranks call this, to exchange their fields."""
        own = {name: str(value) for name, value in {"what to run": operation, **fields}.items()}
        answers = self._answers(operation, self.announce(json.dumps(own).encode()))
        differences = describe_differences([json.loads(answer) for answer in answers])
        error = DisagreementError(
            f"The ranks of a ring disagree on {differences or 'the kinds of their arguments'}. "
            "Give them all the same batch and options, and run every forward and backward pass on "
            "all of them, in the same order."
        )
        return self._mark_known(error)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _digest(text: str) -> str:
    return hashlib.blake2b(_encode(text), digest_size=16).hexdigest()
