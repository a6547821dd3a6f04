"""Fingerprints: a few numbers that stand for tensors which all ranks of a ring must hold alike.

Integers are hashed, and must be equal. Floats are sampled, and may differ by rounding. The numbers
of a GPU tensor are copied to the host behind the work that is already queued, and nothing waits for
them: `Fingerprint.read` says when they are there. `comparison.py` takes them to the other ranks.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLES = 32  # About so many entries stand for a tensor of floats.
_MOST_HASHED = 2**22  # Of a larger tensor of integers, about so many entries are hashed.
_MULTIPLIER = 0x5851F42D4C957F2D  # Any large odd number serves.

# Floats may differ by their dtype's epsilon to this power, relative to their norm. Data may have
# passed through many layers that round differently on each rank: 0.5% in fp32, and 20% in bf16.
# Weights are copies of each other, and drift apart only slowly: 6e-6 in fp32, and 3% in bf16.
COMPUTED, COPIED = 1 / 3, 3 / 4


class Part(NamedTuple):
    """What stands for one tensor, in a form that suits JSON."""

    exact: str  # Its shape and dtype, and the hash of its integers.
    slack: float = 0.0
    sample: str = ""  # Of its floats, as doubles in hexadecimal.


class Reading(NamedTuple):
    """A fingerprint whose numbers have reached the host."""

    name: str  # In an error, it follows "The ranks of a ring disagree on".
    advice: str
    parts: tuple[Part, ...]

    def matches(self, other: "Reading") -> bool:
        if self == other:
            return True
        same_kind = self.name == other.name and len(self.parts) == len(other.parts)
        return same_kind and all(map(_parts_match, self.parts, other.parts))


class Fingerprint:
    """The fingerprint of `tensors`, and of `text`, which describes whatever came with them.

    Floats may differ by `slack` of their norm, or without one, as `rounding` allows their dtype.
    """

    def __init__(
        self,
        name: str,
        advice: str,
        tensors: Sequence[Tensor],
        text: str = "",
        rounding: float = COMPUTED,
        slack: float | None = None,
    ) -> None:
        self._name, self._advice, self._text = name, advice, text
        self._rounding, self._slack = rounding, slack
        self._kinds = [f"{tuple(x.shape)} {x.dtype}" for x in tensors]
        self._numbers, self._have_arrived = _start_copies([_condense(x) for x in tensors])
        self._reading: Reading | None = None

    def read(self) -> Reading | None:
        """Its numbers, or `None` while they are on their way. This never waits."""
        if self._reading is None and self._have_arrived():
            parts = map(self._part, self._kinds, self._numbers)
            self._reading = Reading(self._name, self._advice, (Part(self._text), *parts))
            self._numbers = []
        return self._reading

    def _part(self, kind: str, numbers: Tensor) -> Part:
        values = numbers.tolist()
        if not numbers.is_floating_point():
            return Part(f"{kind} {values}")
        slack = self._slack
        if slack is None:
            slack = torch.finfo(numbers.dtype).eps ** self._rounding
        return Part(kind, slack, struct.pack(f"<{len(values)}d", *values).hex())


def can_fingerprint(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor with values, which may be read now."""
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_quantized or x.is_nested)
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _condense(x: Tensor) -> Tensor:
    """A sample of floats, or the hash of integers, on `x`'s device."""
    x = x.detach()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    if x.is_floating_point() and x.itemsize > 1:
        return _spread_entries(x, _SAMPLES)
    if x.is_floating_point():  # Few kernels take 8-bit floats.
        x = x.view(torch.uint8)
    entries = _spread_entries(x, _MOST_HASHED).long()
    factors = torch.arange(1, len(entries) + 1, device=x.device) * _MULTIPLIER
    return (entries * (factors ^ (factors >> 29) | 1)).sum(0, keepdim=True)  # It wraps around.


def _spread_entries(x: Tensor, count: int) -> Tensor:
    """About `count` entries of `x`, whatever its strides, from all over each of its dimensions."""
    total = x.numel()
    step = max(total // count, 1)
    if step == 1:
        return x.flatten()
    while math.gcd(step, total) > 1:  # Otherwise all entries could come from one column.
        step += 1
    if x.is_contiguous():
        return x.view(-1)[step // 2 :: step]
    return x.take(torch.arange(step // 2, total, step, device=x.device))


def _start_copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], bool]]:
    """Copies of `tensors` on the host, and the test of whether they may be read yet."""
    copies = []
    for x in tensors:
        copy = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
        copies.append(copy.copy_(x.contiguous(), non_blocking=x.is_cuda))
    gpus = {x.device for x in tensors if x.is_cuda}
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def have_arrived() -> bool:
        try:
            if events and torch.cuda.is_current_stream_capturing():  # A query would end that.
                return False
            return all(event.query() for event in events)
        except RuntimeError:  # A lost peer has ended the use of the GPU, which the pass reports.
            return False

    return copies, have_arrived


def _parts_match(a: Part, b: Part) -> bool:
    if a.exact != b.exact:
        return False
    ours, theirs = _unpack(a.sample), _unpack(b.sample)
    if list(map(math.isfinite, ours)) != list(map(math.isfinite, theirs)):
        return False
    ours, theirs = list(filter(math.isfinite, ours)), list(filter(math.isfinite, theirs))
    return math.dist(ours, theirs) <= a.slack * max(math.hypot(*ours), math.hypot(*theirs))


def _unpack(sample: str) -> list[float]:
    return [value for (value,) in struct.iter_unpack("<d", bytes.fromhex(sample))]
