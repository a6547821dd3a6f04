"""`decode()`: a few queries against a K/V cache that is spread over ranks in any way.

Each rank attends to its own keys by split-KV, and one all-gather merges the ranks' partial results
by their log-sum-exps. The argument checks, the options and the ranks' check are `attention()`'s.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ring_attention import validation
from ring_attention.masks import make_mask
from ring_attention.runtime import split_kv
from ring_attention.runtime.call import NO_HANDLES, Call, compared_fields
from ring_attention.runtime.options import Options, apply_sign, kernel_settings, read_options
from ring_attention.torch_helpers import untraced
from ring_attention.torch_internals import require
from ring_attention.transport import Group, Transport, all_to_all, connect
from ring_attention.transport.check.agreement import Terms
from ring_attention.transport.check.calls import Checked
from ring_attention.transport.check.comparison import is_due
from ring_attention.transport.check.fingerprints import Fingerprint, can_fingerprint
from ring_kernels.choice import choose
from ring_kernels.contract import Features

_FAR = 2**60  # Farther than any two positions are apart, and still safe to add to one.
_SAME_QUERIES = (
    "Only the keys and values may differ. Give all ranks the same weights and the same token: "
    "sample it on one rank and broadcast it. For ranks that each decode their own sequence, call "
    "attention() without a ring."
)

_kernel_settings = functools.lru_cache(maxsize=64)(kernel_settings)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group | Transport = None,
    key_mask: Tensor | None = None,
    zero_padded: bool = False,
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
        zero_padded: A promise that `k` and `v` are 0 where `key_mask` is false, to save that copy.
        query_positions: `(n,)` or `(batch, n)`, ascending integers. With positions, a query sees
            no key of a later position than its own; without, it sees every key.
        key_positions: `(m,)` or `(batch, m)`, ascending.
        window: `(left, right)` as in `attention()`, counted in positions.
        scale, softcap, sinks, backend: As in `attention()`.
        check: As for `Ring`: first make sure over the host that all ranks make the same call,
            with the same `q`, `sinks` and `query_positions`.

    Returns:
        `(batch, n, heads, dv)`, the same on every rank.
    """
    transport = connect(group)
    check = check and transport.size > 1
    with Checked(transport if check else None):
        tensors = validation.read_tensors(q, k, v, sinks=sinks, key_mask=key_mask)
        left, right = (None, None) if window is None else validation.read_window(window)
        options = read_options(
            window_left=left,
            window_right=right,
            scale=scale,
            softcap=softcap,
            backend=backend,
        )
        q, k, v, sinks = tensors.q, tensors.k, tensors.v, tensors.sinks
        d, dv = q.shape[-1], v.shape[-1]
        capped, masked = options.softcap is not None, tensors.key_mask is not None
        # Every backend's forward pass is deterministic, so that mode rules none of them out.
        kernels = choose(options.backend, q.device, Features(q.dtype, d, dv, capped, masked))
        ranges = None
        if query_positions is not None or key_positions is not None or window is not None:
            ranges = _key_ranges(q, k, query_positions, key_positions, options)
        terms = _terms(Call(tensors, NO_HANDLES, options), ranges is not None) if check else None
        if check:
            _leave_fingerprints(transport, q, sinks, query_positions)

    with transport.taking_part("decode()", terms) as announced, torch.no_grad():
        settings, queries = _kernel_settings(options, d), apply_sign(q, options)
        key_mask = tensors.key_mask
        if key_mask is not None and not zero_padded:  # A `Block` has zeros there.
            k, v = (torch.where(key_mask[:, :, None, None], x, 0) for x in (k, v))
        outs, lses = split_kv.attend(kernels, queries, k, v, key_mask, ranges, settings)
        if transport.size > 1:
            own = torch.cat([split_kv.merge(outs, lses), lses.logsumexp(0)], dim=-1)
            announced.await_check()
            outs, lses = _all_gather(transport, own).split([dv, 1], dim=-1)
        out = split_kv.merge(outs, lses, sinks).flatten(2, 3).to(q.dtype)
    if validation.needs_grad(tensors):
        return _NoGradient.apply(out, q, tensors.k, tensors.v, sinks)
    return out


@untraced
def _leave_fingerprints(
    transport: Transport, q: Tensor, sinks: Tensor | None, positions: Tensor | None
) -> None:
    """Have the check compare the tensors that all ranks must pass alike."""
    if q.is_cuda and not is_due(transport.checks):
        return
    if positions is not None:  # One row may stand for all.
        positions = positions.long().expand(q.shape[:2])
    for name, x in {"q": q, "sinks": sinks, "query_positions": positions}.items():
        if x is not None and can_fingerprint(x):
            transport.fingerprints.append(Fingerprint(f"decode()'s {name}", _SAME_QUERIES, [x]))


def _terms(call: Call, has_positions: bool) -> Terms:
    fields = {
        "q's shape": tuple(call.tensors.q.shape),
        **compared_fields(call),
        "whether there are positions": has_positions,
    }
    return _hashed_once(tuple(fields.items()))


@functools.lru_cache(maxsize=64)
def _hashed_once(fields: tuple[tuple[str, object], ...]) -> Terms:
    return Terms(dict(fields))


def _all_gather(transport: Transport, x: Tensor) -> Tensor:
    return torch.stack(all_to_all(transport, [x] * transport.size, [x.shape] * transport.size))


def _key_ranges(
    q: Tensor,
    k: Tensor,
    query_positions: Tensor | None,
    key_positions: Tensor | None,
    options: Options,
) -> Tensor:
    """Each query's run of this rank's keys, `(batch or 1, 2, n)`, where `key_positions` lives."""
    if query_positions is None or key_positions is None:
        raise ValueError(
            "decode() masks by position, so query_positions, key_positions and window each need "
            "both query_positions and key_positions. Pass both, on ranks with no keys too."
        )
    start, end = _window_offsets((options.window_left, options.window_right))
    keys = _checked_positions("key_positions", key_positions, k)
    queries = _checked_positions("query_positions", query_positions, q).to(keys.device)
    bounds = torch.cat([queries + start, queries + end], dim=-1)
    if keys.dim() == 2:
        bounds = bounds.expand(len(keys), -1)
    ranges = torch.searchsorted(keys.contiguous(), bounds.contiguous(), out_int32=True)
    return ranges.view(len(ranges) if ranges.dim() == 2 else 1, 2, q.shape[1])


@functools.lru_cache(maxsize=64)
def _window_offsets(window: tuple[int | None, int | None]) -> tuple[int, int]:
    """From a causal query's position to that of its first key, and to one past its last."""
    mask = make_mask(_FAR, _FAR, True, window, None, None)
    assert mask.right is not None  # A causal mask is closed on the right.
    return -_FAR if mask.left is None else -mask.left, mask.right + 1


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
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("decode() has no gradient. Train with attention(..., ring=...).")
