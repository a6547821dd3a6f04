"""Compares a backend with the reference before it first serves on a GPU that it never ran on.

A fault such as an illegal address ends a process's use of the GPU, and a hang never ends, so no
other backend could take over. The trial therefore runs in a process of its own. That takes some
seconds, so a pass is noted on disk.
"""

import contextlib
import faulthandler
import hashlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ring_kernels import contract, reference
from ring_kernels.band import Band
from ring_kernels.cache import cache_folder
from ring_kernels.contract import (
    Backend,
    Block,
    Carry,
    Features,
    LoadFailure,
    Partial,
    Positions,
    Rows,
    Saved,
    Settings,
)
from ring_kernels.tables import DeviceTable

DEADLINE = 300.0  # Seconds for compiling and running, after which the kernels are taken to hang.
# Under this window, every kernel meets whole tiles, both edges of the band, and a ragged end.
_QUERIES, _KEYS, _WINDOW = 333, 601, 450
_HEADS, _KV_HEADS = 4, 2
_PARTS = slice(0, 470), slice(470, _KEYS)  # Two steps, as in a ring.
_SPARE_SMS = 2**20  # Few blocks run, so each uses its buffers for one work item after another.
_TOLERANCE = 1.5  # In epsilons. Rounding alone makes about 0.3, or 0.8 at a head size of 1.
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 1e-2

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import ring_kernels.trial as x; x.serve()"
_MARK = "ring_kernels.trial: "  # It starts each line of the process's report, among others' output.

# From a backend, a device and the features of a call, to what the backend gets wrong there.
Check = Callable[[Any, torch.device, Any], str | None]


class TrialFailure(LoadFailure):
    """The unsupported reason of a backend whose kernels are wrong on this GPU."""


def failure(
    load: Callable[[], Any], device: torch.device, features: Any, check: Check | None = None
) -> LoadFailure | None:
    """Why the backend cannot be trusted with such calls, or `None`.

    The default `check` is that of a dense backend. It and `load` must suit pickle.
    """
    key = load().trial_key(device, features)
    if key is None:
        return None
    name = torch.cuda.get_device_name(device)
    record = cache_folder() / f"passed-{hashlib.sha256(f'{name} {key}'.encode()).hexdigest()[:32]}"
    if os.path.exists(record):  # `Path.exists` would raise if the folder cannot be entered.
        return None
    if fault := _fault_apart(load, device, features, check):
        return TrialFailure(f"its kernels failed their trial on this {name}: {fault}")
    with contextlib.suppress(OSError):  # A read-only cache only costs time.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return None


def _fault_apart(
    load: Callable[[], Any], device: torch.device, features: Any, check: Check | None = None
) -> str | None:
    """`check` in a new process, or in this one if the GPU admits no other or has no room."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
    request, report = pickle.dumps((load, device, features, check, DEADLINE)), {}
    with contextlib.suppress(OSError):
        done = subprocess.run(command, input=request, capture_output=True)
        for line in re.findall(f"{_MARK}(.*)", done.stdout.decode(errors="replace")):
            report.update(json.loads(line))
    if "fault" in report:
        return report["fault"]
    if report.get("running"):
        if b"Timeout (" in done.stderr:  # As `faulthandler` reports it.
            return f"they did not finish in {DEADLINE:g} s"
        return f"they ended their process, with status {done.returncode}"
    # A new thread is outside the caller's autocast, dispatch modes and stream.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(check or _fault, load(), device, features).result()


def serve() -> None:
    """The trial's own process. It keeps its deadline by itself, since its parent may be killed."""

    def tell(**news: object) -> None:
        print(f"{_MARK}{json.dumps(news)}", flush=True)

    load, device, features, check, deadline = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(deadline, exit=True)
    torch.set_num_threads(1)  # Every rank of the node may be doing the same.
    backend = load()
    with torch.accelerator.device_index(device.index):
        torch.ones(1, device=device).item()
        tell(running=True)
        try:
            tell(fault=(check or _fault)(backend, device, features))
        except torch.OutOfMemoryError:
            tell(running=False)
    signal.raise_signal(signal.SIGTERM)  # After a fault on the GPU, an orderly exit may hang.


