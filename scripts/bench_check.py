"""What the ranks' check costs among real processes, alone and inside a rank's two passes."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ring_attention import Ring
from ring_attention.cli.ring_speed import mean_seconds
from ring_attention.transport import Transport, connect
from ring_attention.transport.check.agreement import Collect, Terms, Wait
from support.emulation import Emulated
from support.ring_measures import Bench
from support.runner import Run, benchmark, count, seconds_option

_HOST, _PATIENCE = "127.0.0.1", timedelta(seconds=120)
_PERIOD = 0.004  # Seconds from one timed check to the next.
_FIRST_LAUNCH = 0.0003  # Seconds of other host work between announcing and waiting.
_STOP = b"stop"


class _CountingStore(dist.Store):
    """A store that counts the requests that it passes on."""

    def __init__(self, inner: dist.Store) -> None:
        super().__init__()
        self.requests = 0
        for name in ("set", "get", "add", "append", "check", "wait", "delete_key", "compare_set"):
            setattr(self, name, self._counted(getattr(inner, name)))

    def _counted(self, request: Any) -> Any:
        def counted(*args: Any) -> Any:
            self.requests += 1
            return request(*args)

        return counted

    def clone(self) -> "_CountingStore":
        return self


class _Times(NamedTuple):
    """One rank's measurements, in seconds. All processes read the same monotonic clock."""

    spans: dict[str, list[tuple[float, float]]]  # Each arrival and exit, for each way to compare.
    announcing: float  # The median time in `begin`, which precedes a rank's first kernel.
    cpu: float  # The calling thread's mean CPU time, when checks follow each other at once.
    blocked: float  # The median time in `begin` and its wait, with other work between them.
    requests: tuple[int, int]  # To the store: during set-up, and during all warm checks.


def _spin_until(moment: float) -> None:
    while time.monotonic() < moment:  # Waking from a sleep would be less punctual.
        pass


def _time_together(start: Callable[[], Wait], checks: int) -> list[tuple[float, float, float]]:
    """When this rank arrives, has started and is done, each time that all arrive together."""
    first = max(connect(None).gather("the start", time.monotonic())) + 0.05
    moments = []
    for index in range(checks):
        _spin_until(first + index * _PERIOD)
        arrived, wait, started = time.monotonic(), start(), time.monotonic()
        wait()
        moments.append((arrived, started, time.monotonic()))
    return moments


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


def _time_checks(transport: Transport, store: _CountingStore, checks: int) -> _Times:
    terms = Terms({"batch": 1})

    def begin() -> Wait:
        identity = {"turn": transport.checks}
        return transport.begin("the forward pass", terms, identity)

    before = store.requests
    for _ in range(20):
        begin()()
    warm = store.requests

    ways = {"the check": begin, **_bare_gloo(transport.rank, transport.size)}
    moments = {name: _time_together(start, checks) for name, start in ways.items()}
    spans = {name: [(came, left) for came, _, left in x] for name, x in moments.items()}
    announcing = statistics.median(started - came for came, started, _ in moments["the check"])

    blocked = []
    for _ in range(checks):
        began, wait = time.monotonic(), begin()
        _spin_until(time.monotonic() + _FIRST_LAUNCH)
        wait()
        blocked.append(time.monotonic() - began - _FIRST_LAUNCH)

    began = time.thread_time()  # Some systems count it in ticks of 10 ms, so it is read rarely.
    for _ in range(4 * checks):
        begin()()
    cpu = (time.thread_time() - began) / (4 * checks)
    requests = warm - before, store.requests - warm
    return _Times(spans, announcing, cpu, statistics.median(blocked), requests)


def _join_and_time(port: int, rank: int, size: int, checks: int) -> list[_Times]:
    torch.set_num_threads(1)
    store = _CountingStore(dist.TCPStore(_HOST, port, timeout=_PATIENCE))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    if not checks:
        return []
    own = _time_checks(connect(None), store, checks)
    return [_Times(*times) for times in connect(None).gather("the times", own)]


