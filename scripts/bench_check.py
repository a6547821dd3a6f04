"""What the ranks' check costs among real processes, beside the least that gloo would take.

For what it adds to a ring's two passes, see `bench_host.py`.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ring_attention.local_ranks import LocalRanks
from ring_attention.transport import connect
from ring_attention.transport.check.agreement import Terms, Wait
from support.runner import Run, benchmark, count

_PERIOD = 0.004  # Seconds from one timed check to the next.
_WARM_UP = 20  # Untimed checks, which open the connections.


class _Span(NamedTuple):
    """One rank's time in one check. All processes read the same monotonic clock."""

    arrived: float
    left: float


def _time_together(start: Callable[[], Wait], checks: int) -> list[_Span]:
    """This rank's span, each time that all arrive together."""
    first = max(connect(None).gather("the start", time.monotonic())) + 0.05
    spans = []
    for index in range(checks):
        # Waking from a sleep would be less punctual.
        while (arrived := time.monotonic()) < first + index * _PERIOD:
            pass
        start()()
        spans.append(_Span(arrived, time.monotonic()))
    return spans


def _bare_gloo(rank: int, size: int) -> dict[str, Callable[[], Any]]:
    """The least that a check on gloo would have to do, in three ways."""
    world: Any = dist.group.WORLD
    digest, digests, arrived = torch.zeros(8), torch.zeros(8 * size), torch.zeros(8 * size)

    def double() -> None:
        for distance in (2**i for i in range((size - 1).bit_length())):
            sent = world.send([digest], (rank + distance) % size, 0)
            world.recv([arrived[:8]], (rank - distance) % size, 0).wait()
            sent.wait()

    return {
        "a bare all-reduce on gloo": lambda: world.allreduce([digest]).wait,
        "a bare all-to-all on gloo": lambda: world.alltoall_base(arrived, digests, [], []).wait,
        "recursive doubling on gloo": lambda: double,
    }


def _time_checks(checks: int) -> dict[str, list[_Span]]:
    """This rank's spans, for each way to compare."""
    transport, terms = connect(None), Terms({"batch": 1})

    def begin() -> Wait:
        return transport.begin("the forward pass", terms, {"turn": transport.checks})

    for _ in range(_WARM_UP):
        begin()()
    ways = {"the check": begin, **_bare_gloo(transport.rank, transport.size)}
    return {name: _time_together(start, checks) for name, start in ways.items()}


def measure(run: Run, ranks: int, checks: int) -> None:
    with LocalRanks() as pool:
        by_rank = pool.run(ranks, _time_checks, checks, deadline=None)
    run.say(f"{ranks} processes, from the last arrival to the last exit:")
    for name in by_rank[0]:
        rounds = zip(*(spans[name] for spans in by_rank), strict=True)
        latencies = [max(x.left for x in spans) - max(x.arrived for x in spans) for spans in rounds]
        median, slow = statistics.median(latencies), statistics.quantiles(latencies, n=10)[-1]
        run.row(name, median_ms=median * 1e3, ninth_decile_ms=slow * 1e3)


@benchmark(__doc__, ["alone"], devices=["cpu"])
@count("--ranks", default=8, least=2, help="Each needs a core of its own.")
@count("--checks", default=300, least=2, help="How many checks to time.")
def main(run: Run, ranks: int, checks: int) -> None:
    run.each(lambda _: measure(run, ranks, checks))


if __name__ == "__main__":
    main()
