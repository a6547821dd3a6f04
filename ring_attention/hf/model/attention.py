"""Our attention for transformers: `describe_mask` for each mask, and `attend` in each layer."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ring_attention.functional import attention
from ring_attention.hf.batch.reading import boundaries
from ring_attention.hf.context import ShardRun, current_run, current_setup
from ring_attention.hf.features.feature import Cached, Feature
from ring_attention.hf.model.guards import check_ring_is_optional, not_enabled
from ring_attention.hf.model.masks import (
    MaskFunction,
    has_causal_term,
    is_causal,
    sees_ahead,
    whole_mask,
    window_of,
    without_blocks,
)
from ring_attention.masks import Pattern
from ring_attention.ring import Ring

# A layer that passes one of these keywords expects it to change the result, so it is refused unless
# a feature uses it. Others are ignored: transformers hands a model's keywords to every layer.
_UNSUPPORTED = ("position_bias", "indices", "block_indices")


@dataclass(frozen=True)
class LayerMask:
    """What layers get in place of a dense mask. By default, it is causal.

    A `device_map` does not move its tensors to each layer's device, so `attend` does.
    """

    keys: int  # How many of the layer's keys exist. A static cache has unused slots after them.
    key_mask: Tensor | None = None
    window: int | None = None
    cu_seqlens: Tensor | None = None
    ring: Ring | None = None  # For layers that drop keywords, in a recomputation too.
    features: tuple[Feature, ...] = ()  # Those of the model that runs on the ring.
    pattern: Pattern | None = None  # Any other mask on a ring.
    is_causal_later: bool = False  # After a prompt with that pattern, `window` is all that counts.
    dense: Tensor | None = None  # Any other mask without a ring, as PyTorch's attention takes it.

    @property
    def ndim(self) -> int:
        """transformers takes a 4-D mask to be finished, and hands it to the layers unchanged."""
        return 4

    @property
    def shape(self) -> tuple[int, ...]:
        """Read where a multimodal model hands its mask to its language model's mask function."""
        return 1, 1, 1, self.keys

    def __getitem__(self, index: Any) -> "LayerMask":
        """The mask of the last queries, which Gemma 4 takes for its layers that share K and V."""
        every = slice(None)
        match index:
            case (batch, heads, slice(start=first, stop=None, step=None), keys) if (
                batch == heads == keys == every and (not first or (first < 0 and not self.ring))
            ):
                return self if self.dense is None else replace(self, dense=self.dense[index])
        raise ValueError(
            "This model slices its attention mask, which ring attention never forms. Use another "
            "attn_implementation."
        )


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | LayerMask | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> LayerMask:
    """The entry in `AttentionMaskInterface`. `attention_mask` is `(batch, tokens so far)`."""
    if isinstance(attention_mask, LayerMask):  # `generate` has already called this function.
        return attention_mask
    keys = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
    key_mask = None if attention_mask is None else attention_mask[:, kv_offset : kv_offset + keys]
    causal, run = _is_causal(mask_function, local_size, options), current_run()
    if run is not None:
        on_ring = LayerMask(keys, key_mask, ring=run.ring, features=run.setup.features)
        if not causal and run.cache is not None:  # The cache must know the later tokens' window.
            of_text = without_blocks(mask_function)
            if is_causal(of_text, window := window_of(of_text)):
                on_ring = replace(on_ring, window=window, is_causal_later=True)
                if run.cache.place is not None:
                    return on_ring
        if causal and sees_ahead(run.ring, local_size, is_plain=True):
            return replace(on_ring, pattern=run.ring.mask)
        if causal:
            return replace(on_ring, window=local_size)
        pattern = torch.compiler.disable(whole_mask)(mask_function, run.ring, key_mask)
        if run.ring.mask is not None:  # A call's mask would replace it.
            if torch.compiler.disable(has_causal_term)(mask_function):
                sees_ahead(run.ring, local_size, is_plain=False)
            pattern &= run.ring.mask
        return replace(on_ring, pattern=pattern)
    check_ring_is_optional(options["config"])
    if not causal:
        dense = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            q_offset=int(q_offset),
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            device=device,
            **options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
        return LayerMask(keys, dense=dense)
    if (
        key_mask is not None
        or mask_function is causal_mask_function
        or keys != q_length
        or keys < 2
    ):
        return LayerMask(keys, key_mask, local_size)

    # If transformers has found packed documents, only `mask_function` knows them. A document starts
    # at each token that the function does not let see the token before it.
    rows, tokens = torch.arange(batch_size, device=device), torch.arange(keys, device=device)
    follows = mask_function(rows[:, None], 0, tokens, (tokens - 1).clamp(min=0)) & (tokens > 0)
    return LayerMask(keys, None, local_size, boundaries(~follows.expand(batch_size, -1)))


