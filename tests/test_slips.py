"""Slips that would give a plausible wrong result: each raises on every rank, and its fix works.

`test_look_alikes.py` has the right programs that resemble them.
"""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ring_attention import (
    FlashAttention,
    Ring,
    attention,
    compat,
    decode,
    masks,
    scaled_dot_product_attention,
)
from ring_attention.checkpointing import keep_attention
from ring_attention.compat import ring_flash
from ring_attention.transport.check import fingerprints
from slips import N, attend, drawn, tokens
from support.stand_ins import run_threads

SHARDED = "disagree on the torch.* that they sharded: rank 1 had other values than ranks 0, 2"


def _odd_one():
    """A seed that only rank 1 has."""
    return int(dist.get_rank() == 1)


def _different_data():
    one_token = tokens(0)
    one_token[1, 7] += _odd_one()
    swapped = tokens(0).flip(0) if _odd_one() else tokens(0)
    floats = [drawn(_odd_one()).to(dtype) for dtype in (torch.bfloat16, torch.float64)]
    strided = drawn(_odd_one()).transpose(0, 2)
    for differing in (one_token, swapped, one_token > tokens(0), strided, *floats):
        ring = Ring(N)
        ring.shard(torch.ones_like(differing))  # As a batch's attention_mask, this one is equal.
        ring.shard(differing)
        with pytest.raises(ValueError, match=SHARDED):
            attend(ring)
    with pytest.raises(ValueError, match="seed by the ring's number"):
        (ring := Ring(N)).unshard(ring.shard(tokens(_odd_one())))

    out = attend(ring := Ring(N))
    labels = ring.shard(tokens(_odd_one()))
    with pytest.raises(ValueError, match=SHARDED):
        (out.sum((2, 3)) * labels).sum().backward()
    attend(ring).sum().backward()


def test_ranks_that_shard_different_data(ranks):
    ranks.run(3, _different_data)


def _one_batch_skipped():
    ring = Ring(N)
    attend(ring, drawn(0))
    with pytest.raises(ValueError, match=SHARDED):
        attend(ring, drawn(1 + _odd_one()))
    attend(ring, drawn(3))


def test_a_rank_that_skips_a_batch(ranks):
    ranks.run(3, _one_batch_skipped)


def _collate(seeds):
    ring = Ring(N)
    return ring.shard(drawn(seeds[0])), ring


def _sharded_in_a_worker():
    # The pool's ranks are daemons, which may start no workers.
    with mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False):
        options = {"num_workers": 1, "collate_fn": _collate, "multiprocessing_context": "fork"}
        (x, ring), (y, other) = DataLoader([0, _odd_one()], **options)
    attention(x, x, x, causal=True, ring=ring)
    with pytest.raises(ValueError, match=SHARDED):
        attention(y, y, y, causal=True, ring=other)


def test_fingerprints_come_back_from_a_loaders_worker(ranks):
    ranks.run(3, _sharded_in_a_worker)


def _other_shared_inputs():
    x, differing = drawn(0), torch.tensor([0.5, 1.0 + _odd_one()])
    for name in ("sinks", "alibi_slopes"):
        with pytest.raises(ValueError, match="disagree on sinks or alibi_slopes"):
            attend(Ring(N), **{name: differing})
    with pytest.raises(ValueError, match=r"decode\(\)'s q: .* broadcast it"):
        decode(drawn(_odd_one())[:, :1], x, x)
    with pytest.raises(ValueError, match=r"decode\(\)'s sinks"):
        decode(x[:, :1], x, x, sinks=differing)
    places = {"key_positions": torch.arange(N), "query_positions": torch.tensor([5 + _odd_one()])}
    with pytest.raises(ValueError, match=r"decode\(\)'s query_positions"):
        decode(x[:, :1], x, x, **places)
    decode(x[:, :1], drawn(dist.get_rank()), x)

    for value in (
        [x, {"a": differing}],
        [x] * (1 + _odd_one()),
        x if _odd_one() else None,
        _odd_one(),
    ):
        (ring := Ring(N)).expect_same("the residuals", value, "Pass the same ones.")
        with pytest.raises(ValueError, match=r"on the residuals: rank 1 .*\. Pass the same ones\."):
            ring.agree("a test", {})


