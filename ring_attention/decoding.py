"""`decode()`: a few queries against a K/V cache that is spread over ranks in any way.

Each rank attends to its own keys by split-KV, and one all-gather merges the ranks' partial results
by their log-sum-exps. The argument checks, the options and the ranks' check are `attention()`'s.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor

from ring_attention import indexer, selection, validation
from ring_attention.ring import RingGroup
from ring_attention.runtime import split_kv
from ring_attention.runtime.cache_positions import distinct_positions, key_ranges
from ring_attention.runtime.call import NO_HANDLES, Call, compared_fields
from ring_attention.runtime.options import apply_sign, kernel_settings, read_options
from ring_attention.runtime.sparse import cached
from ring_attention.runtime.sparse.attending import Attending, Sparsity
from ring_attention.runtime.sparse.selecting import Selecting
from ring_attention.selection import Latent, Selection
from ring_attention.torch_helpers import untraced, zero_masked
from ring_attention.transport import Transport, all_to_all, connect
from ring_attention.transport.check.agreement import Terms
from ring_attention.transport.check.calls import Checked
from ring_attention.transport.check.comparison import is_due
from ring_attention.transport.check.fingerprints import Fingerprint, can_fingerprint
from ring_kernels.choice import choose
from ring_kernels.contract import Features
from ring_kernels.sparse_contract import Chosen
from ring_kernels.sparse_reference import best

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_SELECTED = 2**24
_SAME_QUERIES = (
    "Only the keys and values may differ. Give all ranks the same weights and the same token: "
    "sample it on one rank and broadcast it. For ranks that each decode their own sequence, call "
    "attention() without a ring."
)

_kernel_settings = functools.lru_cache(maxsize=64)(kernel_settings)


class _Keywords(TypedDict, total=False):
    """The keywords of `decode()` but `return_lse`, for the overloads that type checkers read."""

    selected: Selection | None
    group: RingGroup
    key_mask: Tensor | None
    zero_padded: bool
    query_positions: Tensor | None
    key_positions: Tensor | None
    window: tuple[int | None, int | None] | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    backend: str
    check: bool


@overload
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[_Keywords]",
) -> Tensor: ...
@overload
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    return_lse: Literal[True],
    **options: "Unpack[_Keywords]",
) -> tuple[Tensor, Tensor]: ...
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    selected: Selection | None = None,
    group: RingGroup = None,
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
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of a few queries over the keys of all ranks, merged in one collective.

    It has no gradient. A query that sees no key gives 0.

    Args:
        q: `(batch, n, heads, d)`, the same on every rank, as are all options but the keys' own.
        k: `(batch, m, kv_heads, d)`: this rank's part of the cache, of any length, 0 included.
        v: `(batch, m, kv_heads, dv)`, or with `selected` a `Latent`.
        selected: As in `attention()`, and the same on every rank. It names keys by their
            `key_positions`, which then may repeat only past the last query.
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
        return_lse: Also return the log-sum-exp, as `attention()` does and `merge()` takes it.

    Returns:
        `(batch, n, heads, dv)`, the same on every rank.
    """
    transport = connect(group)
    check = check and transport.size > 1
    with Checked(transport if check else None):
        sparsity = None
        if selected is not None or isinstance(v, Latent):
            q, k, v, sparsity = selection.read_sparsity(q, k, v, selected)
        tensors = validation.read_tensors(
            q, k, v, sinks=sinks, key_mask=key_mask, checked=sparsity is not None
        )
        left, right = validation.read_window(window)
        options = read_options(
            window_left=left,
            window_right=right,
            scale=scale,
            softcap=softcap,
            backend=backend,
        )
        q, k, v, sinks = tensors.q, tensors.k, tensors.v, tensors.sinks
        d, ranges, step = q.shape[-1], None, _DENSE
        if query_positions is not None or key_positions is not None or window is not None:
            ranges = key_ranges(q, k, query_positions, key_positions, options)
        if sparsity is None:
            capped, masked = options.softcap is not None, tensors.key_mask is not None
            # Every backend's forward pass is deterministic, so that mode rules none of them out.
            features = Features(q.dtype, d, v.shape[-1], capped, masked, decoding=True)
            kernels: Any = choose(options.backend, q.device, features)
        else:
            call = Call(tensors, NO_HANDLES, options)
            step = _sparse_step(call, sparsity, query_positions, key_positions)
            kernels = Attending.of(call, sparsity).backend(call)
        terms = None
        if check:
            terms = _terms(Call(tensors, NO_HANDLES, options), ranges is not None, step.compared)
            shared = {"sinks": sinks, **step.shared}
            _leave_fingerprints(transport, "decode()", q, query_positions, shared)

    with transport.taking_part(step.operation, terms) as announced, torch.no_grad():
        settings, queries = _kernel_settings(options, d), apply_sign(q, options)
        key_mask = tensors.key_mask
        if key_mask is not None and not zero_padded:  # A `Block` has zeros there.
            k, v = zero_masked(k, key_mask), zero_masked(v, key_mask)
        outs, lses = step.attend(kernels, queries, k, v, key_mask, ranges, settings)
        if transport.size > 1:
            own = torch.cat([split_kv.merge(outs, lses), lses.logsumexp(0)], dim=-1)
            announced.await_check()
            outs, lses = _all_gather(transport, own).split([outs.shape[-1], 1], dim=-1)
        results = [split_kv.merge(outs, lses, sinks).flatten(2, 3).to(q.dtype)]
        if return_lse:
            lse = lses.logsumexp(0).flatten(2).mT
            results.append(lse if sinks is None else torch.logaddexp(lse, sinks[:, None]))
    if validation.needs_grad(tensors) or (sparsity is not None and sparsity.needs_grad):
        inputs = q, tensors.k, tensors.v, sinks, *step.shared.values()
        results = [_NoGradient.apply(x, *inputs) for x in results]
    return (results[0], results[1]) if return_lse else results[0]


