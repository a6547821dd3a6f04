"""Reading text as people save it: UTF-8, UTF-16 or UTF-32, with any line ends, in any folders."""

import codecs
import io
import json
import re
import sysconfig
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from ring_attention.training.files import Note, UnreadableError, open_bytes, read_each

BLOCK_BYTES = 2**20
_BINARY = re.compile("[\x00-\x06]")  # Not even a terminal's log has these control codes.
_MARK_OR_WIDE_BLANK = re.compile(rb"\A(\xff\xfe|(\0\0)?\xfe\xff)|(?=[ \n\r]\0|\0[ \n\r])")
_TABLE = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)
_JSON = re.compile(r'[\s\[]*\{\s*"')
_OTHER_FORMATS = {  # By a pattern for the first bytes. They only explain a refusal.
    rb"PAR1": "is Parquet. Export its text, or use scripts/finetune.py, which reads *.parquet",
    rb"ARROW1|\xff{4}": "is an Arrow table. Export it as text, or for finetune.py as Parquet",
    rb"\x93NUMPY": "is a NumPy array. If it holds token ids, pass the text that they came from",
    rb"PK\x03\x04": "is a ZIP archive, or a document in one. Unpack it, or export it as text",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it, and pass the folder",
    rb"%PDF": "is a PDF. Extract its text, as pdftotext does",
}


def read_texts(paths: Iterable[str | Path], note: Note = warnings.warn) -> list[str]:
    """The text of each file in `paths`, and of each text file under the folders among them.

    A folder is read in the order of its names, without hidden entries and empty files. `note` is
    told of files in it that cannot be read as text, of guessed encodings, and of records.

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


def read_blocks(path: Path, note: Note, decompress: bool = True) -> Iterator[str]:
    """One file's text, a block at a time. `note` is told of a guessed encoding, and of records."""
    for index, block in enumerate(decode(path, note, decompress)):
        if index == 0 and _JSON.match(block):
            note(
                f"'{path}' looks like JSON, and is read as it stands, with its keys and escapes. "
                "For only its text, extract that, as with: jq -r .text"
            )
        elif index == 0 and _TABLE.search(path.name):
            note(
                f"'{path}' is a table, and is read as it stands, with all its columns and quotes. "
                "For only one column, export that as text, or for finetune.py as JSON Lines."
            )
        yield block


def decode(path: Path, note: Note, decompress: bool = True) -> Iterator[str]:
    """One file in blocks of text, with no byte-order mark and `\\n` for every line end."""
    with open_bytes(path, decompress) as file:
        head = file.read(BLOCK_BYTES)
        # A checkpoint holds a hash of its text, so this must not be a matter of statistics.
        encoding = json.detect_encoding(_from_first_blank(head))
        unmarked = encoding.endswith(("-le", "-be"))
        lines = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        end = 0
        for data in chain([head], iter(partial(file.read, BLOCK_BYTES), b""), [b""]):
            start, end = end, end + len(data)
            try:
                text = lines.decode(data, final=not data)
            except UnicodeDecodeError as error:
                raise _refusal(path, encoding, data, start, error) from None
            if _BINARY.search(text) or (unmarked and _may_be_token_ids(text, encoding)):
                raise _refusal(path, encoding, data, start)
            yield text
    if unmarked:  # UTF-8 with a stray zero byte can look the same.
        note(
            f"'{path}' has zero bytes and no byte-order mark, so it was read as "
            f"{encoding.upper()}. If it is not that, remove its zero bytes or save it as UTF-8."
        )


def standard_library() -> list[Path]:
    """The top-level modules of Python's own library: some megabytes of text that everyone has."""
    return sorted(p for p in Path(sysconfig.get_path("stdlib")).glob("*.py") if p.stat().st_size)


def _from_first_blank(head: bytes) -> bytes:
    """UTF-16 with no mark shows its byte order only in a Latin character, such as a blank."""
    if head.count(0) < 2:  # One zero byte is a stray one.
        return head
    places = (found.start() for found in _MARK_OR_WIDE_BLANK.finditer(head))
    return head[next((place for place in places if place % 2 == 0), 0) :]


def _may_be_token_ids(text: str, encoding: str) -> bool:
    """Token ids are valid UTF-16, but many of them name no character. New emoji lie further up."""
    unassigned = (c <= "\uffff" and unicodedata.category(c) == "Cn" for c in set(text))
    return encoding.startswith("utf-32") or any(unassigned)


def _refusal(
    path: Path, encoding: str, data: bytes, start: int, error: UnicodeDecodeError | None = None
) -> UnreadableError:
    """Why the block `data`, which begins at byte `start`, is not text."""
    for pattern, cause in _OTHER_FORMATS.items():
        if re.match(pattern, data):
            return UnreadableError(f"'{path}' {cause}.")
    control = re.search(rb"[\x00-\x06]", data)
    if error and (not control or encoding in ("utf-16", "utf-32")):
        place = start + len(data) - len(error.object) + error.start
        return UnreadableError(
            f"'{path}' is not {error.encoding.upper()} text: byte {place} is "
            f"{error.object[error.start]:#04x}. If it is text in a Windows code page or the like, "
            "save it as UTF-8."
        )
    where = f": byte {start + control.start()} is {ord(control[0]) or 'zero'}" if control else ""
    return UnreadableError(
        f"'{path}' holds binary data, such as token ids{where}. If it is text, remove its zero "
        "bytes and control codes. If it is UTF-16 or UTF-32 with no byte-order mark, save it as "
        "UTF-8, as with: iconv -f UTF-16LE -t UTF-8"
    )
