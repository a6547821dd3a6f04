"""`attention()` as a module, and under the signature of PyTorch's own function."""

import inspect
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ring_attention.functional import attention
from ring_attention.masks import Pattern
from ring_attention.masks.boundaries import Boundaries
from ring_attention.ring import Ring, checked
from ring_attention.validation import autocast, autocast_dtype


class FlashAttention(nn.Module):
    """`attention()` as a module that holds its options. Each call may bring its own ring and masks.

    Args:
        head_dim: If given, the head size that `q` must have.
        causal: As in `attention()`, which aligns queries and keys at their ends.
        heads_first: Tensors are `(batch, heads, tokens, size)`, or else `(batch, tokens, heads,
            size)`. Either runs without a copy.
        options: Any other keywords of `attention()`. `sinks` becomes part of the module's state.
            `alibi_slopes` moves with the module, and `dropout` applies only in training mode.
    """

    sinks: Tensor | None
    alibi_slopes: Tensor | None

    def __init__(
        self,
        head_dim: int | None = None,
        *,
        causal: bool = False,
        heads_first: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        inspect.signature(attention).bind(None, None, None, **options)  # Refuses unknown keywords.
        self.head_dim, self.causal, self.heads_first = head_dim, causal, heads_first
        sinks = options.pop("sinks", None)
        if isinstance(sinks, nn.Parameter):
            self.sinks = sinks
        else:
            self.register_buffer("sinks", sinks)
        self.register_buffer("alibi_slopes", options.pop("alibi_slopes", None))
        self.options = options

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        *,
        mask: Pattern | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        kv_cu_seqlens: Boundaries | None = None,
        ring: Ring | None = None,
        kv_ring: Ring | None = None,
    ) -> Any:
        """The output, laid out like `q`, and with `return_lse` a `(batch, heads, n)` log-sum-exp.

        `q` is `(batch, heads, n, d)`, and `k` and `v` are `(batch, kv_heads, m, size)`; without
        `heads_first`, tokens come before heads. The other arguments are as in `attention()`, and
        each replaces the module's own unless it is `None`.
        """
        given = {
            "scale": scale,
            "mask": mask,
            "key_mask": key_mask,
            "cu_seqlens": cu_seqlens,
            "kv_cu_seqlens": kv_cu_seqlens,
            "ring": ring,
            "kv_ring": kv_ring,
        }
        options = {**self.options, "causal": self.causal, "sinks": self.sinks, "return_lse": True}
        options["alibi_slopes"] = self.alibi_slopes
        if not self.training:
            options.pop("dropout", None)
        options.update({name: value for name, value in given.items() if value is not None})
        with checked(options.get("ring")):
            if self.head_dim not in (None, q.shape[-1]):
                raise ValueError(
                    f"q has head size {q.shape[-1]}, but the module was made with "
                    f"head_dim={self.head_dim}. Make them agree, or leave head_dim out."
                )
            if self.heads_first:
                q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, lse = attention(q, k, v, **options)
        out = out.transpose(1, 2) if self.heads_first else out
        return (out, lse) if self.options.get("return_lse") else out


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    ring: Ring | None = None,
) -> Tensor:
    """PyTorch's function of this name, on one device or across a ring.

    Args:
        query: `(..., heads, n, d)`. Leading dimensions broadcast. In a ring, this rank's shard, as
            are `key`, `value`, `attn_mask` and the result.
        key: `(..., kv_heads, m, d)`.
        value: `(..., kv_heads, m, dv)`.
        attn_mask: A key-padding mask `(..., 1, 1, m)`: bool, or additive with only 0 and `-inf` (or
            the dtype's minimum), which costs a synchronisation. Any other mask is refused. As in
            PyTorch, a query that sees only keys at that minimum attends to them.
        dropout_p: As `dropout` in `attention()`. It drops other weights than PyTorch would.
        is_causal: Query `i` sees keys `j <= i`: aligned top-left, unlike `attention()`'s `causal`.
        scale: The default is `d ** -0.5`.
        enable_gqa: Allow fewer K/V heads than query heads.
        ring: How the tokens are spread over ranks.

    Returns:
        `(..., heads, n, dv)`.
    """
    with checked(ring):
        flat = _flatten(query, key, value, attn_mask, enable_gqa)
    # This window moves the diagonal from the bottom-right corner to the top-left.
    window = (None, flat.q.shape[1] - flat.k.shape[1]) if is_causal else None
    attend = partial(attention, v=flat.v, window=window, dropout=dropout_p, ring=ring)
    out, lse = attend(flat.q, flat.k, key_mask=flat.key_mask, scale=scale, return_lse=True)
    if flat.additive is not None and _may_see_only_the_minimum(flat, is_causal, ring):
        # Added to the minimum of any type but fp16, a score is lost to rounding.
        keeps_scores = attn_mask is not None and attn_mask.dtype == torch.float16
        q, k = (flat.q, flat.k) if keeps_scores else _scoreless(flat.q, flat.k)
        scale = flat.q.shape[-1] ** -0.5 if scale is None else scale
        among_those = attend(q, k, key_mask=flat.additive.isfinite(), scale=scale)
        out = torch.where(lse.mT[..., None] == -math.inf, among_those, out)
    out = out.transpose(1, 2)
    return out.reshape(*flat.leading, *out.shape[-2:])


