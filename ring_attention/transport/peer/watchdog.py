"""Ending the waits of a stream whose peer will not come, since they have no timeout of their own.

A stream that is let go runs on with a half-written slot. So the watchdog first clears the node's
`intact` flag, which each GPU asserts before a result can leave its pass.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ring_attention.transport.errors import lost_peer
from ring_attention.transport.peer.counters import NEVER, Counter, Counters

_TICK, _RELEASING_TICK = 0.1, 0.002  # Seconds between two looks at the counters.
# Once the node has given up, a rank that is only slow gets so many seconds to reach its assertion.
_LAST_PATIENCE = 1.0


class Awaited(NamedTuple):
    """Whom an exchange waits for, by their places in the node."""

    receivers: Sequence[int]
    senders: Sequence[int]


class Watchdog:
    """Follows one rank's exchanges. It never calls the driver, which a stuck GPU can block."""

    def __init__(self, counters: Counters, ranks: Sequence[int], timeout: float) -> None:
        self._counters, self._ranks, self._timeout = counters, ranks, timeout
        self.pending: deque[tuple[int, Awaited]] = deque()  # Each exchange's number, in order.
        self.reason = "Another rank of this node lost a peer, and has logged which."
        self._released: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ring_attention peers", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Stop waiting for peers that are more than a moment late."""
        self._timeout = min(self._timeout, _LAST_PATIENCE)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        counters, stuck_at, since = self._counters, 0, 0.0
        while not self._stopping.wait(_RELEASING_TICK if self._released else _TICK):
            number, absent = self._first_unfinished()
            if not absent:
                continue
            if number != stuck_at:
                stuck_at, since = number, time.monotonic()
            # It may have been stuck for a tick already, and the next look is a tick away.
            patience = self._timeout - 2 * _TICK if counters.intact else _LAST_PATIENCE
            lost, cause = [x for x in absent if self._will_not_come(x, number)], "It died or failed"
            if not lost and time.monotonic() - since > patience:
                lost, cause = absent, f"Gave up after {time.monotonic() - since:.1f} s"
            # A peer may have done its part, and then ended, since the first look.
            if lost and self._first_unfinished() == (number, absent):
                self._release(lost, cause)

    def _first_unfinished(self) -> tuple[int, list[int]]:
        """The exchange that the GPU is in, if any, and the peers that keep it there."""
        read = self._counters.read
        posted = read(Counter.POSTED, self._counters.place)
        # A stream posts an exchange only once the earlier ones have ended. Reading their counters
        # would keep the interpreter from the thread that launches kernels.
        while self.pending and self.pending[0][0] < posted < NEVER:
            self.pending.popleft()
        while self.pending:
            number, (receivers, senders) = self.pending[0]
            if posted < number:
                break
            absent = [x for x in receivers if read(Counter.POSTED, x) < number]
            if absent := absent or [x for x in senders if read(Counter.SENT, x) < number]:
                return number, absent
            if read(Counter.SENT, self._counters.place) < number:  # Its own copies are under way.
                break
            self.pending.popleft()
        return 0, []

    def _will_not_come(self, place: int, number: int) -> bool:
        refused = 0 < self._counters.read(Counter.REFUSED, place) <= number
        return refused or place in self._released or self._counters.has_ended(place)

    def _release(self, places: Sequence[int], cause: str) -> None:
        counters = self._counters
        if counters.intact:
            peers = [self._ranks[place] for place in places]
            self.reason = str(lost_peer(self._ranks[counters.place], peers, TimeoutError(cause)))
            counters.give_up()
            logging.getLogger(__name__).error(self.reason)
        self._released.update(places)
        for place in places:
            counters.write(Counter.POSTED, place, NEVER)
            counters.write(Counter.SENT, place, NEVER)
