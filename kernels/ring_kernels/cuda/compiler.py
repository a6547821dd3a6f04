"""From the CUDA sources to a binary: NVRTC at first use, and a cache on disk after that."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

SOURCES = Path(__file__).parent
HEADERS = ("ptx.cuh", "tiles.cuh", "work.cuh", "backward.cuh")
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "-default-device", "--ptxas-options=-v")
DIGEST_SIZE = hashlib.sha256().digest_size


class Build(NamedTuple):
    binary: bytes
    log: str  # Holds ptxas's report of registers, spills and serialised wgmma.


def cached_binary(name: str, macros: tuple[str, ...]) -> bytes:
    """The binary of the source file `name`. A damaged or read-only cache only costs time."""
    sources = [(SOURCES / file).read_bytes() for file in (name, *HEADERS)]
    key = hashlib.sha256(repr((sources, OPTIONS, macros, version())).encode()).hexdigest()
    path = cache_folder() / f"{Path(name).stem}-{key[:32]}.bin"

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_SIZE:]).digest() == stored[:DIGEST_SIZE]:
            return stored[DIGEST_SIZE:]

    binary = build(name, macros).binary
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)  # Atomic, since ranks race.
    return binary


def cache_folder() -> Path:
    if chosen := os.environ.get("RING_ATTENTION_CACHE"):
        return Path(chosen)
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ring-attention"
    )


def version() -> tuple[int, ...]:
    """NVRTC's major and minor version. Raises `RuntimeError` if the library is missing."""
    return tuple(_checked(nvrtc.nvrtcVersion()))


def build(name: str, macros: tuple[str, ...]) -> Build:
    """Compile the source file `name`. This needs no GPU."""
    source, *headers = [(SOURCES / file).read_bytes() for file in (name, *HEADERS)]
    names = [header.encode() for header in HEADERS]
    [program] = _checked(
        nvrtc.nvrtcCreateProgram(source, name.encode(), len(names), headers, names)
    )
    try:
        options = [option.encode() for option in (*OPTIONS, *macros)]
        [failure] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if failure:
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(macros)}:\n{log}")
        return Build(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}.")
    return result[1:]
