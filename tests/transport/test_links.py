"""The life of the ring's own NCCL communicators, among real processes but with NCCL mocked."""

import weakref
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_attention.planning.fabric import CHANNELS, WIDE_CHANNELS
from ring_attention.transport import LostPeerError, Transport, connect

GPU = torch.device("cuda", 0)

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs PyTorch with NCCL")


@contextmanager
def _mock_nccl():
    """A new group that seems to be on NCCL, and the list of the backends that are made for it."""
    group, made = dist.new_group(timeout=timedelta(seconds=37)), []
    real = dist.ProcessGroupNCCL  # The mocks have only its members, and take its real options.

    def make(store, rank, size, options):
        made.append(mock.Mock(real, store=store, place=(rank, size), options=options))
        return made[-1]

    nccl = mock.Mock(real, side_effect=make, Options=real.Options)
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", nccl),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(torch.cuda, "synchronize"),
    ):
        yield group, made


def _opened_and_destroyed(failed):
    with _mock_nccl() as (group, made):
        transport, rank = connect(group), dist.get_rank()
        pair = range(rank & 2, (rank & 2) + 2)
        for _ in range(2):
            transport.open(GPU)
            transport.open(GPU, pair)
            transport.open(GPU, width=WIDE_CHANNELS)
        assert [x.place for x in made] == [(rank, 4), (rank % 2, 2), (rank, 4)]
        assert [x.options.config.max_ctas for x in made] == [CHANNELS, CHANNELS, WIDE_CHANNELS]
        assert {x.options._timeout for x in made} == {timedelta(seconds=37)}
        for backend in made:  # Its members, and no others, meet in its store.
            backend.store.add("members", 1)
        dist.barrier()
        assert [x.store.add("members", 0) for x in made] == [4, 2, 4]

        if failed:
            transport.fail(MemoryError())
        assert not any(x.abort.called or x.shutdown.called for x in made)
        dist.destroy_process_group(group)
        assert [(x.abort.called, x.shutdown.called) for x in made] == [(failed, not failed)] * 3


@pytest.mark.parametrize("failed", [False, True])
def test_communicators_have_their_groups_timeout_and_end_with_it(ranks, failed):
    ranks.run(4, _opened_and_destroyed, failed)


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
