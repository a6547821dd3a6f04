"""What a mask means to layers other than attention, which run from each token to the next.

A convolution or a scan honours a mask if it starts afresh at each token that does not see the one
before it, and if nothing from there on sees anything earlier: such a token starts a document.
"""

import functools

import torch

from ring_attention.masks.boundaries import Rows
from ring_attention.masks.mask import WindowMask
from ring_attention.masks.rules import Rule, bind


@functools.lru_cache(maxsize=8)  # Each layer of a model asks.
def unbranched_documents(rule: Rule, packing: WindowMask) -> Rows:
    """The boundaries of the documents that `rule` and `packing` keep apart, in equal rows."""
    mask, length = bind(rule, packing), packing.length
    if isinstance(mask, WindowMask):
        return mask.documents
    token = torch.arange(length, device="cpu")
    start, end = mask.intervals(token).view(-1, mask.rows, 2, length).unbind(2)
    is_first = ~((start < token) & (token <= end)).any(0)
    earliest_seen = torch.where(start < end, start, length).amin(0)
    looks_back = earliest_seen.flip(1).cummin(1).values.flip(1) < token
    for row, branch in (is_first & looks_back).nonzero()[:1].tolist():
        raise ValueError(
            f"Under the ring's mask, token {branch} of row {row} does not see the token before it, "
            "yet it starts no document. A convolution or a scan cannot follow such a branch. Give "
            "each branch its own copy of what it continues, as a document of cu_seqlens."
        )
    rows = [token[firsts].tolist() for firsts in is_first]
    width = max(map(len, rows)) + 1
    return tuple(tuple(row + [length] * (width - len(row))) for row in rows)
