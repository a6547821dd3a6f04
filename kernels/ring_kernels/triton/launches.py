"""A Triton step's launch, bound to all that does not depend on the addresses of tensors.

Triton's own dispatch takes most of a launch's time, so a warm launch skips it. With a key mask or
dropout, a small kernel goes before the main one.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ring_kernels.band import Band, band_stride, key_ranges, query_ranges
from ring_kernels.cache import LaunchCache, current_stream
from ring_kernels.contract import Block, Settings
from ring_kernels.tile_order import section_size, tile_order
from ring_kernels.triton import targets
from ring_kernels.triton.backward_kernels import key_gradients, query_gradients
from ring_kernels.triton.clip_kernel import clip_band
from ring_kernels.triton.forward_kernel import fold_keys
from ring_kernels.triton.modifiers import draw_words
from ring_kernels.triton.tiles import LARGEST_TILE, choose_tiles

Role = Literal["forward", "dq", "dkv"]  # As the fields of `TileShapes`.
_KERNELS = {"forward": fold_keys, "dq": query_gradients, "dkv": key_gradients}
_CLIP_CHUNK = 4096
_MOST_CLIP_SHARES = 32


class Descriptor(TensorDescriptor):
    """A descriptor that skips Triton's checks, which cost more than a launch. See `aligned`."""

    def __post_init__(self) -> None:
        pass


class BoundKernel:
    """`kernel` on a grid of `programs`, with every argument but the tensors of a call.

    Triton finds a binary by inspecting every argument, which takes most of a launch's time. With
    `direct`, that happens once for each combination of the pointers' dtypes and alignments, which
    are all that NVIDIA's binaries assume about a pointer. The caller keeps each descriptor's dtype
    and block shape the same.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        device: torch.device,
        direct: bool,
        *,
        num_warps: int = 4,
        num_stages: int | None = None,
        **fixed: Any,
    ) -> None:
        self._kernel, self._grid, self._direct = kernel, (programs, 1, 1), direct
        self._gpu = device.index if device.type == "cuda" else None
        self._options = {"num_warps": num_warps}
        if num_stages is not None:
            self._options["num_stages"] = num_stages
        self._arguments = {**dict.fromkeys(kernel.arg_names), **fixed}  # In the kernel's order.
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def start(self, sources: dict[str, Any], **pointers: Tensor | None) -> None:
        """Launch on the current stream. `sources` holds the descriptors and their `bases`."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.start(sources, **pointers)
        arguments = {**self._arguments, **sources, **pointers}
        kinds = tuple([x if x is None else (x.dtype, x.data_ptr() % 16) for x in pointers.values()])
        if runner := self._runners.get(kinds):
            return runner(*arguments.values())
        binary = self._kernel[self._grid](**arguments, **self._options)
        if self._direct and binary is not None:
            self._runners[kinds] = binary[self._grid]
        return None


class StepKey(NamedTuple):
    """All that a launch depends on, but for its band and its tensors' addresses and strides."""

    role: Role
    device: torch.device
    stream: int
    dtype: torch.dtype
    q_shape: torch.Size  # Of the heads that the launch serves.
    all_heads: int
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

    def of_heads(self, block: Block) -> "PerQuery":
        """These from the first head that `block` serves. The statistics keep their strides."""
        if block.heads is None:
            return self
        first = block.heads.start
        return PerQuery(block.of_heads(self.dout), self.shifts[first:], self.deltas[first:])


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
            all_heads=key.all_heads,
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
        queries, keys, q = self._queries, self._keys, block.of_heads(q)
        sources: dict[str, Any] = {
            "Q": describe(q, queries),
            "K": describe(block.k, keys),
            "V": describe(block.v, keys),
        }
        bases = [q, block.k, block.v]
        if per_query is not None:
            per_query = per_query.of_heads(block)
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
        q_shape=block.of_heads(q).shape,
        all_heads=q.shape[2],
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


class ModifierArguments(NamedTuple):
    """By the names of the kernels' parameters. Those that are left out are `None`."""

    scalars: dict[str, float]
    pointers: dict[str, Tensor]


_NONE = ModifierArguments({}, {})


def modifier_arguments(q: Tensor, block: Block, settings: Settings) -> ModifierArguments:
    """With dropout, this launches the small kernel that draws the step's random words."""
    if block.alibi_slopes is None and not settings.dropout:
        return _NONE
    assert block.positions is not None
    (batch, n, heads, _), device = block.of_heads(q).shape, q.device
    key_positions = block.positions.keys.on(device)
    scalars, pointers = arguments = ModifierArguments({}, {})

    if block.alibi_slopes is not None:
        slopes = block.alibi_slopes.contiguous()[:, block.first_served :]
        aligned = block.positions.aligned.on(device)
        scalars.update(slopes_stride=_batch_stride(slopes), aligned_stride=_batch_stride(aligned))
        pointers.update(slopes=slopes, aligned=aligned, key_positions=key_positions)

    if settings.dropout:
        assert block.seed is not None
        target, m = targets.target_of(device), block.k.shape[1]
        draw = _bind_draw(device, target, batch, n, m, heads, block.first_served)
        words = q.new_empty(draw.query_words + draw.key_words, dtype=torch.int64)
        draw.kernel.start(
            {},
            seed=block.seed,
            query_positions=block.positions.queries.on(device),
            key_positions=key_positions,
            words=words,
        )
        scalars.update(threshold=settings.dropout_threshold(), gain=settings.dropout_gain())
        pointers.update(query_words=words, key_words=words[draw.query_words :])
    return arguments


def _batch_stride(x: Tensor) -> int:
    return x.stride(0) if len(x) > 1 else 0


class _Draw(NamedTuple):
    """A bound `draw_words`, and how many pairs of words it writes."""

    kernel: BoundKernel
    query_words: int
    key_words: int


@functools.lru_cache(maxsize=256)
def _bind_draw(
    device: torch.device,
    target: targets.TritonTarget,
    batch: int,
    n: int,
    m: int,
    heads: int,
    first_head: int,
) -> _Draw:
    query_programs = batch * heads * triton.cdiv(n, LARGEST_TILE)
    key_programs = triton.cdiv(m, LARGEST_TILE)
    kernel = BoundKernel(
        draw_words,
        query_programs + key_programs,
        device,
        target.is_nvidia,
        num_warps=2,
        n=n,
        m=m,
        heads=heads,
        first_head=first_head,
        query_programs=query_programs,
    )
    return _Draw(kernel, query_programs * LARGEST_TILE, key_programs * LARGEST_TILE)
