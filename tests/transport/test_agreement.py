"""Ranks that disagree, err, die or stall: all the others raise, and say why."""

import datetime
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from oracle import check_ring, draw
from ring_attention import Ring, attention
from ring_attention.transport import LostPeerError
from ring_attention.transport.distributed import Distributed
from ring_kernels import reference

N = 24
SINKS = torch.zeros(4)

# What rank 1 does differently, and the words that every rank must then raise.
DISAGREEMENTS = [
    ({"n": 30}, "seq_len (24 on ranks 0, 2; 30 on rank 1)"),
    ({"spread": {"layout": "striped"}}, "layout (auto on ranks 0, 2; striped on rank 1)"),
    ({"spread": {"layout": torch.arange(N) % 3}}, "a tensor with checksum"),
    ({"spread": {"cu_seqlens": [0, 5, N]}}, "cu_seqlens (None on ranks 0, 2; ((0, 5, 24),) on"),
    ({"spread": {"strategy": "gather"}}, "strategy"),
    ({"shapes": {"batch": 3}}, "batch (2 on ranks 0, 2; 3 on rank 1)"),
    ({"shapes": {"heads": 8, "kv_heads": 4}}, "on heads (4 on ranks 0, 2; 8 on rank 1)"),
    ({"shapes": {"kv_heads": 2}}, "kv_heads"),
    ({"shapes": {"d": 8, "dv": 16}}, "on head size"),
    ({"shapes": {"dv": 8}}, "value head size"),
    ({"shapes": {"dtype": torch.float16}}, "dtype (torch.float32 on ranks 0, 2; torch.float16"),
    ({"causal": True}, "causal (False on ranks 0, 2; True on rank 1)"),
    ({"window": (3, None)}, "window"),
    ({"cu_seqlens": [0, 7, N]}, "on cu_seqlens"),
    ({"key_mask": torch.ones(2, 8, dtype=torch.bool)}, "key_mask"),
    ({"sinks": SINKS}, "sinks"),
    ({"scale": 0.3}, "scale (None on ranks 0, 2; 0.3 on rank 1)"),
    ({"softcap": 5}, "softcap"),
    ({"grad": True}, "gradients are needed (False on ranks 0, 2; True on rank 1)"),
    ({"causal": True, "softcap": 5}, "True on rank 1) and on softcap"),
    # Rank 1's input is invalid by itself: inside the operator, and before it.
    ({"cut": 1}, "q has 7 tokens, but rank 1 holds 8"),
    ({"cu_seqlens": [0, 9, 5, N]}, "cu_seqlens falls from 9 to 5"),
    ({"backend": "other"}, "backend='other' is unknown"),
    ({"softcap": -1}, "softcap is -1"),
    ({"shapes": {"kv_heads": 3}}, "q has 4 heads and k has 3"),
    ({"spread": {"cu_seqlens": [0, 5]}}, "cu_seqlens ends at 5"),
    ({"spread": {"layout": "other"}}, "layout='other'"),
    ({"shapes": {"m": 7}}, "x has 7 tokens along dim 1"),
]


def _call(n=N, spread=None, shapes=None, grad=False, cut=0, function=attention, **options):
    ring = Ring(n, **spread or {})
    tensors = [ring.shard(x)[:, cut:].requires_grad_(grad) for x in draw(n=n, **shapes or {})]
    return function(*tensors, ring=ring, **options)


def _only(rank, changes, usual=None):
    return changes if dist.get_rank() == rank else usual or {}


def _disagree(device):
    for changes, words in DISAGREEMENTS:
        own = {n: x.to(device) if torch.is_tensor(x) else x for n, x in _only(1, changes).items()}
        own["shapes"] = {"device": device, **own.get("shapes", {})}
        began = time.monotonic()
        with pytest.raises(ValueError, match=re.escape(words)):
            _call(**own)
        assert time.monotonic() - began < 10
    check_ring(Ring(N), *draw(n=N, device=device), causal=True, backend="reference")


