"""The check among real processes when a group is set up, used by threads, broken or destroyed."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from oracle import check_ring, draw
from ring_attention import Ring, attention
from ring_attention.compat import ring_flash_attn
from ring_attention.launch import launch
from ring_attention.transport import LostPeerError, connect
from ring_attention.transport.check.agreement import Terms
from ring_attention.transport.check.hosts import Hosts
from ring_kernels import reference

N = 24


def _new_group(seconds=60):
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=seconds))


def _identities():
    transport, terms = connect(_new_group()), Terms({"batch": 2})
    rank = transport.rank
    transport.begin("a pass", terms, {"call": 1})()
    with pytest.raises(ValueError, match=r"on call \(2 on ranks 0, 2; 3 on rank 1\)") as found:
        transport.begin("a pass", terms, {"call": 2 + rank % 2})()
    transport.fail(found.value)  # Nothing was sent, so the group is still sound.
    with pytest.raises(ValueError, match=r"what to run \(a pass on ranks 0, 1; a count on rank 2"):
        transport.gather("a count", 0) if rank == 2 else transport.agree("a pass", {})
    if rank == 0:
        transport.refuse(ValueError("no"))
    else:
        with pytest.raises(ValueError, match="rank 0 was refused: no"):
            transport.gather("a count", 0)
    assert transport.gather("a count", {"rank": rank}) == [{"rank": r} for r in range(3)]
    assert transport.checks == 5


def test_identities_are_compared_and_all_ranks_count_turns_alike(ranks):
    ranks.run(3, _identities)


def _announce_alone():
    transport = connect(_new_group())
    for _ in ("cold", "warm"):
        if transport.rank > 0:
            dist.barrier()  # Rank 0 gets there only if announcing does not block it.
        wait = transport.begin("a pass", Terms({}), {})
        if transport.rank == 0:
            dist.barrier()
        wait()


def test_announcing_waits_for_no_one(ranks):
    ranks.run(3, _announce_alone, deadline=40)


def _first_use_is_compiled():
    group = _new_group()

    def count(x):
        return x + sum(connect(group).gather("a count", len(x)))

    compiled = torch.compile(count, backend="eager")
    for _ in range(2):
        assert compiled(torch.zeros(2)).tolist() == [6, 6]
    assert connect(group).checks == 2


def test_a_group_may_first_be_used_in_compiled_code(ranks):
    ranks.run(3, _first_use_is_compiled)


def _unconnected(fault, where):
    group = _new_group(8)
    ring, store = Ring(N, group), group.get_group_store()
    with mock.patch(fault, side_effect=OSError) if ring.rank in where else contextlib.nullcontext():
        connect(group).agree("the set-up", {})
    assert connect(group)._hosts._relay is None
    check_ring(ring, *draw(n=N), causal=True)
    tensors = [ring.shard(x) for x in draw(n=N)]
    with pytest.raises(ValueError, match="True on rank 1"):
        attention(*tensors, ring=ring, causal=ring.rank == 1)
    with pytest.raises(ValueError, match="softcap is -1"):
        attention(*tensors, ring=ring, softcap=-1 if ring.rank == 2 else None)
    counts = []
    for _ in range(2):
        for _ in range(6):
            attention(*tensors, ring=ring)
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("socket.getaddrinfo", [0, 1, 2]),
        ("socket.create_server", [1]),
        ("socket.create_connection", [0]),
    ],
)
def test_hosts_that_cannot_connect_all_keep_to_the_store(ranks, fault, where):
    ranks.run(3, _unconnected, fault, where)


def _without_gloo():
    transport = connect(_new_group())
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0"):
        transport.agree("a pass", {})
    assert transport._hosts._relay is not None


def test_hosts_connect_where_gloo_finds_no_interface(ranks):
    ranks.run(3, _without_gloo)


def _two_threads():
    groups = [_new_group(), _new_group()]

    def work(index):
        time.sleep(0.3 * (index != dist.get_rank()))  # The ranks start them in opposite orders.
        group = groups[index]  # On a shared group, the threads' sums of gradients could cross.
        for _ in range(3):
            check_ring(Ring(N, group), *draw(n=N), causal=bool(index), group=group)

    with ThreadPoolExecutor(2) as pool:
        for done in [pool.submit(_as_thread, f"worker {i}", work, i) for i in range(2)]:
            done.result()


def _as_thread(name, function, *args):
    threading.current_thread().name = name
    return function(*args)


def test_two_threads_with_a_group_each(ranks):
    ranks.run(2, _two_threads, deadline=50)


def _fail_between_checks(warm):
    group = _new_group()
    transport, began = connect(group), time.monotonic()
    if warm:
        transport.agree("a pass", {})
    if transport.rank == 1:
        transport.fail(MemoryError("full"))
    words = r"because rank 1 failed inside an earlier call \(MemoryError: full\)"
    for _ in range(2):
        with pytest.raises(LostPeerError, match=words):
            transport.agree("a pass", {})
        with pytest.raises(LostPeerError, match=words):
            transport.raise_if_failed()
    assert time.monotonic() - began < 20
    check_ring(Ring(N, _new_group()), *draw(n=N))


@pytest.mark.parametrize("warm", [False, True])
def test_after_a_failure_every_rank_raises_and_a_new_group_works(ranks, warm):
    ranks.run(3, _fail_between_checks, warm)


def _fail_in_a_pass(failing):
    group = _new_group(100)
    ring = Ring(N, group, strategy="ring")
    tensors = [ring.shard(x) for x in draw(n=N)]
    attention(*tensors, ring=ring)
    began = time.monotonic()
    if ring.rank in failing:
        failure = mock.patch.object(reference, "forward", side_effect=MemoryError)
        with failure, pytest.raises(MemoryError):
            attention(*tensors, ring=ring)
    else:
        with pytest.raises(LostPeerError):
            attention(*tensors, ring=ring), attention(*tensors, ring=ring)
    dist.barrier()  # The ranks that failed live on.
    assert time.monotonic() - began < 30
    if len(failing) == ring.size:
        time.sleep(2.5)
        dist.barrier(group)


@pytest.mark.parametrize("failing", [[1], [0, 1, 2]])
def test_peers_of_a_failed_rank_do_not_wait_for_the_timeout(ranks, failing):
    ranks.run(3, _fail_in_a_pass, failing)


def _census():
    """How many threads and open files this process has, once that has settled."""
    time.sleep(0.2)
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]


def _destroyed_groups():
    counts = []
    for _ in range(3):
        group = _new_group()
        ring = Ring(N, group)
        attention(*(ring.shard(x) for x in draw(n=N)), ring=ring)
        assert connect(group) is connect(group) is not connect(None)
        watched = weakref.ref(group), weakref.ref(connect(group))
        dist.barrier()
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="has been destroyed"):
            watched[1]().agree("a pass", {})
        del group, ring
        gc.collect()
        assert [x() for x in watched] == [None, None]
        counts.append(_census())
    assert all(last <= first for first, last in zip(counts[0], counts[-1], strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_outlives_a_destroyed_group(ranks):
    ranks.run(3, _destroyed_groups)


def _compat_in_two_worlds(folder):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    for name in ("first", "second"):
        dist.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=4)
        made, make = [], dist.new_subgroups_by_enumeration

        def watch(*args, made=made, make=make, **kwargs):
            groups = make(*args, **kwargs)
            made.append(weakref.ref(groups[0]))
            return groups

        with mock.patch.object(dist, "new_subgroups_by_enumeration", watch):
            for size in (2, 4, 2):
                ring_flash_attn(*draw(n=8), ring_reduce_col=True, ring_size=size)
        made.append(weakref.ref(dist.group.WORLD))
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()
        assert [group() for group in made] == [None, None]


def test_compat_keeps_no_group_of_a_destroyed_world(ranks, tmp_path):
    try:
        ranks.run(4, _compat_in_two_worlds, tmp_path)
    finally:
        ranks.leave()


def _python(*args, **options):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, args)], env=environment, **streams, **options
    )


def _stopped_store(host_pid, port):
    """One group has made a check, and one has not, when the store's host is stopped."""
    rank, timeout = dist.get_rank(), timedelta(seconds=3)
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    warm, cold = (connect(dist.new_group(timeout=timeout)) for _ in range(2))
    dist.barrier()
    warm.agree("a pass", {})
    dist.barrier()
    if rank == 0:
        os.kill(host_pid, signal.SIGSTOP)
        time.sleep(0.1)
    dist.barrier()
    for _ in range(20):
        warm.agree("a pass", {})
    with pytest.raises(ValueError, match="1 on rank 1"):
        warm.agree("a pass", {"batch": rank})
    began = time.monotonic()
    with pytest.raises(LostPeerError, match="The store does not answer"):
        cold.agree("a pass", {})
    assert time.monotonic() - began < 10
    if rank == 0:
        began = time.monotonic()
        with pytest.raises(LostPeerError, match=r"in vain for rank 1\."):
            warm.agree("a pass", {})
        assert time.monotonic() - began < 8
    dist.barrier()


