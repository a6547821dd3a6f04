"""Tokenized documents, one after another in a temporary file that takes 4 bytes a token."""

import hashlib
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_TOKEN_BYTES = 4  # A token is one integer: its id, above a bit that says whether it is labelled.


class Span(NamedTuple):
    """Consecutive tokens of the file, which attend only to each other."""

    start: int
    length: int


class Tokens(NamedTuple):
    ids: Tensor
    labelled: Tensor


class Documents:
    """Memory holds 9 bytes for each document. Iterating gives their spans."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._bounds = array("q", [0])
        self.is_chat = bytearray()

    def __len__(self) -> int:
        return len(self.is_chat)

    def __getitem__(self, index: int) -> Span:
        index = range(len(self))[index]
        return Span(self._bounds[index], self._bounds[index + 1] - self._bounds[index])

    def __iter__(self) -> Iterator[Span]:
        return map(self.__getitem__, range(len(self)))

    def add(self, parts: Iterable[tuple[list[int], list[bool]]], is_chat: bool) -> None:
        """Add a document, of which `parts` gives the ids and whether each is labelled."""
        end = self._bounds[-1]
        if self._file.tell() != end * _TOKEN_BYTES:  # A seek would empty the file's buffer.
            self._file.seek(end * _TOKEN_BYTES)
        for ids, labelled in parts:
            self._file.write(array("i", (2 * x + y for x, y in zip(ids, labelled, strict=True))))
            end += len(ids)
        self._bounds.append(end)
        self.is_chat.append(is_chat)

    def truncate(self, count: int) -> None:
        """Keep only the first `count` documents."""
        del self._bounds[count + 1 :], self.is_chat[count:]

    def read(self, spans: Iterable[Span]) -> Tokens:
        data = bytearray().join(map(self._bytes, spans))
        empty = torch.empty(0, device="cpu")
        tokens = (torch.frombuffer(data, dtype=torch.int32) if data else empty).long()
        return Tokens(tokens >> 1, tokens & 1 > 0)

    def count_in(self, others: "Documents") -> int:
        """How many of these documents are also among `others`, with the same labels."""
        own, lengths = Counter(map(self._hash, self)), {span.length for span in self}
        return sum(own.pop(others._hash(span), 0) for span in others if span.length in lengths)

    def _hash(self, span: Span) -> bytes:
        return hashlib.sha256(self._bytes(span)).digest()

    def _bytes(self, span: Span) -> bytes:
        self._file.seek(span.start * _TOKEN_BYTES)
        return self._file.read(span.length * _TOKEN_BYTES)
