"""Selecting keys and attending to them. The fuzzer's tests draw the masks, layouts and strides."""

import copy
import math
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from oracle import draw, error, results
from peer_rings import peer_group
from ring_attention import Latent, Ring, Selection, attention, masks, merge, nn, select_keys
from ring_attention.runtime.sparse import attending, selecting
from ring_kernels import sparse_reference
from rings import LAYOUTS, Delayed, make_ring
from sparse_cases import assert_layer_is_right, draw_layer, layer_results, sparse_layer
from support.selections import draw_indexer
from support.stand_ins import run_threads


@pytest.fixture
def short_runs(monkeypatch):
    """Every loop over queries or keys then takes several turns."""
    monkeypatch.setattr(attending, "RUN_INDICES", 100)
    monkeypatch.setattr(selecting, "RUN_QUERIES", 7)
    monkeypatch.setattr(sparse_reference, "_ELEMENTS", 200)
    monkeypatch.setattr(sparse_reference, "_QUERIES", 3)


@pytest.mark.parametrize("saved", [0, 2**31])
@pytest.mark.parametrize(
    ("ranks", "block", "kv_heads", "sizes", "scale"),
    [(1, 1, 1, (5, 2, 6, 3), None), (3, 1, 1, (5, 0, 6, 3), -0.3), (2, 3, 2, (2, 2, 1, 4), None)],
)
def test_absorbed_projections_give_what_expanded_keys_do(
    monkeypatch, short_runs, saved, ranks, block, kv_heads, sizes, scale
):
    monkeypatch.setattr(attending, "SAVED_BYTES", saved)
    layer = draw_layer(41, kv_heads=kv_heads, sizes=sizes, dtype=torch.float64)

    def on_rank(transport):
        ring = Ring(41, transport)
        function = partial(sparse_layer, top_k=5, block=block, ring=ring, scale=scale)
        return layer_results(function, layer, ring)

    assert_layer_is_right(run_threads(ranks, on_rank)[0], layer, 5, block, scale=scale)


def _on_real_ranks():
    layer = draw_layer(50, kv_heads=4, dtype=torch.float64)
    late = [Delayed("transfers"), Delayed("kernels")]
    for layout, group in zip(LAYOUTS, (None, *late, None, None), strict=True):
        ring = make_ring(50, layout, group)
        found = layer_results(partial(sparse_layer, top_k=4, block=2, ring=ring), layer, ring)
        assert_layer_is_right(found, layer, 4, 2)
    for group in late:
        group.close()


def test_every_layout_on_real_ranks(ranks):
    ranks.run(3, _on_real_ranks)


