"""Integer tables that are made on the host and read on a device."""

import torch
from torch import Tensor

# A CUDA graph holds raw addresses, so a copy that a graph has recorded is never freed.
_recorded: set[Tensor] = set()


class DeviceTable:
    """An int32 table that is uploaded once for each device and stream, without a synchronisation.

    Each stream has its own copy, so that no kernel can overtake the upload. Nothing can be uploaded
    while a CUDA graph is being captured, so a capture needs a copy from before it.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table.to(torch.int32).contiguous()
        self._copies: dict[torch.device, dict[torch.Stream | None, Tensor]] = {}

    def on(self, device: torch.device) -> Tensor:
        """The table on `device`, for work on its current stream."""
        if not self.table.is_cpu:  # It was computed on a GPU, by work on the current stream.
            return self.table.to(device)
        copies = self._copies.setdefault(device, {})
        stream = None
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return _record(copies)
            stream = torch.accelerator.current_stream(device.index)
        if stream not in copies:
            source = self.table if stream is None else self.table.pin_memory()
            copies[stream] = source.to(device, non_blocking=stream is not None)
        return copies[stream]


def _record(copies: dict[torch.Stream | None, Tensor]) -> Tensor:
    if not copies:
        raise RuntimeError(
            "attention() met a new shape or mask while a CUDA graph was being captured. "
            "Run the same call once before the capture, with the same Ring."
        )
    copy = next(iter(copies.values()))
    _recorded.add(copy)
    return copy
