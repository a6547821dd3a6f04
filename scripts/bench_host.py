"""The host time and the reserved memory of a ring of real processes.

    torchrun --nproc-per-node 8 scripts/bench_host.py

The processes may share one GPU, since neither figure waits for it. This uses only public names, so
it measures whichever version of the package is on the path. The part `peer` compares the host time
of peer memory with that of the group's own transport, and is the only one without the ranks' check.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
import torch.distributed as dist

from ring_attention import Ring, attention
from ring_attention.launch import World, launch

PARTS = ("host", "peer", "memory")
COUNT = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--tokens", type=COUNT, default=8192, help="On each rank, for the memory.")
@click.option("--host-tokens", type=COUNT, default=256, help="On each rank, for the host time.")
@click.option("--calls", type=COUNT, default=20, help="For each figure.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
def main(only: Sequence[str], tokens: int, host_tokens: int, calls: int, device: str) -> None:
    # A model hands its backward pass to autograd's thread once, and not once for each layer.
    with launch(device) as world, torch.autograd.set_multithreading_enabled(False):
        if world.size == 1:
            raise click.UsageError("Run this under torchrun, with at least two processes.")
        if "memory" in only and world.device.type != "cuda":
            raise click.UsageError("Only a GPU has reserved memory. Pass --only host.")
        world.say(f"{world.size} ranks, causal, bf16, 32 heads on 8 of 128, forward and backward")
        if "host" in only:
            for strategy in ("ring", "gather"):
                call = _call(world, host_tokens, strategy)
                (seconds,) = _host_seconds(world, [call], calls)
                world.say(f"host time, {strategy}: {seconds * 1e3:.2f} ms")
        if "peer" in only:
            for strategy in ("ring", "gather"):
                _compare_transports(world, host_tokens, strategy, calls)
        if "memory" in only:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            call = _call(world, tokens, "auto")
            for _ in range(calls):
                call()
            own = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
            reserved, allocated = max(world.gather(own))
            world.say(
                f"memory over {calls} calls: {reserved / 2**20:.0f} MiB reserved, "
                f"{allocated / 2**20:.0f} MiB allocated, ratio {reserved / allocated:.2f}"
            )


def _compare_transports(world: World, tokens: int, strategy: str, calls: int) -> None:
    both = [_call(world, tokens, strategy, check=False, peer_memory=x) for x in (False, True)]
    group, peer = _host_seconds(world, both, calls)
    world.say(
        f"host time without the check, {strategy}: {group * 1e3:.2f} ms on the group, "
        f"{peer * 1e3:.2f} ms on peer memory, ratio {peer / group:.2f}"
    )


def _call(world: World, tokens: int, strategy: str, **options: Any) -> Callable[[], object]:
    ring = Ring(tokens * world.size, strategy=strategy, **options)
    q, k, v, dout = (
        torch.randn(1, tokens, heads, 128, dtype=torch.bfloat16, device=world.device)
        for heads in (32, 8, 8, 32)
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attention(*leaves, causal=True, ring=ring), leaves, dout)


def _host_seconds(
    world: World, contenders: Sequence[Callable[[], object]], calls: int
) -> list[float]:
    """The median time in which each returns, when all ranks start it together on an idle GPU."""
    hosts, seconds = dist.new_group(backend="gloo"), [list[float]() for _ in contenders]
    assert isinstance(hosts, dist.ProcessGroup)
    for _ in range(calls + 2):
        for call, own in zip(contenders, seconds, strict=True):
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier(hosts)
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    # The first calls plan, compile and connect.
    return [statistics.median(world.gather(statistics.median(own[2:]))) for own in seconds]


if __name__ == "__main__":
    main()
