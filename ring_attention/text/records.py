"""The records of JSON, CSV, Parquet and Arrow files and of data sets, one at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ring_attention.text.files import UnreadableError, decode

HUB_PREFIX = "hf:"

_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|bz2|xz|zst|zstd))?$", re.IGNORECASE)
_DATA_SET = re.compile(rf"{HUB_PREFIX}(?P<name>[^:]+)((:(?P<subset>[^:]+))?:(?P<split>[^:]*))?")
_NOT_BLANK = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_CELL = 2**31 - 1
_PARQUET_BATCH = 256


class Record(NamedTuple):
    place: str  # Such as "Line 3", for messages.
    fields: Any
    problem: str = ""  # Why it has no fields, where those after it can still be read.


def record_format(path: Path) -> str | None:
    """The suffix of a file of records, such as `"jsonl"`, or `None` for plain text."""
    found = _SUFFIX.search(path.name)
    return found[1].lower() if found and found[1].lower() in _READERS else None


def read_records(path: Path, columns: list[str]) -> Iterator[Record]:
    """The records of `path`. Of a Parquet file, only `columns` are read, if it has any of them."""
    return _READERS[str(record_format(path))](path, columns)


def read_data_set(name: str, columns: list[str]) -> Iterator[Record]:
    """The records of `hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:SUBSET:SPLIT`, from `load_dataset`."""
    try:
        import datasets
    except ImportError:
        raise ValueError(
            f"'{name}' is a data set. Run: pip install 'ring-attention[data]'"
        ) from None
    advice = "Write hf:NAME, hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT, as load_dataset takes them."
    if not (parts := _DATA_SET.fullmatch(name)):
        raise ValueError(f"'{name}' is neither a file nor the name of a data set. {advice}")
    try:
        data = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"] or None)
    except MemoryError:
        raise
    except Exception as error:  # Its loaders and their clients share no other class of error.
        cause = f"{error} {error.__cause__ or ''}".strip()
        raise ValueError(f"'{name}' cannot be loaded: {cause} {advice}") from None
    if isinstance(data, dict):
        if len(data) != 1:
            raise ValueError(
                f"'{name}' has the splits {list(map(str, data))}. Name those to learn from, such "
                f"as '{name.removesuffix(':')}:{next(iter(data))}'."
            )
        (data,) = data.values()
    data = data.select_columns(_wanted(data.column_names, columns))
    return _rows(data.with_format("arrow").iter(_PARQUET_BATCH))


def is_bookkeeping(path: Path) -> bool:
    """Whether `datasets` keeps this file beside the rows in a folder from `save_to_disk`.

    Raises:
        ValueError: The folder has several splits, or has lost some of its rows.
    """
    if path.name == "dataset_dict.json":
        if len(splits := _listed(path, "splits")) > 1:
            raise ValueError(
                f"'{path.parent}' holds the splits {splits}. Name those to learn from, such as "
                f"'{path.parent / splits[0]}'."
            )
        return True
    state, info = path.with_name("state.json"), path.with_name("dataset_info.json")
    if not (
        (path in (state, info) or path.suffix == ".arrow") and state.exists() and info.exists()
    ):
        return False
    shards = [path.with_name(entry["filename"]) for entry in _listed(state, "_data_files")]
    if path == state and (lost := [shard for shard in shards if not shard.exists()]):
        raise ValueError(f"'{lost[0]}' is missing from its data set. Copy the folder again.")
    return path not in shards  # `map` and `filter` leave their caches there too.


def _listed(path: Path, key: str) -> list[Any]:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"'{path}' lists no {key!r}. Save the data set again.") from None


def _json(path: Path, columns: list[str]) -> Iterator[Record]:
    """JSON Lines, or arrays and indented objects one after another, as `jq .` writes them.

    The JSON loader of `datasets` does not suit. It turns text that looks like a date or like JSON
    into another type, rounds numbers, and fails on a field that first appears late in a file.
    """
    lines = enumerate(_lines(decode(path)), 1)
    for number, line in lines:
        if line.lstrip().startswith("[") or line.strip() == "{":
            values = _parse(path, number, "\n".join(chain([line], (rest for _, rest in lines))))
            records = chain.from_iterable(x if isinstance(x, list) else [x] for x in values)
            for index, fields in enumerate(records, 1):
                yield Record(f"Record {index}", fields)
            return
        try:
            yield from [Record(f"Line {number}", x) for x in _parse(path, number, line)]
        except UnreadableError as error:
            yield Record(f"Line {number}", None, str(error))


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    """`splitlines` would also split at characters that a JSON string may hold."""
    unfinished: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        yield from lines
        unfinished.append(rest)
    yield "".join(unfinished)


def _parse(path: Path, first_line: int, text: str) -> Iterator[Any]:
    """Each of the JSON values in `text`."""
    end = 0
    try:
        while found := _NOT_BLANK.search(text, end):
            value, end = _DECODER.raw_decode(text, found.start())
            yield value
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


def _csv(path: Path, columns: list[str], delimiter: str) -> Iterator[Record]:
    """The rows under a header. Every cell stays a string, even one such as `007` or `NA`."""
    csv.field_size_limit(_LONGEST_CELL)  # The default would refuse a document of 128 KiB.
    lines = (line + "\n" for line in _lines(decode(path)))
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    header, start = list[str](), 1
    advice = (
        f"Begin with a line of names, part the cells with {delimiter!r}, and quote those that hold "
        "it, a quote or a line end. Or read the file as plain text with --raw."
    )
    try:
        for cells in rows:
            place, start = f"Line {start}", rows.line_num + 1
            if not "".join(cells).strip():
                continue
            if not header:
                spellings = {name.lower(): name for name in columns}
                header = [spellings.get(name.strip().lower(), name) for name in cells]
                if twice := [name for name in columns if header.count(name) > 1]:
                    raise UnreadableError(f"'{path}' has two columns {twice[0]!r}. Rename one.")
                if not set(header) & set(columns):
                    raise UnreadableError(
                        f"'{path}' has no column such as {columns[0]!r}, only {header!r:.200}. "
                        f"Name one with --column. {advice}"
                    )
            elif len(cells) == len(header):
                yield Record(place, dict(zip(header, cells, strict=True)))
            else:
                sizes = f"has {len(cells)} cells, and its header {len(header)}"
                yield Record(place, None, f"{place} of '{path}' {sizes}. {advice}")
    except csv.Error as error:
        raise UnreadableError(f"Line {start} of '{path}' is no row: {error}. {advice}") from None


def _columnar(
    path: Path, columns: list[str], name: str, read: Callable[[BinaryIO, list[str]], Iterable[Any]]
) -> Iterator[Record]:
    """The file is opened here, since the loader of `datasets` takes a path for a URL or a glob."""
    try:
        import datasets  # noqa: F401
        from pyarrow import ArrowException
    except ImportError:
        raise ValueError(f"'{path}' is {name}. Run: pip install 'ring-attention[data]'") from None
    try:
        with path.open("rb") as file:
            yield from _rows(read(file, columns))
    except (OSError, ArrowException) as error:
        raise UnreadableError(
            f"'{path}' cannot be read as {name}: {error} Check the path, or copy it again."
        ) from None


def _rows(batches: Iterable[Any]) -> Iterator[Record]:
    """The records in batches or tables of Arrow."""
    from datasets import Features

    number = 0
    for batch in batches:
        features = Features.from_arrow_schema(batch.schema)
        for row in batch.to_pylist():
            number += 1
            fields = features.decode_example(row)  # `datasets` stores some fields as JSON.
            yield Record(f"Row {number}", {key: _present(x) for key, x in fields.items()})


def _parquet_batches(file: BinaryIO, columns: list[str]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    return table.iter_batches(_PARQUET_BATCH, columns=_wanted(table.schema_arrow.names, columns))


def _arrow_batches(file: BinaryIO, columns: list[str]) -> Iterator[Any]:
    from pyarrow.ipc import open_stream

    return (batch.select(_wanted(batch.schema.names, columns)) for batch in open_stream(file))


def _wanted(names: list[str], columns: list[str]) -> list[str]:
    """With none of `columns`, all are read, so that an error can list them."""
    return [name for name in names if name in columns] or names


def _present(value: Any) -> Any:
    """Parquet gives every message all the keys that any has, which a chat template would show."""
    if isinstance(value, dict):
        return {key: _present(x) for key, x in value.items() if x is not None}
    return [_present(x) for x in value] if isinstance(value, list) else value


_READERS: dict[str, Callable[[Path, list[str]], Iterator[Record]]] = {
    "json": _json,
    "jsonl": _json,
    "ndjson": _json,
    "csv": partial(_csv, delimiter=","),
    "tsv": partial(_csv, delimiter="\t"),
    "parquet": partial(_columnar, name="Parquet", read=_parquet_batches),
    "arrow": partial(_columnar, name="Arrow", read=_arrow_batches),
}
