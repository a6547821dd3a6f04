"""What the compiler and the driver need to know about a kind of GPU and about a kernel."""

from typing import NamedTuple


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
