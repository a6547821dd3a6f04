"""Packing 1: the rows of the runs that version 0.1.0 started. This is a stored format."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ring_attention.text.chats import tokenize_as_given
from ring_attention.text.corpus import Corpus
from ring_attention.text.documents import Documents, Span
from ring_attention.text.files import Note, UnreadableError
from ring_attention.text.formats import Conversation, Document, Format, from_json
from ring_attention.text.packing import Rows
from ring_attention.text.reader import Reader
from ring_attention.text.records import record_format

_RECORD_FORMATS = ("json", "jsonl", "ndjson", "parquet")


def _formats_for(column: str | None) -> list[Format]:
    names = ("messages", "text") if column is None else (column,)
    return [Format((name,), ("tools",), _as_given) for name in names]


def _as_given(value: Any, tools: Any) -> Document:
    if isinstance(value, str):
        return value
    if not (isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)):
        raise ValueError(f"It holds {value!r:.80}. Pass a string, or a list of messages.")
    return Conversation(value, from_json(tools, "tools") or None)


class _LenientReader(Reader):
    """It learns any file that is text, and skips a `.json` file whole for one bad record."""

    _formats_for = staticmethod(_formats_for)
    _tokenize_chat = staticmethod(tokenize_as_given)

    def read(self, paths: Iterable[str | Path]) -> Documents:
        self._longest = None
        return super().read(paths)

    def _add_file(self, path: Path, named: bool, note: Note) -> bool:
        return self._read_file(path, named, note, record_format(path) in _RECORD_FORMATS)

    def _skips(self, error: ValueError, source: str) -> bool:
        return not (isinstance(error, UnreadableError) and record_format(Path(source)) == "json")


class EndToEndCorpus(Corpus):
    """A `Corpus` that loses tokens as version 0.1.0 did, with which to resume a run of that.

    A text runs on into the next row, and what follows the last full row is dropped. A chat that
    does not fit starts a new row, and is cut to its length. Only the fields `messages` and `text`
    are read, and the template gets each message as it stands, even in a form that it garbles.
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
