"""A `Ring` is a value: nothing changes it, and it means the same wherever it is taken."""

import contextlib
import copy
import gc
import multiprocessing
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from oracle import check_ring, dense, draw, error
from ring_attention import FlashAttention, Ring, attention
from support.stand_ins import run_threads

N, CUTS = 16, [0, 5, 16]


def _assert_right(ring, cu_seqlens=None):
    tensors = draw(n=N, dtype=torch.float64)
    leaves = [x.requires_grad_() for x in tensors]
    out = attention(*map(ring.shard, leaves), causal=True, ring=ring)
    exact, _ = dense(*tensors, causal=True, cu_seqlens=cu_seqlens)
    assert error(ring.unshard(out), exact) < 1e-12
    ring.unshard(out).sum().backward()
    assert all(x.grad.any() for x in leaves)


def _changed_from_outside():
    owners, cuts = torch.arange(N) % 2, torch.tensor(CUTS)
    ring = Ring(N, layout=owners, cu_seqlens=cuts)
    positions = ring.positions
    positions %= 4
    owners.zero_()
    cuts[1] = 9
    for name in ("positions", "seq_len", "rank", "size"):
        with pytest.raises(AttributeError):
            setattr(ring, name, 1)
    assert ring.positions.tolist() == [*range(ring.rank, N, 2)]
    assert torch.equal(ring.shard(torch.arange(N), 0), ring.positions)
    _assert_right(ring, CUTS)


def test_nothing_that_went_in_or_came_out_can_change_it(ranks):
    ranks.run(2, _changed_from_outside)


def _copies():
    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        ring = Ring(N, cu_seqlens=CUTS)
        _assert_right(ring, CUTS)
        ring = duplicate(ring) if ring.rank == 1 else ring
        _assert_right(ring, CUTS)
        _assert_right(duplicate(FlashAttention(ring=ring)).options["ring"], CUTS)


def test_a_copy_is_the_same_ring(ranks):
    ranks.run(2, _copies)


def _any_mode():
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.device("meta"), nullcontext):
        for spread in ({}, {"head_split": 2}):
            with mode():
                ring = Ring(N, cu_seqlens=torch.tensor(CUTS, device="cpu"), **spread)
                loaded = pickle.loads(pickle.dumps(Ring(N, **spread)))
            with torch.inference_mode():  # This makes the plans that training then uses.
                attention(*map(ring.shard, draw(n=N, dtype=torch.float64)), causal=True, ring=ring)
            _assert_right(ring, CUTS)
            _assert_right(loaded)


def test_it_works_whatever_mode_it_was_made_in(ranks):
    ranks.run(2, _any_mode)


def _from_worker(make, context="fork"):
    """What `make()` returns in a `DataLoader` worker."""
    multiprocessing.current_process().daemon = False  # Or this rank could have no children.
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 60}
    (result,) = DataLoader([0], collate_fn=make, **options)
    return result


def _made_in_a_worker():
    group = dist.new_group()
    for given in (None, group):
        ring = _from_worker(lambda _, given=given: Ring(N, given, cu_seqlens=CUTS))
        unrelated = Ring(N, layout="striped")  # Its handle has the number of the worker's.
        assert ring._sharding.transport.group is (given or dist.group.WORLD)
        _assert_right(ring, CUTS)
        _assert_right(unrelated)
    assert _from_worker(lambda _: ring) is ring

    # A worker's errors stay in the worker, and leave the ranks in step.
    if ring.rank == 1:
        with pytest.raises(ValueError, match="seq_len is -1"):
            _from_worker(lambda _: Ring(-1, group))
        with pytest.raises(ValueError, match="x has 3 tokens"):
            _from_worker(lambda _: ring.shard(torch.zeros(1, 3)))
        with pytest.raises(RuntimeError, match="started in a DataLoader worker"):
            _from_worker(lambda _: attention(*map(ring.shard, draw(n=N)), ring=ring))
    _assert_right(ring, CUTS)


