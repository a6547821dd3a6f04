"""Sparse layers in `generate`: what they keep of the prompt, and how later tokens read that.

An indexer's keys are spread over the ranks as K and V are. Pooled groups stay on the rank that made
them, and later ones go to the ranks in turn. All ranks keep the tokens of the unfinished group.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import Latent, Selection, decode, merge, select_cached_keys
from ring_attention.hf.generation.cache import ShardedCache
from ring_attention.hf.generation.keys import Keys
from ring_attention.hf.sparse.layer import ShardLayer
from ring_attention.nn import sum_over_ring
from ring_attention.torch_helpers import upload

_EMPTY = 2**30  # The number or the place of an empty slot, which comes after every query.


class _HeldGroups(NamedTuple):
    """A rank's groups. Padding gives each row its own."""

    numbers: Tensor  # `(batch, m)`, ascending, on the host.
    values: Tensor  # `(batch, m, d)`.

    def in_order(self) -> "_HeldGroups":
        """With the empty slots last and zero, and as few of them as the rows allow."""
        numbers, order = self.numbers.sort(1)
        count, device = int((numbers != _EMPTY).sum(1).max()), self.values.device
        numbers, order = numbers[:, :count], upload(order[:, :count, None], device)
        is_empty = upload(numbers[..., None] == _EMPTY, device)
        return _HeldGroups(numbers, self.values.take_along_dim(order, 1).masked_fill(is_empty, 0))


