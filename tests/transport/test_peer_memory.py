"""Peer memory among real processes, over a stand-in for the CUDA driver."""

import os
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import peer_rings
from oracle import check_ring, draw
from peer_rings import forked_ranks, memory_of, peer_group
from ring_attention import Ring, attention
from ring_attention.transport.peer import memory as peer_memory
from ring_attention.transport.peer import self_test
from ring_attention.transport.peer.copy_engine import CopyEngine
from rings import check_cases
from support.stand_ins import run_threads

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs /proc")

LIKE = {"device": "cpu", "dtype": torch.float32, "d": 8}
N = 45


@pytest.mark.parametrize(
    ("size", "setting"),
    [
        (2, {"one_queue": True}),
        (3, {"jitter": 1e-3}),
        (4, {"node_size": 2}),
        (4, {"node_size": 3, "one_queue": True}),
    ],
)
def test_every_layout_strategy_and_mask(ranks, size, setting):
    ranks.run(size, peer_rings.check_everything, N, LIKE, 7, **setting)


def test_it_agrees_with_the_groups_own_transport_to_rounding(ranks):
    ranks.run(4, peer_rings.check_against_the_groups_own_transport, N, LIKE)


def test_late_copies_and_late_kernels_change_nothing(ranks):
    ranks.run(4, peer_rings.check_delayed, N, LIKE)


def test_one_rank_may_run_ahead(ranks):
    ranks.run(4, peer_rings.check_one_rank_running_ahead, N, LIKE)


def test_beside_fsdp(ranks):
    ranks.run(4, peer_rings.check_beside_fsdp, N, LIKE, one_queue=True)


def _nothing_travels():
    with peer_group(LIKE, seconds=5) as group:
        # A rank with one launch needs no workspace. One with no token runs its program.
        for counts, head_split in (((9, 0, 9, 9), 1), ((0, 0, 9, 9), 2)):
            owners = torch.arange(4).repeat_interleave(torch.tensor(counts))
            n = len(owners)
            documents = list(range(0, n + 1, 9 * head_split))
            options = {"layout": owners, "cu_seqlens": documents, "head_split": head_split}
            ring = Ring(n, group, peer_memory=True, **options)
            check_ring(ring, *draw(n=n, kv_heads=2, **LIKE), causal=True, cu_seqlens=documents)
        _call(Ring(N, group, peer_memory=True))


def test_a_call_in_which_no_key_travels(ranks):
    ranks.run(4, _nothing_travels)


def _many_calls():
    with mock.patch.object(peer_memory, "_REGISTRATIONS", 5):
        peer_rings.check_many_calls(60, 10, 100, LIKE, jitter=2e-4)


def test_calls_of_more_shapes_than_stay_registered(ranks):
    ranks.run(3, _many_calls)


def _refused_between_registered_calls():
    with mock.patch.object(peer_memory, "_REGISTRATIONS", 2), peer_group(LIKE, seconds=5) as group:
        ring = Ring(N, group, peer_memory=True)
        first, _ = (_call(ring, scale=scale) for scale in (1, 2))
        with pytest.raises(ValueError, match="disagree on scale"):
            _call(ring, scale=1 + dist.get_rank())
        _call(ring, scale=3)
        assert torch.equal(_call(ring, scale=1), first)


def test_ranks_drop_the_same_registration_after_a_refused_call(ranks):
    ranks.run(2, _refused_between_registered_calls)


def test_slots_grow_are_reused_and_go_with_the_group(ranks):
    ranks.run(3, peer_rings.check_growth_and_freeing, N, LIKE)


def _call(ring, **options):
    leaves = map(ring.shard, draw(n=N, kv_heads=2, **LIKE))
    return attention(*leaves, ring=ring, **options)


def _disagreements():
    with peer_group(LIKE) as group:
        rank = dist.get_rank()
        with pytest.raises(ValueError, match=r"peer_memory \(False on ranks 0, 2; True on rank 1"):
            _call(Ring(N, group, peer_memory=rank == 1))
        ring = Ring(N, group, peer_memory=True)
        first = _call(ring)
        for _ in range(2):  # Rank 0 has its registration and has begun, and the others have none.
            with pytest.raises(ValueError, match="disagree on causal"):
                _call(ring, causal=rank > 0)
            memory_of(group, LIKE)._numbered += 2**32 - 3  # Counters of 32 bits would wrap.
            assert torch.equal(_call(ring), first)
        with pytest.raises(ValueError, match="kv_ring has peer_memory=True"):
            _call(Ring(N, group), kv_ring=ring)


def test_a_refused_call_leaves_the_ranks_in_step(ranks):
    ranks.run(3, _disagreements)


