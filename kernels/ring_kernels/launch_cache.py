"""Where a GPU backend keeps its launches, so that a warm step only fills in addresses."""

import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from ring_kernels.band import Band

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

LAUNCHES_PER_BAND = 64


class LaunchCache(Generic[Key, Value]):
    """The results of `prepare(band, key)`, which must not refer to the band.

    They are freed with their band. When a band has too many, the oldest makes room.
    """

    def __init__(self, prepare: Callable[[Band, Key], Value]) -> None:
        self._prepare = prepare
        self._by_band: weakref.WeakKeyDictionary[Band, dict[Key, Value]]
        self._by_band = weakref.WeakKeyDictionary()

    def get(self, band: Band, key: Key, on_gpu: bool = True) -> Value:
        # A CUDA graph needs tables that are never freed, and a work counter of its own.
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return self._prepare(band, key)
        launches = self._by_band.get(band)
        if launches is None:
            launches = self._by_band[band] = {}
        launch = launches.get(key)
        if launch is None:
            if len(launches) >= LAUNCHES_PER_BAND:
                launches.pop(next(iter(launches)), None)
            launch = launches[key] = self._prepare(band, key)
        return launch


def current_stream(index: int) -> int:
    """The driver's handle of PyTorch's current stream on GPU `index`."""
    return torch.accelerator.current_stream(index).native_handle  # type: ignore[attr-defined]
