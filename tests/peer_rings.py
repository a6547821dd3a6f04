"""What each rank of a ring with peer memory runs: the bodies of the CPU and the GPU tests."""

import itertools
import os
import random
import signal
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from oracle import draw, error, results
from ring_attention import Ring, attention
from ring_attention.local_ranks import LocalRanks
from ring_attention.planning import machine
from ring_attention.transport import LostPeerError, connect
from ring_attention.transport.peer import joining, self_test
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.memory import PeerMemory
from rings import CHUNKS, LAYOUTS, STRATEGIES, check_cases, chunked, in_halves, make_ring, pause

MASKS = ("full", "causal", "window", "holes", "documents", "everything", "forests with images")


WHOLE_SELF_TEST = {"BYTES": self_test.BYTES, "ROUNDS": self_test.ROUNDS}


def short_self_test():
    return mock.patch.multiple(self_test, BYTES=2**18, ROUNDS=2)


@contextmanager
def peer_group(like, *, seconds=30, node_size=None, backend=None, destroy=True, **stand_in):
    """A new group of all ranks. On the CPU, its driver is a stand-in."""
    engine = CopyEngine
    if like["device"] == "cpu":
        from support.host_engine import HostEngine

        engine = partial(HostEngine, **stand_in)
    node = dist.get_rank() // (node_size or dist.get_world_size())
    connect(None).agree("making a group", {})
    group = dist.new_group(timeout=timedelta(seconds=seconds), backend=backend)
    nodes = mock.patch.multiple(joining, CopyEngine=engine, node_name=lambda: f"node {node}")
    with nodes, short_self_test():
        yield group
    if destroy:
        dist.destroy_process_group(group)


def memory_of(group, like):
    return connect(group).network(torch.empty(0, device=like["device"]).device, peer_memory=True)


def _spreads():
    size = dist.get_world_size()
    splits = {size, 2 if size % 2 == 0 else size}
    return [
        *({"strategy": x, "head_split": 1} for x in STRATEGIES),
        *({"head_split": x} for x in sorted(splits)),
    ]


def _heads(like, spread):
    """The cases have four heads on two, which only a split of two divides."""
    width = spread.get("head_split", 1)
    return like if width <= 2 else {**like, "heads": 2 * width, "kv_heads": width}


def _check(names, layout, n, like, group, **spread):
    drop = ["softcap", "sinks"] if spread.get("head_split", 1) > 2 else ["softcap"]
    how = {"group": group, "peer_memory": True, "drop": drop}
    check_cases(names, layout, n, _heads(like, spread), **how, **spread)


def check_everything(n, like, stride, **setting):
    """Every layout and strategy, with every `stride`-th mask in turn, against float64."""
    with peer_group(like, **setting) as group:
        for turn, (strategy, layout) in enumerate(itertools.product(STRATEGIES, LAYOUTS)):
            _check(
                MASKS[turn % stride :: stride],
                layout,
                n,
                like,
                group,
                strategy=strategy,
                head_split=1,
            )
        for spread in _spreads()[2:]:
            _check(["everything"], "owners", n, like, group, **spread)
            with in_halves():
                _check(["holes"], "zigzag", n, like, group, **spread)
                if spread["head_split"] == 2:
                    _check(["causal"], "zigzag", n, {**like, "kv_heads": 4}, group, **spread)
        for turn, by in enumerate(CHUNKS):
            name = ("holes", "documents", "forests with images")[turn % 3]
            with chunked(by):  # A call is registered once, so each schedule needs its own length.
                _check([name], "balanced", n + 1 + turn, like, group, **_spreads()[1])
        # Only the first two ranks have anything to exchange.
        size = dist.get_world_size()
        documents = [0, *range(2 * n, (size + 1) * n, n)]
        ring = Ring(size * n, group, layout="contiguous", cu_seqlens=documents, peer_memory=True)
        _assert_as_on_one_device(ring, draw(n=size * n, kv_heads=2, **like), cu_seqlens=documents)
        _check(["causal"], "zigzag", n, like, group)


def _shards(ring, tensors):
    return [ring.shard(x).requires_grad_() for x in tensors]


def _both_passes(leaves, **options):
    out = attention(*leaves, causal=True, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, leaves[0].detach())


def _assert_as_on_one_device(ring, tensors, **options):
    whole = _both_passes([x.clone().requires_grad_() for x in tensors], **options)
    for x, expected in zip(_both_passes(_shards(ring, tensors), ring=ring), whole, strict=True):
        assert error(x, ring.shard(expected)) < 40 * torch.finfo(x.dtype).eps ** 1.5 + 1e-5


def check_against_the_groups_own_transport(n, like, **setting):
    with peer_group(like, **setting) as group:
        for spread in _spreads():
            tensors = draw(n=n, **{"kv_heads": 2, **_heads(like, spread)})
            rings = [Ring(n, group, peer_memory=x, **spread) for x in (False, True)]
            theirs, ours = (
                results(
                    partial(attention, causal=True, return_lse=True), *_shards(x, tensors), ring=x
                )
                for x in rings
            )
            assert all(error(ours[name], theirs[name]) < 5e-3 for name in ours)


