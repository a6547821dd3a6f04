"""What the launches of one pass of attention share."""

from typing import Any, NamedTuple

import triton
from torch import Tensor

from ring_kernels.contract import Saved, Settings
from ring_kernels.sparse_contract import Selected, Sums
from ring_kernels.strides import aligned
from ring_kernels.triton import targets
from ring_kernels.triton.launches import describe
from ring_kernels.triton.sparse import marks
from ring_kernels.triton.sparse.by_query import Kept, Keys, query_gradients, row_statistics
from ring_kernels.triton.sparse.chunks import Chunk, fitting
from ring_kernels.triton.sparse.operands import Sizes, View, padded, view_of, with_contiguous_rows
from ring_kernels.triton.sparse.tiles import Tile, attention_tiles

_WALK_HEADS = 96  # A walk passes one key for about so many heads while a gather loads one.
_NARROW_BYTES = 512  # For wider rows, the sums of a tile of keys do not fit a program.
_STATISTICS_ELEMENTS = 4096


class Surveyed(NamedTuple):
    """A selection, with what the kernels that hold queries need to know of it beforehand."""

    keys: Selected
    spans: Tensor
    words: Tensor | None  # The marks of a walk.

    def part(self, chunk: Chunk) -> "Surveyed":
        words = None if self.words is None else self.words[chunk]
        return Surveyed(part_of(self.keys, chunk), self.spans[chunk], words)

    def arguments(self) -> dict[str, Any]:
        own, words = self.keys, None if self.words is None else view_of(self.words)
        blocks, (_, n, _, count) = marks.views_of_blocks(own), own.indices.shape
        keys = Keys(
            view_of(own.k), view_of(own.v), mask_view(own), *blocks, view_of(self.spans), words
        )
        return {"keys": keys, "n": n, "m": own.k.shape[1], "count": count}


class Pass:
    def __init__(self, q: Tensor, keys: Selected, settings: Settings) -> None:
        k = with_contiguous_rows(keys.k)
        v = k[..., : keys.v.shape[3]] if keys.latent else with_contiguous_rows(keys.v)
        self.keys, self.settings = keys._replace(k=k, v=v), settings
        self.sizes, self.target = _sizes(q, keys), targets.target_of(q.device)
        self.math = targets.choose_math(self.target, q.dtype)
        self.tiles = attention_tiles(self.target.arch, q.itemsize, self.sizes)
        self.is_narrow = max(self.sizes.d, self.sizes.dv) * q.itemsize <= _NARROW_BYTES
        # A causal band is up to twice as long as its mean.
        longest = min(k.shape[1], 2 * settings.keys_per_query)
        self.walks = self.is_narrow and q.shape[1] > 1 and self.is_worth_walking(longest)

    def is_worth_walking(self, keys: float) -> bool:
        selected = self.keys.indices.shape[3] * self.keys.block
        return keys * self.sizes.group <= _WALK_HEADS * selected

    @property
    def most_marked(self) -> int:
        """The queries whose marks for a walk fit. Those take less than a byte for each key."""
        return fitting(self.keys.indices.shape[2] * self.keys.k.shape[1] // 2)

    def survey(self, own: Selected, tile: Tile) -> Surveyed:
        words = marks.mark(own, tile.columns, every_tile=True).words if self.walks else None
        return Surveyed(own, marks.spans(own), words)

    def grid(self, own: Selected, tile: Tile) -> tuple[int, int, int]:
        """The programs of `find_place`, the heads of K, and the batch rows."""
        (batch, n, _, _), group = own.indices.shape, self.sizes.group
        gathering, walking = n * triton.cdiv(group, tile.rows), triton.cdiv(n * group, tile.rows)
        return walking if self.walks else gathering, own.k.shape[2], batch

    def key_arguments(self, surveyed: Surveyed, tile: Tile) -> dict[str, Any]:
        """Those of the kernels in `by_query`. Triton 3.6 cannot launch a descriptor in a tuple."""
        own, described = surveyed.keys, self.walks and self.target.uses_tma and not self.sizes.tail
        return {
            "KTiles": describe(aligned(own.k), tile.columns) if described else None,
            "VTiles": describe(aligned(own.v), tile.columns) if described else None,
            **surveyed.arguments(),
        }

    def arguments(self, tile: Tile) -> dict[str, Any]:
        """Those of every kernel that computes scores."""
        logit_scale, tanh_scale = self.settings.base_two_scales()
        return {
            "logit_scale": logit_scale,
            "tanh_scale": None if self.settings.softcap is None else tanh_scale,
            **self.constants(tile),
        }

    def constants(self, tile: Tile) -> dict[str, Any]:
        return {"SIZES": self.sizes, "TILE": tile, "MATH": self.math, **tile.options}


class Backward(Pass):
    def __init__(self, saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> None:
        super().__init__(saved.q, keys, settings)
        self.q, self.dout = with_contiguous_rows(saved.q), with_contiguous_rows(saved.dout)
        self.sums, self.scale, self._saved = sums, float(settings.scale), saved
        self.dq_tile = self.tiles.walk_dq if self.walks else self.tiles.gather_dq
        self.dq = self.q.new_empty(self.q.shape)
        self.statistics = saved.lse.new_empty(*self.q.shape[:3], 2)

    def find_statistics(self, chunk: Chunk) -> None:
        out, dlse = with_contiguous_rows(self._saved.out[chunk]), self._saved.dlse
        batch, n, heads, _ = out.shape
        rows = _STATISTICS_ELEMENTS // self.sizes.padded_dv
        row_statistics[triton.cdiv(n * heads, rows), batch](
            Out=view_of(out),
            DOut=view_of(self.dout[chunk]),
            Lse=view_of(self._saved.lse.mT[chunk]),
            DLse=None if dlse is None else view_of(dlse.mT[chunk]),
            Statistics=view_of(self.statistics[chunk]),
            n=n,
            HEADS=heads,
            SIZES=self.sizes,
            ROWS=rows,
        )

    def find_dq(self, chunk: Chunk, own: Surveyed, kept: Kept | None = None) -> None:
        tile = self.dq_tile
        query_gradients[self.grid(own.keys, tile)](
            Q=view_of(self.q[chunk]),
            DOut=view_of(self.dout[chunk]),
            Statistics=view_of(self.statistics[chunk]),
            DQ=view_of(self.dq[chunk]),
            kept=kept,
            scale=self.scale,
            **self.key_arguments(own, tile),
            **self.arguments(tile),
        )


def part_of(keys: Selected, chunk: Chunk) -> Selected:
    return keys._replace(
        k=keys.k[chunk.batch],
        v=keys.v[chunk.batch],
        indices=keys.indices[chunk],
        lengths=None if keys.lengths is None else keys.lengths[chunk],
        key_mask=None if keys.key_mask is None else keys.key_mask[chunk.batch],
    )


def mask_view(own: Selected) -> View | None:
    return None if own.key_mask is None else view_of(own.key_mask[..., None])


def _sizes(q: Tensor, keys: Selected) -> Sizes:
    (_, _, heads, d), (_, _, kv_heads, dv) = q.shape, keys.v.shape
    main, tail = padded(d), 0
    if main > 128 and padded(d - main // 2) < main // 2:
        main, tail = main // 2, padded(d - main // 2)
    # Columns of K past `dv` do no harm as V, since they are not stored and dO is zero there.
    v_is_main = keys.latent and padded(dv) == main
    return Sizes(heads // kv_heads, keys.block, d, dv, main, tail, padded(dv), v_is_main)
