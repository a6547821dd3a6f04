"""A whole sparse layer, on any device and ring, and the same layer stated densely."""

import torch

from oracle import error, upstream_gradients, visible
from ring_attention import Latent, attention, select_keys
from support.selections import covered, draw_indexer, top_keys

ON_KEYS = ("k", "index_k", "key_mask")
ON_QUERIES = ("q", "index_q", "weights")
LEAVES = ("q", "k", "key_up", "value_up", "sinks")


def draw_layer(n, *, batch=2, heads=4, kv_heads=1, sizes=(5, 2, 6, 3), index=(3, 4), **like):
    """The tensors of latent attention. `sizes` are a head's own, the rotary, the latent and V's."""
    own, rotary, latent, dv = sizes
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "q": (batch, n, heads, own + rotary),
        "k": (batch, n, kv_heads, latent + rotary),
        "key_up": (heads, own, latent),
        "value_up": (heads, dv, latent),
        "sinks": (heads,),
    }
    layer = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    layer["key_up"], layer["value_up"] = (layer[x] / latent**0.5 for x in ("key_up", "value_up"))
    layer |= zip(("index_q", "index_k", "weights"), draw_indexer(batch, n, n, *index), strict=True)
    layer = {name: x.to(**like) for name, x in layer.items()}
    key_mask = torch.rand(batch, n, generator=generator) > 0.2
    return layer | {"key_mask": key_mask.to(layer["q"].device)}


def sparse_layer(x, top_k, block=1, ring=None, **options):
    """The output and log-sum-exp, from this rank's shards `x`."""
    how = {"causal": True, "key_mask": x["key_mask"], "ring": ring}
    chosen = select_keys(
        x["index_q"], x["index_k"], top_k, weights=x["weights"], block=block, **how
    )
    latent = Latent(x["key_up"].shape[2], x["key_up"], x["value_up"])
    return attention(
        x["q"], x["k"], latent, selected=chosen, sinks=x["sinks"], return_lse=True, **how, **options
    )


def dense_layer(x, top_k, block=1, scale=None):
    """The same with every head's keys and values formed, and all scores."""
    q, k, size = x["q"], x["k"], x["key_up"].shape[2]
    (batch, n, heads, d), device = q.shape, q.device
    seen = visible(batch, n, n, causal=True).to(device) & x["key_mask"][:, None]
    chosen = top_keys(x["index_q"], x["index_k"], top_k, seen, weights=x["weights"], block=block)
    latent, rotary = k.repeat_interleave(heads // k.shape[2], 2).split([size, k.shape[3] - size], 3)
    keys, values = (torch.einsum("bjhr,hdr->bjhd", latent, x[up]) for up in ("key_up", "value_up"))
    scores = torch.einsum("bihd,bjhd->bhij", q, torch.cat([keys, rotary], 3)) * (scale or d**-0.5)
    scores = scores.masked_fill(~(seen[:, None] & covered(chosen, block, n)), -torch.inf)
    logits = torch.cat([scores, x["sinks"][:, None, None].expand(batch, -1, n, 1)], 3)
    return torch.einsum("bhij,bjhd->bihd", logits.softmax(3)[..., :-1], values), logits.logsumexp(3)


def layer_results(function, layer, ring=None):
    """The results of `function` of a `layer`'s shards, and the gradients, for the whole ring."""
    x = {name: each.detach().requires_grad_(name in LEAVES) for name, each in layer.items()}
    own = x if ring is None else x | {name: ring.shard(x[name]) for name in ON_KEYS + ON_QUERIES}
    out, lse = function(own)
    if ring is not None:
        out, lse = ring.unshard(out), ring.unshard(lse, dim=2)
    upstream = [g * (ring is None or ring.rank == 0) for g in upstream_gradients(out, lse)]
    grads = torch.autograd.grad((out, lse), [x[name] for name in LEAVES], upstream)
    if ring is not None:
        shares = ring.all_to_all(*(([g] * ring.size, [g.shape] * ring.size) for g in grads))
        grads = [sum(g.double() for g in each) for each in shares]
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(LEAVES, grads, strict=True))}


def assert_layer_is_right(found, layer, top_k, block=1, limit=1e-12, **options):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in layer.items()}
    exact = layer_results(lambda x: dense_layer(x, top_k, block, **options), wide)
    errors = {name: error(found[name], exact[name]) for name in exact}
    assert max(errors.values()) < limit, errors
