"""From a selection as users give it to what the kernels take: rows that are seen, each once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.runtime.workspace import Keys
from ring_kernels.sparse_contract import NONE, Selected

_ENDLESS = torch.iinfo(torch.int32).max


class Spans(NamedTuple):
    """Runs of keys, `(batch, queries, 1 or kv_heads, count)`. A query's runs do not overlap."""

    firsts: Tensor  # Int32, and negative for no keys.
    lengths: Tensor | None  # `None` if each is one key.


def spans_of(indices: Tensor, block: int, distinct: bool) -> Spans:
    """The keys that `indices` name. Of blocks that overlap, one ends where the next begins."""
    if distinct:
        return Spans(indices, None if block == 1 else (indices >= 0) * indices.new_full((), block))
    firsts = indices.clamp(min=NONE).sort(dim=-1).values
    following = F.pad(firsts[..., 1:], (0, 1), value=_ENDLESS)
    if block == 1:
        return Spans(firsts.masked_fill(firsts == following, NONE), None)
    return Spans(firsts, torch.where(firsts < 0, 0, (following - firsts).clamp(max=block)))


def select_rows(
    spans: Spans, block: int, bands: Sequence[Tensor], keys: Keys, latent: int | None
) -> Selected:
    """The part of `spans` that lies in `bands`, as rows of `keys`.

    Each band is int32 `(batch or 1, 3, queries)`, as `Sight.positions` is. A `latent` takes its
    values from so many columns of K.
    """
    k, v = keys.k, keys.v if latent is None else keys.k[..., :latent]
    bounds = [x[..., None, None].unbind(1) for x in bands]
    firsts = spans.firsts
    if spans.lengths is None:
        rows = firsts.new_full((), NONE)
        for start, end, shift in bounds:
            rows = torch.where((firsts >= start) & (firsts < end), firsts - shift, rows)
        if keys.mask is not None:
            counts = keys.mask.gather(1, rows.clamp(min=0).flatten(1).long()).view(rows.shape)
            rows = torch.where(counts, rows, NONE)
        return Selected(k, v, rows.contiguous(), latent=latent is not None)

    parts = []
    for start, end, shift in bounds:  # A block that lies in several bands has a part in each.
        first = firsts.maximum(start)
        length = (spans.lengths - (first - firsts.clamp(min=0))).minimum(end - first).clamp(min=0)
        parts.append((torch.where(length > 0, first - shift, NONE), length))
    rows, lengths = (
        parts[0] if len(parts) == 1 else (torch.cat(x, -1) for x in zip(*parts, strict=True))
    )
    return Selected(
        k, v, rows.contiguous(), block, lengths.contiguous(), keys.mask, latent is not None
    )
