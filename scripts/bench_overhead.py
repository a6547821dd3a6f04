"""What one-device `attention()` costs beside its kernels: host time and memory."""

import statistics
import time

import click
import torch

from ring_attention import attention
from ring_kernels.choice import refusal
from support.kernel_cases import CASES, OURS, contender

MEMORY_CASES = ("32k-causal", "32k-window", "8k-half-padding")


@click.command(help=__doc__)
def main() -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("This benchmark needs a CUDA device.")
    for backend in OURS:
        if refusal(backend, torch.device("cuda", 0), torch.bfloat16, 128, False):
            continue
        plain, recorded = (_host_seconds(backend, grad) * 1e6 for grad in (False, True))
        click.echo(f"{backend}: a warm forward call takes {plain:.0f} us of host time, ", nl=False)
        click.echo(f"{recorded:.0f} us when its inputs need gradients")
        for name in MEMORY_CASES:
            used, allowed = (size / 2**20 for size in _extra_bytes(backend, name))
            click.echo(f"  {name}: {used:.0f} MiB of workspace, of an allowance of {allowed:.0f}")


def _host_seconds(backend: str, grad: bool) -> float:
    """The kernel is far shorter than the call, so the host never waits for it."""
    q, k, v = (
        torch.randn(1, 128, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=grad)
        for heads in (32, 8, 8)
    )
    rounds = []
    for _ in range(7):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(500):
            attention(q, k, v, causal=True, backend=backend)
        rounds.append((time.perf_counter() - began) / 500)
    return statistics.median(rounds)


def _extra_bytes(backend: str, name: str) -> tuple[int, int]:
    """The peak beyond inputs, output and gradients, and what the design allows.

    That is fp32 dQ, dK and dV, four fp32 numbers a row and, with a key mask, a copy of K and V.
    """
    case = CASES[name]
    attend, (*qkv, dout) = contender(backend, case, "cuda"), case.inputs("cuda")
    q, k, v = (x.requires_grad_() for x in qkv)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attend(q, k, v)
    results = out, *torch.autograd.grad(out, (q, k, v), dout)
    used = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)
    allowed = 4 * sum(x.numel() for x in qkv) + 16 * q[..., 0].numel()
    return used, allowed + (0 if case.real_keys is None else k.nbytes + v.nbytes)


if __name__ == "__main__":
    main()
