"""Binds all of a step's launch that does not depend on the addresses of tensors."""

from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from ring_kernels.band import Band, band_stride, key_ranges, query_ranges
from ring_kernels.cache import LaunchCache, current_stream
from ring_kernels.contract import Block, Settings
from ring_kernels.tile_order import section_size, tile_order
from ring_kernels.triton import targets
from ring_kernels.triton.backward_kernels import key_gradients, query_gradients
from ring_kernels.triton.bound_kernel import BoundKernel, Descriptor
from ring_kernels.triton.clip_kernel import clip_band
from ring_kernels.triton.forward_kernel import fold_keys
from ring_kernels.triton.tiles import choose_tiles

Role = Literal["forward", "dq", "dkv"]  # As the fields of `TileShapes`.
_KERNELS = {"forward": fold_keys, "dq": query_gradients, "dkv": key_gradients}
_CLIP_CHUNK = 4096
_MOST_CLIP_SHARES = 32


class StepKey(NamedTuple):
    """All that a launch depends on, but for its band and its tensors' addresses and strides."""

    role: Role
    device: torch.device
    stream: int
    dtype: torch.dtype
    q_shape: torch.Size
    v_shape: torch.Size
    settings: Settings
    has_modifiers: bool
    math: targets.Math
    mask_strides: tuple[int, ...] | None
    scalars: tuple[tuple[str, float], ...]  # The arguments of this role and of the modifiers.


class PerQuery(NamedTuple):
    """What a backward pass has for each query, beside Q."""

    dout: Tensor
    shifts: Tensor  # This and `deltas` are `(batch * heads, padded queries)`.
    deltas: Tensor


class StepLaunch:
    """One program for each tile of the queries, or for dK and dV of the keys."""

    def __init__(self, band: Band, key: StepKey) -> None:
        (batch, n, heads, d), (_, m, kv_heads, dv) = key.q_shape, key.v_shape
        target, by_key = targets.target_of(key.device), key.role == "dkv"
        tiles = choose_tiles(target.arch, key.dtype.itemsize, max(d, dv), key.has_modifiers)
        tile = getattr(tiles, key.role)
        self.apart: bool = tile.apart
        workers = 2 * target.multiprocessors  # Most tiles leave room for two programs on each.
        side, own_heads, section = key_ranges, heads, 1
        self._queries, self._keys, self._uses_tma = tile.rows, tile.columns, target.uses_tma
        if by_key:
            side, own_heads = query_ranges, kv_heads
            section = section_size(triton.cdiv(m, tile.rows), batch * kv_heads, workers)
            self._queries, self._keys = tile.columns, tile.rows
        recipe = tile_order, side, tile.rows, batch, own_heads, workers, section
        order, self._ranges = band.table(key.device, *recipe), band.table(key.device, side)

        self._clip, stride = None, band_stride(self._ranges)
        if key.mask_strides is not None:
            self._clip = bind_clip(self._ranges, batch, n, m, by_key, key.mask_strides)
            self._clipped_shape = (batch, *self._ranges.shape[1:])
            stride = 2 * self._ranges.shape[-1]

        logit_scale, tanh_scale = key.settings.base_two_scales()
        own: dict[str, Any] = dict(key.scalars)
        if key.role != "forward":
            own["scale"] = float(key.settings.scale)
        if not by_key:
            own["HOLD"] = tile.hold
        self._kernel = BoundKernel(
            _KERNELS[key.role],
            len(order),
            key.device,
            target.is_nvidia,
            num_warps=tile.warps,
            num_stages=tile.stages,
            order=order,
            n=n,
            m=m,
            heads=heads,
            band_stride=stride,
            logit_scale=logit_scale,
            tanh_scale=None if key.settings.softcap is None else tanh_scale,
            GROUP=heads // kv_heads,
            D=d,
            DV=dv,
            MATH=key.math,
            **own,
        )

    def start(
        self, q: Tensor, block: Block, per_query: PerQuery | None, **pointers: Tensor | None
    ) -> None:
        """Launch on aligned tensors. Only the backward kernels have `per_query`."""
        queries, keys = self._queries, self._keys
        sources: dict[str, Any] = {
            "Q": describe(q, queries),
            "K": describe(block.k, keys),
            "V": describe(block.v, keys),
        }
        bases = [q, block.k, block.v]
        if per_query is not None:
            bases += per_query
            sources["DOut"] = describe(per_query.dout, queries)
            for name, x in (("Shifts", per_query.shifts), ("Deltas", per_query.deltas)):
                sources[name] = Descriptor(x, list(x.shape), list(x.stride()), [1, queries])
        sources["bases"] = (None,) * len(bases) if self._uses_tma else tuple(bases)

        ranges, kept = self._ranges, None
        if self._clip is not None and block.key_mask is not None:
            ranges = ranges.new_empty(self._clipped_shape)
            kept = block.key_mask.new_empty(block.key_mask.shape)
            self._clip.start({}, mask=block.key_mask, kept=kept, clipped=ranges)
        self._kernel.start(sources, ranges=ranges, key_mask=kept, **pointers)


_launches = LaunchCache(StepLaunch)


def find_launch(
    role: Role, q: Tensor, block: Block, settings: Settings, **scalars: float
) -> StepLaunch:
    device, dtype, on_gpu = q.device, q.dtype, q.is_cuda
    key = StepKey(
        role=role,
        device=device,
        stream=current_stream(device.index) if on_gpu else 0,
        dtype=dtype,
        q_shape=q.shape,
        v_shape=block.v.shape,
        settings=settings,
        has_modifiers=settings.dropout > 0 or block.alibi_slopes is not None,
        math=targets.choose_math(targets.target_of(device), dtype),
        mask_strides=None if block.key_mask is None else block.key_mask.stride(),
        scalars=tuple(scalars.items()),
    )
    return _launches.get(block.band, key, on_gpu)


def bind_clip(
    ranges: Tensor, batch: int, n: int, m: int, by_key: bool, mask_strides: tuple[int, ...]
) -> BoundKernel:
    """`clip_band` for `ranges`. A launch takes `mask`, `kept` and `clipped`."""
    shares = min(triton.cdiv(max(n, m), _CLIP_CHUNK), _MOST_CLIP_SHARES)
    batch_stride, key_stride = mask_strides
    return BoundKernel(
        clip_band,
        batch * shares,
        ranges.device,
        targets.target_of(ranges.device).is_nvidia,
        num_warps=8,
        batch_stride=batch_stride,
        key_stride=key_stride,
        ranges=ranges,
        band_stride=band_stride(ranges),
        n=n,
        m=m,
        by_key=int(by_key),
        shares=shares,
        CHUNK=_CLIP_CHUNK,
    )


def describe(x: Tensor, tokens: int) -> Descriptor:
    """Aligned `x` with its heads before its tokens, to be loaded `tokens` rows at a time."""
    (batch, length, heads, size), (batch_stride, token_stride, head_stride, _) = x.shape, x.stride()
    padded = max(16, 1 << (size - 1).bit_length())  # A power of two, and a side of a `tl.dot`.
    strides = [batch_stride, head_stride, token_stride, 1]
    return Descriptor(x, [batch, heads, length, size], strides, [1, 1, tokens, padded])
