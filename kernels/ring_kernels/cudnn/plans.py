"""cuDNN's mask plans, and every call that this backend makes of cuDNN.

Making a plan waits for the GPU, so it is kept for as long as its band, within a budget of bytes.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from cudnn.flex_attention import FlexAttentionBwd, FlexAttentionFwd, create_mask_plan
from torch import Tensor

from ring_kernels.band import Band
from ring_kernels.cache import Cache, current_stream
from ring_kernels.contract import Partial, Saved
from ring_kernels.tables import DeviceTable

# A cache charges four times the bytes, so this holds 256 MiB of the GPU. Plans grow with queries
# times keys, as a step's work does, so a call whose plans exceed that hardly notices making them.
_plans = Cache(budget=2**30, always_kept=8)
_recorded: set["Plan"] = set()  # A CUDA graph holds raw addresses, so these are never freed.
_compiling = threading.Lock()  # cuDNN's compiler and its caches have no lock of their own.


class Plan:
    """Both passes under one band, for tensors with the shapes and dtype of `q`, `k` and `v`."""

    def __init__(self, band: Band, q: Tensor, k: Tensor, v: Tensor) -> None:
        # A query sees `[0, first) | [start, end)`, and the batch's queries lie in one run.
        bounds = band.ranges.expand(len(q), -1, -1).transpose(0, 1).flatten(1)
        ends = DeviceTable(torch.cat([torch.zeros_like(bounds[:1]), bounds])[None])
        before = torch.cuda.memory_allocated(q.device)
        with _compiling:
            self._mask = create_mask_plan(ends.on(q.device), q, k, v, build_backward=True)
        self.nbytes = max(torch.cuda.memory_allocated(q.device) - before, 0)
        self._launches: dict[Hashable, Any] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, result: Partial, scale: float) -> None:
        arguments = q, k, v, result.out, self._mask, result.lse
        self._execute(FlexAttentionFwd, arguments, scale)

    def backward(
        self,
        saved: Saved,
        k: Tensor,
        v: Tensor,
        gradients: tuple[Tensor, Tensor, Tensor],
        scale: float,
        deterministic: bool,
    ) -> None:
        """Write this block's shares of dQ, dK and dV to `gradients`."""
        inputs = saved.q, k, v, saved.out, saved.dout, saved.lse
        arguments = *inputs, *gradients, self._mask, saved.dlse
        self._execute(FlexAttentionBwd, arguments, scale, deterministic=deterministic)

    def _execute(
        self, kind: Callable[..., Any], arguments: tuple[Any, ...], scale: float, **options: bool
    ) -> None:
        """cuDNN binds a launch to its tensors' strides. All of them share the compiled kernels."""
        key = kind, *options.values(), *(x.stride() for x in arguments if isinstance(x, Tensor))
        launch = self._launches.get(key)
        if launch is None:
            with _compiling:
                launch = kind(*arguments, **options)
                launch.check_support()
                launch.compile()
            self._launches[key] = launch
        workspace = arguments[0].new_empty(launch.workspace_size, dtype=torch.uint8)
        launch.execute(*arguments, workspace=workspace, softmax_scale=scale)


def plan_for(band: Band, q: Tensor, k: Tensor, v: Tensor) -> Plan:
    """Each stream has a plan of its own, so that no kernel can overtake its making or freeing."""
    sizes = q.device, q.dtype, q.shape, v.shape
    by_stream: dict[int, Plan] = _plans.get((weakref.ref(band), sizes)) or {}
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        if not by_stream:
            raise RuntimeError(
                "attention() met a new shape or mask while a CUDA graph was being captured. "
                "Run the same call once before the capture, with the same Ring."
            )
        _recorded.add(plan := next(iter(by_stream.values())))
        return plan
    stream = current_stream(q.get_device()) if q.is_cuda else 0
    if stream not in by_stream:
        by_stream[stream] = Plan(band, q, k, v)
        key = weakref.ref(band, lambda _: by_stream.clear()), sizes
        _plans.put(key, by_stream, sum(plan.nbytes for plan in by_stream.values()))
    return by_stream[stream]