@contextmanager
def _delaying(memory, late):
    """Make copies or kernels late, and fill the shared buffers with NaN before each pass."""
    engine, begin, start = memory.engine, memory.begin_pass, memory.start
    on_gpu, milliseconds = engine.device.type == "cuda", 1 + memory.rank % 3

    def begin_pass(name):
        begin(name)
        for buffer in memory.buffers.own.values():
            buffer.fill_(0xFF)

    def late_kernels(*arguments):
        wait = start(*arguments)
        pause(on_gpu, milliseconds)
        return wait

    def late_copy(*arguments, copy=engine._copy):
        stream = arguments[-1]
        if on_gpu:
            with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
                pause(on_gpu, milliseconds)
        else:
            engine.stand_in._put(stream, partial(pause, on_gpu, milliseconds))
        return copy(*arguments)

    patch = (memory, "start", late_kernels) if late == "kernels" else (engine, "_copy", late_copy)
    with mock.patch.object(memory, "begin_pass", begin_pass), mock.patch.object(*patch):
        yield


def check_delayed(n, like, **setting):
    in_lanes = mock.patch.object(machine, "_LEAST_BYTES_IN_LANES", 1)
    with peer_group(like, **setting) as group, in_lanes:
        for late, spread in itertools.product(("copies", "kernels"), _spreads()[:3]):
            with _delaying(memory_of(group, like), late), chunked("keys"):
                _check(["holes"], "zigzag", n, like, group, **spread)
        for late in ("copies", "kernels"):
            with _delaying(memory_of(group, like), late), chunked("mixed"):
                _check(["holes"], "zigzag", n + 1, like, group, **_spreads()[1])


def check_one_rank_running_ahead(n, like, **setting):
    """Rank 0 only sends, and queues its calls while the others sleep. No host waits for another."""
    with peer_group(like, **setting) as group:
        memory = memory_of(group, like)
        for strategy in STRATEGIES:
            how = {"layout": "contiguous", "strategy": strategy, "head_split": 1, "check": False}
            ring = Ring(n, group, peer_memory=True, **how)
            q, k, v = _shards(ring, draw(n=n, kv_heads=2, **like))
            layers = [(q, k, (v * (index + 1)).detach().requires_grad_()) for index in range(4)]
            in_step = [_both_passes(leaves, ring=ring) for leaves in layers]
            in_step[-1][0].cpu()
            turns = memory.node.hosts.checks, connect(group).checks
            time.sleep(0.4 * (ring.rank > 0))
            began = time.monotonic()
            ahead = [_both_passes(leaves, ring=ring) for leaves in layers]
            assert not q.is_cuda or time.monotonic() - began < 0.3
            assert turns == (memory.node.hosts.checks, connect(group).checks)
            for (out, *grads), (expected, *exact) in zip(ahead, in_step, strict=True):
                assert torch.equal(out, expected)
                assert all(error(x, y) < 5e-3 for x, y in zip(grads, exact, strict=True))


