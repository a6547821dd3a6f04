"""A sparse layer on a GPU's default backends. One set of sizes keeps the kernels to compile few."""

from functools import partial

import pytest
import torch

from oracle import error
from ring_attention import Latent, Ring, decode, select_cached_keys
from ring_attention.nn import Groups
from rings import make_ring
from sparse_cases import (
    ON_KEYS,
    ON_QUERIES,
    assert_layer_is_right,
    draw_layer,
    layer_results,
    sparse_layer,
)

pytestmark = pytest.mark.gpu

N, TOP_K = 613, 64
SIZES = {"heads": 16, "sizes": (32, 32, 128, 32), "index": (16, 128)}
LIMIT = 0.02  # Absorbing rounds the queries and the output twice more than attention alone does.


def _layer():
    layer = draw_layer(N, **SIZES, device="cuda", dtype=torch.bfloat16)
    return layer | {"sinks": layer["sinks"].float()}


def _on_a_ring():
    layer = _layer()
    for layout, block in (("zigzag", 1), ("striped", 1), ("owners", 4)):
        ring = make_ring(N, layout)
        found = layer_results(
            partial(sparse_layer, top_k=TOP_K, block=block, ring=ring), layer, ring
        )
        assert_layer_is_right(found, layer, TOP_K, block, LIMIT)

    # A new ring is planned, and both passes run, with the host free to run ahead of the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        ring = Ring(N, cu_seqlens=[0, N // 3, N])
        own = layer | {name: ring.shard(layer[name]) for name in ON_KEYS + ON_QUERIES}
        out, _ = sparse_layer(own | {"k": own["k"].requires_grad_()}, TOP_K, ring=ring)
        (dk,) = torch.autograd.grad(out.sum() + Groups(ring, 4).gather(own["k"]).sum(), own["k"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert dk.isfinite().all()

    whole, _ = sparse_layer(layer, TOP_K)
    cache = {"query_positions": torch.tensor([N - 1]), "key_positions": ring.positions}
    cache["key_mask"], last = own["key_mask"], {name: layer[name][:, -1:] for name in ON_QUERIES}
    chosen = select_cached_keys(
        last["index_q"], own["index_k"], TOP_K, weights=last["weights"], **cache
    )
    latent = Latent(128, layer["key_up"], layer["value_up"])
    out = decode(
        last["q"], own["k"].detach(), latent, selected=chosen, sinks=layer["sinks"], **cache
    )
    assert error(out, whole[:, -1:]) < LIMIT


def test_nccl_ring_of_two(nccl_ranks):
    nccl_ranks.run(2, _on_a_ring, deadline=240)


def test_compiled():
    layer, compiled = _layer(), torch.compile(sparse_layer, fullgraph=True)
    found = layer_results(partial(compiled, top_k=TOP_K), layer)
    assert_layer_is_right(found, layer, TOP_K, limit=LIMIT)
