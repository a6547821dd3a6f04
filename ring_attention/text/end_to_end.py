"""Packing 1: the rows of the runs that version 0.1.0 started. This is a stored format."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ring_attention.text.corpus import Corpus
from ring_attention.text.documents import Documents, Span
from ring_attention.text.files import Note, UnreadableError
from ring_attention.text.packing import Rows
from ring_attention.text.reader import Reader
from ring_attention.text.records import record_format


class _LenientReader(Reader):
    """It learns any file that is text, and skips a `.json` file whole for one bad record."""

    def read(self, paths: Iterable[str | Path]) -> Documents:
        self._longest, self._skip_bad = None, True
        return super().read(paths)

    def _check_file(self, path: Path) -> None:
        pass

    def _skips(self, error: ValueError, source: str) -> bool:
        return not (isinstance(error, UnreadableError) and record_format(Path(source)) == "json")


class EndToEndCorpus(Corpus):
    """A `Corpus` that loses tokens as version 0.1.0 did, with which to resume a run of that.

    A text runs on into the next row, and what follows the last full row is dropped. A chat that
    does not fit starts a new row, and is cut to its length.
    """

    packing = 1
    _reader = _LenientReader

    def _pack(self, too_long: str, note: Note) -> Rows:
        return Rows(self._end_to_end())

    def _end_to_end(self) -> Iterator[list[Span]]:
        row, room = list[Span](), self._seq_len
        for (start, length), is_chat in zip(self._documents, self._documents.is_chat, strict=True):
            if is_chat and row and length > room:
                yield row
                row, room = [], self._seq_len
            end = start + (min(length, room) if is_chat else length)
            while start < end:
                row.append(Span(start, min(room, end - start)))
                start, room = start + row[-1].length, room - row[-1].length
                if not room:
                    yield row
                    row, room = [], self._seq_len
        if row and self._documents.is_chat[-1]:
            yield row

    def _padding_positions(self, count: int) -> Tensor:
        return torch.arange(count, device="cpu")

    def _rows_of(self, step: int, batch_size: int) -> list[int]:
        return self._in_endless_order(range((step - 1) * batch_size, step * batch_size))
