"""The host time and the reserved memory of a ring of real processes.

    torchrun --nproc-per-node 8 scripts/bench_host.py

The processes may share one GPU, since neither figure waits for it. A call is a causal forward and
backward pass in bf16, with 32 heads on 8 of 128. The case `peer` compares the host time of peer
memory with that of the group's own transport, and is the only one without the ranks' check.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
import torch.distributed as dist

from ring_attention import Ring, attention
from support.runner import Run, benchmark, count

STRATEGIES = ("auto", "ring", "gather")


def host(run: Run, tokens: int, calls: int) -> None:
    for strategy in STRATEGIES:
        (seconds,) = _host_seconds(run, [_call(run, tokens, strategy)], calls)
        run.row(strategy, host_ms=seconds * 1e3)


def peer(run: Run, tokens: int, calls: int) -> None:
    for strategy in STRATEGIES:
        both = [_call(run, tokens, strategy, check=False, peer_memory=x) for x in (False, True)]
        group, peers = _host_seconds(run, both, calls)
        run.row(strategy, group_ms=group * 1e3, peer_memory_ms=peers * 1e3, ratio=peers / group)


def memory(run: Run, tokens: int, calls: int) -> None:
    torch.cuda.reset_peak_memory_stats()
    call = _call(run, tokens, "auto")
    for _ in range(calls):
        call()
    own = torch.cuda.max_memory_reserved() / 2**20, torch.cuda.max_memory_allocated() / 2**20
    reserved, allocated = max(run.world.gather(own))
    run.row(reserved_MiB=reserved, allocated_MiB=allocated, ratio=reserved / allocated)


def _call(run: Run, tokens: int, strategy: str, **options: Any) -> Callable[[], object]:
    ring = Ring(tokens * run.world.size, strategy=strategy, **options)
    q, k, v, dout = (
        torch.randn(1, len(ring.positions), heads, 128, dtype=torch.bfloat16, device=run.device)
        for heads in (32, 8, 8, 32)
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attention(*leaves, causal=True, ring=ring), leaves, dout)


def _host_seconds(run: Run, contenders: Sequence[Callable[[], object]], calls: int) -> list[float]:
    """The median time in which each returns, when all ranks start it together on an idle GPU."""
    hosts, seconds = dist.new_group(backend="gloo"), [list[float]() for _ in contenders]
    assert isinstance(hosts, dist.ProcessGroup)
    for _ in range(calls + 2):
        for call, own in zip(contenders, seconds, strict=True):
            if run.on_gpu:
                torch.cuda.synchronize()
            dist.barrier(hosts)
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    # The first calls plan, compile and connect.
    return [statistics.median(run.world.gather(statistics.median(own[2:]))) for own in seconds]


CASES = {"host": host, "peer": peer, "memory": memory}


@benchmark(__doc__, CASES, distributed=True)
@count("--tokens", default=8192, help="On each rank, for the memory.")
@count("--host-tokens", default=256, help="On each rank, for the host time.")
@count("--calls", default=20, help="For each figure.")
def main(run: Run, tokens: int, host_tokens: int, calls: int) -> None:
    if run.world.size == 1:
        raise click.UsageError("Run this under torchrun, with at least two processes.")
    if "memory" in run.selected and not run.on_gpu:
        raise click.UsageError("Only a GPU has reserved memory. Pass --case host.")
    run.each(lambda name: CASES[name](run, tokens if name == "memory" else host_tokens, calls))


if __name__ == "__main__":
    main()
