"""`launch()` and its `World`."""

import os
import warnings
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_attention import Ring
from ring_attention import launch as launching
from ring_attention.launch import launch
from ring_attention.torch_internals import group_timeout
from ring_attention.transport import connect


def _comparisons():
    with launch("cpu") as world:
        rank = world.rank
        assert world.gather((rank, "é" * 300 * rank)) == [[r, "é" * 300 * r] for r in range(3)]
        world.agree(**dict([("a", 1.0 if rank else 1), ("b", (2, 3))][:: 1 if rank else -1]))
        with pytest.raises(ValueError, match="disagree on b: rank 0 has 0 and rank 1 has 1"):
            world.agree(a=1, b=rank % 2)
        with pytest.raises(ValueError, match="rank 0 has 1 and rank 1 has None"):
            world.agree(**{"a" if rank else "b": 1})
        # A ring's refusal travels apart from the world's, so it is still there to be heard.
        words = "^seq_len is -1" if rank == 1 else "^On rank 1: seq_len is -1"
        with pytest.raises(ValueError, match=words), world.together():
            Ring(-1 if rank == 1 else 6)
        if rank != 1:
            with pytest.raises(ValueError, match="rank 1 was refused"):
                connect(None).agree("a pass", {})
        with world.together():
            assert world.gather(rank) == [0, 1, 2]


def test_ranks_gather_compare_and_raise_together(ranks):
    ranks.run(3, _comparisons)


def _meshes(device):
    with launch(device) as world:
        mesh, rank = world.mesh(2), world.rank
        groups = mesh["data"].get_group(), mesh["ring"].get_group(), world.flat_mesh().get_group()
        assert world.mesh(2)["ring"].get_group() is groups[1]  # A loop makes no more groups.
        members = [dist.get_process_group_ranks(group) for group in groups]
        assert members == [[rank % 2, rank % 2 + 2], [rank & 2, rank | 1], [0, 1, 2, 3]]
        assert list(mesh.get_coordinate()) == [rank // 2, rank % 2]
        ring, x = Ring(24, mesh["ring"]), torch.arange(24, device=device) * (1 + rank // 2)
        assert torch.equal(ring.unshard(ring.shard(x, 0), 0), x)
        return [group_timeout(group) for group in groups]


def test_meshes_keep_the_worlds_timeout(ranks):
    assert ranks.run(4, _meshes, "cpu") == [[timedelta(seconds=120)] * 3] * 4


@pytest.mark.gpu
def test_nccl_meshes_do_too(nccl_ranks):
    assert nccl_ranks.run(4, _meshes, "cuda") == [[timedelta(seconds=120)] * 3] * 4


@contextmanager
def _mock_gpus(gpus, current=0):
    """This rank sees `gpus`. Yields the warnings."""
    chosen = [current]
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: len(gpus),
        "set_device": lambda device: chosen.append(getattr(device, "index", device)),
        "current_device": lambda: chosen[-1],
        "get_device_properties": lambda index: SimpleNamespace(uuid=gpus[index]),
    }
    with mock.patch.multiple(torch.cuda, **cuda), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _launch_on_mock_gpus(folder, visible, nodes, has_local_rank):
    """The device and NCCL's settings, where each rank sees the GPUs `visible[rank]`."""
    rank, join = dist.get_rank(), dist.init_process_group
    store = dist.FileStore(f"{folder}/store")
    dist.barrier()
    dist.destroy_process_group()

    def join_on_gloo(backend, **options):
        assert backend == "nccl"
        join("gloo", **options)

    place = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    local_rank = str(nodes[:rank].count(nodes[rank]))
    with (
        mock.patch.dict(os.environ, place | {"LOCAL_RANK": local_rank * has_local_rank}),
        mock.patch.multiple(launching, _store_at=lambda *_: store, node_name=lambda: nodes[rank]),
        mock.patch.object(dist, "init_process_group", join_on_gloo),
        _mock_gpus(visible[rank]) as caught,
    ):
        for name in ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME"):
            os.environ.pop(name, None)
        with launch() as world:
            assert os.environ["LOCAL_RANK"] == local_rank
            shares = any(world.gather("NCCL_HOSTID" in os.environ))
            assert sum("serve several" in str(x.message) for x in caught) == (shares and rank == 0)
            return world.device.index, os.getenv("NCCL_HOSTID"), os.getenv("NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize("has_local_rank", [True, False])
@pytest.mark.parametrize(
    ("visible", "nodes", "expected"),
    [
        (["abc", "abc", "abc"], "xxx", [(0, None, None), (1, None, None), (2, None, None)]),
        (["a", "b", "c"], "xxx", [(0, None, None)] * 3),
        (["a", "a", "a"], "xxx", [(0, f"rank{rank}", "lo") for rank in range(3)]),
        (["ab", "ab", "ab"], "xxx", [(0, "rank0", "lo"), (1, None, "lo"), (0, "rank2", "lo")]),
        (["a", "a", "b"], "xxy", [(0, "rank0", None), (0, "rank1", None), (0, None, None)]),
        (["ab", "cd", "ab"], "xyx", [(0, None, None), (0, None, None), (1, None, None)]),
    ],
)
def test_only_ranks_on_one_gpu_count_as_sharing(
    ranks, tmp_path, visible, nodes, has_local_rank, expected
):
    try:
        found = ranks.run(3, _launch_on_mock_gpus, tmp_path, visible, nodes, has_local_rank)
        assert found == expected
    finally:
        ranks.leave()


def _launch_in_the_callers_group(visible, current, bound):
    rank, group = dist.get_rank(), dist.group.WORLD
    group.bound_device_id = bound and torch.device("cuda", bound[rank])
    try:
        with _mock_gpus(visible[rank], current[rank]) as caught, launch() as world:
            return world.device.index, len(caught)
    finally:
        group.bound_device_id = None


@pytest.mark.parametrize(
    ("visible", "current", "bound", "expected"),
    [
        (["abc"] * 3, [0, 0, 0], None, [(0, 0), (1, 0), (2, 0)]),
        (["abc"] * 3, [2, 1, 0], None, [(2, 0), (1, 0), (0, 0)]),
        (["abc"] * 3, [0, 0, 0], [1, 2, 0], [(1, 0), (2, 0), (0, 0)]),
        (["ab", "cd", "ef"], [0, 0, 0], None, [(0, 0)] * 3),
        (["abc"] * 3, [0, 1, 1], None, [(0, 1), (1, 0), (1, 0)]),
        (["a"] * 3, [0, 0, 0], None, [(0, 1), (0, 0), (0, 0)]),
    ],
)
def test_the_callers_gpus_stand_if_it_chose_any(ranks, visible, current, bound, expected):
    assert ranks.run(3, _launch_in_the_callers_group, visible, current, bound) == expected
