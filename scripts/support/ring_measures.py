"""The measurements behind `bench_ring.py`: time, memory, error and planning."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import Ring, attention
from ring_attention.cli.ring_speed import mean_seconds
from ring_attention.launch import World
from ring_attention.masks import Pattern, make_mask
from ring_attention.masks.boundaries import read_documents
from ring_attention.masks.rules import bind, has_window
from ring_attention.planning.layouts import deal, deal_for
from ring_attention.planning.machine import NODE_SIZE, machine_of
from ring_attention.planning.planner import Choice, Problem, choose, plan_rank
from ring_attention.planning.schedule import Load, Schedule
from ring_attention.transport import Transport
from ring_attention.transport.check.agreement import Wait, no_wait
from support.critical_path import Timeline, critical_path
from support.emulation import Emulated, Loopback, Moment
from support.stand_ins import run_threads

LOOPBACK_SHARDS = 8  # In fp32 shards of K and V: room for any one exchange of a rank.
_HOST_SAMPLES = 5
_HOST_MARGIN = 1.5  # Recording a call's events takes host time too.
_CALLS_AHEAD = 20  # Memory is read after this many calls without a synchronisation.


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

    def loopback(self, tokens: int) -> Loopback:
        """What `Emulated` ranks of `tokens` tokens each send through. Close it after use."""
        numbers = 2 * tokens * self.kv_heads * self.head_size * 4 // self.dtype.itemsize
        return Loopback(torch.randn(numbers, dtype=self.dtype, device=self.device))

    def step(self, tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
        """A causal forward and backward pass: the output, dQ, dK and dV."""
        q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
        out = attention(q, k, v, causal=True, backend=self.backend, **options)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), tensors[3])]

    def settle(self) -> None:
        """Wait for the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class RingCase(NamedTuple):
    """A causal mask, and how its tokens are spread."""

    tokens: int  # On each rank.
    layout: str = "auto"
    window: tuple[int, int] | None = None
    cu_seqlens: list[int] | None = None
    head_split: int | str = "auto"
    strategy: str = "auto"
    mask: Pattern | None = None
    peer_memory: bool = False

    def call(self, bench: Bench, transport: Transport) -> Callable[[], object]:
        """A forward and a backward pass of one rank."""
        ring = Ring(
            self.tokens * transport.size,
            transport,
            layout=self.layout,
            mask=self.mask,
            cu_seqlens=self.cu_seqlens,
            strategy=self.strategy,
            head_split=self.head_split,
            peer_memory=self.peer_memory,
        )
        tensors = bench.tensors(len(ring.positions))
        return lambda: len(bench.step(tensors, ring=ring, window=self.window))

    def whole_call(self, bench: Bench, size: int) -> Callable[[], object]:
        """Both passes over the whole sequence of `size` ranks, on one device."""
        tensors = bench.tensors(self.tokens * size)
        documents = None if self.cu_seqlens is None else torch.tensor(self.cu_seqlens)
        options = {"window": self.window, "cu_seqlens": documents, "mask": self.mask}
        return lambda: len(bench.step(tensors, **options))


class Emulation(NamedTuple):
    """An emulated ring's seconds."""

    ideal: float  # The whole sequence on one device, divided by the ranks.
    device: float  # The critical path through all ranks' kernels and transfers.
    alone: float  # A rank's mean time, with its messages as fast as one device copies them.
    host: float  # What the busiest rank's host takes to queue a call.
    busiest: Timeline

    @property
    def ring(self) -> float:
        """Layer follows layer, so the host and the device overlap, and the slower decides."""
        return max(self.device, self.host)

    def figures(self) -> dict[str, float]:
        """The columns of a benchmark's row."""
        times = "ideal", "ring", "device", "alone", "host"
        milliseconds = {f"{name}_ms": getattr(self, name) * 1e3 for name in times}
        return {"efficiency": self.ideal / self.ring, **milliseconds}

    def describe_busiest(self) -> str:
        """The milliseconds from each of the busiest rank's events to the next."""
        routes, events, times = self.busiest
        starts = [0, *times]
        text = "busiest rank, [while a transfer is in flight | its time on links, its SMs]: "
        for event, before, after in zip(events, starts, times, strict=False):
            route = routes[event.transfer]
            ending = f"|{route.seconds * 1e3:.2f},{route.blocks}] "
            text += f"{(after - before) * 1e3:.2f}{'[' if event.posts else ending}"
        return text + f"{(times[-1] - starts[-2]) * 1e3:.2f}"


def emulate(bench: Bench, case: RingCase, size: int, check: Wait = no_wait) -> Emulation:
    """Time each rank's call in turn, and follow the dependencies between them."""
    with closing(bench.loopback(case.tokens * LOOPBACK_SHARDS)) as loopback:
        ranks = [Emulated(rank, size, loopback, check) for rank in range(size)]
        calls = [case.call(bench, rank) for rank in ranks]
        return emulate_calls(bench, ranks, calls, case.whole_call(bench, size))


