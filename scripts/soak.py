"""Repeat calls on a GPU beside other work, to find hangs and races that few runs show."""

import faulthandler
import random
import time
from collections.abc import Callable
from typing import Any

import click
import torch
from torch import Tensor

from ring_attention import attention
from ring_kernels.choice import STAND_INS, unsupported_reason
from ring_kernels.contract import Features
from support.long_forms import pair_short_bands

HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
REPEATS = 100  # Of each call.
PATIENCE = 60  # Seconds for all of a call's repeats, compiling included.
# dQ is summed in any order, so its last bit may differ. A lost tile differs by far more.
TOLERANCE = 2e-3


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", default=60.0, help="Start no call after this many seconds.")
@click.option("--seed", default=0, help="The seed of the random calls.")
@click.option("--backend", type=click.Choice(["cuda", *STAND_INS]), default="cuda")
def main(seconds: float, seed: int, backend: str) -> None:
    gpu, features = torch.device("cuda", 0), Features(torch.bfloat16, 64, 64)
    if reason := unsupported_reason(backend, gpu, features):
        raise click.UsageError(f"The backend {backend} cannot run: {reason}.")
    has_order = not unsupported_reason(backend, gpu, features._replace(deterministic=True))
    pair_short_bands()
    rng, deadline, calls = random.Random(seed), time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        tensors, options = _draw(rng)
        options.update(backend=backend, deterministic=has_order and rng.random() < 0.4)
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        difference = _largest_difference(_both_passes(tensors, options), rng)
        faulthandler.cancel_dump_traceback_later()
        if not difference <= (0 if options["deterministic"] else TOLERANCE):
            shapes = [tuple(x.shape) for x in tensors]
            raise click.ClickException(f"Repeats differ by {difference:.2g}: {shapes}, {options}")
        calls += 1
    click.echo(f"{calls} calls, each {REPEATS} times forward and backward: no hang, no difference.")


def _draw(rng: random.Random) -> tuple[list[Tensor], dict[str, Any]]:
    """q, k, v and an upstream gradient, and a mask."""
    (d, dv), n, batch = rng.choice(HEAD_SIZES), rng.randint(100, 4000), rng.randint(1, 2)
    kv_heads = rng.randint(1, 4)
    heads = kv_heads * rng.randint(1, 5)
    tensors = [
        torch.randn(batch, n, *shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((heads, d), (kv_heads, d), (kv_heads, dv), (heads, dv))
    ]
    options: dict[str, Any] = {"causal": rng.random() < 0.7}
    if rng.random() < 0.3:
        options["window"] = rng.randint(10, 1000), None
    if rng.random() < 0.3:
        options["cu_seqlens"] = [0, *sorted(rng.sample(range(n), rng.randint(1, 12))), n]
    return tensors, options


def _both_passes(tensors: list[Tensor], options: dict[str, Any]) -> Callable[[], Tensor]:
    *leaves, dout = (x.requires_grad_() for x in tensors)

    def run() -> Tensor:
        out = attention(leaves[0], leaves[1], leaves[2], **options)
        gradients = torch.autograd.grad(out, leaves, dout)
        return torch.cat([x.detach().flatten() for x in (out, *gradients)])

    return run


def _largest_difference(run: Callable[[], Tensor], rng: random.Random) -> float:
    """Another stream's products take multiprocessors, so blocks start late and in any order."""
    first, other = run().float(), torch.cuda.Stream()
    square = torch.zeros(2048, 2048, device="cuda", dtype=torch.bfloat16)
    differences = []
    for _ in range(REPEATS):
        with torch.cuda.stream(other):
            torch.mm(square[: rng.randint(1, 2048)], square)
        differences.append((run() - first).norm())
    other.synchronize()
    return float(torch.stack(differences).max() / first.norm())


if __name__ == "__main__":
    main()
