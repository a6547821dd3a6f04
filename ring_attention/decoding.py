"""`decode()`: a few queries against a K/V cache that is spread over ranks in any way.

A few queries would keep only a few multiprocessors busy. So the query heads that share a K/V head
become the rows of one tile, and that tile is repeated, each copy seeing its own chunk of the keys.
That is again a band, so one ordinary step of a backend gives the partial results of all chunks.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ring_attention import validation
from ring_attention.masks import make_mask
from ring_attention.torch_internals import require
from ring_attention.transport import Alone, Group, Transport, all_to_all, connect
from ring_attention.transport.agreement import agree, refusing
from ring_kernels.band import Band
from ring_kernels.choice import choose
from ring_kernels.contract import Backend, Block, Carry, Partial, Settings, accumulator_dtype

_TILE = 128  # Of queries and of keys, in the GPU backends.
_START_COST = 8  # Of one more wave of programs, in tiles of keys.
_BUCKET_SIZE = 1024
_FAR = 2**40  # Past any position.


class Tiling(NamedTuple):
    """How the work on one K/V head is cut up."""

    splits: int  # Chunks of keys.
    rows: int  # In each copy of the queries, padding included.


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    key_mask: Tensor | None = None,
    query_positions: Tensor | None = None,
    key_positions: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    check: bool = True,
) -> Tensor:
    """Attention of a few queries over the keys of all ranks, merged in one collective.

    It has no gradient. A query that sees no key gives 0.

    Args:
        q: `(batch, n, heads, d)`, the same on every rank, as are all options but the keys' own.
        k: `(batch, m, kv_heads, d)`: this rank's part of the cache, of any length, 0 included.
        v: `(batch, m, kv_heads, dv)`.
        group: A `ProcessGroup` or a 1-D `DeviceMesh`. The default is the world, if there is one.
        key_mask: `(batch, m)`, true where the key counts. It costs a copy of `k` and `v`.
        query_positions: `(n,)` or `(batch, n)`, ascending integers. With positions, a query sees
            no key of a later position than its own; without, it sees every key.
        key_positions: `(m,)` or `(batch, m)`, ascending.
        window: `(left, right)` as in `attention()`, counted in positions.
        scale, softcap, sinks, backend: As in `attention()`.
        check: As for `Ring`: first make sure over the host that all ranks make the same call.

    Returns:
        `(batch, n, heads, dv)`, the same on every rank.
    """
    transport = connect(group)
    with refusing(transport if check else Alone()):
        validation.check_tensors(q, k, v)
        q, k, v = validation.autocast_inputs(q, k, v)
        validation.check_dtypes(q, k, v)
        if sinks is not None:
            validation.check_sinks(sinks, q)
        if softcap is not None:
            softcap = validation.checked_number("softcap", softcap, positive=True)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        scale = validation.checked_number("scale", scale, positive=False)
        kernels = choose(backend, q.device, q.dtype, max(q.shape[-1], v.shape[-1]), False)
        key_mask = None if key_mask is None else validation.checked_key_mask(key_mask, k)
        window = None if window is None else validation.checked_window(window)
        ranges = _key_ranges(q, k, query_positions, key_positions, window)
    if check and transport.size > 1:
        fields = {
            "q's shape": tuple(q.shape),
            "kv_heads": v.shape[2],
            "value head size": v.shape[3],
            "dtype": q.dtype,
            "device": q.device.type,
            "whether there are positions": ranges is not None,
            "window": window,
            "whether there are sinks": sinks is not None,
            "scale": scale,
            "softcap": softcap,
        }
        agree(transport, "decode()", fields)

    with torch.no_grad():
        signed = q if scale > 0 else q * (-1 if scale else 0)  # Kernels take a positive scale.
        settings = Settings(abs(scale) or 1.0, softcap, _BUCKET_SIZE)
        outs, lses = _attend_by_chunk(kernels, signed, k, v, key_mask, ranges, settings)
        if transport.size > 1:
            own = torch.cat([_merge(outs, lses), lses.logsumexp(0)], dim=-1)
            outs, lses = _gather(transport, own).split([v.shape[-1], 1], dim=-1)
        out = _merge(outs, lses, sinks).flatten(2, 3).to(q.dtype)

    trained = [x for x in (q, k, v, sinks) if x is not None and x.requires_grad]
    return _NoGradient.apply(out, *trained) if trained and torch.is_grad_enabled() else out


def _attend_by_chunk(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    ranges: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Outputs `(chunks, batch, n, kv_heads, group, dv)`, and log-sum-exps with 1 for `dv`."""
    batch, n, heads, d = q.shape
    _, m, kv_heads, dv = v.shape
    group, wide = heads // kv_heads, accumulator_dtype(q.dtype)
    if not batch * n * m:
        out = q.new_zeros((1, batch, n, kv_heads, group, dv), dtype=wide)
        return out, torch.full_like(out[..., :1], -math.inf)

    rows = n * group
    tiling = _tiling(q.device, batch * kv_heads, rows, -(-m // _TILE))
    copies = q.new_zeros((batch, *tiling, kv_heads, d))
    copies[:, :, :rows] = rearrange(q, "b n (h g) d -> b 1 (n g) h d", g=group)
    band = _whole_band(m, tiling) if ranges is None else _split(ranges, group, m, tiling)
    if key_mask is not None:
        key_mask = key_mask.contiguous()
        k, v = (torch.where(key_mask[:, :, None, None], x, 0) for x in (k, v))

    out = q.new_empty((batch, *tiling, kv_heads, dv), dtype=wide)
    lse = q.new_empty((batch, kv_heads, *tiling), dtype=wide)
    result = Partial(out.flatten(1, 2), lse.flatten(2))
    backend.forward(copies.flatten(1, 2), Block(k, v, key_mask, band), settings, Carry(), result)
    return (
        rearrange(out[:, :, :rows], "b s (n g) h d -> s b n h g d", g=group),
        rearrange(lse[..., :rows], "b h s (n g) -> s b n h g 1", g=group),
    )


def _gather(transport: Transport, x: Tensor) -> Tensor:
    return torch.stack(all_to_all(transport, [x] * transport.size, [x.shape] * transport.size))


def _merge(outs: Tensor, lses: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The whole of the partial results along the first dimension. A sink is one with no value."""
    if sinks is not None:
        lses = torch.cat([lses, sinks.to(lses.dtype).view(lses.shape[3:]).expand_as(lses[:1])])
    # Where no part saw a key, the floor gives equal weights to outputs of 0, and not NaN.
    weights = lses.clamp(min=torch.finfo(lses.dtype).min).softmax(0)
    return (outs * weights[: len(outs)]).sum(0)


@functools.lru_cache(maxsize=64)
def _tiling(device: torch.device, heads: int, rows: int, key_tiles: int) -> Tiling:
    """The split that ends soonest, for `heads` K/V heads in the whole batch."""
    if device.type != "cuda":
        return Tiling(1, rows)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    row_tiles = -(-rows // _TILE)

    def duration(splits: int) -> int:
        waves = math.ceil(heads * row_tiles * splits / processors)
        return waves * (math.ceil(key_tiles / splits) + _START_COST)

    return Tiling(min(range(1, processors + 1), key=duration), row_tiles * _TILE)


@functools.lru_cache(maxsize=64)
def _whole_band(keys: int, tiling: Tiling) -> Band:
    return _split(torch.tensor([[[0], [keys]]], dtype=torch.int32, device="cpu"), 1, keys, tiling)


def _split(ranges: Tensor, group: int, keys: int, tiling: Tiling) -> Band:
    """The band of all copies: each query's range, cut to the copy's chunk of the keys in sight."""
    first, last = ranges[:, :1, :1] & -_TILE, ranges[:, 1:, -1:]
    minus_tiles = (first - last) // (_TILE * tiling.splits)  # So that a chunk is rounded up.
    copies = torch.arange(tiling.splits + 1, dtype=torch.int32, device=ranges.device)
    edges = torch.addcmul(first, minus_tiles, copies, value=-_TILE).unsqueeze(3)
    # Padding rows see what the last query sees, so that tiles inside its range need no mask.
    rows = ranges[..., -1:].expand(-1, -1, tiling.rows)
    if (earlier := ranges.shape[-1] - 1) > 0:
        repeated = ranges[..., :-1].repeat_interleave(group, dim=2)
        rows = torch.cat([repeated, rows[..., earlier * group :]], dim=2)
    cut = rows.unsqueeze(2).clamp(edges[:, :, :-1], edges[:, :, 1:]).clamp_(max=keys)
    return Band(cut.flatten(2).contiguous(), keys)


def _key_ranges(
    q: Tensor, k: Tensor, query_positions: Tensor | None, key_positions: Tensor | None, window: Any
) -> Tensor | None:
    """Each query's run of this rank's keys, `(batch or 1, 2, n)`, where `key_positions` lives."""
    if query_positions is None and key_positions is None and window is None:
        return None
    if query_positions is None or key_positions is None:
        raise ValueError(
            "decode() masks by position, so query_positions, key_positions and window each need "
            "both query_positions and key_positions. Pass both, on ranks with no keys too."
        )
    offsets = _offsets(window or (None, None))
    keys = _checked_positions("key_positions", key_positions, k)
    queries = _checked_positions("query_positions", query_positions, q).to(keys.device)
    bounds = torch.cat([queries + offset for offset in offsets], dim=-1)
    if keys.dim() == 2:
        bounds = bounds.expand(len(keys), -1)
    ranges = torch.searchsorted(keys.contiguous(), bounds.contiguous(), out_int32=True)
    return ranges.view(len(ranges) if ranges.dim() == 2 else 1, 2, q.shape[1])


@functools.lru_cache(maxsize=64)
def _offsets(window: tuple[int | None, int | None]) -> list[int]:
    """A causal query's interval relative to its position: the same anywhere far from both ends."""
    mask = make_mask(2 * _FAR, 2 * _FAR, True, window, None, None)
    return (mask.intervals(torch.tensor([_FAR], device="cpu")) - _FAR).flatten().tolist()


def _checked_positions(name: str, positions: Any, x: Tensor) -> Tensor:
    """The positions of `x`'s tokens as int64 `(tokens,)` or `(batch, tokens)`."""
    batch, tokens = x.shape[:2]
    if not isinstance(positions, Tensor):
        raise TypeError(f"{name} is a {type(positions).__name__}. Pass a tensor of integers.")
    if tokens and (positions.is_floating_point() or positions.dtype == torch.bool):
        raise TypeError(f"{name} has dtype {positions.dtype}. Pass integers.")
    if positions.shape not in ((tokens,), (1, tokens), (batch, tokens)):
        raise ValueError(
            f"{name} has shape {tuple(positions.shape)}. Pass ({tokens},) or ({batch}, {tokens})."
        )
    positions = (positions[0] if positions.shape == (1, tokens) else positions).long()
    if tokens > 1:
        ascending = (positions[..., 1:] >= positions[..., :-1]).all()
        require(ascending, f"{name} is not ascending. Sort the tokens by position.")
    return positions


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where a detached output would lose gradients in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("decode() has no gradient. Train with attention(..., ring=...).")
