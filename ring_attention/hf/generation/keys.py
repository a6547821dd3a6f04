"""One layer's keys and values on this rank: as they are kept, and with room for those to come.

A token's *place* is its column in the padded batch. A prompt's keys stay on the rank that computed
them, and later keys go to the ranks in turn.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.decoding import decode
from ring_attention.ring import Ring
from ring_attention.torch_helpers import dtype_under_autocast, upload, zero_masked

# A layer starts with at most this many slots for new keys, and doubles them when they run out.
FIRST_ROOM = 1024


class Keys(NamedTuple):
    """Keys and values in ascending place. Nothing changes them, so caches may share them."""

    # K and V, or one tensor that is both: `(batch, m, kv_heads, d)`, and 0 outside the key mask.
    tensors: tuple[Tensor, ...]
    key_mask: Tensor
    places: Tensor  # `(m,)`, on the host.
    window: int | None  # How many tokens a query sees, itself included.

    @classmethod
    def of(
        cls, k: Tensor, v: Tensor, key_mask: Tensor | None, places: Tensor, window: int | None
    ) -> "Keys":
        """A view of a layer's own tensors. `part` and `masked` make it fit to keep."""
        tensors = tuple(x.to(dtype_under_autocast(x)) for x in _distinct(k, v))
        if key_mask is None:
            key_mask = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
        return cls(tensors, key_mask.to(k.device, torch.bool), places, window)

    def part(self, slots: slice) -> "Keys":
        tensors = tuple(x[:, slots] for x in self.tensors)
        return Keys(tensors, self.key_mask[:, slots], self.places[slots], self.window)

    def in_sight(self, place: int) -> "Keys":
        """Those that the token at `place` sees."""
        first = 0 if self.window is None else int((self.places <= place - self.window).sum())
        return self.part(slice(first, int((self.places <= place).sum())))

    def masked(self, key_mask: Tensor | None = None) -> "Keys":
        """A copy, with zeros outside its own key mask and outside this `(batch, m)` one."""
        key_mask = self.key_mask if key_mask is None else self.key_mask & key_mask
        tensors = tuple(zero_masked(x, key_mask) for x in self.tensors)
        return self._replace(tensors=tensors, key_mask=key_mask)

    def rows(self, rows: Tensor) -> "Keys":
        tensors = tuple(take_rows(x, rows) for x in self.tensors)
        return self._replace(tensors=tensors, key_mask=take_rows(self.key_mask, rows))

    def followed_by(self, later: "Keys") -> "Keys":
        tensors = tuple(torch.cat(x, 1) for x in zip(self.tensors, later.tensors, strict=True))
        key_mask = torch.cat([self.key_mask, later.key_mask], 1)
        return Keys(tensors, key_mask, torch.cat([self.places, later.places]), self.window)

    def with_share_of(self, new: "Keys", ring: Ring) -> "Keys":
        """The keys that the next tokens, which all ranks have, may see on this rank."""
        first = int(new.places[0])
        own = new.part(slice((ring.rank - first) % ring.size, None, ring.size))
        return self.in_sight(first).followed_by(own.masked())

    def read(self, q: Tensor, place: int, ring: Ring, **options: Any) -> Tensor:
        """Attention for the tokens from `place` on, whose keys have been added."""
        return _decode(
            q,
            self,
            ring,
            query_positions=torch.arange(place, place + q.shape[1], device="cpu"),
            key_positions=self.places,
            window=None if self.window is None else (self.window - 1, 0),
            **options,
        )


class Slots:
    """`Keys` that take one token at a time, in place: first those given, and then the new ones.

    A key mask says which slots count. So every step has the same shapes, and finds its launch
    already bound. Under a window, a new key takes an expired one's slot.
    """

    def __init__(self, keys: Keys, ring: Ring, places: range) -> None:
        self._ring, self._first, self._window = ring, places.start, keys.window
        keys = keys.in_sight(places.start)
        self._given = keys.places
        new = min(len(places), keys.window or len(places))
        self._cycle = max(math.ceil(new / ring.size), 1)  # The most new keys held at once.
        self.keys = _with_room(keys, min(self._cycle, FIRST_ROOM))

    def write(self, k: Tensor, v: Tensor, place: int) -> None:
        """Take the token at `place`, which all ranks have, if it is this rank's turn."""
        if self._window is not None and (slot := self._slot(place - self._window)) is not None:
            for x in (*self.keys.tensors, self.keys.key_mask):
                x[:, slot] = 0
            self.keys.places[slot] = -1
        if (slot := self._slot(place)) is not None:
            if slot == len(self.keys.places):
                room = slot - len(self._given)
                self.keys = _with_room(self.keys, min(room, self._cycle - room))
            for x, own in zip(self.keys.tensors, _distinct(k, v), strict=True):
                x[:, slot] = own[:, 0]
            self.keys.key_mask[:, slot], self.keys.places[slot] = True, place

    def read(self, q: Tensor, **options: Any) -> Tensor:
        """Attention for the token that was written last."""
        return _decode(q, self.keys, self._ring, **options)

    def closed(self) -> Keys:
        """The keys in the slots. No token may follow."""
        places, order = self.keys.places.sort()
        order = order[places >= 0]
        if torch.equal(order, torch.arange(len(order), device="cpu")):
            return self.keys.part(slice(len(order)))
        slots = upload(order, self.keys.key_mask.device)
        tensors = tuple(x[:, slots] for x in self.keys.tensors)
        return Keys(tensors, self.keys.key_mask[:, slots], places[places >= 0], self._window)

    def _slot(self, place: int) -> int | None:
        """Where the key of the token at `place` lies, if on this rank."""
        if place >= self._first:
            turn, owner = (place - self._first) // self._ring.size, place % self._ring.size
            return len(self._given) + turn % self._cycle if owner == self._ring.rank else None
        slot = int(torch.searchsorted(self._given, place))
        return slot if slot < len(self._given) and self._given[slot] == place else None


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """The ascending `rows` of `x`, which are on the host. All of its own cost no copy."""
    return x if rows.tolist() == list(range(len(x))) else x[upload(rows, x.device)]


def _distinct(k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return (k,) if v is k else (k, v)


def _with_room(keys: Keys, count: int) -> Keys:
    """A copy with `count` more slots. An empty slot's place is -1."""
    tensors = tuple(F.pad(x, (0, 0, 0, 0, 0, count)) for x in keys.tensors)
    places = F.pad(keys.places, (0, count), value=-1)
    return Keys(tensors, F.pad(keys.key_mask, (0, count)), places, keys.window)


def _decode(q: Tensor, keys: Keys, ring: Ring, **options: Any) -> Tensor:
    return decode(
        q,
        keys.tensors[0],
        keys.tensors[-1],
        group=ring.group,
        key_mask=keys.key_mask,
        zero_padded=True,
        check=False,  # The ranks have just agreed on the tokens.
        **options,
    )
