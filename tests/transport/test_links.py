"""The life of the ring's own NCCL communicators, among real processes but with NCCL mocked."""

import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_attention import groups
from ring_attention.local_ranks import LocalRanks
from ring_attention.planning.machine import CHANNELS, Machine
from ring_attention.planning.program import Manner
from ring_attention.transport import LostPeerError, Transport, connect, hardware
from ring_attention.transport import nccl as nccl_module
from rings import in_nodes_of

GPU = torch.device("cuda", 0)

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs PyTorch with NCCL")


@contextmanager
def _mock_nccl(node_size=4, name="nccl"):
    """A new group that seems to be on NCCL, and the list of the backends that are made for it."""
    group, made = dist.new_group(timeout=timedelta(seconds=37)), []
    real = dist.ProcessGroupNCCL  # The mocks have only its members, and take its real options.

    def make(store, rank, size, options):
        made.append(mock.Mock(real, store=store, place=(rank, size), options=options))
        return made[-1]

    nccl = mock.Mock(real, side_effect=make, Options=real.Options)
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", nccl),
        mock.patch.object(dist, "get_backend_config", return_value=f"cuda:{name}"),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(2**40, 2**40)),
        mock.patch.object(
            nccl_module, "torch", mock.Mock(wraps=torch, empty=lambda *_, **__: "nothing")
        ),
        in_nodes_of(node_size),
    ):
        yield group, made


def _opened_and_destroyed(failed):
    with _mock_nccl(node_size=2) as (group, made):
        transport, rank = connect(group), dist.get_rank()
        for _ in range(2):
            assert transport.open(GPU).nodes == (0, 0, 1, 1)
            transport.open(GPU, within_nodes=True)
        assert [x.place for x in made] == [(rank, 4), (rank % 2, 2)]
        assert {x.options.config.max_ctas for x in made} == {CHANNELS}
        assert {x.options._timeout for x in made} == {timedelta(seconds=37)}
        for backend in made:  # Its members, and no others, meet in its store.
            backend.store.add("members", 1)
        connect(None).agree("counting", {})
        assert [x.store.add("members", 0) for x in made] == [4, 2]

        if failed:
            transport.fail(MemoryError())
        assert not any(x.abort.called or x.shutdown.called for x in made)
        dist.destroy_process_group(group)
        assert [(x.abort.called, x.shutdown.called) for x in made] == [(failed, not failed)] * 2


@pytest.mark.parametrize("failed", [False, True])
def test_communicators_have_their_groups_timeout_and_end_with_it(ranks, failed):
    ranks.run(4, _opened_and_destroyed, failed)


def _opened_on(name):
    with _mock_nccl(name=name) as (group, made):
        connect(group).open(GPU)
        dist.destroy_process_group(group)
        return len(made)


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy", "nccl-legacy"])
def test_every_kind_of_nccl_group_gets_a_communicator(ranks, name):
    assert ranks.run(4, _opened_on, name) == [1] * 4


@pytest.mark.parametrize(
    ("end", "calls"),
    [
        ("destroyed", ["synchronize", "shutdown"]),
        ("destroyed, failed", ["synchronize", "abort"]),
        ("destroyed, faulted", ["synchronize", "abort"]),
        ("exit", ["synchronize", "shutdown"]),
        ("exit, faulted", ["synchronize", "abort"]),
        ("exit, failed", ["abort"]),
        ("exit, crashed", ["abort"]),
        ("aborted", ["abort"]),
    ],
)
def test_only_a_rank_that_ends_badly_drops_its_last_transfers(monkeypatch, end, calls):
    nccl = mock.Mock()
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(return_value=nccl))
    monkeypatch.setattr(torch.cuda, "synchronize", nccl.synchronize)
    nccl.synchronize.side_effect = RuntimeError if "faulted" in end else None
    communicator = nccl_module.Communicator(None, 0, 2, timedelta(seconds=1))
    communicator.connect(torch.device("meta"))
    nccl.reset_mock()
    if end == "aborted":
        communicator.abort()
    with monkeypatch.context() as patch:
        patch.setattr(threading.main_thread(), "is_alive", lambda: "exit" not in end)
        patch.setattr(sys, "last_value", ValueError(), raising=False)
        if "crashed" not in end:
            patch.delattr(sys, "last_value")
        communicator.close("failed" in end)
    assert [call[0] for call in nccl.mock_calls] == calls


def test_a_peer_that_never_takes_the_last_bytes_holds_no_exit_for_long(monkeypatch):
    taken = threading.Event()
    nccl = mock.Mock(shutdown=mock.Mock(side_effect=taken.wait))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(return_value=nccl))
    monkeypatch.setattr(nccl_module, "_LAST_BYTES", 0.2)
    monkeypatch.delattr(sys, "last_value", raising=False)
    with mock.patch.object(threading.main_thread(), "is_alive", return_value=False):
        nccl_module.Communicator(None, 0, 2, timedelta(seconds=1)).close()
    assert nccl.shutdown.called
    taken.set()


