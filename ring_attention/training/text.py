"""Reading text as people save it: UTF-8, UTF-16 or UTF-32, with any line ends, in any folders."""

import codecs
import os
import re
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_MARKS = (  # UTF-32 comes first, since its little-endian mark begins with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_UNMARKED_UTF16 = ("utf-16-le", "utf-16-be")
_BINARY = re.compile("[\x00-\x06]")  # Not even a terminal's log has these control codes.


def read_texts(
    paths: Iterable[str | Path], note: Callable[[str], object] = warnings.warn
) -> list[str]:
    """The text of each file in `paths`, and of each text file under the folders among them.

    A folder is read in the order of its names, without hidden entries and empty files. `note` is
    told of files in it that cannot be read as text, and of each file whose encoding is a guess.

    Raises:
        ValueError: A path is missing or unreadable, or holds no text.
    """
    texts = []
    for path in map(Path, paths):
        found = _read_folder(path, note) if os.path.isdir(path) else [read_text(path, note)]
        found = [text for text in found if text.strip()]
        if not found:
            cause = "holds no text files" if path.is_dir() else "is empty"
            raise ValueError(f"'{path}' {cause}. Pass a file or folder with text in it.")
        texts += found
    return texts


def read_text(path: Path, note: Callable[[str], object] = warnings.warn) -> str:
    """One file's text, without a byte-order mark and with `\\n` for every line end."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"'{path}' cannot be read: {error.strerror}. Check the path.") from None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding in _UNMARKED_UTF16:
            raise ValueError(
                f"'{path}' is not UTF-16 text, yet byte {data.index(0)} is zero. If it is text, "
                "remove its zero bytes or save it as UTF-8."
            ) from None
        raise ValueError(
            f"'{path}' is not {encoding.upper()} text: byte {error.start} is "
            f"{data[error.start]:#04x}. If it is text, save it as UTF-8."
        ) from None
    if _BINARY.search(text):
        raise ValueError(f"'{path}' holds binary data. Pass plain text.")
    if encoding in _UNMARKED_UTF16:  # UTF-8 with a stray zero byte can look the same.
        note(
            f"'{path}' has zero bytes and no byte-order mark, so it was read as "
            f"{encoding.upper()}. If it is not that, remove its zero bytes or save it as UTF-8."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def standard_library() -> list[Path]:
    """The top-level modules of Python's own library: some megabytes of text that everyone has."""
    return sorted(p for p in Path(sysconfig.get_path("stdlib")).glob("*.py") if p.stat().st_size)


def _encoding(data: bytes) -> str:
    """Which of the Unicode encodings `data` has.

    A checkpoint holds a hash of its text, so a file must always decode the same. The statistical
    detectors of charset-normalizer and chardet do not suit: they refuse or misread some UTF-16
    without a mark, and can pick a wrong legacy encoding without any error.
    """
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte beside each space and line end.
    if b"\0" in data:
        little, big = (_count_blanks(data, encoding) for encoding in _UNMARKED_UTF16)
        if little != big:
            return "utf-16-le" if little > big else "utf-16-be"
    return "utf-8"


def _count_blanks(data: bytes, encoding: str) -> int:
    return sum(map(data.decode(encoding, "replace").count, " \n\r"))


def _read_folder(folder: Path, note: Callable[[str], object]) -> list[str]:
    texts, skipped = [], []
    for path in _files(folder, set()):
        try:
            texts.append(read_text(path, note))
        except ValueError as error:
            skipped.append(error)
    if skipped:
        note(f"Skipped {len(skipped)} of the files in '{folder}'. The first: {skipped[0]}")
    return texts


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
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
                yield from _files(path, seen)
        elif path.is_file() or not path.exists():  # A broken link is noted; a pipe would block.
            yield path
