"""Finding users' files, and opening them whether or not they are compressed."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

Note = Callable[[str], object]


class UnreadableError(ValueError):
    """A file cannot be read. In a folder, it is skipped."""


def _open_zstd(file: BinaryIO) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise UnreadableError(
            f"'{file.name}' is compressed with Zstandard. Run unzstd on it, or: pip install pyarrow"
        ) from None
    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {  # By a pattern for the first bytes.
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


@contextmanager
def open_bytes(path: Path, decompress: bool = True) -> Iterator[BinaryIO]:
    """The content of `path`, which may be a pipe. A failure raises `UnreadableError`."""
    try:
        with path.open("rb") as file:
            start = file.peek()
            opener = next((o for key, o in _DECOMPRESSORS.items() if re.match(key, start)), None)
            if opener and not decompress:
                raise UnreadableError(f"'{path}' is compressed. Name the file to have it read.")
            yield opener(file) if opener else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise UnreadableError(f"'{path}' cannot be read: {cause}. Check the path.") from None
        raise UnreadableError(
            f"'{path}' is damaged or cut short: {error}. Copy it again."
        ) from None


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