def _may_see_only_the_minimum(flat: "_Flat", is_causal: bool, ring: Ring | None) -> bool:
    """Whether a query may see keys at the dtype's minimum and none at 0. All ranks answer alike."""
    assert flat.additive is not None
    mask = flat.additive
    if not is_causal:  # The order of the keys, and so the ring's layout, does not matter.
        found = torch.stack([mask.isfinite().any(1), (mask == 0).any(1)])
        if ring is not None:
            exchange, compared = (
                ([found] * ring.size, [found.shape] * ring.size),
                {"batch": len(mask)},
            )
            found = torch.stack(list(ring.all_to_all(exchange, compared=compared)[0])).any(0)
        has_finite, has_zero = found
        return bool((has_finite & ~has_zero).any())
    mask = mask if ring is None else ring.unshard(mask)
    return bool((mask.isfinite() & ((mask == 0).cumsum(1) == 0)).any())


def _scoreless(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys whose scores are all 0, but have the gradients of those of `q` and `k`."""
    return torch.cat([q - q.detach(), q.detach()], -1), torch.cat([k.detach(), k - k.detach()], -1)


class _Flat(NamedTuple):
    """PyTorch's arguments as `attention()` takes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None
    additive: Tensor | None  # The mask's own values, `(batch, m)`, if they are not bool.
    leading: tuple[int, ...]  # The sizes that PyTorch's output has before `(n, dv)`.


def _flatten(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, enable_gqa: bool
) -> _Flat:
    """Broadcast the leading dimensions, and join all but the heads into one batch."""
    tensors = (query, key, value)
    dims = [x.dim() for x in tensors]
    if min(dims) < 2:
        raise ValueError(f"query, key and value have {dims} dimensions. Pass (..., tokens, size).")
    if max(dims) == 3 and not enable_gqa:  # The one leading dimension serves best as the batch.
        tensors = (query.unsqueeze(-3), key.unsqueeze(-3), value.unsqueeze(-3))
        attn_mask = None if attn_mask is None else torch.atleast_2d(attn_mask).unsqueeze(-3)
    q, k, v = (_at_least_4d(x) for x in tensors)

    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = max(q.shape[-3], kv_heads)
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}. Pass enable_gqa=True.")

    leading: tuple[int, ...]
    if max(dims) == 2:
        leading = ()
    elif max(dims) == 3:
        leading = (heads,) if enable_gqa else tuple(batch)
    else:
        leading = (*batch, heads)
    mask = None if attn_mask is None else _by_key(attn_mask, batch, k.shape[-2])
    additive = None
    if mask is not None and mask.is_floating_point():
        mask, additive = mask == 0, mask
    return _Flat(
        q=_tokens_first(q, batch, heads),
        k=_tokens_first(k, batch, kv_heads),
        v=_tokens_first(v, batch, kv_heads),
        key_mask=mask,
        additive=additive,
        leading=leading,
    )


def _at_least_4d(x: Tensor) -> Tensor:
    return x if x.dim() >= 4 else x[(None,) * (4 - x.dim())]


def _tokens_first(x: Tensor, batch: torch.Size, heads: int) -> Tensor:
    if x.shape[:-2] != (*batch, heads):
        x = x.expand(*batch, heads, -1, -1)
    return x.flatten(0, -4).transpose(1, 2)


def _by_key(attn_mask: Tensor, batch: torch.Size, keys: int) -> Tensor:
    """A mask that is the same for every head and query as `(batch, keys)`."""
    mask = _at_least_4d(attn_mask)
    if any(mask.shape[dim] > 1 and mask.stride(dim) for dim in (-3, -2)):
        raise ValueError(
            f"attn_mask has shape {tuple(attn_mask.shape)}: it is dense. Pass a key-padding mask "
            "(batch, 1, 1, keys), with is_causal if needed; attention() takes other masks."
        )
    mask = mask[..., 0, 0, :]
    if mask.is_floating_point():
        hidden = mask <= torch.finfo(mask.dtype).min
        if mask.requires_grad or not (hidden | (mask == 0)).all():
            raise ValueError("attn_mask is a bias. Pass a bool mask, or one of only 0 and -inf.")
        if (dtype := autocast_dtype(mask)) is not None:  # This may turn a minimum into -inf.
            mask = autocast(mask, dtype)
    return mask.expand(*batch, keys).reshape(math.prod(batch), keys)
