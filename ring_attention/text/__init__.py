"""Text to train on: `read_texts` gives files as strings, and `Corpus` as rows of tokens.

A `Corpus` tokenizes every file once, into a temporary file that takes 4 bytes a token.
"""

import functools
import hashlib
import tempfile
import warnings
import weakref
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ring_attention.text.chats import Chat, tokenize_chat, tokenize_completion
from ring_attention.text.files import Note, UnreadableError, read_blocks, read_each, read_texts
from ring_attention.text.formats import Completion, Document, formats_for, read_document
from ring_attention.text.records import is_bookkeeping, read_records, record_format
from ring_attention.text.templates import ChatTemplate
from ring_attention.text.tokenizing import tokenize_text

__all__ = ["Corpus", "read_texts"]

# On disk, a token is one integer: its id, above a bit for each of these.
_STARTS_DOCUMENT, _LABELLED, _ID_SHIFT = 1, 2, 2
_TOKEN_BYTES = 4
_IGNORE = -100


class Corpus:
    """The documents in `paths`, end to end, in rows of `seq_len` tokens.

    A text file is one document, and so is each record of a JSON file or a table. A text runs on
    into the next row, where it starts afresh, and what follows the last full row is dropped. A chat
    that does not fit starts a new row, so that no answer is parted from its question.

    Args:
        column: A record's field with its text or its messages. By default, the names of its
            fields give its format.
        raw: Read every file as `read_texts` does, even one of records.
        note: Is told of what was skipped or cut.

    Raises:
        ValueError: A file or a record cannot be read, or they do not fill one row.
    """

    def __init__(
        self,
        tokenizer: Any,
        paths: Iterable[str | Path],
        seq_len: int,
        *,
        column: str | None = None,
        raw: bool = False,
        note: Note = warnings.warn,
    ) -> None:
        self._tokenizer, self._seq_len, self._raw = tokenizer, seq_len, raw
        self._formats, self._template = formats_for(column), ChatTemplate(tokenizer, note)
        self._length, self._ends_in_chat = 0, False
        self._cut_chats, self._has_records = 0, False
        self._found_texts: list[Path] = []  # Plain text that was in a folder.
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            read_each(paths, self._add_file, note)
            if self._ends_in_chat:
                self._pad_row()
            self._file.flush()
        except OSError as error:
            raise ValueError(
                f"The tokens cannot be kept among the temporary files: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from None
        if column is not None and not self._has_records:
            raise ValueError(
                f"No file was read as records, so none has the field {column!r}. Remove --column, "
                "or pass *.jsonl, *.csv or *.parquet files, with a new --out and without --raw."
            )
        if self._has_records and self._found_texts:  # A data set's folder often has a README.
            note(
                f"Beside the records, {len(self._found_texts):,} plain files are learnt from. The "
                f"first is '{self._found_texts[0]}'. To leave them out, name only the others."
            )
        if self._cut_chats:
            note(f"Cut {self._cut_chats:,} of the chats to their first {seq_len:,} tokens.")
        if self._length < seq_len:
            raise ValueError(
                f"The text has {self._length:,} tokens, and a row takes {seq_len:,}. "
                "Add text, or lower --seq-len."
            )
        self.digest = self._hash()

    def __len__(self) -> int:
        return self._length // self._seq_len

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """A row's `input_ids`, its `position_ids`, which mark its documents, and its `labels`."""
        size = self._seq_len * _TOKEN_BYTES
        self._file.seek(range(len(self))[index] * size)
        tokens = torch.frombuffer(bytearray(self._file.read(size)), dtype=torch.int32).long()
        ids, places = tokens >> _ID_SHIFT, torch.arange(self._seq_len, device="cpu")
        positions = places - (places * (tokens & _STARTS_DOCUMENT)).cummax(0).values
        labels = ids.where((positions > 0) & (tokens & _LABELLED > 0), _IGNORE)
        return {"input_ids": ids, "position_ids": positions, "labels": labels}

    def batch(self, places: Iterable[int]) -> dict[str, Tensor]:
        """The rows at `places` in an endless order, which is shuffled anew for each epoch."""
        epochs_and_places = (divmod(place, len(self)) for place in places)
        rows = [self[int(_shuffled(len(self), epoch)[i])] for epoch, i in epochs_and_places]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _hash(self) -> str:
        """Checkpoints hold this, so a row of plain text must always hash the same."""
        digest, labelled = hashlib.sha256(), False
        for row in map(self.__getitem__, range(len(self))):
            digest.update(row["input_ids"].numpy().data)
            digest.update(row["position_ids"].numpy().data)
            if not torch.equal(row["labels"] == _IGNORE, row["position_ids"] == 0):
                digest.update(row["labels"].numpy().data)
            labelled = labelled or bool((row["labels"] != _IGNORE).any())
        if not labelled:
            raise ValueError("No row holds a token to learn. Raise --seq-len.")
        return digest.hexdigest()[:12]

    def _add_file(self, path: Path, named: bool, note: Note) -> bool:
        if not (named or self._raw) and is_bookkeeping(path):
            return False
        before, ended_in_chat = self._length, self._ends_in_chat
        kind = None if self._raw else record_format(path)
        try:
            if kind is None:
                self._add_text(read_blocks(path, note, decompress=named or not self._raw))
            else:
                self._add_records(path, note)
        except UnreadableError as error:
            # A folder's .json file may hold settings, but a bad shard of data is never skipped.
            if kind not in (None, "json"):
                raise ValueError(str(error)) from None
            self._rewind(before, ended_in_chat)
            raise
        if self._length == before:
            return False
        self._has_records |= kind is not None
        if kind is None and not named:
            self._found_texts.append(path)
        return True

    def _add_records(self, path: Path, note: Note) -> None:
        skipped, first = 0, None
        columns = [name for row in self._formats for name in row.required + row.optional]
        for place, fields in read_records(path, columns):
            before = self._length
            try:
                document = read_document(fields, self._formats)
            except ValueError as error:
                raise UnreadableError(f"{place} of '{path}' cannot be used. {error}") from None
            try:
                self._add_document(document)
            except ValueError as error:  # This is data and not settings, so it is never skipped.
                raise ValueError(f"{place} of '{path}' cannot be used. {error}") from None
            if self._length == before:
                skipped, first = skipped + 1, first or place.lower()
        if skipped:
            note(
                f"Skipped {skipped:,} of the records in '{path}', which have no text or no "
                f"answer from the role 'assistant'. The first is {first}."
            )

    def _add_document(self, document: Document) -> None:
        if isinstance(document, str):
            self._add_text([document])
        elif isinstance(document, Completion):
            self._add_chat(tokenize_completion(self._tokenizer, document))
        else:
            for chat in tokenize_chat(self._template, document):
                self._add_chat(chat)

    def _add_text(self, blocks: Iterable[str]) -> None:
        start, ended_in_chat, blank = self._length, self._ends_in_chat, True

        def watched() -> Iterable[str]:
            nonlocal blank
            for block in blocks:
                blank = blank and not block.strip()
                yield block

        for ids in tokenize_text(self._tokenizer, watched()):
            self._write(ids, [True] * len(ids), starts=self._length == start)
        if (end := self._tokenizer.eos_token_id) is not None:
            self._write([end], [True], starts=self._length == start)
        self._ends_in_chat = False
        if blank:
            self._rewind(start, ended_in_chat)

    def _add_chat(self, chat: Chat) -> None:
        self._cut_chats += len(chat.ids) > self._seq_len
        if len(chat.ids) > -self._length % self._seq_len:
            self._pad_row()
        self._write(chat.ids[: self._seq_len], chat.labelled[: self._seq_len], starts=True)
        self._ends_in_chat = True

    def _pad_row(self) -> None:
        count = -self._length % self._seq_len
        self._write([self._tokenizer.eos_token_id or 0] * count, [False] * count, starts=True)

    def _write(self, ids: list[int], labelled: list[bool], starts: bool) -> None:
        pairs = zip(ids, labelled, strict=True)
        tokens = array("i", (token << _ID_SHIFT | _LABELLED * label for token, label in pairs))
        if tokens and starts:
            tokens[0] |= _STARTS_DOCUMENT
        self._file.write(tokens)
        self._length += len(tokens)

    def _rewind(self, length: int, ends_in_chat: bool) -> None:
        self._length, self._ends_in_chat = length, ends_in_chat
        self._file.seek(length * _TOKEN_BYTES)


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