def test_every_rank_names_the_field_and_its_holders(ranks):
    ranks.run(3, _disagree, "cpu")


@pytest.mark.gpu
def test_nccl_ranks_do_too(nccl_ranks):
    nccl_ranks.run(3, _disagree, "cuda")


def _subtle_disagreements():
    layouts = torch.arange(N) % 3, torch.arange(N).flip(0) % 3
    with pytest.raises(ValueError, match="on layout"):
        _call(spread={"layout": layouts[dist.get_rank() == 2]})

    cuts = [*range(200), *range(200 + (dist.get_rank() == 2), 400, 2), 400]
    with pytest.raises(
        ValueError, match=r"199, 200, 202.* on ranks 0, 1; .*199, 201, 203"
    ) as found:
        _call(400, cu_seqlens=cuts)
    assert len(str(found.value)) < 400

    with pytest.raises(ValueError, match="kv_ring"):
        _call(kv_ring=Ring(N, **_only(0, {"layout": "striped"})))

    out = _call(grad=True)
    with pytest.raises(ValueError, match="backward pass on ranks 0, 1; the forward pass on rank 2"):
        _call(grad=True) if dist.get_rank() == 2 else out.sum().backward()


def test_layouts_long_boundaries_and_a_skipped_backward(ranks):
    ranks.run(3, _subtle_disagreements)


