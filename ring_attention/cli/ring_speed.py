"""The time of a real ring, taken apart: its kernels alone, its transfers alone, and its host."""

import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ring_attention.launch import World
from ring_attention.planning.machine import Machine
from ring_attention.planning.program import Manner
from ring_attention.transport import Transport, connect
from ring_attention.transport.base import PLAIN, Messages
from ring_attention.transport.check.agreement import Collect, Wait, no_wait

_GOOD_EFFICIENCY = 0.85
_GOOD_OVERLAP = 0.7
_UNEVEN = 1.15  # A rank whose kernels take this many times the median holds the others up.
_HOST_BOUND = 0.8  # The share of the ring's time from which the host cannot keep ahead.
# These override how the ring sets up its communicator, or make streams share one queue.
_OVERRIDES = (
    "NCCL_MIN_NCHANNELS",
    "NCCL_MIN_P2P_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_CGA_CLUSTER_SIZE",
    "NCCL_NCHANNELS_PER_NET_PEER",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
)


class RingSeconds(NamedTuple):
    """A forward and a backward pass. Each figure is that of the slowest rank."""

    ring: float
    transfers: float  # Without kernels.
    host: float  # To queue the work, without waiting for a GPU.
    kernels: list[float]  # Without transfers, on each rank.

    @property
    def overlap(self) -> float:
        """How much of the shorter of kernels and transfers is hidden behind the other."""
        kernels = max(self.kernels)
        hidden = kernels + self.transfers - self.ring
        return min(max(hidden / min(kernels, self.transfers), 0.0), 1.0)


class _Tapped(Transport):
    """A transport that can record its transfers, to repeat them alone, or leave them out."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport.rank, transport.size)
        self._transport = transport
        self.recorded: list[Callable[[], Wait]] | None = None
        self.linked = True

    def open(self, device: torch.device, within_nodes: bool = False) -> Machine:
        return self._transport.open(device, within_nodes)

    def announce(self, message: bytes) -> Collect:
        if self.linked:
            return self._transport.announce(message)
        return lambda: [message] * self.size

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        transfer = partial(self._transport.exchange, sends, receives, manner)
        if self.recorded is not None:
            self.recorded.append(transfer)
        return transfer() if self.linked else no_wait


def time_ring(
    world: World, make_call: Callable[[Transport], Callable[[], object]], seconds: float
) -> RingSeconds:
    """Time what `make_call` builds on a ring of all ranks, for about `seconds` a figure."""
    transport = _Tapped(connect(None))
    call = make_call(transport)
    transfers = transport.recorded = []
    call()
    transport.recorded = None

    ring = max(world.gather(mean_seconds(world, call, seconds)))
    alone = mean_seconds(world, lambda: [transfer()() for transfer in transfers], seconds)
    transport.linked = False
    kernels = mean_seconds(world, call, seconds)
    host = statistics.median(_host_seconds(world.device, call) for _ in range(3))
    return RingSeconds(
        ring, max(world.gather(alone)), max(world.gather(host)), world.gather(kernels)
    )


def mean_seconds(world: World, run: Callable[[], object], seconds: float) -> float:
    """This rank's time for `run`, which all ranks repeat equally often, after warming up."""

    def timed(count: int) -> float:
        _settle(world.device)
        world.gather(None)  # The ranks start together.
        began = time.perf_counter()
        for _ in range(count):
            run()
        _settle(world.device)
        return (time.perf_counter() - began) / count

    run()
    count = math.ceil(seconds / max(*world.gather(timed(1)), 1e-5))
    if count > 1:
        timed(count)  # A GPU slows down until it meets its power limit.
    return timed(count)


def likely_cause(found: RingSeconds, efficiency: float, device: torch.device) -> str | None:
    """Why a ring is slow, or `None` if it is not."""
    if efficiency >= _GOOD_EFFICIENCY:
        return None
    if device.type != "cuda":
        return "the ranks' kernels and transfers compete for the same CPU cores"
    slowest = max(found.kernels)
    if found.transfers > slowest:
        return (
            "the links are too slow for this many tokens a rank. Give each rank more tokens, and "
            "run with NCCL_DEBUG=INFO to see whether NCCL uses NVLink or InfiniBand, or sockets"
        )
    if found.host > _HOST_BOUND * found.ring:
        return "the host cannot keep ahead of the GPU. Give each rank a free CPU core or two"
    if slowest > _UNEVEN * statistics.median(found.kernels):
        rank = found.kernels.index(slowest)
        return f"rank {rank} computes more slowly. Look for throttling, or another job on its GPU"
    if found.overlap < _GOOD_OVERLAP:
        overrides = " and ".join(name for name in _OVERRIDES if name in os.environ)
        advice = f"Try without {overrides}" if overrides else "Look for other work on the GPUs"
        return f"transfers wait for the kernels instead of running beside them. {advice}"
    return "the kernels lose time on short steps. Give each rank more tokens"


def _host_seconds(device: torch.device, call: Callable[[], object]) -> float:
    _settle(device)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _settle(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
