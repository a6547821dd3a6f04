"""What all formats and the export do with files: replace one atomically, and hash one."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    with _partial_file(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path.resolve())


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**20), b""):
            digest.update(block)
    return digest.hexdigest()


def check_writable(path: Path) -> None:
    """Raise now, and not after hours of training, if a checkpoint could not be saved at `path`."""
    with _partial_file(path) as partial:
        partial.touch()


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    """A scratch file beside `path`. Its name is fixed, so that killed saves do not pile up."""
    partial = Path(f"{path.resolve()}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise ValueError(
            f"'{path}' cannot be written: {error}. Free some space, or name another file."
        ) from None
