"""The K/V cache of `generate()`, of which each rank holds a part.

A token's *place* is its column in the padded batch. A prompt's keys stay on the rank that computed
them, and new keys go to the ranks in turn. A layer's tensors have room for keys to come, and a key
mask says which slots count. So every step has the same shapes, and finds its launch already bound.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.decoding import decode
from ring_attention.ring import Ring

# A layer starts with at most this many slots for new keys, and doubles them when they run out.
FIRST_ROOM = 1024


class Share(NamedTuple):
    """Which tokens a rank holds."""

    ring: Ring  # The prompt's.
    prompt_length: int
    max_length: int


class LayerCache:
    """One layer's keys and values on this rank: first the prompt's, and then the new ones.

    Under a window, it keeps only the keys in sight, and a new key takes an expired one's slot.
    """

    def __init__(
        self, share: Share, k: Tensor, v: Tensor, key_mask: Tensor | None, window: int | None
    ) -> None:
        self._share, self._window = share, window or share.max_length
        places, length = share.ring.positions, share.prompt_length
        # A prompt that is shorter than the ring has been padded beyond its length.
        first, end = int((places < length - self._window).sum()), int((places < length).sum())
        self._places = places[first:end]
        new = min(share.max_length - length, self._window)
        self._cycle = math.ceil(new / share.ring.size)  # The most new keys held at once.

        if torch.is_autocast_enabled(k.device.type) and k.dtype != torch.float64:
            k, v = (x.to(torch.get_autocast_dtype(k.device.type)) for x in (k, v))
        if key_mask is None:
            key_mask = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
        self.k, self.v, self.key_mask = (x[:, first:end] for x in (k, v, key_mask.to(k.device)))
        self._add_slots(min(self._cycle, FIRST_ROOM))
        for x in (self.k, self.v):
            x.masked_fill_(~self.key_mask[:, :, None, None], 0)

    def advance(self, place: int, k: Tensor, v: Tensor) -> None:
        """Hold just the keys that the token at `place` sees. `k` and `v` are its own."""
        if (slot := self._slot(place - self._window)) is not None:
            self._write(slot, 0, 0, counts=False)
        if place >= self._share.prompt_length and (slot := self._slot(place)) is not None:
            if slot == self.k.shape[1]:
                room = slot - len(self._places)
                self._add_slots(min(room, self._cycle - room))
            self._write(slot, k[:, 0], v[:, 0], counts=True)

    def _slot(self, place: int) -> int | None:
        """Where the key of the token at `place` lies, if on this rank."""
        ring, length = self._share.ring, self._share.prompt_length
        if place >= length:
            turn, owner = divmod(place - length, ring.size)
            return len(self._places) + turn % self._cycle if owner == ring.rank else None
        if place < 0:
            return None
        slot = int(torch.searchsorted(self._places, place))
        return slot if slot < len(self._places) and self._places[slot] == place else None

    def _write(self, slot: int, k: Tensor | int, v: Tensor | int, counts: bool) -> None:
        self.k[:, slot], self.v[:, slot], self.key_mask[:, slot] = k, v, counts

    def _add_slots(self, count: int) -> None:
        self.k, self.v = (F.pad(x, (0, 0, 0, 0, 0, count)) for x in (self.k, self.v))
        self.key_mask = F.pad(self.key_mask, (0, count))


class ShardedCache:
    """A `LayerCache` for each call of attention in a forward pass, in order.

    The order also serves models that call one attention module several times. A model gets the
    cache as its keyword `sharded_cache`.
    """

    def __init__(self, share: Share) -> None:
        self.share = share
        self.layers: list[LayerCache] = []
        self.place: int | None = None  # Of the token that is being decoded.
        self._calls = 0

    @contextlib.contextmanager
    def in_use(self, place: int | None) -> Iterator[None]:
        """Around a pass that decodes the token at `place`, or with `None` reads the prompt."""
        self.place, self._calls = place, 0
        yield
        if not self.layers or (place is not None and self._calls != len(self.layers)):
            raise _other_calls()

    @torch.compiler.disable
    def keep(self, k: Tensor, v: Tensor, key_mask: Tensor | None, window: int | None) -> None:
        """Add a layer, from its `(batch, n, kv_heads, d)` shard of the prompt."""
        self.layers.append(LayerCache(self.share, k, v, key_mask, window))

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """The next layer's attention for one token, which all ranks have."""
        assert self.place is not None
        if self._calls == len(self.layers):
            raise _other_calls()
        layer, self._calls = self.layers[self._calls], self._calls + 1
        layer.advance(self.place, k, v)
        return decode(
            q,
            layer.k,
            layer.v,
            group=self.share.ring.group,
            key_mask=layer.key_mask,
            zero_padded=True,
            check=False,  # The ranks have just agreed on the token.
            **options,
        )


def _other_calls() -> ValueError:
    return ValueError(
        "The model runs other attention layers for a new token than for its prompt, so "
        "hf.generate cannot keep its cache. Use model.generate."
    )
