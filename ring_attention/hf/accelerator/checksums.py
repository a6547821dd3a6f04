"""Numbers by which the ranks tell that they draw the same samples."""

import zlib
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import torch

_DRAWS = 8  # A sample that comes out the same so many times is taken not to be random.


class Glimpse(NamedTuple):
    """What the ranks compare of a data set that is not a stream."""

    length: int = 0
    first: int | None = None  # The checksum of its first sample, unless that was seen to be random.


def glimpse_of(dataset: Any) -> Glimpse:
    length, firsts = len(dataset) if isinstance(dataset, Sized) else 0, set()
    with suppress(LookupError, TypeError):  # Its sampler may ask for other keys than numbers.
        firsts = {checksum(dataset[0]) for _ in range(_DRAWS if length else 0)}
    return Glimpse(length, firsts.pop() if len(firsts) == 1 else None)


def checksum(x: Any) -> int:
    """Of the tokens in samples, or without tokens of their text and integers."""
    if isinstance(x, Mapping):
        return checksum(x["input_ids"] if "input_ids" in x else list(x.values()))
    if isinstance(x, str):
        return zlib.crc32(x.encode(errors="replace"))
    if isinstance(x, list | tuple) and not (x and isinstance(x[0], int)):
        return zlib.crc32(repr([*map(checksum, x)]).encode())
    with suppress(TypeError, ValueError, RuntimeError):
        if not (numbers := torch.as_tensor(x, device="cpu")).is_floating_point():
            return zlib.crc32(numbers.numpy().tobytes())
    return 0
