"""`select_keys()`: an indexer's top keys of the whole sequence, with no scores kept."""

import operator
from typing import Any

from torch import Tensor

from ring_attention import selection, validation
from ring_attention.masks import Pattern
from ring_attention.masks.boundaries import Boundaries
from ring_attention.ring import Ring, checked, is_shard, refuse_shard
from ring_attention.runtime.call import Call, Tensors
from ring_attention.runtime.options import is_integer, read_options
from ring_attention.runtime.sparse import operators
from ring_attention.selection import Selection, no_values, read_block, refuse_dtensors
from ring_kernels.contract import accumulator_dtype
from ring_kernels.sparse_contract import Scoring


def select_keys(
    q: Tensor,
    k: Tensor,
    top_k: int,
    *,
    weights: Tensor | None = None,
    activation: str | None = "relu",
    block: int = 1,
    per_head: bool = False,
    always: Pattern | None = None,
    mask: Pattern | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    kv_cu_seqlens: Boundaries | None = None,
    ring: Ring | None = None,
    kv_ring: Ring | None = None,
    backend: str = "auto",
) -> Selection:
    """Each query's `top_k` keys, or blocks of keys, among those that the masks show it.

    A key's score is the sum over heads of `weight * activation(q . k)`, in fp32 (fp64 for fp64
    input). The earlier key wins a tie. Nothing gets a gradient.

    Args:
        q: The indexer's queries, `(batch, n, heads, d)`. In a ring, this rank's shard.
        k: Its keys, `(batch, m, kv_heads, d)`, which are grouped as in `attention()`.
        top_k: How many keys or blocks each query selects. One that sees fewer selects them all.
        weights: `(batch, n, heads)`, of either sign. The default is ones.
        activation: `"relu"` or `None`.
        block: So many keys are selected together, by the largest score that the query sees among
            them. Blocks are counted from the first key of the query's document, padding included.
        per_head: Each head of `q` selects by its own score, for one K/V head of `attention()`.
        always: A mask whose keys, with their blocks, outrank all others. They count towards
            `top_k`. `masks.window(0, 0)` makes each query select its own block.
        mask, causal, window, key_mask, cu_seqlens, kv_cu_seqlens, ring, kv_ring, backend: As in
            `attention()`.

    Returns:
        A `Selection` whose int32 indices are `(batch, n, 1 or heads, count)`. They ascend, and -1
        fills the rest. `count` is `top_k`, or all the blocks of a sequence that has fewer.
    """
    with checked(ring):
        if ring is None and is_shard(q):
            refuse_shard("k", k)
        if isinstance(ring, Ring):
            ring.check_own_shard("q", q)
            if isinstance(weights, Tensor):
                ring.check_own_shard("weights", weights)
            (kv_ring if isinstance(kv_ring, Ring) else ring).check_own_shard("k", k)
        tensors, weights = read_indexer(
            q, k, weights, key_mask=key_mask, cu_seqlens=cu_seqlens, kv_cu_seqlens=kv_cu_seqlens
        )
        left, right = validation.read_window(window)
        options = read_options(causal=causal, window_left=left, window_right=right, backend=backend)
        call = Call(tensors, validation.read_handles(ring, kv_ring, mask), options)
        if always is not None and not isinstance(always, Pattern):
            raise TypeError(
                f"always is a {type(always).__name__}. Build it from ring_attention.masks, such as "
                "masks.window(0, 0) for each query's own block."
            )
        scoring = read_scoring(top_k, activation, block, per_head)
        keys = selection.count_keys(k, ring, kv_ring)
        blocks = max((keys + scoring.block - 1) // scoring.block, 1)
        scoring = scoring._replace(top_k=min(scoring.top_k, blocks))
    indices = operators.run_select(
        call, weights, None if always is None else always._handle, scoring
    )
    origin = selection.Origin(keys, needs_causal=options.causal and scoring.block > 1)
    return selection.made_for(Selection(indices, scoring.block, distinct=True), ring, origin)


def read_indexer(q: Any, k: Any, weights: Any, **others: Any) -> tuple[Tensors, Tensor | None]:
    """An indexer's tensors, checked and detached, and its weights in the dtype of its scores."""
    refuse_dtensors("Selecting keys", q, k, weights)
    q, k = (x.detach() if isinstance(x, Tensor) else x for x in (q, k))
    validation.check_tensors(q, k, k)
    tensors = validation.read_tensors(q, k, no_values(k), sinks=None, checked=True, **others)
    if weights is None:
        return tensors, None
    validation.check_beside("weights", weights, q.shape[:3], "(batch, n, heads)", q.device)
    if not weights.is_floating_point():
        raise TypeError(f"weights has dtype {weights.dtype}. Pass floating-point weights.")
    return tensors, weights.detach().to(accumulator_dtype(tensors.q.dtype))


def read_scoring(top_k: Any, activation: Any, block: Any, per_head: Any) -> Scoring:
    if not is_integer(top_k) or top_k < 1:
        raise ValueError(f"top_k is {top_k!r}. Pass a positive integer.")
    if activation not in ("relu", None):
        raise ValueError(f"activation is {activation!r}. Pass 'relu' or None.")
    relu = activation is not None
    return Scoring(operator.index(top_k), relu, read_block("block", block), bool(per_head))