def _unshard_differently():
    ring, x = Ring(N), torch.zeros(2, N // 3, 4, requires_grad=True)
    striped = Ring(N, layout="striped")
    for wrong, words in [
        (lambda: striped.unshard(x), "layout (auto on ranks 0, 2; striped on rank 1)"),
        (lambda: ring.unshard(x[:1]), "sizes ((2, 4) on ranks 0, 2; (1, 4) on rank 1)"),
        (lambda: ring.unshard(x.half()), "dtype"),
        (lambda: ring.unshard(x[:, 1:]), "x has 7 tokens along dim 1, but rank 1 holds 8"),
        (_call, "what to run (unshard() on ranks 0, 2; the forward pass on rank 1)"),
    ]:
        with pytest.raises(ValueError, match=re.escape(words)):
            wrong() if ring.rank == 1 else ring.unshard(x)
    whole = ring.unshard(x)
    with pytest.raises(ValueError, match=r"the backward pass of unshard\(\) on rank 1"):
        whole.sum().backward() if ring.rank == 1 else ring.unshard(x)
    assert torch.equal(ring.unshard(ring.positions, 0), torch.arange(N))


def test_unshard_is_checked_too(ranks):
    ranks.run(3, _unshard_differently)


def _hundredth_call():
    group = dist.new_group()
    ring, store = Ring(N, group), group.get_group_store()
    tensors = [ring.shard(x) for x in draw(n=N)]

    def keys():
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    counts = []
    for _ in range(2):
        for call in range(50):
            time.sleep(0.01 * (call % 10 == dist.get_rank()))  # Ranks take turns to be late.
            attention(*tensors, ring=ring)
        for changes in ({"causal": True}, {"softcap": 0}, {"softcap": 0}):
            with pytest.raises(ValueError, match=next(iter(changes))):
                attention(*tensors, ring=ring, **_only(2, changes))
        attention(*tensors, ring=ring)
        counts.append(keys())
    assert counts[0] == counts[1]


def test_it_holds_on_the_hundredth_call_and_leaves_no_keys(ranks):
    ranks.run(3, _hundredth_call)


def _compiled():
    torch.compiler.reset()
    whole = torch.compile(attention, fullgraph=True, backend="aot_eager")
    _call(function=whole)
    with pytest.raises(ValueError, match="layout"):
        _call(function=whole, **_only(1, {"spread": {"layout": "striped"}}))
    with pytest.raises(ValueError, match="gradients are needed"):
        _call(function=whole, **_only(1, {"grad": True}))
    with pytest.raises(ValueError, match="softcap is -1"):
        _call(function=torch.compile(attention, backend="eager"), **_only(1, {"softcap": -1}))
    check_ring(Ring(N), *draw(n=N))
    shard = torch.compile(Ring.shard, fullgraph=True, backend="eager")
    assert torch.equal(shard(ring := Ring(N), torch.arange(N), 0), ring.positions)


def test_compiling_keeps_the_check(ranks):
    ranks.run(3, _compiled)


def _unchecked():
    class Silent(Distributed):
        def announce(self, message):
            raise AssertionError

    check_ring(Ring(N, Silent(dist.group.WORLD), check=False), *draw(n=N))


def test_it_can_be_turned_off(ranks):
    ranks.run(3, _unchecked)


TIMEOUT = 2


def _die_in_next_kernel():
    reference._scores = lambda *args: os.kill(os.getpid(), signal.SIGKILL)


def _fault(direction, check, moment):
    """The error of each rank but the last, which stops at `moment` of a pass."""
    _call(grad=True).sum().backward()  # The first pass imports much, which may take a while.
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    ring = Ring(N, group, strategy="ring", check=check)
    tensors = [ring.shard(x).requires_grad_() for x in draw(n=N)]
    out = attention(*tensors, ring=ring)
    run = out.sum().backward if direction == "backward" else lambda: attention(*tensors, ring=ring)
    if ring.rank == ring.size - 1:
        if moment == "in a kernel":
            _die_in_next_kernel()
            run()
        return None
    began = time.monotonic()
    with pytest.raises(LostPeerError) as found:
        run()
    assert time.monotonic() - began < TIMEOUT + 5
    return str(found.value)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_rank_that_never_arrives(ranks, direction):
    for message in ranks.run(3, _fault, direction, True, "before")[:2]:
        assert re.match(f"Before the {direction} pass: .* in vain for rank 2\\.", message)
    first, second, _ = ranks.run(3, _fault, direction, False, "before")
    assert re.match(rf"At step \d of the {direction} pass: .* in vain for rank 2\.", first)
    assert re.match(rf"At step \d of the {direction} pass: ", second)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_rank_that_is_killed(ranks, direction):
    *messages, _ = ranks.run(3, _fault, direction, True, "in a kernel", last_dies=True)
    assert all(re.match(rf"At step \d of the {direction} pass", x) for x in messages)
    assert any(re.search(r"in vain for ranks? [\d, ]*2\.", x) for x in messages)


def _killed_on_nccl(direction, timeout=10):
    """The error of each rank but the last. Hosts run ahead of NCCL, so it may come a pass later."""
    _call(shapes={"device": "cuda"}, grad=True, backend="reference").sum().backward()
    dist.barrier()
    ring = Ring(N, dist.new_group(timeout=datetime.timedelta(seconds=timeout)), strategy="ring")
    tensors = [ring.shard(x).requires_grad_() for x in draw(n=N, device="cuda")]

    def step(dies_in=None):
        if dies_in == "forward":
            _die_in_next_kernel()
        out = attention(*tensors, ring=ring, backend="reference")
        if dies_in == "backward":
            _die_in_next_kernel()
        out.sum().backward()

    step()
    torch.cuda.synchronize()
    ring.gather(None)  # A rank that is still in `synchronize` would wait there for the dead one.
    if ring.rank == ring.size - 1:
        step(dies_in=direction)
    began = time.monotonic()
    with pytest.raises(LostPeerError) as found:
        step(), step()
    assert time.monotonic() - began < timeout + 5
    return str(found.value)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_nccl_rank_that_is_killed(nccl_ranks, direction):
    *messages, _ = nccl_ranks.run(3, _killed_on_nccl, direction, last_dies=True, deadline=90)
    assert all(re.search(r"in vain for ranks? [\d, ]*2\.", x) for x in messages)
