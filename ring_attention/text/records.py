"""The records of JSON and Parquet files, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ring_attention.text.files import UnreadableError, decode

_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|parquet)(\.(gz|bz2|xz|zst|zstd))?$", re.IGNORECASE)
_PARQUET_BATCH = 256


class Record(NamedTuple):
    place: str  # Such as "Line 3", for messages.
    fields: Any


def record_format(path: Path) -> str | None:
    """`"jsonl"`, `"ndjson"`, `"json"` or `"parquet"`, by the file's name; `None` for plain text."""
    found = _SUFFIX.search(path.name)
    return found[1].lower() if found else None


def read_records(path: Path, columns: list[str]) -> Iterator[Record]:
    """The records of `path`. Of a Parquet file, only `columns` are read, if it has any of them."""
    return _parquet(path, columns) if record_format(path) == "parquet" else _json(path)


def _json(path: Path) -> Iterator[Record]:
    """JSON Lines or one JSON value.

    The JSON loader of `datasets` does not suit. It turns text that looks like a date or like JSON
    into another type, rounds numbers, and fails on a field that first appears late in a file.
    """
    lines = enumerate(_lines(decode(path)), 1)
    for number, line in lines:
        if line.lstrip().startswith("[") or line.strip() == "{":
            whole = _parse(path, number, "\n".join(chain([line], (rest for _, rest in lines))))
            for index, fields in enumerate(whole if isinstance(whole, list) else [whole], 1):
                yield Record(f"Record {index}", fields)
        elif line.strip():
            yield Record(f"Line {number}", _parse(path, number, line))


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    """`splitlines` would also split at characters that a JSON string may hold."""
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from lines
    yield unfinished


def _parse(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UnreadableError(
            f"Line {first_line + error.lineno - 1} of '{path}' is not JSON, at column "
            f"{error.colno}: {error.msg.removesuffix(' at')}. Mend or remove it."
        ) from None
    except (RecursionError, ValueError):
        raise UnreadableError(
            f"Line {first_line} of '{path}' begins JSON that is too deeply nested, or has too long "
            "a number. Mend or remove it."
        ) from None


def _parquet(path: Path, columns: list[str]) -> Iterator[Record]:
    """The file is opened here, since the loader of `datasets` takes a path for a URL or a glob."""
    try:
        from datasets import Features
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError(f"'{path}' is Parquet. Run: pip install 'ring-attention[data]'") from None
    try:
        with path.open("rb") as file:
            table = ParquetFile(file, pre_buffer=False)
            features = Features.from_arrow_schema(table.schema_arrow)
            present = [name for name in features if name in columns]
            batches = table.iter_batches(_PARQUET_BATCH, columns=present or None)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                fields = features.decode_example(row)  # `datasets` stores some fields as JSON.
                yield Record(f"Row {number}", {name: _present(x) for name, x in fields.items()})
    except (OSError, ArrowException) as error:
        raise UnreadableError(
            f"'{path}' cannot be read as Parquet: {error} Check the path, or copy it again."
        ) from None


def _present(value: Any) -> Any:
    """Parquet gives every message all the keys that any has, which a chat template would show."""
    if isinstance(value, dict):
        return {key: _present(x) for key, x in value.items() if x is not None}
    return [_present(x) for x in value] if isinstance(value, list) else value
