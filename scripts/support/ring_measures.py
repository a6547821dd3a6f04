"""The measurements behind `bench_ring.py`: time, memory, error and planning."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention import Ring, attention
from ring_attention.masks import make_mask
from ring_attention.planning.cost import make_load
from ring_attention.planning.planner import plan_rank
from ring_attention.transport import Transport
from ring_attention.transport.base import Messages, Wait
from ring_attention.transport.distributed import Distributed
from support.stand_ins import Emulated, Exchange, Moment, run_threads

Result = TypeVar("Result")


class Bench(NamedTuple):
    """What all cases share."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    backend: str
    seconds: float  # Each contender runs this long untimed, and then this long timed.

    def tensors(self, tokens: int) -> list[Tensor]:
        """Random q, k, v and an upstream gradient."""
        return [
            torch.randn(1, tokens, heads, self.head_size, dtype=self.dtype, device=self.device)
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        ]

    def noise(self, tokens: int) -> dict[torch.dtype, Tensor]:
        """What an `Emulated` transport copies from."""
        wide = torch.randn(2 * tokens * self.kv_heads * self.head_size, device=self.device)
        return {torch.float32: wide, self.dtype: wide.to(self.dtype)}

    def step(self, tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
        """A causal forward and backward pass: the output, dQ, dK and dV."""
        q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
        out = attention(q, k, v, causal=True, backend=self.backend, **options)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), tensors[3])]

    def settle(self) -> None:
        """Wait for the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class Case(NamedTuple):
    """A causal mask, and how its tokens are spread."""

    tokens: int  # On each rank.
    layout: str = "auto"
    window: tuple[int, int] | None = None
    cu_seqlens: list[int] | None = None

    def ring(self, transport: Transport, strategy: str = "auto") -> Ring:
        length, documents = self.tokens * transport.size, self.cu_seqlens
        return Ring(length, transport, layout=self.layout, cu_seqlens=documents, strategy=strategy)


class Turn(NamedTuple):
    """The seconds around one exchange on one rank."""

    before: float  # From the end of the previous wait to the posting.
    kernel: float  # From the posting to the wait.
    copy: float  # From the posting to the arrival.


class Emulation(NamedTuple):
    """An emulated ring's seconds."""

    ring: float  # The critical path.
    kernels: float  # Mean over ranks, as are the next two.
    between: float  # Outside the steps: packing, adding, casting, and waiting for the host.
    host: float
    slowest: list[Turn]  # Of the rank that has most to do.


def sustained(bench: Bench, run: Callable[[], Result]) -> tuple[float, list[Result]]:
    """The seconds and the results of `run`, once the device has settled at its power limit."""
    run()  # Plans and compiles.
    bench.settle()
    began = time.perf_counter()
    run()
    bench.settle()
    rounds = torch.tensor(math.ceil(bench.seconds / (time.perf_counter() - began)))
    if dist.is_initialized():
        rounds = rounds.to(bench.device)
        dist.all_reduce(rounds, dist.ReduceOp.MAX)
    for _ in range(int(rounds)):
        run()
    count, start = int(rounds), Moment(bench.device)
    results = [run() for _ in range(count)]
    stop = Moment(bench.device)
    bench.settle()
    return stop.since(start) / count, results


def one_device_seconds(bench: Bench, case: Case, size: int) -> float:
    """The whole sequence of `size` ranks on this device."""
    tensors = bench.tensors(case.tokens * size)
    options = {"window": case.window, "cu_seqlens": case.cu_seqlens}
    return sustained(bench, lambda: len(bench.step(tensors, **options)))[0]


def emulate(bench: Bench, case: Case, size: int, strategy: str) -> Emulation:
    """Time each rank's steps in turn, and follow the dependencies between them."""
    tensors, noise = bench.tensors(case.tokens), bench.noise(case.tokens)
    transports = [Emulated(rank, size, noise) for rank in range(size)]
    rings = [case.ring(transport, strategy) for transport in transports]

    def run(rank: int) -> tuple[list[Exchange], float]:
        start, host = Moment(bench.device), time.perf_counter()
        log = transports[rank].log = [Exchange(set(), set(), start, start, start)]
        bench.step(tensors, ring=rings[rank], window=case.window)
        stop = Moment(bench.device)
        return [*log, Exchange(set(), set(), stop, stop, stop)], time.perf_counter() - host

    _, rounds = sustained(bench, lambda: [run(rank) for rank in range(size)])
    turns = [_mean_turns([found[rank][0] for found in rounds]) for rank in range(size)]
    return Emulation(
        ring=critical_path(turns, [log[1:] for log, _ in rounds[0]]),
        kernels=sum(turn.kernel for row in turns for turn in row) / size,
        between=sum(turn.before for row in turns for turn in row) / size,
        host=statistics.median(host for found in rounds for _, host in found),
        slowest=max(turns, key=lambda row: sum(turn.before + turn.kernel for turn in row)),
    )