def check_many_calls(calls, kinds, longest, like, **setting):
    """`calls` on `kinds` rings of any length, with no check and no wait for the device."""
    with peer_group(like, **setting) as group:
        generator, known, began = random.Random(0), {}, time.monotonic()
        wrong = torch.zeros((), device=like["device"])
        for call in range(calls):
            kind = generator.randrange(1 + min(call // 2, kinds - 1))
            if kind not in known:
                n, spread = (
                    generator.randint(24, 24 + longest * kind // kinds),
                    generator.choice(_spreads()),
                )
                layout = generator.choice(LAYOUTS[:4])
                ring = make_ring(n, layout, group, peer_memory=True, check=False, **spread)
                tensors = draw(n=n, **{"kv_heads": 2, **_heads(like, spread)})
                _assert_as_on_one_device(ring, tensors)
                leaves = _shards(ring, tensors)
                known[kind] = ring, leaves, _both_passes(leaves, ring=ring)
            # A power of two scales the results exactly, and tells this call from the last.
            (ring, (q, k, v), (out, _, dk, _)), gain = known[kind], 2.0 ** (call % 7 - 3)
            leaves = q, k, (gain * v).detach().requires_grad_()
            if call % 4:
                found = attention(*leaves, causal=True, ring=ring).detach()
            else:
                found, _, found_dk, _ = _both_passes(leaves, ring=ring)
                wrong += ~((found_dk / gain - dk).norm() <= 1e-2 * dk.norm())
            wrong += (found != gain * out).any()
            if (call + 1) % 500 == 0 and ring.rank == 0:
                print(
                    f"{call + 1} calls, {wrong:.0f} wrong, {time.monotonic() - began:.0f} s",
                    flush=True,
                )
        assert not wrong


def check_growth_and_freeing(n, like, **setting):
    def threads():
        return sum(x.name == "ring_attention peers" for x in threading.enumerate())

    before = threads()
    with peer_group(like, **setting) as group:
        memory, held, kept = memory_of(group, like), [], []
        for batch in (1, 1, 64, 1, 64):
            ring = Ring(n, group, strategy="ring", peer_memory=True)
            leaves = _shards(ring, draw(n=n, kv_heads=4, **{**like, "batch": batch, "d": 64}))
            with torch.inference_mode():  # Its views of the slots must serve training too.
                attention(*leaves, causal=True, ring=ring)
            found = _both_passes(leaves, ring=ring)
            kept.append((found, [x.clone() for x in found]))
            held.append(memory.buffers.nbytes)
        assert 0 < held[0] == held[1] < held[2] == held[3] == held[4]
        assert threads() == before + 1
    assert (memory.buffers.nbytes, threads()) == (0, before)
    for found, copies in kept:  # No result lay in a slot, which later calls reused, or is now gone.
        assert all(map(torch.equal, found, copies))
    with pytest.raises(RuntimeError, match="destroyed"):
        attention(*leaves, causal=True, ring=ring)


def check_self_test(like, sizes, **setting):
    """It takes all lanes and keeps no memory. It also sees a wait that is skipped just once."""
    transfer, lanes = CopyEngine.transfer, []

    def counted(engine, *arguments):
        lanes.append(len(arguments[3]))
        return transfer(engine, *arguments)

    def hasty(engine, number, *arguments):
        if number != sizes["ROUNDS"] // 2:
            return transfer(engine, number, *arguments)
        time.sleep(0.3 * (dist.get_rank() == 1))
        wait = transfer(engine, number, *arguments)
        return wait if dist.get_rank() else lambda: None

    with peer_group(like, **setting) as group, mock.patch.multiple(self_test, **sizes):
        refusal = pytest.raises(ValueError, match="other bytes arrived than were sent, in")
        with mock.patch.object(CopyEngine, "transfer", hasty), refusal:
            memory_of(group, like)
        with mock.patch.object(CopyEngine, "transfer", counted):
            assert memory_of(group, like).buffers.nbytes == 0
    assert lanes == [machine.COPY_LANES] * sizes["ROUNDS"]


def check_beside_fsdp(n, like, **setting):
    """Layers whose weights are gathered, and whose gradients are scattered, around each pass."""
    device, dtype, d = like["device"], like["dtype"], like["d"]

    class Layer(torch.nn.Linear):
        def forward(self, x, ring):
            q, k, v = super().forward(x).unflatten(2, (8, d)).split([4, 2, 2], dim=2)
            return x + attention(q, k, v, causal=True, ring=ring).flatten(2)

    class Model(torch.nn.Sequential):
        def forward(self, x, ring):
            for layer in self:
                x = layer(x, ring)
            return x

    def gradients(ring):
        torch.manual_seed(0)
        model = Model(*(Layer(4 * d, 8 * d, device=device, dtype=dtype) for _ in range(3)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        x = ring.shard(torch.randn(1, n, 4 * d, device=device, dtype=dtype))
        for _ in range(2):
            model(x, ring).float().square().mean().backward()
        return [layer.weight.grad.to_local() for layer in model]

    with peer_group(like, **setting) as group:
        mesh = DeviceMesh.from_group(group, device)
        ours, theirs = (
            gradients(Ring(n, group, strategy="ring", peer_memory=x)) for x in (True, False)
        )
    assert all(error(x, y) < 2e-2 for x, y in zip(ours, theirs, strict=True))


def check_lost_rank(how, n, like, seconds, **setting):
    """The last rank is `"killed"`, `"raises"` or `"stalls"` in a pass. Returns the others' wait."""
    with peer_group(like, seconds=seconds, backend="gloo", destroy=False, **setting) as group:
        ring = Ring(n, group, strategy="ring", peer_memory=True, check=False)
        leaves = _shards(ring, draw(n=n, kv_heads=2, **like))
        first = attention(*leaves, ring=ring).cpu()
        start, posts = PeerMemory.start, itertools.count()

        def fault(*arguments):
            if next(posts) == min(ring.size - 2, 1):
                time.sleep(0.2)
                if how == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(seconds + 3 if how == "stalls" else 0)
                raise MemoryError
            return start(*arguments)

        if ring.rank == ring.size - 1:
            with mock.patch.object(PeerMemory, "start", fault), pytest.raises(MemoryError):
                attention(*leaves, ring=ring)
            return None
        began = time.monotonic()
        try:
            out = attention(*leaves, ring=ring).cpu()
        except (RuntimeError, ValueError) as failure:
            assert "lost a peer" in str(failure) or "assert" in str(failure).lower()  # noqa: PT017
        else:  # A rank that had all its blocks by then may finish, and must be right.
            assert torch.equal(out, first)
        with pytest.raises((RuntimeError, ValueError), match=r"(?i)peer|rank|assert"):
            attention(*leaves, ring=ring).cpu()
        waited = time.monotonic() - began
        with pytest.raises(LostPeerError):
            attention(*leaves, ring=ring)
        return waited


def forked_ranks(setup=None):
    """A pool on gloo for tests that lose a rank, since its processes are replaced in a moment."""
    return LocalRanks(setup=setup, preload=["torch._dynamo", "torch.distributed.fsdp", "pytest"])
