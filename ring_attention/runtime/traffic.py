"""What travels in a pass: blocks of keys and their gradients, as a plan's steps say."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ring_attention.planning.steps import Piece, Step
from ring_attention.transport import LostPeerError, Transport
from ring_attention.transport.base import Wait
from ring_kernels.contract import accumulator_dtype

Keys = tuple[Tensor, Tensor, Tensor | None]  # K, V and the key mask.
Parts = list[tuple[Sequence[Tensor], int]]  # dK and dV of runs of keys, and where each starts.


class Traffic:
    """The messages of one pass, collected into one exchange a step.

    On the wire a block is `(keys, batch, kv_heads, d + dv)`, and its key mask `(keys, batch)`, so
    that any run of keys is one contiguous message.
    """

    def __init__(
        self, transport: Transport, steps: Sequence[Step], own: Keys, direction: str
    ) -> None:
        self._transport, self._steps, self._own, self._direction = transport, steps, own, direction
        self._index = 0  # The step of the exchange in flight.
        self._source: Sequence[Tensor] = ()  # The block that the next fetch sends from.
        self._sends: list[tuple[int, Tensor]] = []
        self._receives: list[tuple[int, Tensor]] = []
        self._wait: Wait | None = None

    def fetch(self, index: int) -> Keys:
        """Queue the transfers of step `index`'s keys. After the last step come own keys again."""
        steps, (k, v, key_mask) = self._steps, self._own
        if index == len(steps):
            return self._own
        step = steps[index]
        batch, _, heads, d = k.shape
        if step.sends and not step.relayed and not self._source:
            packed = torch.cat([k.transpose(0, 1), v.transpose(0, 1)], dim=3).contiguous()
            self._source = [packed] if key_mask is None else [packed, key_mask.T.contiguous()]
        block = [k.new_empty((step.keys, batch, heads, d + v.shape[3]))]
        if key_mask is not None:
            block.append(key_mask.new_empty((step.keys, batch)))
        self._sends += _messages(self._source, step.sends, dim=0)
        self._receives += _messages(block, step.receives, dim=0)
        if index + 1 < len(steps) and steps[index + 1].relayed:
            self._source = block
        k, v = block[0].transpose(0, 1).tensor_split([d], dim=3)
        return k, v, None if key_mask is None else block[1].T

    def relay(self, grads: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        """Queue `grads` to follow their block. Returns what earlier ranks found for `step`'s."""
        if not step.relayed:
            return ()
        arriving = self.gradients(step.keys)
        self._sends += _messages(grads, step.sends, dim=1)
        self._receives += _messages(arriving, step.receives, dim=1)
        return arriving

    def return_home(self, grads: Sequence[Tensor], step: Step) -> Parts:
        """Queue what is finished of `step`'s `grads`. Returns those of own keys."""
        self._sends += _messages(grads, step.returns, dim=1)
        arriving = []
        for peer, start, stop in step.returned:
            buffers = self.gradients(stop - start)
            self._receives += [(peer, x) for x in buffers]
            arriving.append((buffers, start))
        return arriving

    def gradients(self, keys: int, zeroed: bool = False) -> Sequence[Tensor]:
        """New fp32 dK and dV for `keys` keys."""
        k, v, _ = self._own
        make, wide = k.new_zeros if zeroed else k.new_empty, accumulator_dtype(k.dtype)
        return [make((x.shape[0], keys, *x.shape[2:]), dtype=wide) for x in (k, v)]

    def merge(self, parts: Parts) -> Sequence[Tensor]:
        """`parts` as one dK and dV of all own keys, which bounds their memory."""
        keys = self._steps[0].keys
        whole = parts[0][0][0].shape[1] == keys
        return add_all(parts.pop(0)[0] if whole else self.gradients(keys, zeroed=True), parts)

    def post(self, index: int) -> int:
        """Start what is queued for step `index`. Returns the bytes of the busier direction."""
        sends, receives, self._sends, self._receives = self._sends, self._receives, [], []
        self._index = index
        try:
            self._wait = self._transport.exchange(sends, receives)
        except LostPeerError as error:
            raise self._located(error) from error.__cause__
        return max(sum(x.nbytes for _, x in messages) for messages in (sends, receives))

    def wait(self) -> None:
        """Make later work wait for what was posted."""
        assert self._wait is not None
        try:
            self._wait()
        except LostPeerError as error:
            raise self._located(error) from error.__cause__
        self._wait = None  # It holds on to the buffers.

    def _located(self, error: LostPeerError) -> LostPeerError:
        return LostPeerError(f"At step {self._index} of the {self._direction} pass: {error}")


def _messages(
    tensors: Sequence[Tensor], pieces: Sequence[Piece], dim: int
) -> list[tuple[int, Tensor]]:
    return [(peer, _span(x, dim, a, b - a)) for peer, a, b in pieces for x in tensors]


def _span(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x if x.shape[dim] == length else x.narrow(dim, start, length)


def add(totals: Sequence[Tensor], parts: Sequence[Tensor], offset: int) -> Sequence[Tensor]:
    for total, part in zip(totals, parts, strict=False):  # There may be no parts.
        _span(total, 1, offset, part.shape[1]).add_(part)
    return totals


def add_all(totals: Sequence[Tensor], parts: Parts) -> Sequence[Tensor]:
    """Add up `parts`, letting go of each."""
    while parts:
        add(totals, *parts.pop())
    return totals
