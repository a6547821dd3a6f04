"""The step contract in Triton, for any GPU that Triton supports."""

import functools
import hashlib
from pathlib import Path

import torch
import triton
from torch import Tensor

from ring_kernels.contract import (
    Block,
    Carry,
    Features,
    Gradients,
    LoadFailure,
    Partial,
    Saved,
    Settings,
    Totals,
    new_gradients,
)
from ring_kernels.strides import aligned, row_alignment, row_strides
from ring_kernels.triton import rows, targets
from ring_kernels.triton.backward_kernels import row_statistics
from ring_kernels.triton.key_centres import FIELDS
from ring_kernels.triton.launches import (
    BoundKernel,
    PerQuery,
    describe,
    find_launch,
    modifier_arguments,
)
from ring_kernels.triton.tiles import HEAD_SIZES, LARGEST_TILE

_STATISTICS_ROWS = 32  # The queries of one program of `row_statistics`.

sum_rows = rows.sum_rows


def unsupported_reason(device: torch.device, features: Features) -> str | None:
    dtype, head_size = features.dtype, features.head_size
    if dtype == torch.float64:
        return "it has no float64 kernels"
    if head_size > (largest := HEAD_SIZES[dtype.itemsize][-1]):
        return f"its largest head size in {dtype} is {largest}, not {head_size}"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter miscomputes bfloat16" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a GPU"
    arch = targets.target_of(device).arch
    if isinstance(arch, int) and arch < 80:
        return LoadFailure(f"it needs compute capability 8.0, and this GPU has {arch / 10}")
    return None


def trial_key(device: torch.device, features: Features) -> str | None:
    if triton.knobs.runtime.interpret or targets.target_of(device).tested:
        return None
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    features = features._replace(deterministic=False)  # Its kernels always are.
    return f"{features} {triton.__version__} {hashlib.sha256(sources).hexdigest()}"


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial) -> None:
    scalars, pointers = modifier_arguments(q, block, settings)
    launch = find_launch(
        "forward",
        q,
        block,
        settings,
        carries_out=int(carry.out is not None),
        carries_lse=int(carry.lse is not None),
        in_place=int(carry.out is result.out),
        **scalars,
    )
    # Without a carry, the kernel still needs an fp32 pointer, which it does not read.
    carried = result.lse if carry.out is None else block.of_heads(carry.out)
    launch.start(
        aligned(q),
        _aligned_block(block),
        None,
        carry=carried,
        out=block.of_heads(result.out),
        lse=block.of_heads(result.lse, 1),
        **pointers,
    )


class Backward:
    def __init__(self, saved: Saved, settings: Settings) -> None:
        self._q, self._settings = aligned(saved.q), settings
        self._dq: dict[torch.dtype, Tensor] = {}  # The result, and the fp32 sums between steps.
        self._begun: set[range | None] = set()  # The heads that have had a step.
        out, dout = aligned(saved.out), aligned(saved.dout)
        batch, heads, n = saved.lse.shape
        padded_n = -(-n // LARGEST_TILE) * LARGEST_TILE
        shifts, deltas = (saved.lse.new_empty((batch * heads, padded_n)) for _ in range(2))
        self._has_huge = saved.lse.new_zeros(1, dtype=torch.int32)
        self._per_query = PerQuery(dout, shifts, deltas)
        self.delta = deltas.as_strided((batch, heads, n), (heads * padded_n, padded_n, 1))

        target = targets.target_of(out.device)
        sources = {
            "Out": describe(out, _STATISTICS_ROWS),
            "DOut": describe(dout, _STATISTICS_ROWS),
            "bases": (None, None) if target.uses_tma else (out, dout),
        }
        kernel = _bind_statistics(out.device, target, (out.dtype, dout.dtype), out.shape, padded_n)
        self._carried = None  # fp32 is rounded too finely for its keys' offset to matter.
        if saved.totals is not None and saved.q.itemsize == 2:
            self._carried = saved.lse.new_empty((batch * heads, FIELDS.value, padded_n))
        totals = saved.totals or Totals()
        kernel.start(
            sources,
            lse=saved.lse,
            dlse=None if saved.dlse is None else saved.dlse.contiguous(),
            true_dlse=None if totals.dlse is None else totals.dlse.contiguous(),
            sinks=totals.sinks,
            shifts=shifts,
            deltas=deltas,
            has_huge=self._has_huge,
            carried=self._carried,
        )

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        q, block, settings = self._q, _aligned_block(block), self._settings
        scalars, pointers = modifier_arguments(q, block, settings)
        pointers = {**pointers, "has_huge": self._has_huge}

        dk, dv, add = new_gradients(block, dtype) if into is None else into
        launch = find_launch("dkv", q, block, settings, ADD=add, **_row_layouts(dk, dv), **scalars)
        for to_dk, to_dv in ((dk, None), (None, dv)) if launch.apart else ((dk, dv),):
            launch.start(q, block, self._per_query, dk=to_dk, dv=to_dv, **pointers)

        carry = self._dq[torch.float32] if block.heads in self._begun else None
        dq = self._dq_in(q.dtype if last else torch.float32)
        centring: dict[str, Tensor | None] = dict.fromkeys(("sampled", "means", "carried"))
        if self._carried is not None:
            centring = {
                "sampled": block.k,
                "means": block.of_heads(self._dq_in(q.dtype)),
                "carried": block.of_heads(self._carried, 0),
            }
        self._begun.add(block.heads)
        launch = find_launch(
            "dq",
            q,
            block,
            settings,
            carries=int(carry is not None),
            in_place=int(carry is dq),
            **scalars,
        )
        carried = self._per_query.shifts if carry is None else block.of_heads(carry)
        dq = block.of_heads(dq)
        launch.start(q, block, self._per_query, carry=carried, dq=dq, **centring, **pointers)
        return dk, dv

    def _dq_in(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._dq:
            self._dq[dtype] = self._q.new_empty(self._q.shape, dtype=dtype)
        return self._dq[dtype]

    def finish(self) -> Tensor:
        self._dq = {self._q.dtype: self._dq[self._q.dtype]}  # That frees the sums.
        return self._dq[self._q.dtype]


@functools.lru_cache(maxsize=256)
def _bind_statistics(
    device: torch.device,
    target: targets.TritonTarget,
    dtypes: tuple[torch.dtype, torch.dtype],
    out_shape: torch.Size,
    padded_n: int,
) -> BoundKernel:
    """The `dtypes` of the output and its gradient are here because each pair has its own binary."""
    batch, n, heads, dv = out_shape
    programs = batch * heads * padded_n // _STATISTICS_ROWS
    return BoundKernel(
        row_statistics,
        programs,
        device,
        target.is_nvidia,
        n=n,
        padded_n=padded_n,
        heads=heads,
        DV=dv,
    )


def _row_layouts(dk: Tensor, dv: Tensor) -> dict[str, int]:
    """Where the rows of dK and dV lie. Strides count vectors, which proves the rows aligned."""
    layouts = {}
    for name, x in (("dk", dk), ("dv", dv)):
        vector = layouts[f"{name.upper()}_VECTOR"] = row_alignment(x)
        for side, stride in zip(("batch", "token", "head"), row_strides(x), strict=True):
            layouts[f"{name}_{side}"] = stride // vector
    return layouts


def _aligned_block(block: Block) -> Block:
    k, v = aligned(block.k), aligned(block.v)
    return block if k is block.k and v is block.v else block._replace(k=k, v=v)
