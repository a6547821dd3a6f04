"""The pool of local ranks keeps its processes warm, and outlives a rank that fails."""

import os
import time

import pytest
import torch.distributed as dist

from peer_rings import forked_ranks
from ring_attention.local_ranks import RankError


def _place():
    return dist.get_rank(), dist.get_world_size(), os.getpid()


def _fail_on_rank_1(how):
    if dist.get_rank() == 1 and how == "raises":
        raise KeyError("lost")
    if dist.get_rank() == 1 and how == "dies":
        os._exit(1)
    if dist.get_rank() == 1 or how != "hangs":
        time.sleep(60)


def test_processes_serve_groups_of_any_size(ranks):
    three, two = ranks.run(3, _place), ranks.run(2, _place)
    assert [place[:2] for place in three] == [(0, 3), (1, 3), (2, 3)]
    assert two == [(rank, 2, pid) for rank, _, pid in three[:2]]


@pytest.mark.parametrize(
    ("how", "deadline", "message"),
    [
        ("raises", 30, r"Rank 1 raised KeyError at test_local_ranks.py:\d+: 'lost'"),
        ("dies", 30, "Rank 1 died"),
        ("hangs", 2, "No answer came from rank 1 within 2 s"),
    ],
)
def test_a_failure_is_named_and_the_next_call_gets_new_processes(how, deadline, message):
    with forked_ranks() as ranks:
        before = ranks.run(2, _place)
        with pytest.raises(RankError, match=message):
            ranks.run(2, _fail_on_rank_1, how, deadline=deadline)
        assert set(ranks.run(2, _place)).isdisjoint(before)