def _aborted(how):
    from torch.distributed.distributed_c10d import _abort_process_group

    with _mock_nccl(node_size=2) as (group, made):
        other = dist.new_group()
        for within_nodes in (False, True):
            connect(group).open(GPU, within_nodes)
        both = threading.Barrier(2, timeout=10)  # Each may be waiting for the other's kernels.
        for backend in made:
            backend.abort.side_effect = both.wait
        connect(None).agree("opening", {})
        _abort_process_group(other)
        assert not any(x.abort.called for x in made)
        if how == "group":
            group.abort()
        elif how == "backend":
            with mock.patch.object(groups, "gpu_backend_of", lambda x: x is group and how):
                groups._before_abort(how)
        else:
            _abort_process_group()
        assert [x.abort.call_count for x in made] == [1, 1]
        assert not both.broken
        if dist.is_initialized():
            dist.destroy_process_group(group)
        assert not torch.cuda.synchronize.called
        assert not any(x.shutdown.called for x in made)


@pytest.mark.parametrize("how", ["group", "backend", "world"])
def test_an_abort_ends_its_groups_transfers_first_and_no_others(ranks, how):
    try:
        ranks.run(4, _aborted, how)
    finally:
        ranks.leave()


def _abort_with_a_stuck_transfer(how):
    """Rank 1 never sends, and another group's collective is queued behind the wait for it."""
    from torch.distributed.distributed_c10d import _abort_process_group

    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # As PyTorch asks of those who abort.
    group, later, x = dist.new_group(), dist.new_group(), torch.ones(2**20, device="cuda")
    transport, peer = connect(group), 1 - dist.get_rank()
    transport.open(x.device)
    transport.exchange([(peer, x)], [(peer, torch.empty_like(x))])()
    for each in (group, later):
        dist.all_reduce(x, group=each)
    torch.cuda.synchronize()
    if peer:
        transport.exchange([], [(peer, x)])()
    dist.all_reduce(x, group=later)
    time.sleep(0.5 if peer else 2)
    assert not (peer and torch.cuda.current_stream().query())
    began = time.monotonic()
    if how == "backend":
        group._get_backend(x.device).abort()
        dist.destroy_process_group(group)
    else:
        _abort_process_group(group if how == "group" else None)
    torch.cuda.synchronize()
    return time.monotonic() - began


@pytest.mark.gpu
def test_a_stuck_transfer_blocks_no_abort():
    with LocalRanks("nccl", preload=["pytest", "ring_attention"]) as pool:
        for how in ("group", "backend", "world"):
            seconds = pool.run(2, _abort_with_a_stuck_transfer, how, deadline=60)
            print(f"Aborting the {how} took {max(seconds):.1f} s.")


_ENDS_EARLY = """
import sys, time, torch
from ring_attention import Ring
from ring_attention.launch import launch
from ring_attention.transport import connect

world = (never_left := launch("cuda")).__enter__()
ring, whole = Ring(2**22), torch.arange(2**25, device="cuda").view(1, 2**22, 8)
shard = ring.shard(whole)
ring.unshard(-shard)
if world.rank == 0:
    torch.cuda._sleep(2 * 10**9)
found = ring.unshard(shard)

# This fits NCCL's buffers and not a socket's, so its kernel ends before its bytes have left.
last = torch.arange(3 * 2**20, device="cuda")
if world.rank == 1:
    connect(None).exchange([(0, last)], [])()
    sys.exit()
arrived = torch.equal(found, whole)
time.sleep(5)
connect(None).exchange([], [(1, landed := torch.zeros_like(last))])()
print("It arrived:", arrived, torch.equal(landed, last))
"""


@pytest.mark.gpu
def test_a_rank_that_ends_without_destroying_its_group_still_delivers():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *torchrun.split(), "--no-python", sys.executable, "-c", _ENDS_EARLY]
    sizes = {"NCCL_BUFFSIZE": 2**24, "NCCL_P2P_NET_CHUNKSIZE": 2**21, "NCCL_MAX_P2P_NCHANNELS": 2}
    variables = os.environ | {name: str(value) for name, value in sizes.items()}
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=variables)
    assert "It arrived: True True" in done.stdout, done.stderr
    assert done.returncode == 0, done.stderr


def _one_rank_does_not_open(stop, expected):
    with _mock_nccl() as (group, made):
        transport = connect(group)
        if transport.rank == 1:
            stop(transport, MemoryError("full"))
        else:
            with pytest.raises(expected, match=r"rank 1 .*full"):
                transport.open(GPU)
        assert not made
        dist.barrier()
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("stop", "expected"), [(Transport.fail, LostPeerError), (Transport.refuse, ValueError)]
)
def test_no_rank_waits_inside_nccl_for_one_that_will_not_come(ranks, stop, expected):
    ranks.run(4, _one_rank_does_not_open, stop, expected)


