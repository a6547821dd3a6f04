"""TileShape shapes. They depend on the GPU, the dtype and the head size, and never on a length."""

from typing import Any, NamedTuple


class TileShape(NamedTuple):
    rows: int  # The tokens that one program holds.
    columns: int  # The tokens that stream past them at a time.
    warps: int
    stages: int
    hold: bool = False  # Whether Q, and for dQ also dO, stay in registers.


class TileShapes(NamedTuple):
    forward: TileShape
    dq: TileShape
    dkv: TileShape


def _tiles(*shapes: tuple[Any, ...]) -> TileShapes:
    return TileShapes(*(TileShape(*shape) for shape in shapes))


# By bytes an element and the largest head size served. Measured on an H100, but for the last two.
HOPPER = {
    (2, 64): _tiles((64, 128, 4, 3), (128, 64, 4, 3), (64, 64, 4, 3)),
    (2, 128): _tiles((64, 64, 4, 3, True), (64, 64, 4, 3, True), (64, 64, 4, 2)),
    (2, 256): _tiles((128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)),
    (4, 64): _tiles((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)),
    (4, 128): _tiles((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 256): _tiles((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}

# For every other GPU: the usual shapes, cut down to the smallest shared memory. Not measured.
PORTABLE = {
    (2, 64): _tiles((128, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)),
    (2, 128): _tiles((128, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    (2, 256): _tiles((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 64): _tiles((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 128): _tiles((32, 32, 4, 1), (32, 16, 4, 1), (32, 16, 4, 1)),
    (4, 256): _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}

LARGEST_TILE = 128


def choose_tiles(arch: int | str, element_size: int, head_size: int) -> TileShapes:
    """The tiles for a GPU as Triton names it (`90`, `"gfx942"`). `head_size` is `max(d, dv)`."""
    table = HOPPER if arch == 90 else PORTABLE
    return table[element_size, next(size for size in (64, 128, 256) if head_size <= size)]
