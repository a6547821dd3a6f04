"""What `ring-attention check` finds out about a set-up."""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ring_attention.cli.ring_speed import likely_cause, mean_seconds, time_ring
from ring_attention.functional import attention
from ring_attention.launch import World
from ring_attention.ring import Ring
from ring_attention.transport import Transport, connect
from ring_attention.transport.errors import DisagreementError
from ring_kernels.choice import BACKENDS, unsupported_reason
from ring_kernels.contract import Features

_HEAD_SIZE = 128
_TOKENS = 16384  # On each GPU of a timed ring. NVLink and 400 Gb/s should both hide behind that.
# Transports differ most on shorter shards. Ranks that share a GPU also share its memory and time.
_TRANSPORT_TOKENS, _SHARED_GPU_TOKENS, _CPU_TOKENS = 8192, 512, 128
_CLEAR_GAIN = 0.98  # Peer memory is advised if it takes less than this share of the group's time.
_SHARDS_ALONE = 2
_SECONDS = 0.2  # For each timing.
_LIMITS = {torch.bfloat16: 5e-3, torch.float32: 1e-5}  # bf16's rounding alone gives 2.4e-3.


class Finding(NamedTuple):
    """One line of the report."""

    subject: str
    text: str
    fault: bool = False


def examine(world: World) -> Iterator[Finding]:
    """This rank's findings. All ranks of `world` must go through them together."""
    device = world.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    yield Finding("versions", _versions())
    yield Finding("device", _device(device))
    for name in BACKENDS:
        try:
            if reason := unsupported_reason(name, device, Features(dtype, _HEAD_SIZE, _HEAD_SIZE)):
                finding = Finding(name, f"unavailable: {reason}")
            else:
                finding = _accuracy(name, name, None, device, dtype)
        except Exception as error:
            finding = Finding(name, f"{type(error).__name__}: {error}", fault=True)
        yield finding
    if world.size > 1:
        ring = Ring(64 * world.size + 3, strategy="ring")
        yield _accuracy(f"ring of {world.size}", "auto", ring, device, dtype)
        yield Finding("link", f"{min(world.gather(_link_speed(device))) / 1e9:.3g} GB/s at worst")
        if shared := _shares_a_gpu(world):
            yield Finding("speed", "not measured: ranks share a GPU, and so take turns on it")
        else:
            yield from _speed(world, dtype)
        yield from _peer_memory(world, dtype, shared)


def _versions() -> str:
    def version(package: str) -> str:
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return f"{package} not installed"

    packages = version("ring-attention"), f"torch {torch.__version__}", version("triton")
    return ", ".join([*packages, f"Python {platform.python_version()}"])


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name(device)}, {toolkit}"


def _accuracy(
    subject: str, backend: str, ring: Ring | None, device: torch.device, dtype: torch.dtype
) -> Finding:
    """A causal forward and backward pass, against PyTorch's attention in float64."""
    generator, length = torch.Generator().manual_seed(0), 387 if ring is None else ring.seq_len
    q, k, v, dout = whole = [
        torch.randn(1, length, heads, _HEAD_SIZE, generator=generator).to(dtype)
        for heads in (2, 1, 1, 2)
    ]
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    q, k, v = (x.transpose(1, 2) for x in wide)
    out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    exact = out, *torch.autograd.grad(out, wide, dout.double())

    *own, dout = (x.to(device) if ring is None else ring.shard(x).to(device) for x in whole)
    q, k, v = (x.requires_grad_() for x in own)
    out = attention(q, k, v, causal=True, ring=ring, backend=backend)
    found = [x.detach() for x in (out, *torch.autograd.grad(out, (q, k, v), dout))]
    if ring is not None:
        found = [ring.unshard(x) for x in found]

    errors = dict(zip(("out", "dq", "dk", "dv"), map(_error, found, exact), strict=True))
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    kind, limit = str(dtype).removeprefix("torch."), _LIMITS[dtype]
    fault = not all(error <= limit for error in errors.values())
    return Finding(subject, f"{kind} error {listed} (limit {limit:.0e})", fault)


def _error(x: Tensor, exact: Tensor) -> float:
    return float((x.cpu().double() - exact.detach()).norm() / exact.detach().norm())