class _Step(NamedTuple):
    """Attention over this rank's keys, and what else ranks must then have alike."""

    attend: Callable[..., tuple[Tensor, Tensor]]  # As `split_kv.attend`.
    operation: str = "decode()"
    compared: Mapping[str, object] = {}
    shared: Mapping[str, Tensor | None] = {}


_DENSE = _Step(split_kv.attend)


def _sparse_step(call: Call, sparsity: Sparsity, query_positions: Any, key_positions: Any) -> _Step:
    if key_positions is None:
        raise ValueError(
            "selected names keys by position. Pass query_positions and key_positions, on ranks "
            "with no keys too."
        )
    attend = functools.partial(
        cached.attend, sparsity, distinct_positions(key_positions, query_positions)
    )
    shared = {
        "selected": sparsity.indices,
        "key_up": sparsity.key_up,
        "value_up": sparsity.value_up,
    }
    return _Step(
        attend, "decode() over a selection", Attending.of(call, sparsity).compared(), shared
    )


def select_cached_keys(
    q: Tensor,
    k: Tensor,
    top_k: int,
    *,
    query_positions: Tensor,
    key_positions: Tensor,
    weights: Tensor | None = None,
    activation: str | None = "relu",
    block: int = 1,
    per_head: bool = False,
    always: tuple[int | None, int | None] | None = None,
    group: RingGroup = None,
    key_mask: Tensor | None = None,
    zero_padded: bool = False,
    window: tuple[int | None, int | None] | None = None,
    backend: str = "auto",
    check: bool = True,
) -> Selection:
    """`select_keys()` for `decode()`: a few queries select among the index keys of all ranks.

    Args:
        q, top_k, weights, activation, per_head: As in `select_keys()`, and the same on every rank.
        k: `(batch, m, kv_heads, d)`: this rank's part of the indexer's cache, of any length.
        query_positions, key_positions: As in `decode()` over a selection.
        block: As in `select_keys()`. Blocks are counted from position 0.
        always: A `window` whose keys, with their blocks, outrank all others.
        group, key_mask, zero_padded, window, backend, check: As in `decode()`.

    Returns:
        A `Selection` of positions, `top_k` for each query, which is the same on every rank.
    """
    transport = connect(group)
    check = check and transport.size > 1
    with Checked(transport if check else None):
        tensors, weights = indexer.read_indexer(q, k, weights, key_mask=key_mask)
        q, k, key_mask = tensors.q, tensors.k, tensors.key_mask
        left, right = validation.read_window(window)
        options = read_options(window_left=left, window_right=right, backend=backend)
        call = Call(tensors, NO_HANDLES, options)
        ranges, forced = key_ranges(q, k, query_positions, key_positions, options), None
        positions = distinct_positions(key_positions, query_positions)
        if always is not None:
            always = validation.read_window(always, "always")
            sides = read_options(window_left=always[0], window_right=always[1])
            forced = key_ranges(q, k, query_positions, key_positions, sides)
        scoring = indexer.read_scoring(top_k, activation, block, per_head)
        if scoring.top_k * scoring.block > _MOST_SELECTED:  # No rank knows how many keys there are.
            raise ValueError(
                f"top_k={top_k} and block={block} would select over {_MOST_SELECTED} keys for each "
                "query. Pass a smaller top_k, or leave out selected to attend to all keys."
            )
        work = Selecting(scoring, weights is not None, None)
        selector = work._replace(scoring=cached.by_single_keys(scoring)).backend(call)
        terms = _terms(call, True, work.compared() | {"always": always}) if check else None
        if check:
            shared = {"weights": weights}
            _leave_fingerprints(transport, "select_cached_keys()", q, query_positions, shared)

    with transport.taking_part("select_cached_keys()", terms) as announced:
        if key_mask is not None and not zero_padded:
            k = zero_masked(k, key_mask)
        chosen = cached.select(
            selector, scoring, q, k, key_mask, weights, positions, ranges, forced
        )
        if transport.size > 1:
            own = torch.stack([x.double() for x in chosen])  # Both are exact in it.
            announced.await_check()
            parts = [Chosen(x.int(), scores) for x, scores in _all_gather(transport, own)]
            chosen = best(parts, scoring.top_k)
    return Selection(chosen.indices, scoring.block, distinct=True)


