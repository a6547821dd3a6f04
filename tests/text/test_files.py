"""Text is read as people save it."""

import array
import bz2
import gzip
import hashlib
import lzma
import os
import random
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from ring_attention.text import files, read_texts
from ring_attention.text.files import JoinedText

TEXT = "Naïve café\n\n\t“長い文章” 🙂\n"
TOKEN_IDS = [*random.Random(0).choices(range(7, 50257), k=500), 32, 10]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", ""),
        *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")),
        *((name, "\ufeff") for name in ("utf-32-le", "utf-32-be")),
    ],
)
def test_encodings_and_line_ends(tmp_path, encoding, mark, line_end):
    path = tmp_path / "my notes.txt"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_texts([path], pytest.fail) == [TEXT]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("content", ["Привет, мир!\n", "一二 三\n", "“Hi,” she said.", "🙂 a\n"])
def test_a_wide_encoding_with_no_mark_is_refused(tmp_path, encoding, content):
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    with pytest.raises(ValueError, match="no byte-order mark, must be saved as UTF-8"):
        read_texts([tmp_path / "a.txt"])
    (tmp_path / "b.txt").write_text("plain")
    with pytest.warns(UserWarning, match=r"Skipped 1 .*a\.txt.*no byte-order mark"):
        assert read_texts([tmp_path]) == ["plain"]


def test_folders_are_read_in_order_and_skips_are_noted(tmp_path):
    for name in ("b.txt", "a folder/z", "a folder/deep/y.md", ".git/config", ".hidden"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "lost").symlink_to(tmp_path / "nowhere")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    notes = []
    assert read_texts([tmp_path], notes.append) == ["a folder/deep/y.md", "a folder/z", "b.txt"]
    assert len(notes) == 1
    assert "Skipped 2 " in notes[0]
    assert "image.png" in notes[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        ("café au lait".encode("cp1252"), "byte 3 is 0xe9.*saved as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        ("Grüße aus Köln\r\n".encode("cp1252"), "byte 2 is 0xfc"),
        ("Привет, мир!".encode("cp1251"), "byte 0 is 0xcf.*saved as UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0), "byte 1 is 0x8b.*compressed file its suffix"),
        (b"PAR1\x15\x04\x15\0PAR1", "binary data.*0x04.*a table"),
        (b"\x93NUMPY\x01\0v\0{'descr': '<u2'}", "byte 0 is 0x93.*token ids"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "byte 10 is 0xe2.*a document"),
        (tarfile.TarInfo("a").tobuf(), "binary data.*an archive"),
        (array.array("H", TOKEN_IDS).tobytes(), "token ids"),
        (array.array("I", TOKEN_IDS).tobytes(), "token ids"),
        (array.array("H", [72, *TOKEN_IDS]).tobytes(), "token ids"),
        (array.array("I", [72, *TOKEN_IDS]).tobytes(), "token ids"),
        (array.array("I", [72, 32, 500, 10]).tobytes(), "token ids"),
        ("Привет".encode("utf-16-le"), "iconv -f UTF-16LE"),
        (b"a stray \0 byte\n", "line 1 has the byte 0x00.*remove it"),
        (b"text\0\0\0\0\0\0", "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_text_names_the_cause(tmp_path, data, cause):
    path = tmp_path / "input.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(ValueError, match=rf"input\.txt.*({cause})"):
        read_texts([path])


def test_a_folder_without_text_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no text files"):
        read_texts([tmp_path])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "content", ["ACGT" * 50, "\x1b[31mERROR\x1b[0m!\n" * 50, "┌──┐\n│a │\n└──┘\n" * 20, "é", "hi"]
)
def test_text_that_is_not_prose_is_not_mistaken(tmp_path, encoding, content):
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    assert read_texts([tmp_path], pytest.fail) == [content]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_block_may_end_anywhere(tmp_path, monkeypatch, encoding):
    (tmp_path / "a.txt").write_bytes((TEXT * 5).replace("\n", "\r\n").encode(encoding))
    for size in range(40, 140, 4):
        monkeypatch.setattr(files, "BLOCK_BYTES", size)
        assert read_texts([tmp_path], print) == [TEXT * 5]


def test_a_bad_byte_after_the_first_block_is_placed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    (tmp_path / "a.txt").write_bytes(b"plain " * 9 + b"caf\xe9 au lait")
    with pytest.raises(ValueError, match="byte 57 is 0xe9"):
        read_texts([tmp_path / "a.txt"])
    (tmp_path / "a.txt").write_bytes(b"plain\r\n" * 9 + b"a \0\n")
    with pytest.raises(ValueError, match="line 10 has the byte 0x00"):
        read_texts([tmp_path / "a.txt"])


def _zstd(data):
    return pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        *((suffix, gzip.compress) for suffix in ("gz", "GZ")),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        *((suffix, _zstd) for suffix in ("zst", "zstd")),
    ],
)
def test_a_compressed_file_is_read_when_it_is_named(tmp_path, suffix, compress):
    packed, data = tmp_path / f"packed.{suffix}", TEXT.encode("utf-16")
    packed.write_bytes(compress(data[:9]) + compress(data[9:]))  # As `cat` joins two of them.
    assert read_texts([packed]) == [TEXT]
    (tmp_path / "plain").write_text("plain")
    with pytest.warns(UserWarning, match="Skipped 1 .* is compressed. Name the file"):
        assert read_texts([tmp_path]) == ["plain"]
    for spoilt in (compress(data)[:-6], data):
        packed.write_bytes(spoilt)
        with pytest.raises(ValueError, match=r"damaged or cut short.*not compressed as its suffix"):
            read_texts([packed])


def test_a_zip_archive_is_not_read_in_part(tmp_path):
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        for name in "ab":
            archive.writestr(name, TEXT)
    with pytest.raises(ValueError, match="Export the text of an archive"):
        read_texts([tmp_path / "books.zip"])


@pytest.mark.parametrize("name", ["*.gz", "[a].gz", "a.gz::a.gz", "memory://a.gz", "~/a.gz"])
def test_a_path_is_no_pattern_and_no_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("a.gz").write_bytes(gzip.compress(b"another file"))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(TEXT.encode()))
    assert read_texts([name]) == [TEXT]


def test_json_is_pointed_out_in_a_few_lines(tmp_path):
    for name in "abcde":
        (tmp_path / name).write_text('{"text": "a\\nb"}\n')
    notes = []
    assert read_texts([tmp_path], notes.append) == ['{"text": "a\\nb"}\n'] * 5
    assert ["looks like JSON" in note for note in notes] == [True] * 3 + [False]
    assert "2 more" in notes[3]


def test_an_empty_name_is_not_the_current_folder():
    with pytest.raises(ValueError, match="path is empty"):
        read_texts([""])


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(TEXT.encode())
        assert read_texts([f"/dev/fd/{reader}"]) == [TEXT]


def test_joined_text_keeps_nothing_of_a_skipped_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    spoilt = b"good at first " * 9 + b"\xff"
    for name, data in enumerate([b" \n", spoilt, TEXT.encode(), spoilt, b"end", spoilt]):
        (tmp_path / str(name)).write_bytes(data)
    joined, expected = JoinedText([tmp_path], print), f"{TEXT}\nend".encode()
    assert joined.read(0, len(joined)) == expected
    assert joined.digest == hashlib.sha256(expected).hexdigest()


def test_joined_text_is_not_held_in_memory(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a line of text.\n" * 2**21)
    read_texts([__file__])  # The imports are not counted.
    tracemalloc.start()
    try:
        assert len(JoinedText([tmp_path], print)) == 2**25
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
