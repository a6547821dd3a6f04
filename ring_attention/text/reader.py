"""From users' files and data sets to `Documents`. What cannot be learnt stops the reading."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ring_attention.text.chats import tokenize_chat, tokenize_completion
from ring_attention.text.documents import Documents
from ring_attention.text.files import Note, UnreadableError, read_blocks, read_each
from ring_attention.text.formats import Completion, Document, formats_for, read_document
from ring_attention.text.records import (
    HUB_PREFIX,
    Record,
    is_bookkeeping,
    read_data_set,
    read_records,
    record_format,
)
from ring_attention.text.templates import ChatTemplate
from ring_attention.text.tokenizing import tokenize_text

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_REPEATED = "'{}' has been read already, and counts only once. To count it twice, add a copy."


class TooLongError(ValueError):
    """A document is longer than a row. It is no bad record, and is never skipped as one."""


class Reader:
    """A text file is one document, and so is each record. A chat may make several.

    Args:
        longest: The most tokens that a document may have, or `None` for any number.
        column, raw, skip_bad, note: As for `Corpus`.
    """

    _formats_for = staticmethod(formats_for)
    _tokenize_chat = staticmethod(tokenize_chat)

    def __init__(
        self,
        tokenizer: Any,
        *,
        longest: int | None,
        column: str | None,
        raw: bool,
        skip_bad: bool,
        note: Note,
    ) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, note)
        self._longest, self._column, self._raw = longest, column, raw
        self._skip_bad, self._note = skip_bad, note
        self._formats = self._formats_for(column)
        self._columns = [name for row in self._formats for name in row.required + row.optional]
        self._documents, self._has_records = Documents(), False
        self._found_texts: list[Path] = []  # Plain text that was in a folder.
        self._learnt: set[str] = set()  # The names of data sets, and the real paths of files.

    def read(self, paths: Iterable[str | Path]) -> Documents:
        for name in paths:
            if str(name).startswith(HUB_PREFIX) and not os.path.exists(name):
                self._add_data_set(str(name))
            else:
                read_each([name], self._add_file, self._note)
        if self._column is not None and not self._has_records:
            raise ValueError(
                f"No file was read as records, so none has the field {self._column!r}. Remove "
                "--column, or pass *.jsonl, *.csv or *.parquet files, with a new --out and without "
                "--raw."
            )
        if self._has_records and self._found_texts:  # A data set's folder often has a README.
            self._note(
                f"Beside the records, {len(self._found_texts):,} plain files are learnt from. The "
                f"first is '{self._found_texts[0]}'. To leave them out, name only the others."
            )
        return self._documents

    def _add_data_set(self, name: str) -> None:
        if name in self._learnt:
            self._note(_REPEATED.format(name))
            return
        before = len(self._documents)
        self._add_records(name, read_data_set(name, self._columns), self._note)
        if len(self._documents) == before:
            raise ValueError(f"'{name}' is empty. Pass a data set with text in it.")
        self._has_records = True
        self._learnt.add(name)

    def _add_file(self, path: Path, named: bool, note: Note) -> bool:
        if not (named or self._raw) and is_bookkeeping(path):
            return False
        if (real := os.path.realpath(path)) in self._learnt:
            note(_REPEATED.format(path))
            return True
        try:
            _refuse_pointer(path)
            found = self._read_file(path, named, note, record_format(path) is not None)
        except UnreadableError as error:
            if named or self._skip_bad:
                raise
            raise ValueError(f"{error} To leave such files out, pass --skip-bad.") from None
        if found:
            self._learnt.add(real)
        return found

    def _read_file(self, path: Path, named: bool, note: Note, holds_records: bool) -> bool:
        before, has_records = len(self._documents), holds_records and not self._raw
        try:
            if has_records:
                self._add_records(str(path), read_records(path, self._columns), note)
            else:
                blocks = read_blocks(path, note, decompress=named or not self._raw)
                self._add_text(blocks, f"'{path}'")
        except UnreadableError:
            self._documents.truncate(before)
            raise
        if len(self._documents) == before:
            return False
        self._has_records |= has_records
        if not (has_records or named):
            self._found_texts.append(path)
        return True

    def _add_records(self, source: str, records: Iterable[Record], note: Note) -> None:
        skipped, first = 0, None
        for record in records:
            before = len(self._documents)
            try:
                self._add_record(source, record)
            except ValueError as error:
                if not self._skips(error, source):
                    raise
                self._documents.truncate(before)
                skipped, first = skipped + 1, first or str(error)
        if skipped:
            note(f"Skipped {skipped:,} of the records in '{source}'. The first: {first}")

    def _skips(self, error: ValueError, source: str) -> bool:
        """Whether to go on after a record of `source` has raised `error`."""
        if isinstance(error, TooLongError):
            return False
        if not self._skip_bad:
            raise ValueError(f"{error} To leave such records out, pass --skip-bad.") from None
        return True

    def _add_record(self, source: str, record: Record) -> None:
        if record.problem:
            raise UnreadableError(record.problem)
        place, before = f"{record.place} of '{source}'", len(self._documents)
        try:
            self._add_document(read_document(record.fields, self._formats), place)
        except TooLongError:
            raise
        except ValueError as error:
            raise UnreadableError(f"{place} cannot be used. {error}") from None
        if len(self._documents) == before:
            raise ValueError(
                f"{place} has no text, or no answer from the role 'assistant'. Mend or remove it."
            )

    def _add_document(self, document: Document, place: str) -> None:
        if isinstance(document, str):
            self._add_text([document], place)
            return
        for chat in (
            [tokenize_completion(self._tokenizer, document)]
            if isinstance(document, Completion)
            else self._tokenize_chat(self._template, document)
        ):
            self._documents.add([chat], is_chat=True)
            self._check_length(place)

    def _add_text(self, blocks: Iterable[str], place: str) -> None:
        before, blank = len(self._documents), True

        def watched() -> Iterator[str]:
            nonlocal blank
            for block in blocks:
                blank = blank and not block.strip()
                yield block

        def parts() -> Iterator[tuple[list[int], list[bool]]]:
            for ids in tokenize_text(self._tokenizer, watched()):
                yield ids, [True] * len(ids)
            if (end := self._tokenizer.eos_token_id) is not None:
                yield [end], [True]

        self._documents.add(parts(), is_chat=False)
        if blank:
            self._documents.truncate(before)
        else:
            self._check_length(place)

    def _check_length(self, place: str) -> None:
        length = self._documents[-1].length
        if self._longest is not None and length > self._longest:
            raise TooLongError(
                f"{place} has a document of {length:,} tokens, and a row takes {self._longest:,}. "
                "Raise --seq-len, or pass '--too-long split' to learn such documents in parts, "
                "'--too-long cut' to learn their beginnings, or '--too-long skip'."
            )


def _refuse_pointer(path: Path) -> None:
    if path.is_file() and os.access(path, os.R_OK):  # A pipe can be read only once.
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UnreadableError(
                    f"'{path}' is a Git LFS pointer, and not the file itself. Fetch that with "
                    "'git lfs pull'."
                )
