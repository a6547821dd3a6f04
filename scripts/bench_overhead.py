"""What `attention()` costs on one device beside its kernels: host time, and memory on a GPU."""

import time
from collections.abc import Callable
from typing import Any

import click
import torch
from torch import Tensor

from ring_attention import Ring, attention, decode
from ring_kernels import reference
from ring_kernels.choice import unsupported_reason
from ring_kernels.contract import Features
from support.kernel_cases import CASES, OURS, contender
from support.runner import Run, benchmark, count, switch

MEMORY_CASES = ("32k-causal", "32k-window", "8k-half-padding")
_ROUND_SECONDS = 0.02
_BURST = 20  # Calls between two readings of the clock. A GPU's queue holds them all.


@benchmark(__doc__, ["host", *MEMORY_CASES])
@switch("--stub", help="Time only the library's Python, on the CPU, with kernels that do nothing.")
@count("--rounds", default=25, help="The number of rounds, of which the best counts.")
def main(run: Run, stub: bool, rounds: int) -> None:
    if not stub and not run.on_gpu:
        raise click.ClickException("This benchmark needs a CUDA device, or --stub.")
    if stub:
        vars(reference).update(forward=lambda *args: None, Backward=_IdleBackward)
    device = "cpu" if stub else "cuda"
    torch.set_num_threads(1)

    def measure(name: str) -> None:
        for backend in ["reference"] if stub else _usable_backends():
            if name == "host":
                for label, call in _calls(backend, device).items():
                    best = min(_host_seconds(call, device) for _ in range(rounds))
                    run.row(f"{'stub' if stub else backend}, {label}", host_us=best * 1e6)
            elif not stub:
                run.row(backend, extra_MiB=_extra_bytes(backend, name) / 2**20)

    run.each(measure)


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
    return {
        "forward": lambda: attend(plain),
        "forward, recorded by autograd": lambda: attend(leaves),
        "forward and backward": lambda: torch.autograd.grad(attend(leaves), leaves, dout),
        "decode": lambda: decode(query, plain[1], plain[2], backend=backend),
        "100,000 documents in the Ring": lambda: attend(long, ring=ring),
        "100,000 documents as a tensor": lambda: attend(long, cu_seqlens=boundaries),
    }


def _host_seconds(call: Callable[[], object], device: str) -> float:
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


def _usable_backends() -> list[str]:
    device, features = torch.device("cuda", 0), Features(torch.bfloat16, 128, 128)
    return [name for name in OURS if not unsupported_reason(name, device, features)]


def _extra_bytes(backend: str, name: str) -> int:
    """The peak memory of a forward and a backward pass, beyond inputs, output and gradients."""
    case = CASES[name]
    attend, (*qkv, dout) = contender(backend, case, "cuda"), case.inputs("cuda")
    q, k, v = (x.requires_grad_() for x in qkv)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attend(q, k, v)
    results = out, *torch.autograd.grad(out, (q, k, v), dout)
    return torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)


if __name__ == "__main__":
    main()
