"""The sparse kernels' tiles. They depend on the GPU, the dtype and the heads, never on a length.

Hopper's 16-bit tiles are measured on an H200, for the models' shapes. All others are cautious ones,
which fit the least shared memory of any GPU.
"""

from typing import NamedTuple

from ring_kernels.triton.sparse.operands import Sizes, padded


class Tile(NamedTuple):
    rows: int  # What one program holds.
    columns: int  # What streams past at a time.
    warps: int
    stages: int
    flipped: bool = False  # See `add_product`.
    split: bool = False  # See `split_by_columns`.
    width: int = 0  # The columns of a head that the kernels of `scattered` take at a time.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class AttentionTiles(NamedTuple):
    # The rows of these are heads of queries, and their columns are keys.
    gather: Tile
    gather_dq: Tile
    walk: Tile
    walk_dq: Tile
    weights: Tile
    scatter: Tile  # Its columns divide those of `weights`.
    # The rows of these are keys.
    few_keys: Tile  # For `inverted`, where few queries share a tile.
    many_keys: Tile
    kept: Tile | None = None  # `None` if that form does not pay. Else `walk_dq` has 32 columns.
    has_room_for_dq: bool = True  # Whether `many_keys` leaves shared memory for shares of dQ.


def attention_tiles(arch: int | str, element_size: int, sizes: Sizes) -> AttentionTiles:
    width, heads = max(sizes.main, sizes.padded_dv), padded(sizes.group)
    tiles = _cautious(width * element_size, heads)
    if arch != 90 or element_size > 2:
        return tiles
    rows, warps = min(heads, 128), 8 if heads > 64 else 4
    tiles = tiles._replace(
        weights=Tile(rows, 128, warps, 3, width=64),
        scatter=Tile(rows, 128 if heads > 64 else 64, warps, 2, width=64),
        few_keys=Tile(16, 64, 4, 2),
    )
    rows = min(heads, 64)
    if width > 256:
        return tiles._replace(gather=Tile(rows, 64 if sizes.v_is_main else 32, 8, 2, split=True))
    if width == 256 or sizes.tail:
        gather = Tile(rows, 32, 2, 2) if rows == 16 else Tile(rows, 64, 4, 2)
        return tiles._replace(
            gather=gather,
            gather_dq=gather._replace(columns=32),
            walk=Tile(128, 64, 8, 2),
            walk_dq=Tile(128, 32, 8, 3),
            many_keys=Tile(64, 64, 8, 3, flipped=True, split=True),
            kept=Tile(128, 64, 8, 5),
            has_room_for_dq=False,
        )
    return tiles._replace(
        gather=Tile(rows, 64, 4, 2),
        gather_dq=Tile(rows, 64, 4, 2),
        walk=Tile(64, 64, 4, 2),
        walk_dq=Tile(128, 64, 8, 3),
        many_keys=Tile(128, 64, 8, 5, flipped=True, split=True),
    )


def _cautious(row_bytes: int, heads: int) -> AttentionTiles:
    side = min(max(8192 // row_bytes, 16), 64)
    stages = 2 if row_bytes <= 512 else 1
    gather, square = Tile(min(heads, side), side, 4, stages), Tile(side, side, 4, stages)
    sliced, few_keys = Tile(min(heads, 32), 32, 4, 2, width=64), square._replace(rows=16)
    return AttentionTiles(gather, gather, square, square, sliced, sliced, few_keys, square)


class IndexTile(NamedTuple):
    tile: Tile  # Its rows are queries, and its columns keys.
    heads: int  # Those of one product.


def index_tile(arch: int | str, element_size: int, d: int, heads: int, block: int) -> IndexTile:
    """`heads` are those of one score that read the same head of K."""
    row_bytes = padded(d) * element_size
    if arch != 90 or element_size > 2 or d > 256:
        rows = columns = min(max(16384 // row_bytes, 16), 64)
        stages = 2 if row_bytes <= 512 else 1
    elif d > 128:
        rows, columns, stages = 128, 64, 3
    else:
        rows, columns, stages = (128, 128, 2) if heads == 1 else (256, 64, 2)
    at_once = min(1 << (heads - 1).bit_length(), rows)
    if block > 1:  # A tile then touches few blocks.
        columns = min(columns, max(16, 1 << (block.bit_length() - 1)))
    return IndexTile(Tile(rows // at_once, columns, 4, stages), at_once)
