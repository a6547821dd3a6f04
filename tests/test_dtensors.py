"""`attention()` on DTensors that are sharded on batch or heads."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from oracle import assert_matches, dense, draw, error, expectations, results
from ring_attention import Ring, attention, scaled_dot_product_attention

BATCH, HEADS, WHOLE = Shard(0), Shard(2), Replicate()


def _spread(x, mesh, placements):
    """A differentiable DTensor, from the whole tensor on every rank."""
    return DTensor.from_local(x, mesh).redistribute(mesh, placements)


def _check(mesh, placements, kv_placements=None, batch=3, kv_heads=6):
    torch.manual_seed(0)
    tensors = draw(batch, 10, 12, kv_heads=kv_heads, dtype=torch.float64)
    options = {
        "causal": True,
        "key_mask": torch.rand(batch, 10) < 0.8,
        "sinks": torch.randn(12, dtype=torch.float64),
        "alibi_slopes": torch.rand(batch, 12),
        "cu_seqlens": [[0, 2 + row, 10] for row in range(batch)],
    }

    def function(q, k, v, **options):
        k, v = (_spread(x, mesh, kv_placements or placements) for x in (k, v))
        out, lse = attention(_spread(q, mesh, placements), k, v, return_lse=True, **options)
        assert list(out.placements) == placements
        return out.full_tensor(), lse.full_tensor()

    assert_matches(results(function, *tensors, **options), expectations(*tensors, **options))


def _on_one_dimension():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for placement in (BATCH, HEADS, WHOLE):
        _check(mesh, [placement])
    _check(mesh, [BATCH], batch=1)  # Some ranks hold no row.
    _check(mesh, [HEADS], [WHOLE])
    _check(mesh, [HEADS], [WHOLE], kv_heads=1)

    q, k, v = draw(heads=6, dtype=torch.float64)
    if mesh.size() == 2:
        compiled = torch.compile(attention, fullgraph=True, backend="eager")
        out = compiled(*(_spread(x, mesh, [HEADS]) for x in (q, k, v)))
        assert error(out.full_tensor(), dense(q, k, v)[0]) < 1e-12
    heads_first = [_spread(x.transpose(1, 2), mesh, [Shard(1)]) for x in (q, k, v)]
    out = scaled_dot_product_attention(*heads_first, is_causal=True).full_tensor()
    assert error(out.transpose(1, 2), dense(q, k, v, causal=True)[0]) < 1e-12


@pytest.mark.parametrize("size", [2, 3])
def test_dtensors_match_float64(ranks, size):
    ranks.run(size, _on_one_dimension)


def _on_two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "heads"))
    _check(mesh, [BATCH, HEADS])
    _check(mesh, [HEADS, HEADS], kv_heads=4)

    ring, whole = Ring(64, mesh["ring"]), draw(dtype=torch.float64)
    shards = [_spread(ring.shard(x), mesh["heads"], [HEADS]) for x in whole]
    out = attention(*shards, causal=True, ring=ring).full_tensor()
    assert error(out, ring.shard(dense(*whole, causal=True)[0])) < 1e-12

    # All heads are alike, so only dropout can tell two ranks' results apart.
    torch.manual_seed(dist.get_rank())
    alike = [_spread(x[:, :, :1].expand_as(x), mesh, [WHOLE, HEADS]) for x in whole]
    outs = [None] * 4
    dist.all_gather_object(outs, attention(*alike, dropout=0.5).to_local())
    assert torch.equal(outs[0], outs[2])
    assert error(outs[0], outs[1]) > 0.1


def test_two_dimensions_a_ring_and_dropout(ranks):
    ranks.run(4, _on_two_dimensions)


def _refusals():
    mesh = init_device_mesh("cpu", (2,))
    q = draw()[0]
    heads, batch, tokens = (distribute_tensor(q, mesh, [Shard(dim)]) for dim in (2, 0, 1))
    three = distribute_tensor(q[:, :, :3], mesh, [HEADS])
    partial = DTensor.from_local(q, mesh, [Partial()])
    for message, tensors, options in (
        ("pass ring=", (tokens, tokens, tokens), {}),
        ("Redistribute it", (partial, heads, heads), {}),
        ("k has placements", (heads, batch, heads), {}),
        ("v is no DTensor", (heads, heads, q), {}),
        ("2 ranks cannot share", (three, three, three), {}),
        ("sinks has shape.*all 4 heads", (heads, heads, heads), {"sinks": torch.zeros(2)}),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            attention(*tensors, **options)


def test_other_placements_are_refused(ranks):
    ranks.run(2, _refusals)