def _over_peer_memory():
    layer = draw_layer(50, kv_heads=2, dtype=torch.float64)
    with peer_group({"device": "cpu"}) as group:
        ring = Ring(50, group, peer_memory=True)
        for _ in range(2):
            found = layer_results(partial(sparse_layer, top_k=4, ring=ring), layer, ring)
            assert_layer_is_right(found, layer, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for the driver needs /proc")
def test_over_peer_memory(ranks):
    pytest.importorskip("cuda.bindings")
    ranks.run(3, _over_peer_memory)


def test_autocast_takes_mixed_dtypes():
    layer = draw_layer(40)
    layer["q"], layer["index_k"] = layer["q"].bfloat16(), layer["index_k"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = layer_results(partial(sparse_layer, top_k=6), layer)
    assert (found["out"].dtype, found["key_up"].dtype) == (torch.bfloat16, torch.float32)
    assert_layer_is_right(found, layer, 6, limit=0.02)


def test_the_earlier_key_wins_a_tie_whatever_follows():
    q, k = torch.ones(1, 9, 1, 1), torch.tensor([-1.0, 0, -0.0, 2, -3, 0, 2, 2, 2]).view(1, 9, 1, 1)
    for weights in (None, torch.full((1, 9, 1), 0.5)):
        chosen = select_keys(q, k, 3, weights=weights, causal=True).indices[0, :, 0].tolist()
        assert chosen[1:] == [[0, 1, -1], [0, 1, 2], *[[0, 1, 3]] * 3, [0, 3, 6], *[[3, 6, 7]] * 2]
    zeros = torch.tensor([-0.0, 0.0, -0.0]).view(1, 3, 1, 1)
    assert select_keys(q, zeros, 1, activation=None).indices.unique().tolist() == [0]


def test_scores_that_are_not_finite_still_select_visible_keys():
    k = torch.tensor([math.nan, -math.inf, math.inf, 1, math.nan]).view(1, 5, 1, 1)
    indices = select_keys(torch.ones_like(k), k, 9, activation=None, causal=True).indices
    assert indices[0, :, 0].tolist() == [[*range(i + 1), *[-1] * (4 - i)] for i in range(5)]


def test_each_document_selects_the_blocks_that_it_would_alone():
    q, k, weights = draw_indexer(1, 30, 30, 2, 4)
    how = {"block": 4, "causal": True, "always": masks.window(0, 0)}
    alone = select_keys(q[:, 9:], k[:, 9:], 2, weights=weights[:, 9:], **how).indices
    assert torch.equal(alone.amax(-1).flatten(), torch.arange(21).int() // 4 * 4)
    for packing in (
        {"cu_seqlens": [0, 9, 30]},
        {"mask": masks.documents([0, 9, 30]) & (masks.causal() | masks.first(2))},
    ):
        packed = select_keys(q, k, 2, weights=weights, **how, **packing).indices[:, 9:]
        assert torch.equal(packed, torch.where(alone < 0, -1, alone + 9))


def _keys_counted(selection):
    ones = torch.ones(1, 8, 1, 1)
    _, lse = attention(0 * ones[:, :1], ones, ones, selected=selection, return_lse=True)
    return round(lse.exp().item())


@pytest.mark.parametrize(
    ("indices", "block", "count"),
    [
        ([3, 3, 5, 3], 1, 2),
        ([-1, -7, 8, 2**32 + 1], 1, 0),
        ([2, 0, 2], 4, 6),
        ([-1, 6, 2**31 - 1], 4, 2),
        ([], 1, 0),
    ],
)
def test_a_key_counts_once_and_only_if_it_exists(indices, block, count):
    assert _keys_counted(Selection(torch.tensor([[[indices]]], dtype=torch.int64), block)) == count


def test_a_selection_that_is_edited_is_searched_for_repeats():
    chosen = select_keys(torch.ones(1, 1, 1, 1), torch.ones(1, 8, 1, 1), 3)
    assert (chosen.distinct, _keys_counted(chosen)) == (True, 3)
    chosen.indices[..., -1] = 0
    assert (chosen.distinct, _keys_counted(chosen)) == (False, 2)
    assert _keys_counted(copy.deepcopy(chosen)) == 2


def test_a_latent_travels_once_and_only_as_far_as_its_band():
    def sent(transport, v, **options):
        ring, before = Ring(64, transport, layout="contiguous"), transport.bytes_sent
        k, own = torch.ones(1, 32, 1, 10), Selection(torch.zeros(1, 32, 1, 3, dtype=torch.int32))
        attention(k, k, v, selected=own, causal=True, ring=ring, **options)
        return (transport.bytes_sent - before) // 4

    def on_rank(transport):
        apart = sent(transport, torch.ones(1, 32, 1, 6))
        return apart, sent(transport, Latent(6)), sent(transport, Latent(6), window=(5, 0))

    assert run_threads(2, on_rank) == [(32 * 16, 32 * 10, 5 * 10), (0, 0, 0)]


def test_kernels_are_told_how_far_apart_a_querys_keys_may_lie():
    def told(**options):
        with mock.patch.object(sparse_reference, "forward", wraps=sparse_reference.forward) as spy:
            _attend(**options)
        return spy.call_args.args[2].keys_per_query

    assert told(causal=True, cu_seqlens=[0, 3, 6]) == 2
    assert told(mask=masks.window(0, 0) | masks.first(1)) == 3.5


def test_only_the_own_shard_is_saved_and_no_tensor_is_queries_by_keys(monkeypatch):
    monkeypatch.setattr(sparse_reference, "_ELEMENTS", 2**15)
    n, layer = 1024, draw_layer(1024, batch=1, heads=1, index=(1, 4))
    with torch.profiler.profile(profile_memory=True) as profile:
        layer_results(partial(sparse_layer, top_k=8), layer)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert n < largest < n * n // 2  # Less than a mask of bools.

    def on_rank(transport):
        ring, lengths = Ring(n, transport), set()
        k = ring.shard(layer["k"]).requires_grad_()
        chosen = Selection(torch.zeros(1, n // 2, 1, 3, dtype=torch.int32))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: lengths.update(x.shape), id):
            attention(k, k, Latent(4), selected=chosen, ring=ring)
        return max(lengths)

    assert run_threads(2, on_rank) == [n // 2] * 2


@pytest.mark.parametrize("sinks", [None, torch.tensor([-math.inf, 0, 1, 2], dtype=torch.float64)])
def test_merged_parts_are_one_softmax(sinks):
    def in_parts(q, k, v, sinks, window):
        near, far = (attention(q, k, v, window=x, return_lse=True) for x in ((4, -2), (None, -5)))
        return merge(near, far, sinks=sinks)

    q, k, v = draw(n=12, dtype=torch.float64)  # The first queries see no key in either part.
    found = results(in_parts, q, k, v, sinks=sinks, window=None)
    exact = results(attention, q, k, v, sinks=sinks, window=(None, -2), return_lse=True)
    assert all(error(found[name], exact[name]) < 1e-12 for name in exact)


Q, K, V = draw(1, 6, kv_heads=2)
INDICES = torch.zeros(1, 6, 1, 2, dtype=torch.int64)
UP = torch.ones(4, 8, 8)


def _attend(v=V, indices=INDICES, block=1, q=Q, **options):
    return attention(q, K, v, selected=Selection(indices, block), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _attend(dropout=0.1), "dropout does not work with selected"),
        (lambda: _attend(alibi_slopes=torch.ones(4)), "alibi_slopes does not work"),
        (lambda: _attend(backend="fast"), "has no sparse kernels"),
        (lambda: attention(Q, K, V, selected=INDICES), r"Selection\(indices\)"),
        (lambda: attention(Q, K, Latent(8)), "needs selected"),
        (lambda: _attend(indices=INDICES.float()), "Pass integers"),
        (lambda: _attend(indices=INDICES[:, :, 0]), r"\(1, 6, 1 or 2, count\)"),
        (lambda: _attend(indices=INDICES.expand(-1, -1, 4, -1)), "1 or kv_heads"),
        (lambda: _attend(indices=INDICES.to("meta")), "Move them to cpu"),
        (lambda: _attend(block=0), "block is 0"),
        (lambda: _attend(Latent(17)), "all 16 of k's columns"),
        (lambda: _attend(Latent(8, UP)), "value_up is None"),
        (lambda: _attend(Latent(8, UP[:, :7], UP)), r"key_up has shape .* \(4, 8, 8\)"),
        (lambda: _attend(Latent(8, UP, UP.double())), "value_up has dtype"),
        (lambda: _attend(Latent(8, UP, UP), q=Q[..., :8]), "leaves none for key_up"),
        (lambda: select_keys(Q, K, 0), "top_k is 0"),
        (lambda: select_keys(Q, K, 2, activation="gelu"), "'relu' or None"),
        (lambda: select_keys(Q, K, 2, weights=torch.ones(1, 6)), r"\(batch, n, heads\)"),
        (lambda: select_keys(Q, K, 2, always=4), "always is a int"),
        (lambda: select_keys(Q, K[..., :3], 2), "shapes"),
        (lambda: merge(Q, Q), "pairs of tensors"),
        (lambda: merge((Q, Q[..., 0])), r"\(batch, heads, n\)"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def _use(ring, top_k=2, block=1, dense=False, gain=1, selects=True):
    q, k = ring.shard(Q), ring.shard(K)
    chosen = select_keys(q, k, top_k, ring=ring) if selects else Selection(ring.shard(INDICES))
    if dense:
        return attention(q, k, k, ring=ring)
    latent = Latent(8, UP * gain, UP)
    return attention(q, k, latent, selected=Selection(chosen.indices, block), ring=ring)


@pytest.mark.parametrize(
    ("spread", "slip", "message"),
    [
        ({}, {"top_k": 3}, "top_k"),
        ({}, {"block": 2}, "the selection's block"),
        ({}, {"block": 0}, "block is 0"),
        ({}, {"dense": True}, "pass over a selection"),
        ({}, {"selects": False}, r"select_keys\(\)"),
        ({}, {"gain": 2}, "key_up or value_up"),
        ({"strategy": "ring"}, {}, "needs its keys gathered"),
        ({"head_split": 2}, {}, "head_split='auto'"),
    ],
)
def test_all_ranks_raise_and_can_go_on(spread, slip, message):
    def on_rank(transport):
        with pytest.raises((ValueError, RuntimeError), match=message):
            _use(Ring(6, transport, **spread), **(slip if transport.rank else {}))
        assert _use(Ring(6, transport)).isfinite().all()

    run_threads(2, on_rank)


def test_shards_of_another_layout_are_refused_without_any_mask():
    def on_rank(transport):
        by_hand, chosen = Q.chunk(2, dim=1)[transport.rank], Selection(INDICES[:, :3])
        with pytest.raises(ValueError, match="chose its own layout"):
            attention(by_hand, by_hand, by_hand, selected=chosen, ring=Ring(6, transport))
        ring, other = (Ring(6, transport, layout=x) for x in ("striped", "contiguous"))
        q, chosen = ring.shard(Q), Selection(other.shard(INDICES))
        with pytest.raises(ValueError, match="indices was cut by a Ring of another layout"):
            attention(q, q, q, selected=chosen, ring=ring)

    run_threads(2, on_rank)


def test_a_selection_is_refused_where_its_positions_mean_something_else():
    def on_rank(transport):
        ring, other = (Ring(6, transport, layout=x) for x in ("striped", "contiguous"))
        q, groups = ring.shard(Q).clone(), nn.Groups(ring, 2)  # A projection loses the mark too.
        select, attend = partial(select_keys, q, top_k=2), partial(attention, q, q, q)
        tokens, pooled = select(q, ring=ring), groups.gather(q).mean(2)
        of_groups = select(pooled, ring=ring, kv_ring=groups.ring, mask=groups.mask)
        other.shard(Q)
        for chosen, on, message in (
            (tokens, other, "another layout"),
            (tokens, None, "among 6 keys, but this call has 3"),
            (select(q), ring, "among 3 keys, but this call has 6"),
            (of_groups, ring, r"Groups\.tokens"),
            (groups.tokens(of_groups), ring, "causal=True"),
            (select(q, block=2, causal=True, ring=ring), ring, "causal=True"),
        ):
            with pytest.raises(ValueError, match=message):
                attend(selected=chosen, ring=on)
        with pytest.raises(ValueError, match="among 6 keys"):
            groups.tokens(tokens)
        with pytest.raises(ValueError, match="weights was cut"):
            select(q, weights=other.shard(Q[..., 0]), ring=ring)
        assert attend(selected=Selection(of_groups.indices), ring=ring).isfinite().all()

    run_threads(2, on_rank)