def _peer(port: int, rank: int, size: int, checks: int) -> None:
    """Take part in the timed checks, and then answer each announcement of rank 0."""
    _join_and_time(port, rank, size, checks)
    while _STOP not in connect(None).announce(bytes(32))():
        pass
    dist.destroy_process_group()


def _report(run: Run, ranks: list[_Times]) -> None:
    run.say(f"{len(ranks)} processes, from the last arrival to the last exit:")
    for name in ranks[0].spans:
        rounds = zip(*(rank.spans[name] for rank in ranks), strict=True)
        latencies = [max(left for _, left in x) - max(came for came, _ in x) for x in rounds]
        median, slow = statistics.median(latencies), statistics.quantiles(latencies, n=10)[-1]
        run.row(name, median_ms=median * 1e3, ninth_decile_ms=slow * 1e3)
    run.row(
        "warm, on the slowest rank",
        announcing_ms=max(rank.announcing for rank in ranks) * 1e3,
        blocked_around_other_work_ms=max(rank.blocked for rank in ranks) * 1e3,
        CPU_ms=max(rank.cpu for rank in ranks) * 1e3,
    )
    set_up, warm = map(sum, zip(*(rank.requests for rank in ranks), strict=True))
    run.row("all ranks' store requests", to_set_up=set_up, when_warm=warm)


class _Announcing(Emulated):
    """Its announcements really travel, and its peers' answers count as equal to its own."""

    def announce(self, message: bytes) -> Collect:
        collect = connect(None).announce(message)
        return lambda: [message] * len(collect())


def _time_passes(run: Run, ranks: int, tokens: int, seconds: float, rounds: int) -> None:
    """A causal forward and backward pass of one emulated rank, with and without the check."""
    bench = Bench(32, 8, 128, torch.bfloat16, run.device, "auto", seconds)
    transport, tensors = _Announcing(0, ranks, bench.loopback(tokens)), bench.tensors(tokens)
    rings = {
        check: Ring(tokens * ranks, transport, layout="zigzag", check=check)
        for check in (False, True)
    }

    def step(check: bool) -> float:
        return mean_seconds(run.world, lambda: bench.step(tensors, ring=rings[check]), seconds)

    def host(check: bool) -> float:
        """The whole of a call's host time, on a batch that leaves the device nothing to do."""
        times, empty = [], [x[:0] for x in tensors]
        for _ in range(200):
            began = time.perf_counter()
            bench.step(empty, ring=rings[check])
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    # Single runs differ by more than the check costs, so many are paired, in alternating order.
    pairs = [{check: step(check) for check in (i % 2 == 1, i % 2 == 0)} for i in range(rounds)]
    plain, checked = (statistics.mean(x[check] for x in pairs) for check in (False, True))
    error = statistics.stdev(x[True] - x[False] for x in pairs) / rounds**0.5
    added = host(True) - host(False)
    run.row("time", unchecked_ms=plain * 1e3, checked_ms=checked * 1e3, added_host_ms=added * 1e3)
    shares = {"cost": checked - plain, "standard_error": error, "if_none_hides": added}
    run.row("share of the time", **{name: x / plain for name, x in shares.items()})


@benchmark(__doc__, ("alone", "passes"), autograd_thread=True)
@count("--ranks", default=8, least=2, help="Each needs a core of its own.")
@count("--checks", default=300, least=2, help="How many checks to time.")
@count("--tokens", default=8192, help="Tokens on each rank.")
@count("--rounds", default=16, least=2, help="Pairs of timed runs of the passes.")
@seconds_option(0.25)
def main(run: Run, ranks: int, checks: int, tokens: int, rounds: int, seconds: float) -> None:
    checks = checks if "alone" in run.selected else 0
    server = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    spawn = multiprocessing.get_context("spawn")
    for rank in range(1, ranks):
        spawn.Process(target=_peer, args=(server.port, rank, ranks, checks), daemon=True).start()
    times = _join_and_time(server.port, 0, ranks, checks)
    cases = {
        "alone": lambda: _report(run, times),
        "passes": lambda: _time_passes(run, ranks, tokens, seconds, rounds),
    }
    run.each(lambda name: cases[name]())
    connect(None).announce(_STOP)()
    for peer in multiprocessing.active_children():
        peer.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
