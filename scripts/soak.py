"""Repeat calls on a GPU beside other work, to find hangs and races that few runs show."""

import faulthandler
import functools
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor

from ring_attention import Latent, Selection, attention, select_keys
from ring_kernels.choice import STAND_INS, unsupported_reason
from ring_kernels.contract import Features
from ring_kernels.cuda import latents
from ring_kernels.sparse_contract import SparseFeatures
from support.long_forms import pair_short_bands

HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
REPEATS = 100  # Of each call.
PATIENCE = 60  # Seconds for all of a call's repeats, compiling included.
# dQ, or a latent's dK, is summed in any order, so its last bit may differ. A lost tile differs by
# far more.
TOLERANCE = 2e-3


class Call(NamedTuple):
    run: Callable[[], Tensor]  # Returns all results in one vector.
    tolerance: float
    description: str


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", default=60.0, help="Start no call after this many seconds.")
@click.option("--seed", default=0, help="The seed of the random calls.")
@click.option("--backend", type=click.Choice(["cuda", *STAND_INS]), default="cuda")
def main(seconds: float, seed: int, backend: str) -> None:
    gpu, features = torch.device("cuda", 0), Features(torch.bfloat16, 64, 64)
    if reason := unsupported_reason(backend, gpu, features):
        raise click.UsageError(f"The backend {backend} cannot run: {reason}.")
    has_order = not unsupported_reason(backend, gpu, features._replace(deterministic=True))
    dense = functools.partial(_dense, backend=backend, has_order=has_order)
    draws: list[Callable[[random.Random], Call]] = [dense, dense]
    latent = SparseFeatures(torch.bfloat16, 576, 512, 64, latent=True)
    if backend == "cuda" and not latents.unsupported_reason(gpu, latent):
        draws += [_over_latents, _selecting]
    pair_short_bands()
    rng, deadline, calls = random.Random(seed), time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        call = draws[calls % len(draws)](rng)
        difference = _largest_difference(call.run, rng)
        faulthandler.cancel_dump_traceback_later()
        if not difference <= call.tolerance:
            raise click.ClickException(f"Repeats differ by {difference:.2g}: {call.description}")
        calls += 1
    click.echo(f"{calls} calls, each {REPEATS} times: no hang, no difference.")


def _dense(rng: random.Random, backend: str, has_order: bool) -> Call:
    (d, dv), n, batch = rng.choice(HEAD_SIZES), rng.randint(100, 4000), rng.randint(1, 2)
    kv_heads = rng.randint(1, 4)
    heads = kv_heads * rng.randint(1, 5)
    shapes = (heads, d), (kv_heads, d), (kv_heads, dv), (heads, dv)
    *leaves, dout = (_normal(batch, n, *shape) for shape in shapes)
    options = _options(rng, n, backend)
    options["deterministic"] = has_order and rng.random() < 0.4
    run = _both_passes(lambda q, k, v: attention(q, k, v, **options), leaves, dout)
    tolerance = 0 if options["deterministic"] else TOLERANCE
    return Call(run, tolerance, f"{batch} x {n} tokens of {shapes}, {options}")


def _over_latents(rng: random.Random) -> Call:
    """The selections are ragged, and some are empty."""
    (d, dv), n, batch = rng.choice(latents.HEAD_SIZES), rng.randint(100, 1000), rng.randint(1, 2)
    shapes = (heads := rng.choice((32, 64, 96, 128)), d), (1, d), (heads, dv)
    *leaves, dout = (_normal(batch, n, *shape) for shape in shapes)
    indices = torch.randint(n, (batch, n, 1, count := rng.randint(1, n)), device="cuda")
    indices -= torch.randint(n, (batch, n, 1, 1), device="cuda")
    options = _options(rng, n, "cuda")

    def attend(q: Tensor, k: Tensor) -> Tensor:
        return attention(q, k, Latent(dv), selected=Selection(indices), **options)

    description = f"{count} of {batch} x {n} latents of {shapes}, {options}"
    return Call(_both_passes(attend, leaves, dout), TOLERANCE, description)


def _selecting(rng: random.Random) -> Call:
    n, heads, top_k = rng.randint(100, 8000), rng.choice((16, 32, 64)), rng.randint(1, 2048)
    q, k, weights = _normal(1, n, heads, 128), _normal(1, n, 1, 128), _normal(1, n, heads)
    options = _options(rng, n, "cuda")

    def run() -> Tensor:
        return select_keys(q, k, top_k, weights=weights, **options).indices.flatten()

    return Call(run, 0, f"selecting {top_k} of {n} keys with {heads} heads, {options}")


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _options(rng: random.Random, n: int, backend: str) -> dict[str, Any]:
    """The keywords of a call, with a random mask."""
    options: dict[str, Any] = {"backend": backend, "causal": rng.random() < 0.7}
    if rng.random() < 0.3:
        options["window"] = rng.randint(10, 1000), None
    if rng.random() < 0.3:
        options["cu_seqlens"] = [0, *sorted(rng.sample(range(n), rng.randint(1, 12))), n]
    return options


def _both_passes(
    attend: Callable[..., Tensor], inputs: list[Tensor], dout: Tensor
) -> Callable[[], Tensor]:
    leaves = [x.requires_grad_() for x in inputs]

    def run() -> Tensor:
        out = attend(*leaves)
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