def _fault(backend: Backend, device: torch.device, features: Features) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)
    shapes = [(_QUERIES, _HEADS), (_KEYS, _KV_HEADS)]
    q, k, dout, v = (
        torch.randn(1, *shape, size, generator=generator, device="cpu").to(features.dtype)
        for size in (features.d, features.dv)
        for shape in shapes
    )
    keys = torch.arange(_KEYS, device="cpu")
    kept = keys[None] % 200 != 7
    k, v = (x * kept[..., None, None] for x in (k, v))
    places = keys[-_QUERIES:].int()  # The queries are the last tokens.
    ranges = torch.stack([(places + 1 - _WINDOW).clamp(min=0), places + 1])[None]
    bands = [Band(ranges.clamp(x.start, x.stop) - x.start, x.stop - x.start) for x in _PARTS]
    settings = Settings(
        features.d**-0.5,
        softcap=2.0 if features.softcap else None,
        dropout=0.25 if "dropout" in features.modifiers else 0.0,
        deterministic=features.deterministic,
    )

    def block(queries: Tensor, part: slice, band: Band) -> Block:
        there = queries.device
        key_mask = kept[:, part].to(there) if features.key_mask else None
        plain = Block(k[:, part].to(queries), v[:, part].to(queries), key_mask, band, _SPARE_SMS)
        if not features.modifiers:
            return plain
        slopes = torch.linspace(0.002, 0.02, _HEADS, dtype=torch.float32, device=there)[None]
        return plain._replace(
            positions=Positions(*map(DeviceTable, (places, keys[part], places[None]))),
            seed=torch.tensor([1], device=there) if settings.dropout else None,
            alibi_slopes=slopes if "alibi_slopes" in features.modifiers else None,
        )

    def run(kernels: Backend, queries: Tensor) -> dict[str, Tensor]:
        """Both passes, on the device and in the dtype of `queries`."""
        first, second = (block(queries, *x) for x in zip(_PARTS, bands, strict=True))
        sum_dtype = contract.accumulator_dtype(queries.dtype)
        lse = queries.new_empty(1, _HEADS, _QUERIES, dtype=sum_dtype)
        carry = queries.new_empty(dout.shape, dtype=sum_dtype)
        out = queries.new_empty(dout.shape, dtype=kernels.output_dtype(queries.dtype))
        kernels.forward(queries, first, settings, Carry(), Partial(carry, lse))
        kernels.forward(queries, second, settings, Carry(carry, lse), Partial(out, lse))
        saved = Saved(queries, out, lse, dout.to(queries), None, contract.Totals())
        backward = kernels.Backward(saved, settings)
        steps = backward.step(first, sum_dtype, False), backward.step(second, queries.dtype, True)
        dk, dv = (torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
        found = {"the output": out, "dQ": backward.finish(), "dK": dk, "dV": dv}
        rows = Rows(k.to(queries), v.to(queries))
        return found | {"delta": backward.delta} | moved(kernels, rows)

    def moved(kernels: Backend, source: Rows) -> dict[str, Tensor]:
        """What a ring asks for between its steps."""
        found = {}
        for name, lines in {"a copy": [keys.flip(0)], "a sum": [keys, keys // 2 - 1]}.items():
            target = Rows(*map(torch.zeros_like, source))
            kernels.sum_rows(source, target, DeviceTable(torch.stack([keys, *lines])), None)
            found[f"{name} of rows"] = torch.cat(target, dim=3)
        return found

    exact = run(reference, q.double())
    return compared(lambda: run(backend, q.to(device)), exact, device, features.dtype)


def compared(
    run: Callable[[], Mapping[str, Tensor]],
    exact: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """What `run` raises, or which of its results is farther from `exact` than `dtype` allows."""
    try:
        with torch.accelerator.device_index(device.index):
            found = {name: x.cpu() for name, x in run().items()}
    except Exception as error:  # Triton's compiler raises kinds of its own.
        if re.search("out.of.memory", str(error), re.IGNORECASE):  # That is not the kernels' fault.
            raise torch.OutOfMemoryError(str(error)) from error
        return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
    for name, x in found.items():
        if not x.is_floating_point():
            if not torch.equal(x, exact[name]):
                return f"{name} differs from the reference"
            continue
        off = float((x - exact[name]).norm() / exact[name].norm())
        if not off < _tolerance(dtype):
            return f"{name} differs from the reference by {off:.2g} of its size"
    return None


def _tolerance(dtype: torch.dtype) -> float:
    if dtype != torch.float32:
        return _TOLERANCE * torch.finfo(dtype).eps
    rounds_to_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_TOLERANCE if rounds_to_tf32 else _FP32_TOLERANCE
