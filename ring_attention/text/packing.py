"""Documents into rows, each document whole and with little padding, in near-linear time.

This is best-fit packing: each document goes to the fullest row that has room. The long ones go
first, longest first. The others follow in random order, so that a row mixes their lengths and
sources. A checkpoint knows its rows by a hash, so another packing needs another `Corpus.packing`.
"""

import bisect
from array import array
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ring_attention.text.documents import Documents, Span

TOO_LONG = ("stop", "split", "cut", "skip")

_SHORT = 8  # A document is short if a row takes this many of its length.
_CHUNK = 2**16


class Rows:
    """The spans in each row. Memory holds 16 bytes for each span and for each row."""

    def __init__(self, rows: Iterable[Iterable[Span]]) -> None:
        self._starts, self._lengths, self._bounds = array("q"), array("q"), array("q", [0])
        self.work = array("q")  # Attention's, as the sum of the squares of a row's lengths.
        for row in rows:
            for span in row:
                self._starts.append(span.start)
                self._lengths.append(span.length)
            self.work.append(sum(n * n for n in self._lengths[self._bounds[-1] :]))
            self._bounds.append(len(self._starts))
        self.longest = max(self._lengths, default=0)

    def __len__(self) -> int:
        return len(self.work)

    def __getitem__(self, index: int) -> list[Span]:
        index = range(len(self))[index]
        own = slice(self._bounds[index], self._bounds[index + 1])
        return list(map(Span, self._starts[own], self._lengths[own]))


def fitted(documents: Documents, seq_len: int, too_long: str) -> Iterator[Span]:
    """Each document that fits a row, and what `too_long` leaves of each other one."""
    for document in documents:
        if document.length <= seq_len:
            yield document
            continue
        # A part's first token is not predicted, so it is the last one of the part before.
        end = document.start + document.length
        starts = range(document.start, end - 1, seq_len - 1)
        for start in {"split": starts, "cut": starts[:1], "skip": ()}[too_long]:
            part = Span(start, min(seq_len, end - start))
            if documents.read([part]).labelled[1:].any():
                yield part


def pack(spans: Iterable[Span], seq_len: int, seed: int) -> Rows:
    starts, lengths = array("q"), array("q")
    for span in spans:
        starts.append(span.start)
        lengths.append(span.length)
    if not lengths:
        return Rows([])
    order = torch.randperm(
        len(lengths), generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    sizes = torch.frombuffer(lengths, dtype=torch.int64)[order].clamp(min=seq_len // _SHORT)
    order = order[sizes.argsort(descending=True, stable=True)]

    rows: list[array[int]] = []
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # The keys of that, in order. There are at most `seq_len`.
    for index in _numbers(order):
        place = bisect.bisect_left(rooms, lengths[index])
        if place == len(rooms):
            row, room = len(rows), seq_len
            rows.append(array("q"))
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[place]
        rows[row].append(index)
        if room := room - lengths[index]:
            if room not in rows_with_room:
                bisect.insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    return Rows((Span(starts[i], lengths[i]) for i in sorted(row)) for row in rows)


def _numbers(x: Tensor) -> Iterator[int]:
    """A list of them all would take several times the tensor's memory."""
    for chunk in x.split(_CHUNK):
        yield from chunk.tolist()
