"""Announcements between the hosts of a process group.

The first announcement sets the hosts up: they meet through the group's store and connect to each
other. From then on the calling thread sends and receives by itself, and the store is not used.
If the hosts cannot connect, all of them keep to the store.

Whatever uses the store runs in a background thread, because a request to a server that has
stopped never returns. So does the rest of an announcement that its caller does not wait for.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence

import torch.distributed as dist

from ring_attention.torch_helpers import untraced
from ring_attention.torch_internals import group_timeout
from ring_attention.transport.check.agreement import Checker, Collect
from ring_attention.transport.check.rendezvous import Member, meet
from ring_attention.transport.check.store import Board
from ring_attention.transport.check.tree import Relay
from ring_attention.transport.errors import LostPeerError, lost_peer

_GRACE = 2.0  # Seconds that a background thread gets to finish, or to find out who is missing.


class Hosts(Checker):
    """`announce` for one process group. Each `name` is a separate series of announcements.

    With `ranks`, only those take part, and each is known by its index among them.
    """

    def __init__(
        self, group: dist.ProcessGroup, name: str = "check", ranks: Sequence[int] | None = None
    ) -> None:
        ranks = ranks or range(group.size())
        super().__init__(ranks.index(group.rank()), len(ranks))
        self._member = Member(self.rank, self.size, group_timeout(group).total_seconds())
        self._store = dist.PrefixStore(f"ring_attention/{name}", group.get_group_store())
        self._board: Board | None = None
        self._relay: Relay | None = None
        self._latest: _Announcement | None = None
        self._watcher: threading.Thread | None = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    @untraced
    def announce(self, message: bytes) -> Collect:
        """Tell all ranks `message` without blocking, and return the wait for all of theirs."""
        if os.getpid() != self._process:
            return _raiser("A forked process, such as a DataLoader worker, cannot reach the ranks.")
        with self._lock:
            if self._member.leaving.is_set():
                return _raiser("This ring's process group has been destroyed. Make a new Ring.")
            earlier = self._latest
            if self._relay is not None and (earlier is None or earlier.answers is not None):
                self._latest = _Announcement(self._member, self._relay.start(message), None)
            else:
                self._latest = _Announcement(self._member, lambda: self._gather(message), earlier)
                self._latest.finish_in_background()
            return _Receipt(self._latest)

    def unless_answered(self, action: Callable[[], None]) -> None:
        """Run `action` in a moment, unless all ranks have answered the latest announcement."""
        latest, leaving = self._latest, self._member.leaving

        def watch() -> None:
            if not leaving.wait(_GRACE) and latest is not None and latest.answers is None:
                action()

        self._watcher = _start_thread(watch)

    def close(self) -> None:
        """End the threads and connections, after a moment in which a last refusal may leave."""
        if os.getpid() != self._process:
            return
        latest = self._latest
        if latest is not None:
            latest.finish_in_background()
            latest.join(_GRACE)
        self._member.leaving.set()
        if self._relay is not None:
            self._relay.wires.cut()
        if latest is not None:
            latest.join(_GRACE)
        _join(self._watcher, _GRACE)
        self._board = self._relay = self._latest = None

    def _gather(self, message: bytes) -> list[bytes]:
        if self._board is None:
            self._set_up()
        assert self._board is not None
        return self._board.gather(message) if self._relay is None else self._relay.start(message)()

    def _set_up(self) -> None:
        room = meet(self._store, self._member)
        self._board, relay, problem = Board(room, self._member), Relay(self._member), ""
        try:
            relay.wires.connect(room, self._member, relay.peers)
        except OSError as error:
            problem = f"rank {self.rank}: {error!r}"
        problems = [theirs.decode() for theirs in self._board.gather(problem.encode()) if theirs]
        if not problems:
            self._relay = relay
        elif self.rank == 0:
            logging.getLogger(__name__).warning(
                "The ranks' check will go through the group's store, which is slower, because the "
                "hosts could not connect to each other by TCP (%s).",
                "; ".join(problems[:3]),
            )


class _Announcement:
    """One announcement, which is finished once, by any thread, after the one before it."""

    def __init__(self, member: Member, finish: Collect, earlier: "_Announcement | None") -> None:
        self._member = member
        self._finish: Collect | None = finish
        self._earlier = earlier
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.answers: list[bytes] | None = None
        self._loss = "An earlier check on this group was interrupted."

    @property
    def finished(self) -> bool:
        """Whether it has ended, with answers or without."""
        return self._finish is None

    def result(self) -> list[bytes]:
        """Every rank's message, or a `LostPeerError` within the group's timeout."""
        if self._thread is None:
            self._run()
        else:
            self.join(self._member.timeout + _GRACE)
        if self.answers is not None:
            return self.answers
        if not self.finished:
            silence = TimeoutError("The store does not answer: its host may have stopped")
            raise lost_peer(self._member.rank, [], silence)
        raise LostPeerError(self._loss)

    def finish_in_background(self) -> None:
        if self._thread is None and not self.finished:
            self._thread = _start_thread(self._run)

    def join(self, seconds: float) -> None:
        _join(self._thread, seconds)

    def _run(self) -> None:
        with self._lock:
            if self._finish is None:
                return
            try:
                if self._earlier is not None:
                    self._earlier._run()
                    if self._earlier.answers is None:  # Later messages would pair up wrongly.
                        raise LostPeerError(self._earlier._loss)
                self.answers = self._finish()
            except LostPeerError as error:  # Its traceback would keep the connections alive.
                self._loss = str(error)
            except Exception as error:  # The store has failed.
                self._loss = str(lost_peer(self._member.rank, [], error))
            finally:
                self._finish = self._earlier = None


class _Receipt:
    """The wait for an announcement.

    Other ranks may depend on this one to pass messages on. So if the receipt is dropped unused, as
    it is by a rank that refuses its input, a background thread does that.
    """

    def __init__(self, announcement: _Announcement) -> None:
        self._announcement = announcement

    def __call__(self) -> list[bytes]:
        return self._announcement.result()

    def __del__(self) -> None:
        self._announcement.finish_in_background()


def _start_thread(function: Callable[[], None]) -> threading.Thread | None:
    thread = threading.Thread(target=function, name="ring_attention check", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it shuts down.
        return None
    return thread


def _join(thread: threading.Thread | None, seconds: float) -> None:
    if thread is not None and thread is not threading.current_thread():
        thread.join(seconds)


def _raiser(message: str) -> Collect:
    def collect() -> list[bytes]:
        raise RuntimeError(message)

    return collect