def test_a_ring_from_a_forked_worker_is_the_same_ring(ranks):
    ranks.run(2, _made_in_a_worker)


def _ring_of_the_default_group(_):
    return Ring(N)


def test_a_ring_from_a_spawned_worker():
    _assert_right(_from_worker(_ring_of_the_default_group, "spawn"))


def _sent_between_ranks(made_without_a_world):
    sent = [Ring(N, layout=torch.arange(N) // 3 % 2, cu_seqlens=CUTS)]
    dist.broadcast_object_list(sent, src=0)
    assert sent[0].rank == dist.get_rank()
    check_ring(sent[0], *draw(n=N), cu_seqlens=CUTS)
    with pytest.raises(RuntimeError, match="a world of 1, but this process is in a world of 2"):
        pickle.loads(made_without_a_world)
    return pickle.dumps(Ring(N)), pickle.dumps(Ring(N, dist.new_group()))


def test_a_pickle_loads_within_its_group_and_is_refused_outside(ranks):
    (of_the_world, of_a_group), _ = ranks.run(2, _sent_between_ranks, pickle.dumps(Ring(N)))
    with pytest.raises(RuntimeError, match="Ring was made in another process, for a world of 2"):
        pickle.loads(of_the_world)
    with pytest.raises(RuntimeError, match="a group of 2 ranks that this process cannot find"):
        pickle.loads(of_a_group)


class _Largest(torch.overrides.TorchFunctionMode):
    """Records the size of the largest tensor that is made."""

    largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("layout", ["contiguous", "striped", "zigzag", "balanced"])
def test_a_rank_builds_nothing_as_long_as_the_sequence(layout):
    length = 2**20

    def on_rank(transport):
        with _Largest() as watch:
            ring = Ring(length, transport, layout=layout, cu_seqlens=[0, 1000, length])
            assert len(ring.positions) == length // 8
        assert len(pickle.dumps(ring)) < 10_000
        return watch.largest

    assert max(run_threads(8, on_rank)) == length // 8


def _fail_on_rank_one():
    ring = Ring(4)

    def step(inner):
        with ring.checked():
            with inner:
                if ring.rank == 1:
                    raise KeyError("no such entry")
            ring.agree("a step", {})

    for inner in (contextlib.nullcontext(), ring.checked()):
        with pytest.raises(KeyError if ring.rank == 1 else ValueError, match="no such entry"):
            step(inner)
        assert ring.gather(ring.rank) == [0, 1, 2]


def test_an_error_in_a_checked_block_reaches_all_ranks_once(ranks):
    ranks.run(3, _fail_on_rank_one)


def _send_each_rank_its_number():
    ring = Ring(0)
    weight = torch.tensor(1.0 + ring.rank, requires_grad=True)
    sent = [weight * torch.ones(peer) for peer in range(ring.size)]
    (arrived,) = ring.all_to_all((sent, [(ring.rank,)] * ring.size))
    assert [x.tolist() for x in arrived] == [[1.0 + peer] * ring.rank for peer in range(ring.size)]
    (torch.cat(list(arrived)).sum() * ring.rank).backward()
    assert weight.grad == 1 * 1 + 2 * 2
    with pytest.raises(ValueError, match="width"):
        ring.all_to_all((sent, [(ring.rank,)] * ring.size), compared={"width": ring.rank})


def test_an_all_to_all_is_differentiable_and_checked(ranks):
    ranks.run(3, _send_each_rank_its_number)


def test_documents_and_notes_outlive_the_original_in_a_pickle():
    ring = Ring(6, cu_seqlens=[0, 2, 6])
    ring.notes["adapter"] = {"length": 5}
    stored = pickle.dumps(ring)
    del ring
    gc.collect()
    loaded = pickle.loads(stored)
    assert (loaded.documents, loaded.notes) == (((0, 2, 6),), {"adapter": {"length": 5}})
    assert Ring(3).documents == ((0, 3),)
