"""A `SparseBackend`: which kernels a call takes, and their launches.

| | Few keys in K | Blocks of keys | Many heads on single keys |
|---|---|---|---|
| The output and dQ | Walk | Gather | Gather |
| dK and dV | By tile of keys | By tile of keys | Scattered |
"""

from typing import Any

import torch
import triton
from torch import Tensor

from ring_kernels.contract import Partial, Saved, Settings
from ring_kernels.sparse_contract import QueryGradients, Selected, SparseFeatures, Sums
from ring_kernels.triton import targets
from ring_kernels.triton.sparse import marks, support
from ring_kernels.triton.sparse.by_key import key_gradients, scatter_gradients
from ring_kernels.triton.sparse.by_query import Keys, attend, query_gradients, row_statistics
from ring_kernels.triton.sparse.chunks import SCRATCH_BYTES, Chunk, chunks
from ring_kernels.triton.sparse.operands import Sizes, View, padded, view_of, with_contiguous_rows
from ring_kernels.triton.sparse.tiles import Tile, attention_tiles

_LONGEST_TAIL = 64  # Beyond the largest head size of the dense kernels.
_WALK_HEADS = 96  # A walk does as many heads' keys in the time that a gather takes for one key.
_LARGE_BLOCK = 32
_CHUNK_BYTES = 24 * 2**20  # Of one K/V head's Q and dO in a chunk, which should stay in L2.
_SLOT_BYTES = 64  # While the slots are sorted.
_SEGMENT_ROWS = 4096
_SCATTER_WIDTH = 128
_STATISTICS_ELEMENTS = 4096

trial_key = support.trial_key


def unsupported_reason(device: torch.device, features: SparseFeatures) -> str | None:
    main = 1 << (features.d.bit_length() - 1)
    size = main if features.d - main <= _LONGEST_TAIL else features.d
    return support.unsupported_reason(device, features.dtype, max(size, features.dv))


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, keys: Selected, settings: Settings, sinks: Tensor | None) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty(batch, n, heads, keys.v.shape[3])
    lse = q.new_empty(batch, heads, n, dtype=torch.float32)
    with torch.cuda.device(q.get_device()):
        call, q = _Call(q, keys, settings), with_contiguous_rows(q)
        tile = call.tiles.walk if call.walks else call.tiles.gather
        for chunk in chunks(batch, n, batch * n):
            own = call.selection(chunk)
            attend[call.grid(own, tile, call.walks)](
                view_of(q[chunk]),
                _kernel_keys(own, marks.mark(own, tile.columns, True) if call.walks else None),
                sinks,
                view_of(out[chunk]),
                view_of(lse.mT[chunk]),
                **_lengths(own),
                **call.arguments(tile),
            )
    return Partial(out, lse)


