"""How the ranks compare their fingerprints, on the back of checks that they make anyway.

The fingerprints that a rank has at a check get that check's number, which all ranks count alike.
They follow the digest in the first announcement at which they are on the host, which may be another
on each rank. Until then the rank announces the oldest number that it still owes. Every rank hears
all of this, so all know at the same check that a number is complete, and all raise there.

A rank may have fingerprints that others lack, as of a tensor that it shards for its own log. So two
ranks differ only if, under one name, each has a fingerprint that the other lacks.
"""

import json
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ring_attention.transport.check.fingerprints import Fingerprint, Part, Reading
from ring_attention.transport.errors import DisagreementError, name_ranks

# A ring keeps so many fingerprints for its next check. Only the first half of a rank's are looked
# for among another's, so that a few extra ones do not push their matches out.
MOST_KEPT = 64
_ALWAYS_DUE = 64  # So many of a group's first checks.
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Left = Fingerprint | Reading  # A reading is what remains of one that came from another process.


class _Owed(NamedTuple):
    """The fingerprints of one check, which the other ranks have yet to hear."""

    check: int
    fingerprints: Sequence[Left]


def read_now(fingerprint: Left) -> Reading | None:
    return fingerprint if isinstance(fingerprint, Reading) else fingerprint.read()


def is_due(check: int) -> bool:
    """Whether to fingerprint what a GPU gets in every layer, which would slow the host if always.

    After the first checks it is one in eight, with no period that a model's layers could share.
    """
    return check < _ALWAYS_DUE or check * _GOLDEN_RATIO % 1 < 1 / 8


class Comparison:
    """One rank's part in comparing a group's fingerprints."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._owed: deque[_Owed] = deque()
        self._announced = 0  # How many of those the current check carries.
        self._heard: dict[int, dict[int, tuple[Reading, ...]]] = {}  # By check, and then by rank.
        # What only some ranks had. The others may come to it later, as when a thread prefetches.
        self._unmatched: deque[Reading] = deque(maxlen=MOST_KEPT)

    def report(self, check: int, fingerprints: Sequence[Left]) -> bytes:
        """What this rank adds to its announcement. `settle` or `cancel` must follow."""
        if fingerprints:
            self._owed.append(_Owed(check, fingerprints))
        if not self._owed:
            return b""
        ready, awaited = [], None
        for owed in self._owed:
            readings = list(map(read_now, owed.fingerprints))
            if None in readings:
                awaited = owed.check
                break
            ready.append((owed.check, readings))
        self._announced = len(ready)
        return json.dumps([awaited, ready]).encode()

    def cancel(self, check: int) -> None:
        """The ranks are not in one call, so this check's own fingerprints do not belong together.

        Some rank may not have listened, so earlier ones are announced again.
        """
        self._announced = 0
        if self._owed and self._owed[-1].check == check:
            self._owed.pop()

    def settle(self, check: int, reports: Sequence[bytes]) -> None:
        """Take in every rank's report, and raise if fingerprints that are now complete differ."""
        for _ in range(self._announced):
            self._owed.popleft()
        self._announced = 0
        if not self._heard and reports.count(reports[0]) == len(reports):
            return
        parsed = {report: _parse(report) for report in set(reports)}
        for rank, report in enumerate(reports):
            for number, readings in parsed[report].ready:
                self._heard.setdefault(number, {})[rank] = readings
        awaited = [report.awaited for report in parsed.values() if report.awaited is not None]
        for number in sorted(self._heard):
            if number < min(awaited, default=check + 1):
                self._compare(self._heard.pop(number), is_late=number < check)

    def _compare(self, held: dict[int, tuple[Reading, ...]], is_late: bool) -> None:
        holders: dict[tuple[Reading, ...], list[int]] = {}
        for rank in sorted(held):
            holders.setdefault(held[rank], []).append(rank)
        unmatched: list[Reading] = []
        for name in dict.fromkeys(reading.name for readings in holders for reading in readings):
            named = [([x for x in xs if x.name == name], ranks) for xs, ranks in holders.items()]
            (fewest, ranks), *others = sorted((x for x in named if x[0]), key=lambda x: len(x[0]))
            if len(ranks) + sum(len(their_ranks) for _, their_ranks in others) < self._size:
                unmatched += fewest
            differing = []
            for theirs, their_ranks in others:
                extra, missing = self._lacking(theirs, fewest), self._lacking(fewest, theirs)
                unmatched += extra + missing
                if extra and missing:
                    differing += their_ranks
            if differing:
                self._owed.clear()  # All ranks start afresh, and one slip raises once.
                self._heard.clear()
                raise _difference(fewest[0], ranks, sorted(differing), is_late)
        self._unmatched.extend(dict.fromkeys(unmatched))

    def _lacking(self, wanted: Sequence[Reading], found: Iterable[Reading]) -> list[Reading]:
        known = [*found, *self._unmatched]
        return [
            x for x in wanted[: MOST_KEPT // 2] if not (x in known or any(map(x.matches, known)))
        ]


class _Report(NamedTuple):
    awaited: int | None  # The oldest check whose fingerprints its rank still owes.
    ready: list[tuple[int, tuple[Reading, ...]]]


def _parse(report: bytes) -> _Report:
    awaited, ready = json.loads(report) if report else (None, [])
    return _Report(awaited, [(check, tuple(_reading(*x) for x in xs)) for check, xs in ready])


def _reading(name: str, advice: str, parts: list[list[object]]) -> Reading:
    return Reading(name, advice, tuple(map(Part._make, parts)))


def _difference(
    reading: Reading, ranks: list[int], others: list[int], is_late: bool
) -> DisagreementError:
    when = " in an earlier call" if is_late else ""
    return DisagreementError(
        f"The ranks of a ring disagree on {reading.name}: {name_ranks(others)} had other values "
        f"than {name_ranks(ranks)}{when}. {reading.advice}"
    )
