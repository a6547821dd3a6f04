"""`RingSampler` deals to rings what a `DistributedSampler` deals to ranks."""

import os
from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ring_attention import RingSampler


def _drawn(ring_size):
    sampler = RingSampler(range(11), ring_size, seed=3)
    sampler.set_epoch(2)
    return list(sampler), dist.get_process_group_ranks(sampler.group)


@pytest.mark.parametrize("ring_size", [None, 1, 2])
def test_the_ranks_of_a_ring_get_one_devices_samples(ranks, ring_size):
    size = ring_size or 4
    for rank, (drawn, members) in enumerate(ranks.run(4, _drawn, ring_size)):
        expected = DistributedSampler(range(11), 4 // size, rank // size, seed=3)
        expected.set_epoch(2)
        assert drawn == list(expected)
        assert members == [other for other in range(4) if other // size == rank // size]


def test_one_process_gets_all_samples():
    sampler = RingSampler(range(5), shuffle=False)
    assert (list(sampler), sampler.group) == ([0, 1, 2, 3, 4], None)


def test_refuses_a_size_that_does_not_divide_and_ranks_that_have_not_met():
    with pytest.raises(ValueError, match="does not divide"):
        RingSampler(range(5), 2)
    for rank, size in (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("RANK", "WORLD_SIZE")):
        refusal = pytest.raises(ValueError, match="after init_process_group")
        with mock.patch.dict(os.environ, {rank: "0", size: "2"}), refusal:
            RingSampler(range(5))
