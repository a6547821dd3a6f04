"""The two functions that transformers calls: one for each kind of mask, and one in each layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from ring_attention.functional import attention
from ring_attention.hf.tokens import boundaries
from ring_attention.ring import Ring

# A layer that passes one of these keywords expects it to change the result, so it is refused. Other
# unknown keywords are ignored: transformers hands every keyword of the model to every layer.
_UNSUPPORTED = ("position_bias", "indices", "block_indices")


class LayerMask(NamedTuple):
    """What layers get in place of a dense mask."""

    keys: int  # How many of the layer's keys exist. A static cache has unused slots after them.
    key_mask: Tensor | None
    window: int | None
    cu_seqlens: Tensor | None

    @property
    def ndim(self) -> int:
        """transformers takes a 4-D mask to be finished, and hands it to the layers unchanged."""
        return 4


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | LayerMask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LayerMask:
    """The entry in `AttentionMaskInterface`. `attention_mask` is `(batch, tokens so far)`."""
    if isinstance(attention_mask, LayerMask):  # `generate` has already called this function.
        return attention_mask
    if use_vmap:
        raise ValueError(
            "This model adds a mask function of its own, which ring attention cannot follow. "
            "Use another attn_implementation."
        )
    keys = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
    if attention_mask is not None:
        return LayerMask(keys, attention_mask[:, kv_offset : kv_offset + keys], local_size, None)
    if mask_function is causal_mask_function or keys != q_length or keys < 2:
        return LayerMask(keys, None, local_size, None)

    # If transformers has found packed documents, only `mask_function` knows them. A document starts
    # at each token that the function does not let see the token before it.
    rows, tokens = torch.arange(batch_size, device=device), torch.arange(keys, device=device)
    follows = mask_function(rows[:, None], 0, tokens, (tokens - 1).clamp(min=0)) & (tokens > 0)
    return LayerMask(keys, None, local_size, boundaries(~follows.expand(batch_size, -1)))


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask,
    *,
    ring: Ring | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The entry in `AttentionInterface`: `(batch, heads, n, d)` in, `(batch, n, heads, d)` out."""
    _check_call(module, attention_mask, ring, options)
    keys, key_mask, window, cu_seqlens = attention_mask
    if ring is not None:
        # transformers takes each jump in a shard's positions for a new document. The ring knows the
        # true documents.
        cu_seqlens = None
    elif cu_seqlens is None:
        cu_seqlens = cu_seq_lens_q
    if keys < key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=True,
        window=None if window is None else (window - 1, 0),
        key_mask=key_mask,
        cu_seqlens=cu_seqlens,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        ring=ring,
    )
    return out, None


def attend_in_ring(*args: Any, ring: Ring | None = None, **options: Any) -> tuple[Tensor, None]:
    """`attend` for `require_ring=True`."""
    if ring is None:
        raise ValueError(
            "The model was enabled with require_ring=True, but this batch carries no ring. Call "
            "model(**hf.shard_batch(batch)), or hf.enable(model) to run without a ring."
        )
    return attend(*args, ring=ring, **options)


def _check_call(module: nn.Module, mask: Any, ring: Ring | None, options: dict[str, Any]) -> None:
    if not isinstance(mask, LayerMask):
        raise ValueError(
            f"{type(module).__name__} got a ready-made attention mask. Pass attention_mask as "
            "(batch, tokens), and mark packed documents by position_ids."
        )
    if not options.get("is_causal", getattr(module, "is_causal", True)):
        raise ValueError(
            f"{type(module).__name__} is not causal. Use a causal language model, or call "
            "ring_attention.attention() from a layer of your own."
        )
    if options.get("output_attentions"):
        raise ValueError("output_attentions needs the weights, which only 'eager' attention forms.")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which ring attention cannot apply. "
                "Use another attn_implementation."
            )
    if ring is not None and ring.size > 1 and _wants_router_loss(module, options):
        raise ValueError(
            "output_router_logits=True adds a router loss, which each rank would compute from its "
            "own shard alone. Set output_router_logits=False."
        )


def _wants_router_loss(module: nn.Module, options: dict[str, Any]) -> bool:
    default = getattr(getattr(module, "config", None), "output_router_logits", False)
    return bool(options.get("output_router_logits", default))
