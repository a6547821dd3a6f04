"""The host time of warm calls, for any checkout of the library.

Each checkout is timed by a process of its own, which runs this file with that checkout on its path.
So the calls here use only what every release has.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ring_attention
from ring_attention import Ring, attention, decode
from ring_kernels import reference

STUB = "stub"
CALLS = (
    "forward",
    "forward, recorded by autograd",
    "forward and backward",
    "decode",
    "100,000 documents in the Ring",
    "100,000 documents as a tensor",
)
_ROUND_SECONDS = 0.02
_BURST = 20  # Calls between two readings of the clock. A GPU's queue holds them all.


def compare(checkouts: Sequence[Path], backend: str, rounds: int) -> dict[str, list[float]]:
    """For each of `CALLS`, each checkout's seconds in its best round. The checkouts take turns."""
    with ExitStack() as stack:
        workers = [stack.enter_context(_start(checkout, backend)) for checkout in checkouts]
        best = {}
        for call in CALLS:
            times = [[_ask(worker, call) for worker in workers] for _ in range(rounds)]
            best[call] = [min(column) for column in zip(*times, strict=True)]
        return best


def _start(checkout: Path, backend: str) -> "subprocess.Popen[str]":
    path = os.pathsep.join([str(checkout), str(checkout / "kernels")])
    return subprocess.Popen(
        [sys.executable, __file__, str(checkout), backend],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: "subprocess.Popen[str]", call: str) -> float:
    assert worker.stdin is not None and worker.stdout is not None  # noqa: PT018
    print(call, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        raise RuntimeError(f"The process that times {call!r} failed. Its error is above.")
    return float(answer)


class _IdleBackward:
    """A backward pass that allocates its results and computes nothing."""

    def __init__(self, saved: Any, settings: Any) -> None:
        self._q, self.delta = saved.q, saved.lse

    def step(self, block: Any, dtype: Any, last: bool, into: Any = None) -> tuple[Tensor, Tensor]:
        if into is not None:
            return into.dk, into.dv
        return torch.empty_like(block.k), torch.empty_like(block.v)

    def finish(self) -> Tensor:
        return torch.empty_like(self._q)


def _calls(backend: str, device: str) -> dict[str, Callable[[], object]]:
    def draw(tokens: int, *heads: int) -> list[Tensor]:
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return [torch.randn(1, tokens, h, 128, device=device, dtype=dtype) for h in heads]

    def attend(tensors: list[Tensor], **options: Any) -> Any:
        return attention(*tensors, causal=True, backend=backend, **options)

    *plain, dout = draw(128, 32, 8, 8, 32)
    long, (query,) = draw(100_000, 1) * 3, draw(1, 32)
    leaves = [x.clone().requires_grad_() for x in plain]
    boundaries = torch.arange(100_001)
    ring = Ring(100_000, cu_seqlens=boundaries)
    calls = (
        lambda: attend(plain),
        lambda: attend(leaves),
        lambda: torch.autograd.grad(attend(leaves), leaves, dout),
        lambda: decode(query, plain[1], plain[2], backend=backend),
        lambda: attend(long, ring=ring),
        lambda: attend(long, cu_seqlens=boundaries),
    )
    return dict(zip(CALLS, calls, strict=True))


def _seconds(call: Callable[[], object], device: str) -> float:
    """The CPU time of one call. It leaves out other processes, and the wait for the GPU."""
    call()
    spent, count = 0.0, 0
    while spent < _ROUND_SECONDS:
        if device == "cuda":
            torch.cuda.synchronize()
        began = time.thread_time()
        for _ in range(_BURST):
            call()
        spent, count = spent + time.thread_time() - began, count + _BURST
    return spent / count


def _serve(checkout: Path, backend: str) -> None:
    if not Path(ring_attention.__file__).is_relative_to(checkout):
        raise SystemExit(f"{checkout} does not hold the package ring_attention.")
    device = "cpu" if backend == STUB else "cuda"
    if backend == STUB:
        vars(reference).update(forward=lambda *args: None, Backward=_IdleBackward)
        backend = "reference"
    torch.set_num_threads(1)
    calls = _calls(backend, device)
    with torch.autograd.set_multithreading_enabled(False):
        for line in sys.stdin:
            print(_seconds(calls[line.strip()], device), flush=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), backend=sys.argv[2])
