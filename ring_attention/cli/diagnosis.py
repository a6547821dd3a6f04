"""What `ring-attention check` finds out about a set-up: a table of checks, which all ranks run."""

import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from ring_attention.cli import accuracy, set_up
from ring_attention.cli.accuracy import FEWEST_HEADS, HEAD_SIZE, RESULTS, Baseline
from ring_attention.cli.ring_speed import likely_cause, mean_seconds, time_ring
from ring_attention.launch import World, sharing_ranks
from ring_attention.ring import Ring
from ring_attention.transport import Transport, connect
from ring_attention.transport.errors import DisagreementError
from ring_attention.transport.hardware import node_name
from ring_kernels.choice import BACKENDS, unsupported_reason
from ring_kernels.contract import Features
from ring_kernels.trial import TrialFailure

_HEADS = 32  # On a GPU.
_TIMED_TOKENS = 16384  # On each GPU. NVLink and 400 Gb/s should both hide behind that.
# This many tokens a rank are enough for a head split in halves, and for all lanes of peer memory.
# Ranks that share a GPU also share its memory and time.
_REAL_TOKENS, _SHARED_GPU_TOKENS, _CPU_TOKENS = 8192, 512, 128
_ROUNDS = 256  # Over the number of ranks, with which a call's time grows.
_EXACT_TOKENS, _MOST_EXACT_TOKENS = 387, 2051  # For float64: alone, and on a large ring.
_CLEAR_GAIN = 0.98  # Peer memory is advised if it takes less than this share of the group's time.
_SHARDS_ALONE = 2
_SECONDS = 0.2  # For each timing.
_RING: dict[str, Any] = {"strategy": "ring", "head_split": 1}
_GATHER: dict[str, Any] = {"strategy": "gather", "head_split": 1}
_LIMITS = {torch.bfloat16: 5e-3, torch.float32: 1e-5}  # bf16's rounding alone gives 2.4e-3.


class Finding(NamedTuple):
    """What one check found on one rank."""

    text: str
    fault: bool = False


@dataclass
class Examination:
    """What the checks share. All ranks ask for each property in the same check."""

    world: World
    asked_for_peer_memory: bool | None
    has_peer_memory: bool = False
    faults: list[str] = field(default_factory=list)  # Their subjects, whichever rank found them.

    @property
    def on_gpu(self) -> bool:
        return self.world.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def heads(self) -> int:
        return _HEADS if self.on_gpu else FEWEST_HEADS

    @cached_property
    def shares_gpus(self) -> bool:
        return bool(sharing_ranks(self.world))

    @property
    def tokens(self) -> int:
        """Of each rank, where strategies and transports are compared."""
        if not self.on_gpu:
            return _CPU_TOKENS
        return _SHARED_GPU_TOKENS if self.shares_gpus else _REAL_TOKENS

    @cached_property
    def head_split(self) -> int:
        """The widest that the ranks allow, and that stays within a node if any does."""
        names = self.world.gather(node_name())
        widest = math.gcd(self.world.size, FEWEST_HEADS)
        within_nodes = math.gcd(widest, *map(names.count, set(names)))
        return within_nodes if within_nodes > 1 else widest

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.real_ring(**_RING), self.heads, self.world.device, self.dtype)

    def real_ring(self, **options: Any) -> Ring:
        return Ring(self.tokens * self.world.size, layout="zigzag", **options)

    def timed_call(self, tokens: int, ring: Ring | None) -> Callable[[], object]:
        """A causal forward and backward pass of a typical layer, on `tokens` of this rank."""
        generator = torch.Generator(self.world.device)
        inputs = accuracy.draw(tokens, self.heads, self.dtype, generator)
        return partial(accuracy.both_passes, inputs, ring)


class Check(NamedTuple):
    """One line of the report. `applies` must give every rank the same answer."""

    subject: str  # `{size}` stands for the number of ranks.
    run: Callable[[Examination], Finding]
    applies: Callable[[Examination], bool] = lambda exam: True


def _job(exam: Examination) -> Finding:
    ranks, nodes = exam.world.size, len(set(exam.world.gather(node_name())))
    return Finding(f"{ranks} rank{'s' * (ranks > 1)} on {nodes} node{'s' * (nodes > 1)}")


def _backend(name: str, exam: Examination) -> Finding:
    device = exam.world.device
    try:
        if reason := unsupported_reason(name, device, Features(exam.dtype, HEAD_SIZE, HEAD_SIZE)):
            return Finding(f"unavailable: {reason}", fault=isinstance(reason, TrialFailure))
        return _against_float64(exam, _EXACT_TOKENS, None, name)
    except Exception as error:  # No other rank is involved, so the checks can go on.
        return Finding(f"{type(error).__name__}: {error}", fault=True)


def _against_float64(exam: Examination, length: int, ring: Ring | None, backend: str) -> Finding:
    errors = accuracy.errors_against_float64(length, ring, backend, exam.world.device, exam.dtype)
    listed = ", ".join(f"{name} {x:.1e}" for name, x in zip(RESULTS, errors, strict=True))
    kind, limit = str(exam.dtype).removeprefix("torch."), _LIMITS[exam.dtype]
    fault = not all(error <= limit for error in errors)
    return Finding(f"{kind} error {listed} (limit {limit:.0e})", fault)