def _speed(world: World, dtype: torch.dtype) -> Iterator[Finding]:
    """The efficiency and the overlap of a causal ring of all ranks, and why if they are poor."""
    device = world.device
    tokens = _TOKENS if device.type == "cuda" else _CPU_TOKENS
    make_call = partial(_timed_call, device, dtype)

    def on_ring(transport: Transport) -> Callable[[], object]:
        ring = Ring(tokens * world.size, transport, layout="zigzag", strategy="ring")
        return make_call(tokens, ring)

    # One device cannot hold a large ring's whole sequence, so its time is scaled from a few shards.
    shards = min(world.size, _SHARDS_ALONE)
    alone = mean_seconds(world, make_call(tokens * shards, None), _SECONDS)
    ideal = min(world.gather(alone)) * world.size / shards**2
    found = time_ring(world, on_ring, _SECONDS)
    efficiency = ideal / found.ring
    yield Finding(
        "speed",
        f"efficiency {efficiency:.2f} and overlap {found.overlap:.2f} at {tokens:,} tokens a rank: "
        f"{found.ring * 1e3:.1f} ms, with kernels alone {max(found.kernels) * 1e3:.1f} and "
        f"transfers alone {found.transfers * 1e3:.1f}",
    )
    if cause := likely_cause(found, efficiency, device):
        yield Finding("slow", f"probably because {cause}.")


def _peer_memory(world: World, dtype: torch.dtype, shares_a_gpu: bool) -> Iterator[Finding]:
    """Whether peer memory works here, and whether it is faster than the group's own transport."""
    device = world.device
    try:
        ring = Ring(64 * world.size + 3, peer_memory=True)
        accuracy = _accuracy("peer ring", "auto", ring, device, dtype)
    except DisagreementError as refused:  # All ranks raise it, and the group stays usable.
        yield Finding("peer ring", f"unavailable: {refused}")
        return
    yield accuracy
    if accuracy.fault:
        return
    tokens = _SHARED_GPU_TOKENS if shares_a_gpu else _TRANSPORT_TOKENS
    tokens = tokens if device.type == "cuda" else _CPU_TOKENS

    def seconds(peer_memory: bool) -> float:
        ring = Ring(tokens * world.size, layout="zigzag", peer_memory=peer_memory)
        call = _timed_call(device, dtype, tokens, ring)
        return max(world.gather(mean_seconds(world, call, _SECONDS)))

    group, peers = seconds(False), seconds(True)
    yield Finding(
        "transport",
        f"use peer_memory={peers < _CLEAR_GAIN * group}: {peers * 1e3:.1f} ms with it and "
        f"{group * 1e3:.1f} without, at {tokens:,} tokens a rank"
        + ". With a GPU for each rank, the answer may differ"
        * shares_a_gpu,
    )


def _timed_call(
    device: torch.device, dtype: torch.dtype, tokens: int, ring: Ring | None
) -> Callable[[], object]:
    """A causal forward and backward pass of a typical layer, on `tokens` of this rank."""
    heads = 32 if device.type == "cuda" else 4
    *leaves, dout = (
        torch.randn(1, tokens, count, _HEAD_SIZE, dtype=dtype, device=device).requires_grad_()
        for count in (heads, heads // 4, heads // 4, heads)
    )
    return lambda: torch.autograd.grad(attention(*leaves, causal=True, ring=ring), leaves, dout)


def _shares_a_gpu(world: World) -> bool:
    if world.device.type != "cuda":
        return False
    return (
        len(set(world.gather(str(torch.cuda.get_device_properties(world.device).uuid))))
        < world.size
    )


def _link_speed(device: torch.device) -> float:
    """Bytes a second to the next rank, while all ranks send."""
    transport, rounds = connect(None), 4
    size = 2**26 if device.type == "cuda" else 2**22
    outgoing, incoming = torch.zeros((2, size), dtype=torch.uint8, device=device)
    ahead, behind = ((transport.rank + step) % transport.size for step in (1, -1))

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            transport.exchange([(ahead, outgoing)], [(behind, incoming)])()
        incoming[0].item()  # Waits for the device.
        return time.perf_counter() - began

    seconds(1)
    return rounds * size / seconds(rounds)