def backward(saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> QueryGradients:
    with torch.cuda.device(saved.q.get_device()):
        gradients = _Backward(saved, keys, settings, sums)
        gradients.run()
    return QueryGradients(gradients.dq, gradients.statistics[..., 1].mT.contiguous())


class _Call:
    """What the launches of a pass share."""

    def __init__(self, q: Tensor, keys: Selected, settings: Settings) -> None:
        k = with_contiguous_rows(keys.k)
        v = k[..., : keys.v.shape[3]] if keys.latent else with_contiguous_rows(keys.v)
        self.keys, self.settings = keys._replace(k=k, v=v), settings
        self.sizes = sizes = _sizes(q, keys)
        target = targets.target_of(q.device)
        self.math = targets.choose_math(target, q.dtype)
        self.tiles = attention_tiles(target.arch, q.itemsize, sizes)
        # Wider sums of a tile of keys do not fit a program's registers.
        self.is_narrow = max(sizes.d, sizes.dv) * q.itemsize <= 512
        budget = keys.indices.shape[3] * keys.block
        self.walks = self.is_narrow and k.shape[1] * sizes.group <= _WALK_HEADS * budget

    def selection(self, chunk: Chunk) -> Selected:
        keys = self.keys
        return keys._replace(
            k=keys.k[chunk.batch],
            v=keys.v[chunk.batch],
            indices=keys.indices[chunk],
            lengths=None if keys.lengths is None else keys.lengths[chunk],
            key_mask=None if keys.key_mask is None else keys.key_mask[chunk.batch],
        )

    def grid(self, own: Selected, tile: Tile, walks: bool) -> tuple[int, int, int]:
        """That of `find_place`."""
        (batch, n, _, _), group = own.indices.shape, self.sizes.group
        programs = triton.cdiv(n * group, tile.rows) if walks else n * triton.cdiv(group, tile.rows)
        return programs, own.k.shape[2], batch

    def arguments(self, tile: Tile) -> dict[str, Any]:
        logit_scale, tanh_scale = self.settings.base_two_scales()
        return {
            "logit_scale": logit_scale,
            "tanh_scale": None if self.settings.softcap is None else tanh_scale,
            "SIZES": self.sizes,
            "TILE": tile,
            "MATH": self.math,
            **tile.options,
        }


class _Backward(_Call):
    def __init__(self, saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> None:
        super().__init__(saved.q, keys, settings)
        self.q, self.dout = with_contiguous_rows(saved.q), with_contiguous_rows(saved.dout)
        self.saved, self.sums, self.scale = saved, sums, float(settings.scale)
        self.dq = self.q.new_empty(self.q.shape)
        self.statistics = saved.lse.new_empty(*self.q.shape[:3], 2)

    def run(self) -> None:
        sizes = self.sizes
        inverts = self.walks or (self.is_narrow and sizes.group <= 4 * sizes.block)
        most = self._inverted_queries() if inverts else self._scattered_queries()
        for chunk in chunks(self.q.shape[0], self.q.shape[1], most):
            self._find_statistics(chunk)
            (self._invert if inverts else self._scatter)(chunk, self.selection(chunk))

    def _find_statistics(self, chunk: Chunk) -> None:
        out, dlse = with_contiguous_rows(self.saved.out[chunk]), self.saved.dlse
        batch, n, heads, _ = out.shape
        rows = _STATISTICS_ELEMENTS // self.sizes.padded_dv
        row_statistics[triton.cdiv(n * heads, rows), batch](
            view_of(out),
            view_of(self.dout[chunk]),
            view_of(self.saved.lse.mT[chunk]),
            None if dlse is None else view_of(dlse.mT[chunk]),
            view_of(self.statistics[chunk]),
            n,
            heads,
            self.sizes,
            rows,
        )

    def _find_dq(
        self,
        chunk: Chunk,
        own: Selected,
        keys: Keys,
        weights: View | None = None,
        gradients: View | None = None,
    ) -> None:
        walks = keys.marks is not None
        tile = self.tiles.walk_dq if walks else self.tiles.gather_dq
        query_gradients[self.grid(own, tile, walks)](
            view_of(self.q[chunk]),
            keys,
            view_of(self.dout[chunk]),
            view_of(self.statistics[chunk]),
            view_of(self.dq[chunk]),
            weights,
            gradients,
            scale=self.scale,
            **_lengths(own),
            **self.arguments(tile),
        )

    @property
    def _key_tile(self) -> Tile:
        shared = self.walks or self.sizes.block >= _LARGE_BLOCK
        return self.tiles.many_keys if shared else self.tiles.few_keys

    def _inverted_queries(self) -> int:
        keys, sizes, tile = self.keys, self.sizes, self._key_tile.rows
        slots = min(marks.slots_needed(keys, tile), triton.cdiv(keys.k.shape[1], tile))
        sorting = _SLOT_BYTES * keys.indices.shape[2] * slots
        fitting = SCRATCH_BYTES // (sorting + 4 * self.q.shape[2] * max(sizes.d, sizes.dv))
        cached = _CHUNK_BYTES // (sizes.group * (sizes.d + sizes.dv) * self.q.itemsize)
        return fitting if self.walks else min(cached, fitting)

    def _invert(self, chunk: Chunk, own: Selected) -> None:
        """Sort the chunk's queries by the tiles of keys that they touch, and sum each tile."""
        sizes, tile, deterministic = self.sizes, self._key_tile, self.settings.deterministic
        (batch, _, selecting, _), (_, m, kv_heads, _) = own.indices.shape, own.k.shape
        tiles = triton.cdiv(m, tile.rows)
        marked = marks.mark(own, tile.rows, tiles <= marks.slots_needed(own, tile.rows))
        longest = None if deterministic else triton.cdiv(_SEGMENT_ROWS, sizes.group)
        inverse = marks.invert(marked, batch * selecting * tiles, longest)

        # Adding a share of dQ for each large block costs less than passing the keys again.
        dq = None
        if sizes.block >= _LARGE_BLOCK and not deterministic:
            dq = torch.zeros_like(self.dq[chunk], dtype=torch.float32)
        dk = self.sums.dk[chunk.batch]
        # A latent's dK and dV go to the same rows, and their order must be fixed.
        apart = self.sums.dv is None and deterministic
        dv = (
            torch.zeros_like(dk)
            if apart
            else dk
            if self.sums.dv is None
            else self.sums.dv[chunk.batch]
        )
        key_gradients[len(inverse.cuts) - 1, kv_heads // selecting](
            self.q[chunk].contiguous(),
            view_of(own.k),
            view_of(own.v),
            _mask_view(own),
            self.dout[chunk].contiguous(),
            self.statistics[chunk],
            inverse,
            view_of(dk),
            view_of(dv),
            dq,
            m,
            selecting,
            scale=self.scale,
            HEADS=self.q.shape[2],
            **self.arguments(tile) | {"SIZES": sizes._replace(main=padded(sizes.d), tail=0)},
        )
        if apart:
            dk += dv
        if dq is not None:
            self.dq[chunk] = dq
        else:
            walk = marks.mark(own, self.tiles.walk_dq.columns, True) if self.walks else None
            self._find_dq(chunk, own, _kernel_keys(own, walk))

    @property
    def _columns(self) -> int:
        """Of a query's P and dS."""
        tile = max(self.tiles.gather_dq.columns, self.tiles.scatter.columns)
        return triton.cdiv(self.keys.indices.shape[3] * self.sizes.block, tile) * tile

    def _scattered_queries(self) -> int:
        sizes, per_key = self.sizes, 2 * self.sizes.group * self.q.itemsize
        if self.settings.deterministic:
            per_key += (
                4 * max(sizes.d, sizes.dv) * triton.cdiv(sizes.group, self.tiles.scatter.rows)
            )
        return SCRATCH_BYTES // (self.keys.k.shape[2] * self._columns * per_key)

    def _scatter(self, chunk: Chunk, own: Selected) -> None:
        """Keep the chunk's P and dS from the pass for dQ, and multiply them out key by key."""
        keys, shape = _kernel_keys(own, None), (*self.q[chunk].shape[:3], self._columns)
        weights, gradients = (view_of(self.q.new_empty(shape)) for _ in range(2))
        self._find_dq(chunk, own, keys, weights, gradients)
        if self.sums.dv is None:
            self._scatter_into(self.sums.dk[chunk.batch], chunk, own, keys, weights, gradients)
        else:
            self._scatter_into(self.sums.dk[chunk.batch], chunk, own, keys, None, gradients)
            self._scatter_into(self.sums.dv[chunk.batch], chunk, own, keys, weights, None)

    def _scatter_into(
        self,
        sums: Tensor,
        chunk: Chunk,
        own: Selected,
        keys: Keys,
        weights: View | None,
        gradients: View | None,
    ) -> None:
        tile, size = self.tiles.scatter, sums.shape[3]
        width = min(padded(size), _SCATTER_WIDTH)
        programs, kv_heads, batch = self.grid(own, tile, False)
        to, rows = sums, None
        if self.settings.deterministic:
            # Unused shares are zero. They are spread, since those of one row are added in turn.
            shares = batch * kv_heads * programs * self._columns
            rows = torch.arange(shares, device=sums.device) % sums.shape[:3].numel()
            to = sums.new_zeros(1, shares, 1, size)
        scatter_gradients[programs, kv_heads, batch * triton.cdiv(size, width)](
            view_of(self.q[chunk]),
            keys,
            view_of(self.dout[chunk]),
            weights,
            gradients,
            view_of(to),
            rows,
            **_lengths(own),
            slots=self._columns,
            scale=self.scale,
            SIZE=size,
            WIDTH=width,
            SIZES=self.sizes,
            TILE=tile,
            MATH=self.math,
            **tile.options,
        )
        if rows is not None:  # On a GPU, this sorts the rows and adds in that order.
            sums.view(-1, size).index_put_((rows,), to.view(-1, size), accumulate=True)


def _sizes(q: Tensor, keys: Selected) -> Sizes:
    (_, _, heads, d), (_, _, kv_heads, dv) = q.shape, keys.v.shape
    main, tail = padded(d), 0
    if main > 128 and padded(d - main // 2) < main // 2:
        main, tail = main // 2, padded(d - main // 2)
    # Columns of K past `dv` do no harm as V, since they are not stored and dO is zero there.
    v_is_main = keys.latent and padded(dv) == main
    return Sizes(heads // kv_heads, keys.block, d, dv, main, tail, padded(dv), v_is_main)


def _lengths(own: Selected) -> dict[str, int]:
    return {"n": own.indices.shape[1], "m": own.k.shape[1], "count": own.indices.shape[3]}


def _mask_view(own: Selected) -> View | None:
    return None if own.key_mask is None else view_of(own.key_mask[..., None])


def _kernel_keys(own: Selected, walk: marks.Marks | None) -> Keys:
    indices, lengths = marks.views_of_blocks(own)
    words = None if walk is None else view_of(walk.words)
    spans = view_of(marks.spans(own))
    return Keys(view_of(own.k), view_of(own.v), _mask_view(own), indices, lengths, spans, words)