@untraced
def _leave_fingerprints(
    transport: Transport,
    caller: str,
    q: Tensor,
    positions: Tensor | None,
    others: Mapping[str, Tensor | None],
) -> None:
    """Have the check compare the tensors that all ranks must pass alike."""
    if q.is_cuda and not is_due(transport.checks):
        return
    if positions is not None:  # One row may stand for all.
        positions = positions.long().expand(q.shape[:2])
    for name, x in {"q": q, **others, "query_positions": positions}.items():
        if x is not None and can_fingerprint(x):
            transport.fingerprints.append(Fingerprint(f"{caller}'s {name}", _SAME_QUERIES, [x]))


def _terms(call: Call, has_positions: bool, others: Mapping[str, object]) -> Terms:
    fields = {
        "q's shape": tuple(call.tensors.q.shape),
        **compared_fields(call),
        "whether there are positions": has_positions,
        **others,
    }
    return _hashed_once(tuple(fields.items()))


@functools.lru_cache(maxsize=64)
def _hashed_once(fields: tuple[tuple[str, object], ...]) -> Terms:
    return Terms(dict(fields))


def _all_gather(transport: Transport, x: Tensor) -> Tensor:
    return torch.stack(all_to_all(transport, [x] * transport.size, [x.shape] * transport.size))


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where a detached output would lose gradients in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("decode() has no gradient. Train with attention(..., ring=...).")