class _Buffer:
    """As much of a GPU tensor as an exchange looks at."""

    is_cuda = True

    def numel(self):
        return 1

    def contiguous(self):
        return self


def _interrupted_exchange():
    with _mock_nccl() as (group, made):
        transport = connect(group)
        transport.open(GPU)
        (backend,), watched = made, []
        backend.recv = lambda buffers, *_: watched.append(weakref.ref(buffers[0]))
        transport.exchange([], [(0, _Buffer())])()
        transport.exchange([], [(0, _Buffer())])
        backend.send.side_effect = KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            transport.exchange([(0, _Buffer())], [(0, _Buffer())])
        assert [buffer() is not None for buffer in watched] == [False, True, True]
        assert backend._start_coalescing.call_count == backend._end_coalescing.call_count == 3
        dist.destroy_process_group(group)


def test_an_interrupted_exchange_keeps_its_buffers_and_leaves_nccl_usable(ranks):
    ranks.run(4, _interrupted_exchange)


def _one_node():
    with _mock_nccl() as (group, made):
        transport, rank = connect(group), dist.get_rank()
        transport.open(GPU)
        transport.open(GPU, within_nodes=True)
        (backend,) = made  # A head split shares it, since a second would take as much memory again.
        ahead, behind = (rank + 1) % 4, (rank - 1) % 4
        sends, receives = [(ahead, "keys"), (ahead, "dK")], [(behind, "theirs")]
        transport.exchange(sends, receives, Manner(all_to_alls=2, within_nodes=True))()

        def dense(peer, x):
            return [x if other == peer else "nothing" for other in range(4)]

        assert [call.args for call in backend.alltoall.call_args_list] == [
            (dense(behind, "theirs"), dense(ahead, "keys")),
            (dense(None, None), dense(ahead, "dK")),
        ]
        assert backend._start_coalescing.call_count == backend._end_coalescing.call_count == 1
        dist.destroy_process_group(group)


def test_one_node_has_one_communicator_and_its_exchanges_can_be_all_to_alls(ranks):
    ranks.run(4, _one_node)


def _short_of_memory():
    with _mock_nccl() as (group, made), mock.patch.object(torch.cuda, "empty_cache") as emptied:
        transport, peer = connect(group), (dist.get_rank() + 1) % 4
        transport.open(GPU)
        torch.cuda.mem_get_info.return_value = 2**20, 2**40
        for _ in range(2):  # NCCL allocates only at a peer's first message.
            transport.exchange([], [(peer, _Buffer())])()
        assert emptied.call_count == 1

        full = dist.DistBackendError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'")
        made[0]._end_coalescing.side_effect = full
        with pytest.raises(dist.DistBackendError) as found:
            transport.exchange([], [(peer, _Buffer())])
        assert found.value is full
        made[0]._end_coalescing.side_effect = dist.DistBackendError("ncclRemoteError")
        with pytest.raises(LostPeerError, match=f"waited in vain for rank {peer}"):
            transport.exchange([], [(peer, _Buffer())])
        dist.destroy_process_group(group)


def test_nccl_gets_room_for_a_new_peer_and_its_own_errors_stay_its_own(ranks):
    ranks.run(4, _short_of_memory)


def test_the_machine_is_that_of_its_weakest_rank():
    h100, l4 = hardware.Description("a", 132, 1.0, 18, 4), hardware.Description("b", 58, 0.33, 0, 2)
    assert hardware.machine_from([h100] * 2) == Machine(2)
    machine = hardware.machine_from([h100, h100, l4])
    assert (machine.nodes, machine.gpu.multiprocessors) == ((0, 0, 1), 58)
    assert (machine.node_of(0).channels(2**30), machine.channels(2**30)) == (2, 2)
    assert machine.gpu.forward_flops < Machine(1).gpu.forward_flops / 6


def test_nodes_of_one_name_differ_by_their_boot_id(monkeypatch, tmp_path):
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    monkeypatch.setattr(hardware, "_BOOT_ID", tmp_path / "boot_id")
    ranks = [hardware.describe(torch.device("cpu"))]
    for boot_id in "aab":
        hardware._BOOT_ID.write_text(boot_id)
        ranks.append(hardware.describe(torch.device("cpu")))
    assert hardware.machine_from(ranks).nodes == (0, 1, 1, 2)


def test_nvlinks_are_counted_and_a_silent_nvml_stops_nothing(monkeypatch):
    def state(handle, link):
        if link >= 12:
            raise OSError
        return int(link != 3)

    nvml = mock.Mock(NVMLError=OSError, NVML_NVLINK_MAX_LINKS=18, NVML_FEATURE_ENABLED=1)
    nvml.nvmlDeviceGetNvLinkState = state
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert hardware._count_nvlinks("GPU-0") == 11
    nvml.nvmlDeviceGetHandleByUUID.side_effect = OSError  # As for a part of a GPU under MIG.
    assert hardware._count_nvlinks("GPU-0") == 18
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert hardware._count_nvlinks("GPU-0") == 18