def _is_causal(function: MaskFunction, window: int | None, options: dict[str, Any]) -> bool:
    if function is causal_mask_function:
        return True
    if not torch.compiler.is_compiling():
        return is_causal(function, window)
    # The compiler cannot look inside a function, so it stops only where there may be more to find.
    setup = current_setup()
    doubtful = (
        not (setup is not None and setup.is_text_only)
        or options.get("use_vmap")
        or "allow_is_bidirectional_skip" in options
        or getattr(options["config"], "attention_chunk_size", None)
    )
    return not doubtful or torch.compiler.disable(is_causal)(function, window)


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
    layer_mask: LayerMask | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The entry in `AttentionInterface`: `(batch, heads, n, d)` in, `(batch, n, heads, d)` out.

    A feature passes `layer_mask` through a layer that makes something else of its `attention_mask`.
    """
    attention_mask = layer_mask or attention_mask
    if not isinstance(attention_mask, LayerMask):
        raise ValueError(
            f"{type(module).__name__} got a ready-made attention mask. Pass attention_mask as "
            "(batch, tokens), and mark packed documents by position_ids."
        )
    if ring is not None and ring.size > 1 and attention_mask.ring is None:
        raise not_enabled(module)
    mask, ring, run = attention_mask, ring or attention_mask.ring, current_run()
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    # On a ring, the documents are the ring's.
    cu_seqlens = None if ring else cu_seq_lens_q if mask.cu_seqlens is None else mask.cu_seqlens
    kv_cu_seqlens, dropped = None, mask.keys - q.shape[1]
    if mask.cu_seqlens is not None and cu_seqlens is not None and dropped:
        cu_seqlens, kv_cu_seqlens = (cu_seqlens - dropped).clamp(min=0), cu_seqlens
    window = None if mask.window is None else (mask.window - 1, 0)
    arguments: dict[str, Any] = {
        "q": q,
        "k": k[:, : mask.keys] if mask.keys < k.shape[1] else k,
        "v": v[:, : mask.keys] if mask.keys < v.shape[1] else v,
        "mask": mask.pattern,
        "causal": mask.pattern is None,
        "window": window if mask.pattern is None else None,
        "key_mask": None if mask.key_mask is None else mask.key_mask.to(k.device),
        "cu_seqlens": cu_seqlens,
        "kv_cu_seqlens": kv_cu_seqlens,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
        "ring": ring,
    }
    for feature in mask.features:
        feature.before_attention(module, arguments, options)
    _check_options(module, options)
    for feature in mask.features:
        if (out := feature.attend(module, arguments)) is not None:
            return out, None

    if run is not None and run.cache is not None:
        is_causal_later = mask.is_causal_later or (mask.pattern is None and mask.dense is None)
        if run.cache.place is None and not is_causal_later:
            raise ValueError(
                f"{type(module).__name__} has a mask that is more than causal within a window, "
                "such as chunks, which hf.generate cannot follow. Use model.generate."
            )
        if (out := _through_cache(module, run, arguments | {"window": window})) is not None:
            return out, None
    if mask.dense is not None:
        if not (ring is None and softcap is None and s_aux is None and cu_seq_lens_q is None):
            raise ValueError(
                f"{type(module).__name__} has a mask that is not causal, and a softcap, sinks or "
                "cu_seq_lens_q. Call model(**hf.shard_batch(batch)), even on one device."
            )
        return sdpa_attention_forward(
            module, query, key, value, mask.dense.to(key.device), dropout=dropout, scaling=scaling
        )
    return attention(**arguments), None


@torch.compiler.disable
def _through_cache(module: nn.Module, run: ShardRun, arguments: dict[str, Any]) -> Tensor | None:
    assert run.cache is not None
    cached: Cached = run.cache.attend
    for feature in reversed(run.setup.features):
        cached = functools.partial(feature.around_cache, module, run, cached)
    return cached(arguments)


def _check_options(module: nn.Module, options: dict[str, Any]) -> None:
    if options.get("output_attentions"):
        raise ValueError("output_attentions needs the weights, which only 'eager' attention forms.")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which ring attention cannot apply. "
                "Use another attn_implementation."
            )