def test_other_inputs_that_ranks_must_share(ranks):
    ranks.run(3, _other_shared_inputs)


def _layer(x, weight, ring):
    ring.expect_same_weights([weight])
    x = ring.shard(x) @ weight
    return attention(x, x, x, causal=True, ring=ring).sin()


def _transformed(way, backend):
    torch.compiler.reset()
    layer = {
        "plain": _layer,
        "reentrant": partial(checkpoint, _layer, use_reentrant=True),
        "selective": partial(checkpoint, _layer, use_reentrant=False, context_fn=keep_attention),
    }[way]
    if backend:
        layer = torch.compile(lambda *args, f=layer: f(*args), fullgraph=True, backend=backend)

    def step(data_seed, drift):
        weight = (torch.eye(4) + drift).requires_grad_()
        layer(drawn(data_seed), weight, Ring(N)).sum().backward()

    step(0, 0.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        with pytest.raises(ValueError, match=SHARDED):
            step(_odd_one(), 0.0)
        with pytest.raises(ValueError, match="disagree on the weights"):
            step(0, 1e-4 * _odd_one())
        step(1, 0.5)


@pytest.mark.parametrize(
    ("way", "backend"),
    [("reentrant", None), ("selective", None), ("plain", "inductor"), ("selective", "aot_eager")],
)
def test_compiling_and_checkpointing_keep_the_comparison(ranks, way, backend):
    ranks.run(3, _transformed, way, backend, deadline=400)


def _late_copies(delays, odd_call, refusing_call):
    """The calls that raise, if each rank's copies take as many calls as it has in `delays`."""
    start_copies, now, raised = fingerprints._start_copies, 0, []

    def late(tensors):
        (copies, _), due = start_copies(tensors), now + delays[dist.get_rank()]
        return copies, lambda: now >= due

    with mock.patch.object(fingerprints, "_start_copies", late):
        for now in range(12):
            ring = Ring(N)
            x = ring.shard(drawn(now + 100 * _odd_one() * (now == odd_call)))
            pickle.dumps(ring)
            scale = "bad" if now == refusing_call and _odd_one() else None
            try:
                attention(x, x, x, ring=ring, scale=scale)
            except (TypeError, ValueError) as error:
                if now != refusing_call:
                    raised.append((now, "in an earlier call" in str(error)))
        now = 100
        ring.agree("the end", {})
    return raised


@pytest.mark.parametrize("delays", [(0, 0, 0), (2, 2, 2), (0, 3, 1), (4, 0, 0)])
def test_copies_that_arrive_at_different_times_are_paired_and_all_raise_at_once(ranks, delays):
    assert ranks.run(3, _late_copies, delays, None, 5) == [[]] * 3
    late = max(delays)
    assert ranks.run(3, _late_copies, delays, 3, None) == [[(3 + late, late > 0)]] * 3
    if late:  # A refusal in the call that would have raised loses nothing.
        assert ranks.run(3, _late_copies, delays, 3, 3 + late) == [[(4 + late, True)]] * 3


def _announcements():
    attend(ring := Ring(N))
    x = ring.shard(drawn(1))
    with mock.patch.object(ring.group, "announce", wraps=ring.group.announce) as announce:
        attention(x, x, x, causal=True, ring=ring)
        attention(x, x, x, causal=True, ring=ring)
    return [len(call.args[0]) for call in announce.call_args_list]


def test_fingerprints_add_no_round_trip_and_travel_once(ranks):
    for with_fingerprint, digest_alone in ranks.run(3, _announcements):
        assert digest_alone == 32 < with_fingerprint < 2000


def _dropped_ring():
    x = (ring := Ring(N)).shard(drawn(0))
    heads_first = x.transpose(1, 2)
    for call in (
        partial(attention, x, x, x),
        partial(torch.compile(attention, backend="eager"), x, x, x),
        partial(FlashAttention(), heads_first, heads_first, heads_first),
        partial(scaled_dot_product_attention, heads_first, heads_first, heads_first),
    ):
        with pytest.raises(ValueError, match=r"k is a shard .* Pass ring=ring"):
            call()
        call(ring=ring)
    attention(x, x.clone(), x)
    torch.compiler.reset()  # It would go on skipping the function that raised.


def test_a_shard_without_its_ring(ranks):
    ranks.run(3, _dropped_ring)


def _cut_by_hand():
    whole = drawn(0, 30)
    x = whole.chunk(3, 1)[dist.get_rank()]
    for call in (partial(attention, x, x, x, causal=True), lambda ring: ring.unshard(x)):
        with pytest.raises(ValueError, match=r"chose its own layout.*layout='contiguous'"):
            call(ring=Ring(30))
    ring = Ring(30, layout="contiguous")
    out = ring.unshard(attention(x, x, x, causal=True, ring=ring))
    torch.testing.assert_close(out, attention(whole, whole, whole, causal=True))


def test_shards_cut_by_hand_for_a_layout_that_nobody_asked_about(ranks):
    ranks.leave()  # A group remembers the layouts that were asked for.
    ranks.run(3, _cut_by_hand)


def test_a_calls_mask_never_joins_what_its_rings_mask_keeps_apart():
    x, window, packed = drawn(0), masks.window(4, 0), masks.documents([0, 9, N])
    expected = attention(x, x, x, mask=window & packed)

    def on_rank(group):
        ring = Ring(N, group, mask=masks.causal() & packed)
        torch.testing.assert_close(ring.unshard(attend(ring, mask=window)), expected)
        for kept in (masks.tree([10, 6, 8], [-1, 0, 0]), packed | masks.first(1)):
            ring = Ring(N, group, mask=kept)
            with pytest.raises(ValueError, match=r"drop its .* Pass mask & ring\.mask"):
                attend(ring, mask=window)
            out = ring.unshard(attend(ring, mask=window & ring.mask))
            torch.testing.assert_close(out, attention(x, x, x, mask=window & kept))

    run_threads(2, on_rank)


def _keys_of_another_layout():
    whole, ring, striped = drawn(0), Ring(N), Ring(N, layout="striped")
    q, k = ring.shard(whole), striped.shard(whole)
    with pytest.raises(ValueError, match=r"k was cut by a Ring of another layout.*kv_ring"):
        attention(q, k, k, causal=True, ring=ring)
    out = attention(q, k, k, causal=True, ring=ring, kv_ring=striped)
    torch.testing.assert_close(out, ring.shard(attention(whole, whole, whole, causal=True)))


def test_keys_that_another_ring_cut_need_it_as_kv_ring(ranks):
    ranks.run(3, _keys_of_another_layout)


def _other_libraries():
    rank, q, k = dist.get_rank(), drawn(0), drawn(1, 12)
    own_q, own_k = q.chunk(3, 1)[rank], k.chunk(3, 1)[rank]
    with pytest.raises(ValueError, match=r"disagree on k, v or mask.*kv_ring="):
        compat.ring_flash_attn(own_q, own_k, own_k, ring_reduce_col=True)
    out = compat.ring_flash_attn(own_q, k, k, ring_reduce_col=True)
    torch.testing.assert_close(out, attention(q, k, k).chunk(3, 1)[rank])

    x = Ring(N).shard(q)
    for function in (compat.ring_flash_attn, compat.flash_attn_func):
        with pytest.raises(ValueError, match="ring=ring"):
            function(x, x, x)
    with pytest.raises(ValueError, match="cut by a Ring of another layout"):
        ring_flash.ring_flash_attn_func(x, x, x, causal=True)
    ring_flash.zigzag_ring_flash_attn_func(x, x, x, causal=True)

    torch.manual_seed(_odd_one())
    with pytest.raises(ValueError, match="disagree on the weights"):
        compat.RingAttention(8, dim_head=4, heads=2, ring_attn=True)(own_q.flatten(2))
    keys = drawn(_odd_one()).transpose(1, 2)
    with pytest.raises(ValueError, match="shard_kv_seq=False"):
        compat.tree_attn_decode(q[:, :1].transpose(1, 2), keys, keys)
    compat.tree_attn_decode(q[:, :1].transpose(1, 2), keys, keys, shard_kv_seq=False)


def test_the_same_slips_behind_other_libraries_interfaces(ranks):
    ranks.run(3, _other_libraries)