class PromptLayer(ShardLayer):
    """It attends as in training, and fills the cache in the order in which `LaterLayer` reads."""

    def __init__(self, cache: ShardedCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = cache

    def gather(self, x: Tensor, size: int, overlap: int = 0) -> Tensor:
        """The tail is as transformers keeps it: the overlap, the unfinished group, and zeros."""
        counts = self.tokens.all_counts.to(x.device)
        places = upload(self.ring.positions, x.device).clamp(max=counts.shape[1] - 1)
        slots = counts[:, places] - (counts[:, -1:] // size * size - overlap)
        is_real = self.tokens.counts.diff().to(x.device) > 0
        rows, own = (is_real & (slots >= 0)).nonzero(as_tuple=True)
        tail = x.new_zeros(len(x), overlap + size, x.shape[2])
        tail[rows, slots[rows, own]] = x[rows, own]
        self._cache.keep_state(sum_over_ring(tail, self.ring).to(x.dtype))
        return super().gather(x, size, overlap)

    def all_groups(self, new: Tensor, tail: Tensor | None) -> Tensor:
        numbers = self.tokens.groups[self.group_size].numbers.expand(new.shape[:2])
        for state in _HeldGroups(numbers.masked_fill(numbers < 0, _EMPTY), new).in_order():
            self._cache.keep_state(state)
        return new

    def attend(self, arguments: dict[str, Any]) -> Tensor:
        if not self.group_size and hasattr(self, "probe"):
            self._cache.keep(self.probe.keys, self.probe.keys, self.key_mask)
        k, v = _kept(self, arguments)
        self._cache.attend(arguments | {"k": k, "v": v})
        return super().attend(arguments)


class LaterLayer(ShardLayer):
    """All ranks have all the tokens of its pass. transformers' own functions pool them."""

    _numbers: Tensor  # Of this rank's groups.

    def __init__(self, cache: ShardedCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert cache.place is not None
        self._cache = cache
        self._places = cache.place + torch.arange(self.ring.seq_len, device="cpu")

    def get_compression_tail(self, *_: Any, **__: Any) -> Tensor:
        return self._cache.state()

    def all_groups(self, new: Tensor, tail: Tensor | None) -> Tensor:
        """`new` has a slot for each group that the pass might finish."""
        assert tail is not None
        cache, finished = self._cache, self.tokens.host_counts // self.group_size
        cache.keep_state(tail)
        held = _HeldGroups(cache.state(), cache.state(later=1))
        numbers = finished[:, :1] + torch.arange(new.shape[1], device="cpu")
        is_own = (numbers < finished[:, -1:]) & (numbers % cache.ring.size == cache.ring.rank)
        if is_own.any():
            numbers = torch.cat([held.numbers, numbers.masked_fill(~is_own, _EMPTY)], 1)
            held = _HeldGroups(numbers, torch.cat([held.values, new], 1)).in_order()
        for state in held:
            cache.keep_state(state)
        self._numbers = held.numbers
        return held.values

    def tokens_of(self, groups: Selection, unfinished: bool) -> Selection:
        """Padding may lie within a group, so each token is named."""
        size, device = self.group_size, groups.indices.device
        counts, numbers = self.tokens.counts[:, 1:, None, None].to(device), groups.indices
        if unfinished:
            numbers = torch.cat([numbers, counts // size], -1)
        members = (numbers[..., None] * size + torch.arange(size, device=device)).flatten(-2)
        all_counts = self.tokens.all_counts.to(device)
        places = torch.searchsorted(all_counts, members.flatten(1), right=True).view_as(members) - 1
        return Selection(places.masked_fill((members < 0) | (members >= counts), -1), distinct=True)

    def select(self, top_k: int, weights: Tensor) -> Selection:
        k, positions = self._index_keys()
        return select_cached_keys(self.probe.queries, k, top_k, weights=weights, **positions)

    def select_blocks(self, top_k: int, block: int, last_blocks: int) -> Selection:
        """A window from the first forced block's start suits only one query, so they go in turn."""
        q, (k, options) = self.probe.queries, self._index_keys()
        options |= {"activation": None, "block": block, "per_head": True}
        if last_blocks < 2:
            always = (0, 0) if last_blocks else None
            return select_cached_keys(q, k, top_k, always=always, **options)
        indices = []
        for query, place in zip(q.split(1, 1), self._places.split(1), strict=True):
            left = int(place) % block + (last_blocks - 1) * block
            options |= {"query_positions": place, "always": (left, 0)}
            indices.append(select_cached_keys(query, k, top_k, **options).indices)
        return Selection(torch.cat(indices, 1), block, distinct=True)

    def _index_keys(self) -> tuple[Tensor, dict[str, Any]]:
        """All that this rank has, and the keywords that say where they lie."""
        if self.group_size:
            return self.probe.keys, self._of_groups()
        keys = self._cache.keep(self.probe.keys, self.probe.keys, self.key_mask)
        return keys.tensors[0], self._of_keys(keys)

    def attend(self, arguments: dict[str, Any]) -> Tensor:
        q, (k, v) = arguments["q"], _kept(self, arguments)
        options = {"scale": arguments["scale"], "selected": self.selected}
        if self.entries is None:
            keys = self._cache.keep(k, v, self.key_mask)
            values = keys.tensors[-1] if self.latents is None else self.latents.v
            sinks = arguments["sinks"]
            return decode(q, keys.tensors[0], values, sinks=sinks, **self._of_keys(keys), **options)
        in_window: Any = self._cache.attend(arguments | {"k": k, "v": v, "return_lse": True})
        if self._cache.is_idle:
            return in_window
        values = self.entries if self.selected is None else Latent(self.entries.shape[-1])
        in_entries = decode(
            q, self.entries, values, return_lse=True, **self._of_groups(), **options
        )
        return merge(in_window, in_entries)[0]

    def _of_keys(self, keys: Keys) -> dict[str, Any]:
        places = keys.places.masked_fill(keys.places < 0, _EMPTY)
        masked = {"key_mask": keys.key_mask, "zero_padded": True}
        return self._positions(self._places, places) | masked

    def _of_groups(self) -> dict[str, Any]:
        """A query stands at the last group that is finished."""
        last = self.tokens.host_counts[:, 1:] // self.group_size - 1
        return self._positions(last, self._numbers)

    def _positions(self, queries: Tensor, keys: Tensor) -> dict[str, Any]:
        group = self._cache.ring.group  # Its ranks have just agreed on the tokens.
        return {"group": group, "query_positions": queries, "key_positions": keys, "check": False}


def _kept(layer: ShardLayer, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The K and V that the cache keeps. It stores one tensor that is both only once."""
    if layer.latents is not None:
        return layer.latents.k, layer.latents.k
    return arguments["k"], arguments["v" if layer.entries is None else "k"]
