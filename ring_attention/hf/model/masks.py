"""transformers' mask functions, which see one shard, as masks over the whole sequence."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import and_masks

from ring_attention import masks
from ring_attention.masks.pattern import causal_default
from ring_attention.nn.shards import document_starts
from ring_attention.patching import mask_term
from ring_attention.ring import Ring

MaskFunction = Callable[..., Any]

_JOINS = {"and_masks": operator.and_, "or_masks": operator.or_}
_REMAP = "remap_positions_for_packed_sequence"
_PACKING = "packed_sequence_mask_function"
_CAUSAL = {"causal_mask_function", "sliding_window_overlay", _PACKING}


def is_causal(function: MaskFunction, window: int | None) -> bool:
    """Whether `function` is no more than causality within `window` and within documents."""
    names = {name for name, _ in _terms(function)}
    return "causal_mask_function" in names and names <= _CAUSAL and window_of(function) == window


def sees_ahead(ring: Ring, window: int | None, is_plain: bool) -> bool:
    """Whether the ring's mask shows later tokens to a causal layer, which must not narrow it.

    The layer `is_plain` if its own mask is no more than causality within `window`.
    """
    try:
        if ring.mask is None or causal_default(ring.mask):
            return False
    except ValueError:
        fix = "To keep that, pass mask | masks.causal()"
    else:
        if is_plain and (window is None or window >= ring.seq_len):
            return True
        fix = "Use a model without windows, chunks or blocks for images"
    raise ValueError(
        "The ring's mask lets some queries see ahead, and this model's own mask would narrow it. "
        f"{fix}, or to narrow it, pass mask & masks.causal()."
    )


def has_causal_term(function: MaskFunction) -> bool:
    name, given = mask_term(function)
    parts = [given["mask_function"]] if name == _REMAP else given.get("mask_functions", ())
    return name == "causal_mask_function" or any(map(has_causal_term, parts))


def window_of(function: MaskFunction) -> int | None:
    return dict(_terms(function)).get("sliding_window_overlay", {}).get("sliding_window")


def without_blocks(function: MaskFunction) -> MaskFunction:
    """The mask of tokens that lie in no block, as do all those that follow a prompt's images."""
    name, given = mask_term(function)
    if name == "and_masks":
        return and_masks(*map(without_blocks, given["mask_functions"]))
    if name == "or_masks":
        parts = [x for x in given["mask_functions"] if mask_term(x)[0] != "blockwise_overlay"]
        return without_blocks(parts[0]) if len(parts) == 1 else function
    return without_blocks(given["mask_function"]) if name == _REMAP else function


def _terms(function: MaskFunction) -> Iterator[tuple[str, dict[str, Any]]]:
    """The terms of an intersection."""
    name, given = mask_term(function)
    if name == "and_masks":
        for part in given["mask_functions"]:
            yield from _terms(part)
    elif name == _REMAP:
        yield from _terms(given["mask_function"])
    else:
        yield name, given


def whole_mask(function: MaskFunction, ring: Ring, key_mask: Tensor | None) -> masks.Pattern:
    """What `function` would be on the whole sequence. All ranks call it together."""
    name, given = mask_term(function)
    if name in _JOINS:
        parts = [
            whole_mask(part, ring, key_mask) for part in given["mask_functions"] if _counts(part)
        ]
        return functools.reduce(_JOINS[name], parts)
    if name == _REMAP:
        return whole_mask(given["mask_function"], ring, key_mask)
    if name == "causal_mask_function":
        return masks.causal()
    if name == "bidirectional_mask_function":
        return masks.window(None, None)
    if name == "sliding_window_overlay":
        return masks.window(given["sliding_window"] - 1, None)
    if name == "sliding_window_bidirectional_overlay":
        return masks.window(given["sliding_window"], given["sliding_window"])
    if name == "chunked_overlay":
        return _chunks(given["chunk_size"], len(given["left_padding"]), ring, key_mask)
    if name == "blockwise_overlay":
        # Each shard has numbered its blocks anew. Text lies between them, so flags are enough.
        return masks.blocks(ring.unshard(given["block_sequence_ids"].clamp(-1, 0)))
    raise ValueError(
        f"This model's mask is made by {name}, which ring attention cannot follow. Run it "
        "without shard_batch."
    )


def _counts(function: MaskFunction) -> bool:
    """transformers takes each jump in a shard's positions for a document. The ring knows better."""
    return mask_term(function)[0] != _PACKING


def _chunks(size: int, batch: int, ring: Ring, key_mask: Tensor | None) -> masks.Pattern:
    """Chunks count from each document's first token, and so not over padding on the left."""
    index = torch.arange(ring.seq_len, device="cpu")
    starts = document_starts(ring.unbranched_documents(), index)
    if key_mask is not None:
        starts = starts.maximum(ring.unshard(key_mask.byte()).cpu().argmax(1, keepdim=True))
    return masks.blocks(((index - starts) // size + 1).clamp(min=0))
