"""Checkpoint files: written atomically, versioned, and read without running anything in them."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

FORMAT = "ring-attention"
VERSION = 1
FIELDS = {"step": int, "settings": dict, "text": str, "model": dict, "optimizer": dict}
_FOLDER = 0x10  # Among the attributes of a ZIP entry, which no checksum covers.


def save(path: Path, state: dict[str, Any]) -> None:
    """Replace `path` in one move, so that it always holds a whole checkpoint, old or new."""
    with replacing(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    with _partial_file(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path.resolve())


def check_writable(path: Path) -> None:
    """Raise now, and not after hours of training, if `save` could not create its file."""
    with _partial_file(path) as partial:
        partial.touch()


def load(path: Path) -> dict[str, Any]:
    """The state saved at `path`, on the CPU. Only tensors and plain values are accepted."""
    advice = "Restore it from a copy, or name another file."
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            # torch.load would skip such an entry, and leave its tensor uninitialised.
            if any(entry.external_attr & _FOLDER for entry in archive.infolist()):
                raise zipfile.BadZipFile("an entry is marked as a folder")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"'{path}' holds objects other than tensors and plain values, so it is not a "
            f"checkpoint of ours and was not loaded. {advice}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # A damaged header can make either reader raise almost anything.
        raise ValueError(f"'{path}' cannot be read as a checkpoint: {error}. {advice}") from None

    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"'{path}' was not saved by ring-attention. Name another file.")
    if state.get("version") != VERSION:
        raise ValueError(
            f"'{path}' has format version {state.get('version')}, and this release reads version "
            f"{VERSION}. Use the release that saved it."
        )
    for name, kind in FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"'{path}' lacks its '{name}'. {advice}")
    if state["step"] < 0:
        raise ValueError(f"'{path}' has a negative step. {advice}")
    return state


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
