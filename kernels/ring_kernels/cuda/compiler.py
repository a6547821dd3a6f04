"""From the CUDA sources to a binary: NVRTC at first use, and a cache on disk after that."""

import contextlib
import hashlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ring_kernels.cache import cache_folder
from ring_kernels.cuda.bindings import nvrtc

SOURCES = Path(__file__).parent
OPTIONS = ("--std=c++17", "-default-device", "--ptxas-options=-v")
DIGEST_SIZE = hashlib.sha256().digest_size
_FIX = (
    "The usual cause is an NVRTC from another CUDA installation on LD_LIBRARY_PATH. "
    "Let PyTorch's own be found first, or pass backend='triton'."
)


class Architecture(NamedTuple):
    capability: tuple[int, int]
    target: str  # As NVRTC names it.
    folder: str  # Holds its sources. They can also include the headers of the folder above.
    least_nvrtc: tuple[int, int]
    shared_memory: int  # The most bytes that a block may have.
    tested: bool = False  # Whether the kernels have been run on such a GPU.


class Variant(NamedTuple):
    """One kernel, compiled with one set of macros."""

    architecture: Architecture
    file: str  # From the `cuda` folder.
    name: str
    macros: tuple[str, ...]
    threads: int
    shared_memory: int = 0


class Build(NamedTuple):
    binary: bytes
    log: str  # Holds ptxas's report of registers, spills and serialised wgmma.


def cached_binary(variant: Variant) -> bytes:
    """The binary of `variant`. A damaged or read-only cache only costs time."""
    path = cache_folder() / f"{Path(variant.file).stem}-{fingerprint(variant)}.bin"

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_SIZE:]).digest() == stored[:DIGEST_SIZE]:
            return stored[DIGEST_SIZE:]

    binary = build(variant).binary
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)  # Ranks race to write it, and a rename is atomic.
    return binary


def fingerprint(variant: Variant) -> str:
    """A hash of all that the binary of `variant` depends on."""
    recipe = _source(variant), _headers(variant), _options(variant), version()
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]


def version() -> tuple[int, ...]:
    """NVRTC's major and minor version. Raises `RuntimeError` if the library is missing."""
    return tuple(_checked(nvrtc.nvrtcVersion()))


def build(variant: Variant, appendix: str = "") -> Build:
    """Compile `variant`, with `appendix` after its source. This needs no GPU."""
    source, headers = _source(variant) + appendix.encode(), _headers(variant)
    [program] = _checked(
        nvrtc.nvrtcCreateProgram(
            source, variant.file.encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    try:
        options = [option.encode() for option in _options(variant)]
        [failure] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if failure:
            raise RuntimeError(
                f"NVRTC {version()} could not compile {variant.file} with "
                f"{' '.join(variant.macros)}. {_FIX}\n{log}"
            )
        return Build(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _source(variant: Variant) -> bytes:
    return (SOURCES / variant.file).read_bytes()


def _headers(variant: Variant) -> dict[bytes, bytes]:
    folders = SOURCES, SOURCES / variant.architecture.folder
    paths = [path for folder in folders for path in sorted(folder.glob("*.cuh"))]
    return {path.name.encode(): path.read_bytes() for path in paths}


def _options(variant: Variant) -> tuple[str, ...]:
    target, limit = variant.architecture.target, variant.architecture.shared_memory
    return (f"--gpu-architecture={target}", f"-DSHARED_MEMORY={limit}", *OPTIONS, *variant.macros)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}. {_FIX}")
    return result[1:]