def _ring(exam: Examination, **options: Any) -> Finding:
    """A ring with these `options`: against float64, and then at a real size against a plain one."""
    world = exam.world
    length = min(64 * world.size + 3, _MOST_EXACT_TOKENS)
    small = _against_float64(exam, length, Ring(length, **options), "auto")
    rounds = max(2, _ROUNDS // world.size) if exam.tokens == _REAL_TOKENS else 2
    own = exam.baseline.difference(exam.real_ring(**options), rounds)
    differences, limit = world.gather(own), 2 * _LIMITS[exam.dtype]  # Both may err.
    # If this rank is within the limit, it reports the same as all others that are.
    shown = max(x for x in differences if x <= limit) if own <= limit else own
    return Finding(
        f"{small.text}; at {exam.tokens:,} tokens a rank, {shown:.1e} from a plain ring",
        fault=small.fault or not own <= limit,
    )


def _head_split(exam: Examination, **options: Any) -> Finding:
    return _ring(exam, head_split=exam.head_split, **options)


def _link(exam: Examination) -> Finding:
    """Every rank sends to the next at once, which compares each byte."""
    world, rounds = exam.world, 4
    words = torch.arange(2**24 if exam.on_gpu else 2**20, dtype=torch.int32, device=world.device)
    ahead, behind = ((world.rank + step) % world.size for step in (1, -1))
    outgoing, incoming = words + world.rank, torch.zeros_like(words)
    messages = [(ahead, outgoing.view(torch.uint8))], [(behind, incoming.view(torch.uint8))]

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            connect(None).exchange(*messages)()
        incoming[0].item()  # Waits for the device.
        return time.perf_counter() - began

    connect(None).open(world.device)
    seconds(1)
    speeds = world.gather(rounds * words.nbytes / seconds(rounds))
    if not torch.equal(incoming, words + behind):
        return Finding(f"other bytes arrived than rank {behind} sent", fault=True)
    slowest = speeds.index(min(speeds))
    return Finding(f"{speeds[slowest] / 1e9:.3g} GB/s at worst, on rank {slowest}")


def _speed(exam: Examination) -> Finding:
    """The efficiency and the overlap of a causal ring of all ranks, and why if they are poor."""
    if exam.shares_gpus:
        return Finding("not measured: ranks share a GPU, and so take turns on it")
    world, tokens = exam.world, _TIMED_TOKENS if exam.on_gpu else _CPU_TOKENS

    def on_ring(transport: Transport) -> Callable[[], object]:
        ring = Ring(tokens * world.size, transport, layout="zigzag", strategy="ring")
        return exam.timed_call(tokens, ring)

    # One device cannot hold a large ring's whole sequence, so its time is scaled from a few shards.
    shards = min(world.size, _SHARDS_ALONE)
    alone = mean_seconds(world, exam.timed_call(tokens * shards, None), _SECONDS)
    ideal = min(world.gather(alone)) * world.size / shards**2
    found = time_ring(world, on_ring, _SECONDS)
    efficiency = ideal / found.ring
    cause = likely_cause(found, efficiency, world.device)
    return Finding(
        f"efficiency {efficiency:.2f} and overlap {found.overlap:.2f} at {tokens:,} tokens a rank: "
        f"{found.ring * 1e3:.1f} ms, with kernels alone {max(found.kernels) * 1e3:.1f} and "
        f"transfers alone {found.transfers * 1e3:.1f}"
        + (f". That is slow, probably because {cause}." if cause else "")
    )


def _peer_ring(exam: Examination) -> Finding:
    """Over PCIe, a copy to a peer may hang where NCCL works, and nothing can end it."""
    if exam.asked_for_peer_memory is False:
        return Finding("not tried, as asked")
    if not (exam.asked_for_peer_memory or set_up.has_nvlink_to_all(exam.world)):
        return Finding("not tried without NVLink between all GPUs of a node. Pass --peer-memory")
    try:
        finding = _ring(exam, **_RING, peer_memory=True)
    except DisagreementError as refused:  # All ranks raise it, and the group stays usable.
        return Finding(f"unavailable: {refused}")
    exam.has_peer_memory = True
    return finding


def _transport(exam: Examination) -> Finding:
    """Whether peer memory is faster than the group's own transport."""

    def seconds(peer_memory: bool) -> float:
        call = exam.timed_call(exam.tokens, exam.real_ring(peer_memory=peer_memory))
        return max(exam.world.gather(mean_seconds(exam.world, call, _SECONDS)))

    group, peers = seconds(False), seconds(True)
    return Finding(
        f"use peer_memory={peers < _CLEAR_GAIN * group}: {peers * 1e3:.1f} ms with it and "
        f"{group * 1e3:.1f} without, at {exam.tokens:,} tokens a rank"
        + ". With a GPU for each rank, the answer may differ"
        * exam.shares_gpus
    )


def _has_ring(exam: Examination) -> bool:
    return exam.world.size > 1


def _has_peers(exam: Examination) -> bool:
    return exam.has_peer_memory and not any(x.startswith("peer") for x in exam.faults)


CHECKS = (
    Check("versions", lambda exam: Finding(set_up.versions())),
    Check("job", _job),
    Check("host", lambda exam: Finding(socket.gethostname())),
    Check("device", lambda exam: Finding(set_up.describe_device(exam.world.device))),
    Check("settings", lambda exam: Finding(set_up.settings())),
    *(Check(name, partial(_backend, name)) for name in BACKENDS),
    Check("link", _link, _has_ring),
    Check("ring of {size}", partial(_ring, **_RING), _has_ring),
    Check("gather", partial(_ring, **_GATHER), _has_ring),
    Check("head split", _head_split, lambda exam: exam.head_split > 1),
    Check("speed", _speed, _has_ring),
    Check("peer ring", _peer_ring, _has_ring),
    Check("peer gather", partial(_ring, **_GATHER, peer_memory=True), _has_peers),
    Check(
        "peer split",
        partial(_head_split, peer_memory=True),
        lambda exam: _has_peers(exam) and exam.head_split > 1,
    ),
    Check("transport", _transport, _has_peers),
)
