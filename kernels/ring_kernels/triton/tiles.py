"""Tile shapes. They depend on the GPU, the dtype and the head size, and never on a length."""

from typing import Any, NamedTuple


class TileShape(NamedTuple):
    rows: int  # The tokens that one program holds.
    columns: int  # The tokens that stream past them at a time.
    warps: int
    stages: int
    hold: bool = False  # Whether Q, and for dQ also dO, stay in registers.
    apart: bool = False  # Whether dK and dV take a launch each, which then holds just one sum.


class TileShapes(NamedTuple):
    forward: TileShape
    dq: TileShape
    dkv: TileShape


def _tiles(*shapes: tuple[Any, ...]) -> TileShapes:
    return TileShapes(*(TileShape(*shape) for shape in shapes))


# By bytes an element and the largest head size served. Measured on an H100, but for a head size
# of 512 and the last two.
HOPPER = {
    (2, 64): _tiles((64, 128, 4, 3), (128, 64, 4, 3), (64, 64, 4, 3)),
    (2, 128): _tiles((64, 64, 4, 3, True), (64, 64, 4, 3, True), (64, 64, 4, 2)),
    (2, 256): _tiles((128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)),
    (2, 512): _tiles((64, 32, 8, 2), (64, 16, 8, 2), TileShape(64, 16, 8, 2, apart=True)),
    (4, 64): _tiles((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)),
    (4, 128): _tiles((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 256): _tiles((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}

# Dropout and ALiBi need registers that the dQ kernel's 128 rows do not leave.
HOPPER_WITH_MODIFIERS = {**HOPPER, (2, 64): HOPPER[2, 64]._replace(dq=HOPPER[2, 128].dq)}

# No other table is measured. Each has large tiles that fit its GPUs without spilling registers, by
# the compiler's reports. `scripts/check_tiles.py` checks that, and knows where no tile does.
NVIDIA_FP32 = {
    (4, 64): _tiles((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
    (4, 128): _tiles((16, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1)),
    (4, 256): _tiles((16, 32, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
SM_80 = {
    (2, 64): _tiles((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 128): _tiles((128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 4, 2)),
    (2, 256): _tiles((64, 32, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2)),
    (2, 512): _tiles((32, 32, 8, 2), (32, 16, 8, 2), TileShape(32, 16, 8, 2, apart=True)),
    **NVIDIA_FP32,
}
SM_86 = {
    (2, 64): _tiles((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 128): _tiles((128, 64, 8, 2), (128, 32, 8, 2), (128, 16, 8, 3)),
    (2, 256): _tiles((64, 32, 8, 2), (64, 16, 4, 2), (32, 32, 8, 2)),
    (2, 512): _tiles((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
    **NVIDIA_FP32,
}
SM_100 = {  # With fewer than 64 rows, a product falls back from `tcgen05` to `mma.sync`.
    (2, 64): _tiles((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 128): _tiles((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    (2, 256): _tiles((64, 64, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
    (2, 512): _tiles((64, 16, 8, 2), (64, 16, 8, 1), TileShape(64, 16, 8, 1, apart=True)),
    **NVIDIA_FP32,
}
SM_120 = {
    **SM_86,
    (2, 256): _tiles((64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
}
GFX942 = {
    (2, 64): _tiles((128, 64, 4, 2), (128, 32, 4, 2), (128, 64, 4, 1)),
    (2, 128): _tiles((128, 64, 4, 1), (128, 32, 4, 2), (128, 32, 4, 1)),
    (2, 256): _tiles((64, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1)),
    (2, 512): _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    (4, 64): _tiles((64, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
    (4, 128): _tiles((64, 16, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1)),
    (4, 256): _tiles((32, 16, 4, 1), (32, 16, 4, 1), (32, 16, 4, 1)),
}
GFX1100 = {
    (2, 64): _tiles((64, 16, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1)),
    (2, 128): _tiles((64, 16, 4, 1), (64, 16, 4, 1), (32, 16, 8, 1)),
    (2, 256): _tiles((32, 32, 8, 1), (32, 16, 8, 1), (32, 16, 8, 1)),
    (2, 512): _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    (4, 64): _tiles((16, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    (4, 128): _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    (4, 256): _tiles((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}

LARGEST_TILE = 128
# By bytes an element. At 512, even the smallest fp32 tiles need 160 KiB of shared memory on most of
# NVIDIA's GPUs, and spill thousands of registers.
HEAD_SIZES = {2: (64, 128, 256, 512), 4: (64, 128, 256)}


def choose_tiles(
    arch: int | str, element_size: int, head_size: int, has_modifiers: bool
) -> TileShapes:
    """The tiles for a GPU as Triton names it (`90`, `"gfx942"`). `head_size` is `max(d, dv)`."""
    match arch:
        case 80:
            table = SM_80
        case 90:
            table = HOPPER_WITH_MODIFIERS if has_modifiers else HOPPER
        case 100 | 103:
            table = SM_100
        case 120 | 121:
            table = SM_120
        case str() if arch.startswith("gfx"):
            table = GFX942 if arch.startswith("gfx9") else GFX1100
        case _:  # These need the least shared memory of NVIDIA's, so they suit an unknown GPU too.
            table = SM_86
    return table[element_size, next(size for size in HEAD_SIZES[element_size] if head_size <= size)]