def test_a_stopped_store_is_not_needed_when_warm_and_not_waited_for_when_cold(ranks):
    serve = (
        "import sys, torch.distributed as dist;"
        "store = dist.TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False);"
        "print(store.port, flush=True); sys.stdin.read()"
    )
    with _python("-c", serve, stdin=subprocess.PIPE) as host:
        try:
            port = next(int(line) for line in host.stdout if line.strip().isdigit())
            ranks.run(2, _stopped_store, host.pid, port, deadline=60)
        finally:
            ranks.close()
            host.kill()


def _first_attempt_loses_a_rank():
    """A job for torchrun. In its first attempt, rank 1 dies while rank 0 is in its first check."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with launch("cpu", timedelta(seconds=30)) as world:
        # Without `launch`, a group's keys are the same in every attempt.
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=30)))
        hosts = Hosts(dist.ProcessGroup(store, rank, size))
        if (attempt, rank) == (0, 1):
            time.sleep(0.5)
            os._exit(1)
        print(f"rank {rank} heard {hosts.gather('a count', attempt)}.", flush=True)
        check_ring(Ring(N), *draw(n=N))
        if world.rank == 0:  # A refusal that no one answers must not spoil the exit.
            connect(None).refuse(ValueError("no"))


def test_torchrun_restarts_after_a_rank_died_before_its_first_call():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with _python(*torchrun.split(), "--max-restarts", 1, __file__) as job:
        try:
            output, _ = job.communicate(timeout=200)
        finally:
            job.terminate()
    assert job.returncode == 0, output
    assert all(f"rank {rank} heard [1, 1]." in output for rank in range(2)), output


if __name__ == "__main__":
    _first_attempt_loses_a_rank()


def _destroyed_with_the_collector_off(spread):
    gc.disable()
    try:
        group = torch.distributed.new_group()
        ring, alive = Ring(16, group, **spread), weakref.ref(group)
        x = ring.shard(torch.ones(1, 16, 2, 8)).requires_grad_()
        ring.unshard(attention(x, x, x, causal=True, ring=ring)).sum().backward()
        torch.distributed.destroy_process_group(group)
        del group, ring, x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "spread", [{"strategy": "ring"}, {"strategy": "gather"}, {"head_split": 2}]
)
def test_a_destroyed_group_is_freed_at_once_and_not_in_a_forked_worker(ranks, spread):
    ranks.run(2, _destroyed_with_the_collector_off, spread)
