"""The cache of `generate()`: as it fills during a call, and as it is handed from call to call."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.generation.keys import Keys, Slots, take_rows
from ring_attention.ring import Ring
from ring_attention.torch_helpers import upload

# The arguments of `attention()` that the cache stands for. All others go on to `decode()`.
_MASKS = ("mask", "causal", "window", "key_mask", "cu_seqlens", "kv_cu_seqlens")
_REPLACED = ("q", "k", "v", "ring", "dropout", *_MASKS)


@dataclass(frozen=True, eq=False)
class CachedTokens:
    """What `generate` returns as its cache. Nothing changes it, so many calls may go on from it."""

    input_ids: Tensor  # `(batch, length)` on the host: all that the model has read.
    attention_mask: Tensor
    position_shift: Tensor  # `(batch, 1)`: what media add to the positions of later tokens.
    model: weakref.ref[Any]  # An `id` could pass to a model that is loaded after this one is gone.
    rank: int
    ring_size: int
    prompt_length: int  # How many of the tokens a ring read, which decides who holds their keys.
    pools_tokens: bool  # Then no later mask can hide a token that it has read.
    layers: tuple[Keys, ...] = field(repr=False)
    states: tuple[Tensor, ...] = field(repr=False)

    def get_seq_length(self) -> int:
        """How many tokens it holds, padding included, as transformers' caches say."""
        return self.input_ids.shape[1]


class ShardedCache:
    """Keys for each call of attention in a forward pass, and features' states, both in order.

    The order also serves models that call one module several times. Each rank has a part of the
    keys. A model gets the cache as its keyword `sharded_cache`.
    """

    def __init__(self, ring: Ring, prompt_length: int) -> None:
        self.ring, self.prompt_length = ring, prompt_length
        self.layers: list[Keys | Slots] = []
        self.states: list[Tensor] = []  # Each is `(batch, ...)`, and is never changed in place.
        # Of the first token of a pass in which all ranks have all tokens. `None` in the prompt's.
        self.place: int | None = None
        self.is_idle = self.pools_tokens = False
        self._layers_run = self._states_run = 0

    def resume(self, cached: CachedTokens, rows: Tensor, attention_mask: Tensor) -> None:
        """Start from these `rows` of an earlier call's cache, less the keys that the mask hides."""
        self.pools_tokens = cached.pools_tokens
        hides = (cached.attention_mask[rows] & ~attention_mask).any()
        for kept in cached.layers:
            keys = kept.rows(rows)
            if hides:
                keys = keys.masked(upload(attention_mask[:, keys.places], keys.key_mask.device))
            self.layers.append(keys)
        self.states = [take_rows(x, rows) for x in cached.states]

    def open(self, rows: Tensor, places: range) -> None:
        """Give each sequence a copy of its row, with room for tokens at `places`."""
        for index, keys in enumerate(self.layers):  # Only one layer exists twice at a time.
            assert isinstance(keys, Keys)
            self.layers[index] = Slots(keys.rows(rows), self.ring, places)
        self.states = [take_rows(x, rows) for x in self.states]

    def closed(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, position_shift: Tensor
    ) -> CachedTokens:
        """The cache to hand out, once the model has read these tokens."""
        return CachedTokens(
            input_ids.to("cpu", copy=True),
            attention_mask.to("cpu", torch.bool, copy=True),
            position_shift,
            weakref.ref(model),
            self.ring.rank,
            self.ring.size,
            self.prompt_length,
            self.pools_tokens,
            tuple(x.closed() if isinstance(x, Slots) else x for x in self.layers),
            tuple(self.states),
        )

    @contextlib.contextmanager
    def in_use(self, place: int | None, is_idle: bool = False) -> Iterator[None]:
        """Around a pass from `place` on. An idle one, for another ring's sake, keeps nothing."""
        self.place, self.is_idle = place, is_idle
        self._layers_run = self._states_run = 0
        yield
        counts = len(self.layers), len(self.states)
        if not any(counts) or (self._layers_run, self._states_run) != counts:
            raise _other_calls()

    def attend(self, arguments: dict[str, Any]) -> Tensor | None:
        """Keep the next layer's keys, given the `arguments` of `attention()`.

        Returns:
            Its output, or `None` for the prompt, to which the ring attends.
        """
        q, k, v, key_mask = (arguments[name] for name in ("q", "k", "v", "key_mask"))
        window = None if arguments["window"] is None else arguments["window"][0] + 1
        keys = self.keep(k, v, key_mask, window)
        if self.place is None:
            return None
        if self.is_idle:
            return q.new_zeros(*q.shape[:-1], v.shape[-1])
        options = {name: x for name, x in arguments.items() if name not in _REPLACED}
        if isinstance(layer := self.layers[self._layers_run - 1], Slots):
            return layer.read(q, **options)
        return keys.read(q, self.place, self.ring, **options)

    def keep(
        self, k: Tensor, v: Tensor, key_mask: Tensor | None, window: int | None = None
    ) -> Keys:
        """Keep the next layer's keys of this pass, and return all that this rank has of them."""
        index, self._layers_run = self._layers_run, self._layers_run + 1
        if self.place is None:
            keys = Keys.of(k, v, key_mask, self.ring.positions, window)
            # A prompt that is shorter than the ring has been padded beyond its length.
            self.layers.append(keys.in_sight(self.prompt_length - 1).masked())
        elif index == len(self.layers):
            raise _other_calls()
        elif not self.is_idle:
            if isinstance(layer := self.layers[index], Slots):
                layer.write(k, v, self.place)
            else:
                places = torch.arange(self.place, self.place + k.shape[1], device="cpu")
                new = Keys.of(k, v, key_mask, places, window)
                self.layers[index] = layer.with_share_of(new, self.ring)
        return layer.keys if isinstance(layer := self.layers[index], Slots) else layer

    def state(self, later: int = 0) -> Tensor:
        """What the part that is running kept in the last pass. It must then call `keep_state`.

        A part that keeps several states finds the others so many `later`.
        """
        if self._states_run + later >= len(self.states):
            raise _other_calls()
        return self.states[self._states_run + later]

    def keep_state(self, state: Tensor) -> None:
        """Keep `(batch, ...)` for the same part in the next pass."""
        if self.place is None:
            self.states.append(state)
        elif not self.is_idle:
            self.states[self._states_run] = state
        self._states_run += 1


def _other_calls() -> ValueError:
    return ValueError(
        "The model runs other layers for a new token than for its prompt, so hf.generate cannot "
        "keep its cache. Use model.generate."
    )
