"""The sparse kernels' tiles. They depend on the GPU, the dtype and the heads, never on a length."""

from typing import NamedTuple

from ring_kernels.triton.sparse.operands import Sizes, padded


class Tile(NamedTuple):
    rows: int  # What one program holds.
    columns: int  # What streams past at a time.
    warps: int
    stages: int
    flipped: bool = False  # See `add_product`.
    split: bool = False  # See `split_by_columns`.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class AttentionTiles(NamedTuple):
    """The rows of all but the last two are heads of queries, and their columns are keys."""

    gather: Tile
    gather_dq: Tile
    walk: Tile
    walk_dq: Tile
    scatter: Tile
    few_keys: Tile  # Of `key_gradients`, where few queries share a tile.
    many_keys: Tile


def attention_tiles(arch: int | str, element_size: int, sizes: Sizes) -> AttentionTiles:
    width, heads = max(sizes.main, sizes.padded_dv), padded(sizes.group)
    if arch != 90 or element_size > 2:
        return _cautious(width * element_size, heads)
    scatter = Tile(min(heads, 128), 64, 4, 2)
    if width > 256:
        rows, columns = min(heads, 64), 32 if sizes.v_is_main else 16
        gather, gather_dq = Tile(rows, 32, 8, 2), Tile(rows, columns, 8, 2)
        return AttentionTiles(gather, gather_dq, gather, gather_dq, scatter, gather, gather)
    gather = Tile(min(heads, 64), 64 if heads < 64 else 32, 4, 3 if width < 256 else 2)
    if width == 256:
        walk, walk_dq, many_keys = (
            Tile(128, 64, 8, 2),
            Tile(128, 32, 8, 2),
            Tile(64, 64, 8, 3, True, True),
        )
    else:
        walk, walk_dq, many_keys = (
            Tile(128, 64, 8, 3),
            Tile(128, 64, 8, 3),
            Tile(128, 64, 8, 5, True, True),
        )
    gather_dq = gather._replace(columns=32) if width == 256 else gather
    return AttentionTiles(gather, gather_dq, walk, walk_dq, scatter, Tile(16, 64, 4, 3), many_keys)


def _cautious(row_bytes: int, heads: int) -> AttentionTiles:
    """Tiles that fit the least shared memory of any GPU. None of them is measured."""
    side = min(max(8192 // row_bytes, 16), 64)
    stages = 2 if row_bytes <= 512 else 1
    gather, square = Tile(min(heads, side), side, 4, stages), Tile(side, side, 4, stages)
    scatter = Tile(min(heads, 32), 32, 4, 2)
    return AttentionTiles(gather, gather, square, square, scatter, square._replace(rows=16), square)


class IndexTile(NamedTuple):
    tile: Tile  # Its rows are queries, and its columns keys.
    heads: int  # Those of one product.


def index_tile(arch: int | str, element_size: int, d: int, heads: int, block: int) -> IndexTile:
    """`heads` are those of one score that read the same head of K."""
    row_bytes = padded(d) * element_size
    if arch == 90 and element_size == 2 and d <= 256:
        rows, columns, stages = 256 if d <= 128 else 128, 64, 2
        if heads == 1:
            rows, columns = 128, 128 if d <= 128 else 64
    else:
        rows = columns = min(max(16384 // row_bytes, 16), 64)
        stages = 2 if row_bytes <= 512 else 1
    at_once = min(1 << (heads - 1).bit_length(), rows)
    if block > 1:  # A tile then touches few blocks.
        columns = min(columns, max(16, 1 << (block.bit_length() - 1)))
    return IndexTile(Tile(rows // at_once, columns, 8 if heads == 1 else 4, stages), at_once)
