"""Text is read as people save it."""

import gzip

import pytest

from ring_attention.training.text import read_texts

TEXT = "Naïve café\n\n\t“長い文章” 🙂\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        *((name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")),
        ("utf-32-le", "\ufeff"),
        ("utf-32-be", "\ufeff"),
    ],
)
def test_encodings_and_line_ends(tmp_path, encoding, mark, line_end):
    path = tmp_path / "my notes.txt"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    notes = []
    assert read_texts([path], notes.append) == [TEXT]
    assert len(notes) == (encoding != "utf-8" and not mark)


def test_a_stray_zero_byte_that_looks_like_utf16_is_pointed_out(tmp_path):
    (tmp_path / "log.txt").write_bytes(b"a stray \0 byte")
    with pytest.warns(UserWarning, match=r"log\.txt' has zero bytes.*read as UTF-16-BE"):
        read_texts([tmp_path])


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
        ("café au lait".encode("cp1252"), "byte 3 is 0xe9.*save it as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        (gzip.compress(TEXT.encode(), mtime=0), "not UTF|binary"),
        (b"a stray \0 byte\n", "byte 8 is zero.*remove its zero bytes"),
        (b"text\0\0\0\0\0\0", "binary"),
    ],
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
