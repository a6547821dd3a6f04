"""A process group has one transport, which ends with it."""

import weakref

import torch.distributed as dist

from ring_attention.transport import connect
from ring_attention.transport.agreement import agree, turn


def _one_transport():
    group = dist.new_group()
    agree(connect(group), "a test", {})
    assert connect(group) is connect(group) is not connect(None)
    assert turn(connect(group)) == 1
    watched = weakref.ref(group), weakref.ref(connect(group))
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    assert [x() for x in watched] == [None, None]


def test_a_group_has_one_transport_which_does_not_keep_it_alive(ranks):
    ranks.run(3, _one_transport)
