"""The bytes that `train` learns from, kept on disk, so that memory does not grow with them."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from ring_attention.training.files import Note, read_each
from ring_attention.training.text import BLOCK_BYTES, read_blocks


class JoinedText:
    """`"\\n".join(read_texts(paths)).encode()`, in a temporary file that has no name."""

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