def emulate_calls(
    bench: Bench,
    ranks: Sequence[Emulated],
    calls: Sequence[Callable[[], object]],
    whole: Callable[[], object],
) -> Emulation:
    """`emulate` for any `calls`, one on each of the `ranks`, that share the work of `whole`."""
    hosts = [_host_seconds(bench, call) for call in calls]
    before = _sustained_seconds(bench, whole)
    # Where the host can hardly keep ahead, the whole sequence runs first in each round. That
    # lets the host get ahead, so that the device's times have no gaps in them.
    behind = bench.device.type == "cuda" and _HOST_MARGIN * sum(hosts) > before
    fillers = [whole] * math.ceil(_HOST_MARGIN * sum(hosts) / before) if behind else []
    count = math.ceil(bench.seconds / (before * (1 + len(fillers))))
    rounds = [_round(bench, fillers, ranks, calls, turn) for turn in range(2 * count)][count:]
    after = _sustained_seconds(bench, whole)

    timelines = []
    for index, rank in enumerate(ranks):
        times = [[x.since(found[index][0]) for x in found[index][1:]] for found in rounds]
        means = torch.tensor(times, dtype=torch.float64).mean(0).tolist()
        timelines.append(Timeline(rank.routes, [event for event, _ in rank.events], means))
    cuda = bench.device.type == "cuda"
    sms = torch.cuda.get_device_properties(bench.device).multi_processor_count if cuda else 2**30
    return Emulation(
        ideal=(before + after) / 2 / len(ranks),
        device=critical_path(timelines, sms),
        alone=statistics.mean(timeline.times[-1] for timeline in timelines),
        host=max(hosts),
        busiest=max(timelines, key=lambda timeline: timeline.times[-1]),
    )


def _round(
    bench: Bench,
    fillers: Sequence[Callable[[], object]],
    ranks: Sequence[Emulated],
    calls: Sequence[Callable[[], object]],
    turn: int,
) -> dict[int, list[Moment]]:
    """Each rank's start, events and end.

    A GPU at its power limit speeds up and slows down in cycles, so the ranks' order changes with
    each `turn`.
    """
    for filler in fillers:
        filler()
    found = {}
    for index in random.Random(turn).sample(range(len(ranks)), len(ranks)):
        rank = ranks[index]
        rank.recording, rank.routes, rank.events = True, [], []
        start = Moment(bench.device)
        calls[index]()
        found[index] = [start, *(moment for _, moment in rank.events), Moment(bench.device)]
    return found


def _sustained_seconds(bench: Bench, call: Callable[[], object]) -> float:
    return mean_seconds(World(bench.device), call, bench.seconds / 2)


def _host_seconds(bench: Bench, call: Callable[[], object]) -> float:
    """The time to queue `call` straight after another, as for one layer after another."""
    seconds = []
    for _ in range(_HOST_SAMPLES):
        bench.settle()
        call()
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def peak_bytes(bench: Bench, case: RingCase, size: int) -> int:
    """The peak of the first, a middle and the last rank, with inputs, results and gradients.

    On a GPU it is the memory that the allocator reserves while the host runs ahead.
    """

    def peak(transport: Emulated) -> int:
        if bench.device.type == "cuda":
            bench.settle()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before, call = torch.cuda.memory_reserved(), case.call(bench, transport)
            for _ in range(max(3, _CALLS_AHEAD * 8 // max(size, 8))):
                call()
            shared = 0 if transport.memory is None else transport.memory.buffers.nbytes
            return torch.cuda.max_memory_reserved() - before + shared
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            case.call(bench, transport)()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())

    with closing(bench.loopback(case.tokens * LOOPBACK_SHARDS)) as loopback:
        return max(peak(Emulated(rank, size, loopback)) for rank in {0, size // 2, size - 1})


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


def planning(bench: Bench, case: RingCase, rank: int, size: int) -> tuple[float, Schedule]:
    """The seconds that a new layout and its plan take, and the schedule that the plan follows."""
    began = time.perf_counter()
    choice = _choose(bench, case, size)
    plan_rank(choice, rank)
    return time.perf_counter() - began, choice.schedule


def new_batch_seconds(bench: Bench, cases: Sequence[RingCase], size: int) -> tuple[float, float]:
    """The host's median time for both passes on each case's new `Ring`, and for a repeat."""
    tensors, new, again = bench.tensors(cases[0].tokens), [], []
    with closing(bench.loopback(cases[0].tokens * LOOPBACK_SHARDS)) as loopback:
        transport = Emulated(size // 2, size, loopback)
        for case in [*cases, *cases]:  # The first round compiles the kernels.
            bench.settle()
            began = time.perf_counter()
            ring = Ring(case.tokens * size, transport, cu_seqlens=case.cu_seqlens)
            _ = ring.positions  # A trainer asks for them, and the ring then takes any shards.
            bench.step(tensors, ring=ring)
            new.append(time.perf_counter() - began)
            again.append(_host_seconds(bench, partial(bench.step, tensors, ring=ring)))
    return statistics.median(new[len(cases) :]), statistics.median(again)


def work_shares(bench: Bench, case: RingCase, size: int) -> list[float]:
    """The visible pairs of each rank's launches, over their mean."""
    choice = _choose(bench, case, size)
    pairs = [plan_rank(choice, rank).plan.pairs for rank in range(size)]
    return [own / statistics.mean(pairs) for own in pairs]


def _choose(bench: Bench, case: RingCase, size: int) -> Choice:
    length, d, documents = case.tokens * size, bench.head_size, None
    if case.cu_seqlens is not None:
        documents = read_documents("cu_seqlens", torch.tensor(case.cu_seqlens))
    rule = None if case.mask is None else case.mask._rule
    mask = bind(rule, make_mask(length, length, True, case.window or (None, None), documents, None))
    if rule is None:
        positions = deal(case.layout, length, size, documents)
    else:
        positions = deal_for(case.layout, mask, size, has_window(rule))
    machine = machine_of(r // NODE_SIZE for r in range(size))._replace(
        copy_engines=case.peer_memory
    )
    load = Load(1, bench.heads, bench.kv_heads, d, d, bench.dtype.itemsize)
    return choose(
        Problem(mask, positions, positions, load, machine), case.strategy, case.head_split
    )
