"""Tensors that wait in host memory between a checkpoint's forward pass and its recomputation.

The copies run on a stream of their own. A checkpoint's tensors leave the device while the next one
computes, and return while that one is differentiated. The compute stream waits for a copy before
its memory is freed, so the peak does not depend on how far the host runs ahead of the device.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ring_attention.torch_internals import version_of

# PyTorch rounds each pinned allocation up to a power of two, and reuses it only for that size.
# Pieces of one such size waste little, and serve sequences of any length.
PIECE_BYTES = 64 * 2**20


class HostCopy:
    """One tensor's copy on the host, and the tensor itself for as long as it is on its device."""

    _copying: Any = None  # The event that ends the last copy, until the compute stream has waited.

    def __init__(self, x: Tensor) -> None:
        self._device, self._dtype, self._version = x.device, x.dtype, version_of(x)
        self._compute = torch.get_device_module(x.device).current_stream(x.device)
        self._order = sorted(range(x.dim()), key=x.stride, reverse=True)  # Of its axes in memory.
        self._resident: Tensor | None = x
        dense = x.detach().permute(self._order).contiguous()
        self._shape = dense.shape
        self._source: Tensor | None = dense  # Its memory is being read.
        self._pieces = [_host_piece(piece) for piece in _pieces(dense)]
        self._copy(zip(self._pieces, _pieces(dense), strict=True))

    def detach(self) -> None:
        """Let go of the tensor's graph, which holds this copy, and so would never be freed."""
        if self._resident is not None:
            self._resident = self._resident.detach()

    def evict(self) -> Tensor | None:
        """Give up the tensor on the device, and return it, ready for use on the compute stream."""
        self._wait()
        x, self._resident, self._source = self._resident, None, None
        if x is not None and version_of(x) != self._version:
            raise RuntimeError(
                "A checkpoint's input or attention's output was changed in place while it was "
                "being offloaded. Use an operation that is not in place."
            )
        return x

    def prefetch(self) -> None:
        """Start to bring the tensor back, unless it is on the device."""
        if self._resident is None:
            self._compute = torch.get_device_module(self._device).current_stream(self._device)
            dense = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copy(zip(_pieces(dense), self._pieces, strict=True))
            self._resident = dense.movedim(list(range(dense.dim())), self._order)
            self._version = version_of(self._resident)

    def take(self) -> Tensor:
        """The tensor on its device. The host's copy stays, for another backward pass."""
        self.prefetch()
        x = self.evict()
        assert x is not None
        return x

    def _copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(self._compute)
        with torch.get_device_module(self._device).stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._copying = stream.record_event()

    def _wait(self) -> None:
        if self._copying is not None:
            self._compute.wait_event(self._copying)
            self._copying = None

    def __del__(self) -> None:
        self._wait()  # A graph that is dropped must not free memory that a copy still writes to.


class Offload:
    """What one checkpoint keeps on the host. It knows the checkpoint that ran before it."""

    def __init__(self) -> None:
        self._copies: list[HostCopy] = []
        self._previous, _thread.latest = _thread.latest, weakref.ref(self)

    def store(self, x: Tensor) -> HostCopy | Tensor:
        """Start to copy `x` to the host. Weights, scalars and unusual tensors stay in place."""
        if not _is_plain(x) or x.numel() <= 1:
            return x
        if not hasattr(torch.get_device_module(x.device), "current_stream"):
            raise ValueError(
                f"Checkpoints cannot be offloaded from {x.device}, which has no streams to copy "
                "on. Use checkpointing without offloading."
            )
        self._copies.append(HostCopy(x))
        return self._copies[-1]

    def end_forward(self) -> None:
        """The previous checkpoint's copies have had all of this one's time to finish."""
        for copy in self._copies:
            copy.detach()
        for copy in self._previous_copies():
            copy.evict()

    def load(self, stored: HostCopy | Tensor) -> Tensor:
        """What `store` was given. The previous checkpoint comes next in a backward pass."""
        x = stored.take() if isinstance(stored, HostCopy) else stored
        for copy in self._previous_copies():
            copy.prefetch()
        return x

    def _previous_copies(self) -> list[HostCopy]:
        previous = None if self._previous is None else self._previous()
        return [] if previous is None else previous._copies


class _Thread(threading.local):
    latest: "weakref.ref[Offload] | None" = None


_thread = _Thread()


def _is_plain(x: Tensor) -> bool:
    """Whether the bytes of `x` are its values, and all that there is to it."""
    return (
        type(x) is Tensor
        and x.layout is torch.strided
        and not (x.is_meta or x.is_nested or x.is_conj() or x.is_neg())
    )


def _pieces(dense: Tensor) -> tuple[Tensor, ...]:
    return dense.view(-1).view(torch.uint8).split(PIECE_BYTES)


def _host_piece(piece: Tensor) -> Tensor:
    try:
        return torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=not piece.is_cpu)
    except RuntimeError as error:
        # CUDA's own words, "out of memory", read as if the GPU were full.
        raise RuntimeError(
            "No host memory could be pinned for an offloaded checkpoint. If the host is full, "
            "offload less with keep_attention=False, or give each rank fewer tokens."
        ) from error


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    streams = torch.get_device_module(device)
    return streams.Stream() if device.type == "cpu" else streams.Stream(device)
