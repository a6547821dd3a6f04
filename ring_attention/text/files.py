"""Users' files as plain text: finding them in folders, decompressing them and decoding them.

A file's suffix gives its compression, and its byte-order mark its encoding, or else it is UTF-8.
Nothing is guessed, because a checkpoint holds a hash of its text. Files are read a block at a time.
"""

import codecs
import hashlib
import io
import lzma
import os
import re
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fsspec.compression import compr as decompressors
from fsspec.utils import infer_compression

Note = Callable[[str], object]

BLOCK_BYTES = 2**20
_ENCODINGS = {  # The first mark begins like the third, so the order matters.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"": "utf-8-sig",
}
_BINARY = re.compile("[\x00-\x06]")  # Not even a terminal's log has these control codes.
_TABLE = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)
_JSON = re.compile(r'[\s\[]*\{\s*"')
_TO_GET_TEXT = (
    "Export the text of an archive, a document, a table or token ids, and give a compressed file "
    "its suffix, such as .gz. Text in a Windows code page, or in UTF-16 with no byte-order mark, "
    "must be saved as UTF-8, as with: iconv -f UTF-16LE -t UTF-8"
)


class UnreadableError(ValueError):
    """A file cannot be read. In a folder, it is skipped."""


def read_texts(paths: Iterable[str | Path], note: Note = warnings.warn) -> list[str]:
    """The text of each file in `paths`, and of each text file under the folders among them.

    A folder is read in the order of its names, without hidden entries and empty files. `note` is
    told of files in it that cannot be read as text, and of records that are read as they stand.

    Raises:
        ValueError: A path is missing or unreadable, or holds no text.
    """
    texts = []

    def read(path: Path, named: bool, note: Note) -> bool:
        text = "".join(read_blocks(path, note, decompress=named))
        if found := bool(text.strip()):
            texts.append(text)
        return found

    read_each(paths, read, note)
    return texts


class JoinedText:
    """`"\\n".join(read_texts(paths)).encode()`, in a temporary file and not in memory."""

    def __init__(self, paths: Iterable[str | Path], note: Note) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._length = 0
            read_each(paths, self._append, note)
            digest = hashlib.sha256()
            for start in range(0, self._length, BLOCK_BYTES):
                digest.update(self.read(start, min(BLOCK_BYTES, self._length - start)))
        except OSError as error:
            raise ValueError(
                f"A copy of the text cannot be kept among the temporary files: {error.strerror}. "
                "Set TMPDIR to a folder with room for it."
            ) from None
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def _append(self, path: Path, named: bool, note: Note) -> bool:
        self._file.seek(self._length)  # This writes over what a skipped file has left.
        self._file.write(b"\n" if self._length else b"")
        blank = True
        for block in read_blocks(path, note, decompress=named):
            self._file.write(block.encode())
            blank = blank and not block.strip()
        if not blank:
            self._length = self._file.tell()
        return not blank


def read_each(
    paths: Iterable[str | Path], read: Callable[[Path, bool, Note], bool], note: Note
) -> None:
    """Call `read(file, named, note)` on each file among `paths` or under their folders.

    It returns whether the file had any text. `named` is false for a file that was found in a
    folder, which is skipped if `read` raises `UnreadableError`.
    """
    for name in paths:
        if name == "":  # `Path` would take it for the current folder.
            raise ValueError("A path is empty, as an unset variable would be. For here, pass '.'.")
        named, found, skipped = not os.path.isdir(name), False, []
        notes: list[str] = []
        for path in [Path(name)] if named else _walk(Path(name), set()):
            try:
                found |= read(path, named, notes.append)
            except UnreadableError as error:
                if named:
                    raise
                skipped.append(str(error))
        for message in notes[:3]:
            note(message)
        if notes[3:]:
            note(f"There are {len(notes[3:])} more such notes on the files in '{name}'.")
        if skipped:
            note(f"Skipped {len(skipped)} of the files in '{name}'. The first: {skipped[0]}")
        if not found:
            cause = "is empty" if named else "holds no text files"
            raise ValueError(f"'{name}' {cause}. Pass a file or folder with text in it.")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files under `folder`, following links, though never to the same folder twice."""
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise ValueError(f"'{folder}' cannot be read: {error.strerror}. Check the path.") from None
    for path in entries:
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in seen:
                yield from _walk(path, seen)
        elif path.is_file() or not path.exists():  # A broken link is noted; a pipe would block.
            yield path


def read_blocks(path: Path, note: Note, decompress: bool = True) -> Iterator[str]:
    """One file's text, a block at a time. `note` is told if it holds records."""
    for index, block in enumerate(decode(path, decompress)):
        if index == 0 and _JSON.match(block):
            note(
                f"'{path}' looks like JSON, and is read as it stands, with its keys and escapes. "
                "For only its text, extract that, as with: jq -r .text"
            )
        elif index == 0 and _TABLE.search(path.name):
            note(
                f"'{path}' is a table, and is read as it stands, with all its columns and quotes. "
                "For only one column, export that as text."
            )
        yield block


def decode(path: Path, decompress: bool = True) -> Iterator[str]:
    """One file in blocks of text, with no byte-order mark and `\\n` for every line end."""
    blocks = _read_bytes(path, decompress)
    head, end, line = next(blocks, b""), 0, 1
    encoding = next(name for mark, name in _ENCODINGS.items() if head.startswith(mark))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    for data in chain([head], blocks, [b""]):
        end += len(data)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise UnreadableError(
                f"'{path}' is not {error.encoding.upper()} text: byte "
                f"{end - len(error.object) + error.start} is {error.object[error.start]:#04x}. "
                f"{_TO_GET_TEXT}"
            ) from None
        if code := _BINARY.search(text):
            line += text.count("\n", 0, code.start())
            raise UnreadableError(
                f"'{path}' holds binary data: line {line} has the byte {ord(code[0]):#04x}. If "
                f"that is a stray one, remove it. {_TO_GET_TEXT}"
            )
        line += text.count("\n")
        yield text


def _read_bytes(path: Path, decompress: bool) -> Iterator[bytes]:
    """The content of `path`, which may be a pipe. `fsspec.open` would take it for a URL or glob."""
    is_zstd = path.suffix.lower() in (".zst", ".zstd")
    compression = infer_compression(path.name)
    if compression not in ("gzip", "bz2", "xz"):  # Of a ZIP archive, fsspec reads just one file.
        compression = None
    if (compression or is_zstd) and not decompress:
        raise UnreadableError(f"'{path}' is compressed. Name the file to have it read.")
    try:
        with path.open("rb") as file:
            content = _open_zstd(file) if is_zstd else decompressors[compression](file, mode="rb")
            yield from iter(partial(content.read, BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise UnreadableError(f"'{path}' cannot be read: {cause}. Check the path.") from None
        raise UnreadableError(
            f"'{path}' is damaged or cut short: {error}. Copy it again. If it is not compressed "
            "as its suffix says, rename it."
        ) from None


def _open_zstd(file: BinaryIO) -> BinaryIO:
    """fsspec reads Zstandard only through further packages, whereas pyarrow comes with datasets."""
    try:
        import pyarrow
    except ImportError:
        raise UnreadableError(
            f"'{file.name}' is compressed with Zstandard. Run unzstd on it, or: pip install pyarrow"
        ) from None
    return pyarrow.CompressedInputStream(file, "zstd")
