"""`attention()`: check the arguments, then run the operator."""

from typing import TYPE_CHECKING, Literal, TypedDict, overload

from torch import Tensor

from ring_attention import selection, validation
from ring_attention.masks import Pattern
from ring_attention.masks.boundaries import Boundaries
from ring_attention.ring import Ring, checked, is_shard, refuse_shard
from ring_attention.runtime import operators
from ring_attention.runtime.call import Call
from ring_attention.runtime.expectations import SAME_WEIGHTS
from ring_attention.runtime.options import NO_DROPOUT, read_options
from ring_attention.runtime.sparse import operators as sparse_operators
from ring_attention.selection import Latent, Selection
from ring_attention.transport.dtensors import spread_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Keywords(TypedDict, total=False):
    """The keywords of `attention()` but `return_lse`, for the overloads that type checkers read."""

    selected: Selection | None
    mask: Pattern | None
    causal: bool
    window: tuple[int | None, int | None] | None
    key_mask: Tensor | None
    cu_seqlens: Boundaries | None
    kv_cu_seqlens: Boundaries | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    dropout: float
    seed: int | Tensor | None
    ring: Ring | None
    kv_ring: Ring | None
    backend: str
    bucket_size: int | None
    deterministic: bool


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[_Keywords]",
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    return_lse: Literal[True],
    **options: "Unpack[_Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | Latent, *, return_lse: bool, **options: "Unpack[_Keywords]"
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | Latent,
    *,
    selected: Selection | None = None,
    mask: Pattern | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    kv_cu_seqlens: Boundaries | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = NO_DROPOUT,
    seed: int | Tensor | None = None,
    ring: Ring | None = None,
    kv_ring: Ring | None = None,
    backend: str = "auto",
    bucket_size: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention, on one device or across a ring.

    Below, query `i` and key `j` are whole-sequence positions, and `i' = i + keys - queries` is the
    query's place among the keys when both (or, with packing, both documents) align at their ends.
    A query that sees no key gives output 0, zero gradients and, without sinks, log-sum-exp `-inf`.

    Args:
        q: `(batch, n, heads, d)`, with any strides. In a ring, this rank's shard, as are `k`, `v`,
            `key_mask` and the results. It may be a DTensor that is sharded on batch or heads, and
            the results then are too.
        k: `(batch, m, kv_heads, d)`. Query head `h` reads K/V head `h // (heads // kv_heads)`.
        v: `(batch, m, kv_heads, dv)`. With `selected`, a `Latent` says that it is a part of `k`.
        selected: Each query's own keys, from `select_keys()` or `Selection(indices)`. It sees those
            that the masks show too. Dropout and ALiBi are refused.
        mask: A mask from `ring_attention.masks`, over the whole sequence. The default is the
            ring's. A query sees the keys that it, `causal`, `window` and `cu_seqlens` all show.
        causal: Query `i` sees only keys `j <= i'`.
        window: `(left, right)`: query `i` sees only `i' - left <= j <= i' + right`. `None` leaves
            a side open; a bound may be negative.
        key_mask: `(batch, m)`, bool or integer, true where the key counts.
        cu_seqlens: The boundaries of packed documents in the whole sequence, `[0, ..., seq_len]`,
            or one such for each batch row. The default is the ring's. A GPU tensor costs a
            synchronisation.
        kv_cu_seqlens: The keys' boundaries, when they differ. The default is `kv_ring`'s.
        scale: A score is `scale * q.k`. The default is `d ** -0.5`.
        softcap: A score `s` becomes `softcap * tanh(s / softcap)` before it is masked.
        sinks: `(heads,)`, trainable: one more logit in each row's softmax, with no value. It may
            be infinite. In a ring, each rank's gradient covers its own queries, like any other
            weight's.
        alibi_slopes: `(heads,)` or `(batch, heads)`: `-slope * |i' - j|` is added to each score,
            after the softcap. They get no gradient.
        dropout: The probability that a weight is dropped. The others are divided by `1 - dropout`.
        seed: An integer, or one int64 on `q`'s device. One seed drops the same weights on every
            backend, layout and ring. The default is drawn from that device's generator.
        ring: How the queries, and by default the keys, are spread over ranks.
        kv_ring: How the keys are spread, when they have another length.
        backend: `"reference"`, `"triton"`, `"cudnn"`, `"cuda"`, or `"auto"` for the fastest that
            can do the call. A named backend runs or raises.
        bucket_size: The reference backend's block length. It changes memory, never the function.
        deterministic: Make reruns bit-identical, gradients included.
            `torch.use_deterministic_algorithms(True)` implies it.
        return_lse: Also return the log-sum-exp.

    Returns:
        The output `(batch, n, heads, dv)` and, on request, the differentiable natural-log
        log-sum-exp `(batch, heads, n)`, sinks included, in fp32 (fp64 for fp64 input).
    """
    with checked(ring):
        if ring is None and is_shard(q):  # Sharded queries may well read whole keys.
            refuse_shard("k", k)
        by_position = causal or window is not None or mask is not None or selected is not None
        if by_position and isinstance(ring, Ring):
            ring.check_own_shard("q", q)
            (kv_ring if isinstance(kv_ring, Ring) else ring).check_own_shard("k", k)
        spread = sparsity = None
        if selected is not None or isinstance(v, Latent):
            q, k, v, sparsity = selection.read_sparsity(q, k, v, selected, dropout, alibi_slopes)
        elif not (type(q) is type(k) is type(v) is Tensor) and (spread := spread_of(q, k, v)):
            if isinstance(ring, Ring):
                ring.check_apart_from(q.device_mesh, "q")  # type: ignore[attr-defined]
            q, k, v = spread.attended(q, k, v)
            key_mask = spread.own("key_mask", key_mask, batch=0)
            sinks = spread.own("sinks", sinks, heads=0)
            alibi_slopes = spread.own("alibi_slopes", alibi_slopes, batch=-2, heads=-1)
            cu_seqlens = spread.own_rows("cu_seqlens", cu_seqlens)
            kv_cu_seqlens = spread.own_rows("kv_cu_seqlens", kv_cu_seqlens)
        tensors = validation.read_tensors(
            q,
            k,
            v,
            sinks=sinks,
            key_mask=key_mask,
            cu_seqlens=cu_seqlens,
            kv_cu_seqlens=kv_cu_seqlens,
            dropout=dropout,
            seed=seed,
            alibi_slopes=alibi_slopes,
            checked=sparsity is not None,
        )
        if spread is not None and tensors.seed is not None:
            tensors = tensors._replace(seed=spread.own_seed(tensors.seed))
        left, right = validation.read_window(window)
        options = read_options(
            causal=causal,
            window_left=left,
            window_right=right,
            scale=scale,
            softcap=softcap,
            dropout=dropout,
            backend=backend,
            bucket_size=bucket_size,
            deterministic=deterministic,
            needs_grad=validation.needs_grad(tensors)
            or (sparsity is not None and sparsity.needs_grad),
        )
        call = Call(tensors, validation.read_handles(ring, kv_ring, mask), options)
        if ring is not None and not (sinks is None and alibi_slopes is None):
            for_heads = tensors.sinks, tensors.alibi_slopes
            ring.expect_same("sinks or alibi_slopes", for_heads, SAME_WEIGHTS, every_layer=True)
        if sparsity is not None:
            has_mask = causal or window is not None or mask is not None
            selection.check_use(selected, sparsity, k, ring, kv_ring, has_mask)

    out, lse = operators.run(call) if sparsity is None else sparse_operators.run(call, sparsity)
    if spread is not None:
        out, lse = spread.joined(out, heads=2), spread.joined(lse, heads=1)
    return (out, lse) if return_lse else out