def _unusable():
    faults = {
        "register": (RuntimeError("no"), "Rank 1 could not share host memory with its node: no"),
        "allocate": (RuntimeError("full"), "Rank 1 could not allocate memory for its peers: full"),
        "attach": (RuntimeError("no access"), "Rank 1 could not attach its peers' memory: no acc"),
        "_copy": (lambda *_: (0,), "could not pass known data to its peers: other bytes arrived"),
        "transfer": (RuntimeError("no"), "could not pass known data to its peers"),
    }
    with peer_group(LIKE) as group:
        for method, (fault, message) in faults.items():
            faulty = mock.patch.object(CopyEngine, method, side_effect=fault)
            refusal = pytest.raises(ValueError, match=f"cannot be used here.*{message}")
            with faulty if dist.get_rank() == 1 else nullcontext(), refusal:
                _call(Ring(N, group, peer_memory=True))
        for name, value in (("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC")):
            with (
                mock.patch.dict(os.environ, {name: value} if dist.get_rank() == 1 else {}),
                pytest.raises(ValueError, match=f"Rank 1 could not open its GPU: {name}={value}"),
            ):
                _call(Ring(N, group, peer_memory=True))
        for peers in (False, True):
            check_cases(["causal"], "zigzag", N, LIKE, group=group, peer_memory=peers)
    with pytest.raises(ValueError, match="its tensors are on cpu, which is no NVIDIA GPU"):
        _call(Ring(N, peer_memory=True))


def test_if_one_rank_cannot_use_it_all_say_why_and_the_group_goes_on(ranks):
    ranks.run(3, _unusable)


@pytest.mark.parametrize("size", [2, 3])
def test_the_self_test_takes_all_lanes_and_sees_one_early_read(ranks, size):
    ranks.run(size, peer_rings.check_self_test, LIKE, {"BYTES": 17 * 2**20, "ROUNDS": 6})


def _stuck_copy():
    def stuck(engine, target, source, nbytes, stream):
        return engine.stand_in._put(stream, threading.Event().wait)

    with peer_group(LIKE) as group, mock.patch.object(self_test, "DEADLINE", 0.5):
        hanging = mock.patch.object(CopyEngine, "_copy", stuck)
        refusal = pytest.raises(ValueError, match=r"did not end in 0.5 s.* restart the job")
        with hanging if dist.get_rank() == 1 else nullcontext(), refusal:
            _call(Ring(N, group, peer_memory=True))


def test_a_copy_that_hangs_ends_the_self_test_on_all_ranks():
    with forked_ranks() as ranks:
        ranks.run(2, _stuck_copy, deadline=20)


@pytest.mark.parametrize(
    ("how", "timeout", "one_queue"),
    [("raises", 20, False), ("killed", 20, True), ("stalls", 3, False)],
)
def test_the_others_raise_when_a_rank_is_lost_in_a_pass(how, timeout, one_queue):
    options = {"last_dies": how != "raises", "one_queue": one_queue}
    with forked_ranks() as ranks:
        *waits, _ = ranks.run(3, peer_rings.check_lost_rank, how, N, LIKE, timeout, **options)
    assert max(waits) < 4.5


def _aborted_beside_a_stalled_rank():
    with peer_group(LIKE, seconds=60, destroy=False) as group:
        ring = Ring(N, group, peer_memory=True, check=False)
        _call(ring)
        if ring.rank == 1:
            threading.Event().wait()
        threading.Timer(0.2, group.abort).start()
        with pytest.raises(ValueError, match="lost a peer"):
            _call(ring)


def test_an_abort_ends_the_wait_for_a_stalled_rank():
    with forked_ranks() as ranks:
        ranks.run(2, _aborted_beside_a_stalled_rank, last_dies=True, deadline=20)


@pytest.mark.parametrize("crashed", [False, True])
def test_a_process_that_ends_well_waits_for_its_last_copies(monkeypatch, crashed):
    memory = mock.Mock(_process=peer_memory.os.getpid(), _queued=1)
    memory.node.timeout, memory.watchdog.pending = 60, ["an exchange"]
    monkeypatch.setattr(peer_memory, "_CLOSING", 0)
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    monkeypatch.setattr(sys, "last_value", RuntimeError(), raising=False)
    if not crashed:
        monkeypatch.delattr(sys, "last_value")
    sending = threading.Timer(60 if crashed else 0.1, memory.watchdog.pending.clear)
    sending.start()
    peer_memory.PeerMemory.close(memory)
    sending.cancel()
    assert bool(memory.watchdog.pending) == crashed


def _flags_of_the_waits(can_flush):
    from support.host_engine import HostDriver

    def ability(self, attribute, device):
        return 0, can_flush or "FLUSH" not in attribute.name

    with mock.patch.object(HostDriver, "cuDeviceGetAttribute", ability), peer_group(LIKE) as group:
        memory = memory_of(group, LIKE)
        with mock.patch.object(memory, "start", wraps=memory.start) as start:
            _call(Ring(N, group, peer_memory=True, strategy="gather", head_split=1))
        exchange = start.call_args.args[0]
        shakes = exchange.before, exchange.after
        return [[x.waitValue.flags for x in shake.operations] for shake in shakes]


@pytest.mark.parametrize("can_flush", [False, True])
def test_a_gpu_that_can_flush_does_so_once_all_data_has_come(ranks, can_flush):
    flush = can_flush << 30  # CU_STREAM_WAIT_VALUE_FLUSH, which other GPUs refuse.
    assert ranks.run(3, _flags_of_the_waits, can_flush) == [[[0, 0, 0], [0, 0, flush]]] * 3


def test_the_keyword_is_honoured_or_refused():
    q, k, v = draw(n=N, **LIKE)
    assert torch.equal(attention(q, k, v, ring=Ring(N, peer_memory=True)), attention(q, k, v))
    with pytest.raises(TypeError, match="Pass True or False"):
        Ring(N, peer_memory="no")
    with pytest.raises(ValueError, match="a Threaded has none"):
        run_threads(2, lambda transport: Ring(N, transport, peer_memory=True))
