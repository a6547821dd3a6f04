"""The step contract in Triton, for any GPU that Triton supports."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ring_kernels.band import Band, key_ranges, query_ranges, schedule, section_size
from ring_kernels.contract import Block, Carry, Gradients, Partial, Saved, Settings, new_gradients
from ring_kernels.strides import aligned, row_alignment, row_strides
from ring_kernels.triton.backward_kernels import key_gradients, query_gradients, row_statistics
from ring_kernels.triton.forward_kernel import fold_keys
from ring_kernels.triton.tiles import LARGEST_TILE, Tile, Tiles, choose_tiles


class Gpu(NamedTuple):
    arch: int | str  # 90 for sm_90, or an AMD name.
    multiprocessors: int

    @property
    def has_tma(self) -> bool:
        return isinstance(self.arch, int) and self.arch >= 90


class Math(NamedTuple):
    precision: str | None  # Of products of fp32 matrices.
    hardware_tanh: bool


def refusal(
    device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool
) -> str | None:
    if dtype == torch.float64:
        return "it has no float64 kernels"
    if head_size > 256:
        return f"its largest head size is 256, not {head_size}"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter miscomputes bfloat16" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a GPU"
    arch = _gpu(device).arch
    if isinstance(arch, int) and arch < 80:
        return f"it needs compute capability 8.0, and this GPU has {arch / 10}"
    return None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    q, block = aligned(q), _aligned_block(block)
    tile = _tiles(q, block.v).forward
    _step(
        fold_keys,
        tile,
        key_ranges,
        q,
        block,
        settings,
        carry=result.lse if carry.out is None else carry.out,  # Any fp32 pointer, if unread.
        out=result.out,
        lse=result.lse,
        carries_out=int(carry.out is not None),
        carries_lse=int(carry.lse is not None),
        in_place=int(carry.out is result.out),
        HOLD=tile.hold,
    )


class Backward:
    def __init__(self, saved: Saved, settings: Settings) -> None:
        self._q, self._dout, self._settings = aligned(saved.q), aligned(saved.dout), settings
        self._dq: Tensor | None = None
        batch, heads, n = saved.lse.shape
        padded_n = triton.cdiv(n, LARGEST_TILE) * LARGEST_TILE
        shifts, deltas = saved.lse.new_empty((2, batch, heads, padded_n))
        self._shifts, self._deltas = shifts.flatten(0, 1), deltas.flatten(0, 1)
        self.delta = deltas[..., :n]
        rows = 32
        _launch(
            row_statistics,
            batch * heads * padded_n // rows,
            saved.q.device,
            **_sources(Out=(aligned(saved.out), rows), DOut=(self._dout, rows)),
            lse=saved.lse,
            dlse=None if saved.dlse is None else saved.dlse.contiguous(),
            n=n,
            heads=heads,
            DV=saved.out.shape[-1],
            shifts=shifts,
            deltas=deltas,
            padded_n=padded_n,
        )

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        q, block, settings = self._q, _aligned_block(block), self._settings
        tiles = _tiles(q, block.v)

        dk, dv, add = new_gradients(block, dtype) if into is None else into
        _step(
            key_gradients,
            tiles.dkv,
            query_ranges,
            q,
            block,
            settings,
            **_destination("dk", dk),
            **_destination("dv", dv),
            ADD=add,
            **self._per_query(tiles.dkv.step),
        )

        carry, dq_dtype = self._dq, q.dtype if last else torch.float32
        if carry is None or carry.dtype != dq_dtype:
            self._dq = q.new_empty(q.shape, dtype=dq_dtype)
        _step(
            query_gradients,
            tiles.dq,
            key_ranges,
            q,
            block,
            settings,
            carry=self._shifts if carry is None else carry,
            dq=self._dq,
            carries=int(carry is not None),
            in_place=int(carry is self._dq),
            HOLD=tiles.dq.hold,
            **self._per_query(tiles.dq.rows),
        )
        return dk, dv

    def finish(self) -> Tensor:
        assert self._dq is not None
        return self._dq

    def _per_query(self, tokens: int) -> dict[str, Any]:
        return {
            "dout": self._dout,
            "Shifts": TensorDescriptor.from_tensor(self._shifts, [1, tokens]),
            "Deltas": TensorDescriptor.from_tensor(self._deltas, [1, tokens]),
            "scale": self._settings.scale,
        }


def _step(
    kernel: Any,
    tile: Tile,
    side: Callable[[Band], Tensor],
    q: Tensor,
    block: Block,
    settings: Settings,
    dout: Tensor | None = None,
    **arguments: Any,
) -> None:
    """Launch `kernel` with a program for each tile of the queries, or of the keys."""
    batch, n, heads, _ = q.shape
    _, m, kv_heads, _ = block.k.shape
    by_query = side is key_ranges
    q_rows, k_rows = (tile.rows, tile.step) if by_query else (tile.step, tile.rows)
    tensors = {"Q": (q, q_rows), "K": (block.k, k_rows), "V": (block.v, k_rows)}
    if dout is not None:
        tensors["DOut"] = (dout, q_rows)
    logit_scale, tanh_scale = settings.base_two_scales()
    workers = 2 * _gpu(q.device).multiprocessors  # Most tiles leave room for two programs on each.
    if by_query:
        order = block.band.table(q.device, schedule, side, tile.rows, batch, heads, workers)
    else:
        section = section_size(triton.cdiv(m, tile.rows), batch * kv_heads, workers)
        order = block.band.table(
            q.device, schedule, side, tile.rows, batch, kv_heads, workers, section
        )
    ranges = block.unpadded_band().table(q.device, side)
    _launch(
        kernel,
        len(order),
        q.device,
        **_sources(**tensors),
        key_mask=None if block.key_mask is None else block.key_mask.contiguous(),
        ranges=ranges,
        schedule=order,
        n=n,
        m=m,
        heads=heads,
        band_stride=ranges.stride(0) if len(ranges) > 1 else 0,
        logit_scale=logit_scale,
        tanh_scale=None if settings.softcap is None else tanh_scale,
        GROUP=heads // kv_heads,
        D=q.shape[-1],
        DV=block.v.shape[-1],
        MATH=_math(q),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **arguments,
    )


def _launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[programs,](**arguments)


def _sources(**tensors: tuple[Tensor, int]) -> dict[str, Any]:
    """The arguments for `load_tile`, from each tensor and the number of tokens in its tiles."""
    arguments: dict[str, Any] = {"bases": ()}
    for name, (x, tokens) in tensors.items():
        size = max(16, triton.next_power_of_2(x.shape[-1]))  # The smallest side of a `tl.dot`.
        arguments[name] = TensorDescriptor.from_tensor(x.transpose(1, 2), [1, 1, tokens, size])
        arguments["bases"] += (None if _gpu(x.device).has_tma else x,)
    return arguments


def _destination(name: str, x: Tensor) -> dict[str, Any]:
    """The arguments for `write_rows`. Strides count vectors, which proves the rows aligned."""
    vector = row_alignment(x)
    batch, token, head = (stride // vector for stride in row_strides(x))
    return {
        name: x,
        f"{name}_batch": batch,
        f"{name}_token": token,
        f"{name}_head": head,
        f"{name.upper()}_VECTOR": vector,
    }


def _aligned_block(block: Block) -> Block:
    return block._replace(k=aligned(block.k), v=aligned(block.v))


def _tiles(q: Tensor, v: Tensor) -> Tiles:
    return choose_tiles(_gpu(q.device).arch, q.element_size(), max(q.shape[-1], v.shape[-1]))


def _math(q: Tensor) -> Math:
    nvidia = isinstance(_gpu(q.device).arch, int)
    if q.dtype != torch.float32:
        return Math(None, hardware_tanh=nvidia)
    if not nvidia:
        return Math("ieee", hardware_tanh=False)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Math("tf32" if tf32 else "tf32x3", hardware_tanh=False)


@functools.cache
def _gpu(device: torch.device) -> Gpu:
    if triton.knobs.runtime.interpret:
        return Gpu("interpreter", 1)
    with torch.cuda.device(device):
        arch = triton.runtime.driver.active.get_current_target().arch
    return Gpu(arch, torch.cuda.get_device_properties(device).multi_processor_count)