def _mean_turns(logs: Sequence[Sequence[Exchange]]) -> list[Turn]:
    def turn(last: Exchange, this: Exchange) -> Turn:
        before = min(this.posted.since(last.needed), this.posted.since(last.landed))
        return Turn(max(before, 0), this.needed.since(this.posted), this.landed.since(this.posted))

    seconds = [list(map(turn, log, log[1:])) for log in logs]
    return [Turn(*row) for row in torch.tensor(seconds, dtype=torch.float64).mean(0).tolist()]


def critical_path(turns: Sequence[Sequence[Turn]], logs: Sequence[Sequence[Exchange]]) -> float:
    """When the last rank is done, if no message moves before both its ends have posted it."""
    ranks, clocks = range(len(turns)), [0.0] * len(turns)
    for step, peers in zip(zip(*turns, strict=True), zip(*logs, strict=True), strict=True):
        posted = [clocks[r] + step[r].before for r in ranks]
        landed = [max(posted[p] for p in {r, *peers[r].senders}) + step[r].copy for r in ranks]
        done = [max(landed[p] for p in {r, *peers[r].receivers}) for r in ranks]
        clocks = [max(posted[r] + step[r].kernel, done[r]) for r in ranks]
    return max(clocks)


class _Recorded(Distributed):
    """A real transport that remembers its exchanges, so that they can be timed without kernels."""

    log: list[tuple[Messages, Messages]] | None = None

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        if self.log is not None:
            self.log.append((sends, receives))
        return super().exchange(sends, receives)


def real_seconds(bench: Bench, case: Case, strategy: str) -> list[float]:
    """On the slowest rank of the world: compute alone, transfers alone, and the ring."""
    assert dist.group.WORLD is not None
    transport, tensors = _Recorded(dist.group.WORLD), bench.tensors(case.tokens)
    alone = Emulated(transport.rank, transport.size, bench.noise(case.tokens))
    ring, unlinked = case.ring(transport, strategy), case.ring(alone, strategy)
    log = transport.log = []
    bench.step(tensors, ring=ring, window=case.window)
    transport.log = None
    contenders: list[Callable[[], object]] = [
        lambda: len(bench.step(tensors, ring=unlinked, window=case.window)),
        lambda: [transport.exchange(*messages)() for messages in log],
        lambda: len(bench.step(tensors, ring=ring, window=case.window)),
    ]
    rounds = [[sustained(bench, run)[0] for run in contenders] for _ in range(3)]
    seconds = torch.tensor(rounds, device=bench.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.median(0).values.tolist()


def peak_bytes(bench: Bench, case: Case, size: int, strategy: str = "auto") -> int:
    """The peak of the first, a middle and the last rank, with inputs, results and gradients."""
    noise = bench.noise(case.tokens)

    def peak(rank: int) -> int:
        ring = case.ring(Emulated(rank, size, noise), strategy)
        if bench.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            bench.step(bench.tensors(case.tokens), ring=ring, window=case.window)
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            bench.step(bench.tensors(case.tokens), ring=ring, window=case.window)
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())

    return max(peak(rank) for rank in {0, size // 2, size - 1})


def errors(bench: Bench, tensors: Sequence[Tensor], size: int, strategy: str) -> list[float]:
    """The relative error of the output, dQ, dK and dV on a ring of `size` threads."""
    exact = bench._replace(backend="reference").step(
        [x.double() for x in tensors], bucket_size=2048
    )

    def squares(transport: Transport) -> Tensor:
        ring = Ring(tensors[0].shape[1], transport, strategy=strategy)
        found = bench.step([ring.shard(x) for x in tensors], ring=ring)
        pairs = zip(found, exact, strict=True)
        return torch.stack([(x - ring.shard(ref)).square().sum() for x, ref in pairs])

    norms = torch.stack([ref.norm() for ref in exact])
    return (torch.stack(run_threads(size, squares)).sum(0).sqrt() / norms).tolist()


def planning(bench: Bench, case: Case, rank: int, size: int) -> tuple[float, str]:
    """The seconds that a new `Ring` and its plan take, and the strategy that `"auto"` picks."""
    one = torch.empty(1, dtype=bench.dtype, device=bench.device)
    transport, d = Emulated(rank, size, {bench.dtype: one}), bench.head_size
    load = make_load(1, bench.heads, bench.kv_heads, d, d, bench.dtype.itemsize)
    began = time.perf_counter()
    ring = case.ring(transport)._sharding
    window, held = case.window or (None, None), ring.positions
    mask = make_mask(ring.length, ring.length, True, window, ring.documents, None)
    plan = plan_rank(mask, held, held, rank=rank, head_split=1, strategy=ring.strategy, load=load)
    return time.perf_counter() - began, plan.strategy
