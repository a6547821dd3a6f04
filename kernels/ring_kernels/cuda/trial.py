"""Compares kernels with the reference before they first serve on a GPU that they never ran on."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from ring_kernels import contract, reference
from ring_kernels.band import Band
from ring_kernels.contract import Block, Carry, Features, LoadFailure, Partial, Saved, Settings
from ring_kernels.cuda import compiler, step
from ring_kernels.cuda.family import Family
from ring_kernels.cuda.launches import clip_variant

# Under this window, every kernel meets whole tiles, both edges of the band, and a ragged end.
_QUERIES, _KEYS, _WINDOW = 333, 601, 450
_HEADS, _KV_HEADS = 4, 2
_PARTS = slice(0, 470), slice(470, _KEYS)  # Two steps, as in a ring.
_SPARE_SMS = 2**20  # Few blocks run, so each uses its buffers for one work item after another.
_TOLERANCE = 1.5  # In epsilons. Rounding alone makes about 0.3, or 0.8 at a head size of 1.


@functools.cache
def failure(family: Family, device: torch.device, features: Features) -> LoadFailure | None:
    """Why the kernels for such calls cannot be trusted on `device`, or `None` if they can."""
    name = torch.cuda.get_device_name(device)
    record = _record(family, features, name)
    if record.exists():
        return None
    # A new thread is outside the caller's autocast, dispatch modes and stream.
    with ThreadPoolExecutor(1) as pool:
        if fault := pool.submit(_fault, family, device, features).result():
            return LoadFailure(f"its kernels failed their trial on this {name}: {fault}")
    with contextlib.suppress(OSError):  # A read-only cache only costs time.
        record.touch()
    return None


def _record(family: Family, features: Features, gpu: str) -> Path:
    """The file that says that these binaries have passed on this kind of GPU."""
    variants = [x.variant for x in (*family.forwards(features), *family.backwards(features))]
    variants += [family.row_kernel(features, "round_dq"), clip_variant(family.architecture)]
    recipe = gpu, [compiler.fingerprint(variant) for variant in variants]
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    return compiler.cache_folder() / f"passed-{digest[:32]}"


def _fault(family: Family, device: torch.device, features: Features) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)
    shapes = [(_QUERIES, _HEADS), (_KEYS, _KV_HEADS)]
    q, k, dout, v = (
        torch.randn(1, *shape, size, generator=generator, device="cpu").to(features.dtype)
        for size in (features.d, features.dv)
        for shape in shapes
    )
    kept = torch.arange(_KEYS, device="cpu")[None] % 200 != 7
    k, v = (x * kept[..., None, None] for x in (k, v))
    ends = torch.arange(_QUERIES, dtype=torch.int32, device="cpu") + (_KEYS - _QUERIES + 1)
    ranges = torch.stack([(ends - _WINDOW).clamp(min=0), ends])[None]
    bands = [Band(ranges.clamp(x.start, x.stop) - x.start, x.stop - x.start) for x in _PARTS]
    settings = Settings(features.d**-0.5, softcap=2.0 if features.softcap else None)

    def run(
        forward: Callable[[Tensor, Block, Settings, Carry, Partial], None],
        start_backward: Callable[[Saved, Settings], contract.Backward],
        queries: Tensor,
    ) -> dict[str, Tensor]:
        """Both passes, on the device and in the dtype of `queries`."""
        first, second = (
            Block(
                k[:, part].to(queries),
                v[:, part].to(queries),
                kept[:, part].to(queries.device) if features.key_mask else None,
                band,
                _SPARE_SMS,
            )
            for part, band in zip(_PARTS, bands, strict=True)
        )
        sum_dtype = contract.accumulator_dtype(queries.dtype)
        lse = queries.new_empty(1, _HEADS, _QUERIES, dtype=sum_dtype)
        carry, out = queries.new_empty(dout.shape, dtype=sum_dtype), queries.new_empty(dout.shape)
        forward(queries, first, settings, Carry(), Partial(carry, lse))
        forward(queries, second, settings, Carry(carry, lse), Partial(out, lse))
        backward = start_backward(Saved(queries, out, lse, dout.to(queries), None), settings)
        steps = backward.step(first, sum_dtype, False), backward.step(second, queries.dtype, True)
        dk, dv = (torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
        return {"the output": out, "dQ": backward.finish(), "dK": dk, "dV": dv}

    exact = run(reference.forward, reference.Backward, q.double())
    try:
        ours = functools.partial(step.forward, family), functools.partial(step.Backward, family)
        with torch.accelerator.device_index(device.index):
            found = {name: x.cpu() for name, x in run(*ours, q.to(device)).items()}
    except torch.OutOfMemoryError:  # That says nothing about the kernels.
        raise
    except RuntimeError as error:
        return str(error).splitlines()[0].rstrip(".")
    for name, x in found.items():
        off = float((x - exact[name]).norm() / exact[name].norm())
        if not off < _TOLERANCE * torch.finfo(features.dtype).eps:
            return f"{name} differs from the reference by {off:.2g} of its size"
    return None
