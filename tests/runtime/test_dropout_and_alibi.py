"""Dropout and ALiBi above the kernels: in rings, seeds, checkpoints, graphs and interfaces."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cases import MODIFIED_CASES, make_case
from oracle import check, dense, draw, error, kept
from ring_attention import FlashAttention, Ring, attention, scaled_dot_product_attention
from ring_attention.checkpointing import keep_attention
from ring_attention.compat import flash_attn_func, flash_attn_varlen_func
from ring_attention.nn import SelfAttention
from support.stand_ins import run_threads

N = 12
FP64 = {"dtype": torch.float64}


@pytest.mark.parametrize("name", MODIFIED_CASES)
def test_on_one_device(name):
    tensors, options = make_case(name, 45, **FP64)
    check(*tensors, bucket_size=16, **options)


def _weights(attend):
    """The weights `(batch, heads, n, n)` of `attend(q, k, v)`, and those that its backward uses."""
    q, k, _ = draw(n=N, **FP64)
    identity = torch.eye(N, **FP64)[None, :, None].expand(2, -1, 4, -1)
    v = identity.clone().requires_grad_()
    out = attend(q, k, v)
    out.backward(identity)
    return out.detach().transpose(1, 2), v.grad.permute(0, 2, 3, 1)


def _halved(q, k, v, **options):
    return attention(q, k, v, dropout=0.5, **options)


def _in_checkpoint(**how):
    return functools.partial(checkpoint, _halved, **how)


def _compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(lambda *qkv: function(*qkv), fullgraph=True, backend=backend)


WAYS = {
    "eager": lambda: _halved,
    "checkpoint": lambda: _in_checkpoint(use_reentrant=False),
    "reentrant": lambda: _in_checkpoint(use_reentrant=True),
    "keep": lambda: _in_checkpoint(use_reentrant=False, context_fn=keep_attention),
    "aot_eager": lambda: _compiled(_halved, "aot_eager"),
    "compiled checkpoint": lambda: _compiled(_in_checkpoint(use_reentrant=False), "aot_eager"),
    "inductor": lambda: _compiled(_in_checkpoint(use_reentrant=False), "inductor"),
    "inductor, keep": lambda: _compiled(WAYS["keep"](), "inductor"),
}


@pytest.mark.parametrize("way", WAYS)
def test_without_a_seed_it_follows_the_generator_and_replays(way):
    attend, runs = WAYS[way](), []
    for _ in range(2):
        torch.manual_seed(4)
        runs.append([_weights(attend) for _ in range(2)])
    (first, second), again = runs
    for forward, backward in (first, second):
        assert 0.4 < (forward == 0).double().mean() < 0.6
        assert error(backward, forward) < 1e-12
    assert 0.4 < ((first[0] == 0) == (second[0] == 0)).double().mean() < 0.6
    assert torch.equal(again[0][0], first[0])
    assert torch.equal(again[1][0], second[0])


def test_two_calls_in_one_graph_drop_different_weights():
    both = _compiled(lambda *qkv: (_halved(*qkv), _halved(*qkv)), "inductor")
    assert error(*both(*draw(n=N))) > 0.3


def test_a_seed_is_any_64_bits_and_leaves_the_generator_alone():
    state, expected = torch.get_rng_state(), kept(-1, 0.5, 2, 4, N, N)
    for seed in (-1, 2**64 - 1, torch.tensor(-1)):
        forward, _ = _weights(functools.partial(_halved, seed=seed))
        assert torch.equal(forward != 0, expected)
    _weights(attention)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("way", ["eager", "inductor", "inductor, in the graph"])
def test_a_seed_may_advance_before_the_backward_pass(way):
    seed, in_graph = torch.tensor(3), way.endswith("graph")

    def layer(q, k, v):
        out = _halved(q, k, v, seed=seed)
        if in_graph:
            seed.add_(1)
        return out

    def attend(*qkv):
        out = (layer if way == "eager" else _compiled(layer, "inductor"))(*qkv)
        if not in_graph:
            seed.add_(1)
        return out

    forward, backward = _weights(attend)
    assert seed == 4
    assert torch.equal(forward != 0, kept(3, 0.5, 2, 4, N, N))
    assert error(backward, forward) < 1e-12


def test_new_seeds_share_one_graph():
    torch.compiler.reset()
    compiled, tensors = torch.compile(_halved, fullgraph=True, backend="aot_eager"), draw(n=N)
    for seed in (5, 6, 7, 2**40):  # The second makes the integer symbolic.
        with torch.compiler.set_stance("fail_on_recompile" if seed > 6 else "default"):
            out = compiled(*tensors, seed=seed)
        assert error(out, dense(*tensors, dropout=0.5, seed=seed)[0]) < 1e-5


def test_a_dropout_of_one_drops_all():
    forward, backward = _weights(functools.partial(attention, dropout=1))
    assert not forward.any()
    assert not backward.any()


def test_ranks_may_hold_different_seeds_but_not_different_options():
    tensors = draw(n=N, **FP64)

    def on_rank(transport):
        ring = Ring(N, transport)
        shards = [ring.shard(x) for x in tensors]
        exact, _ = dense(*tensors, dropout=0.5, seed=ring.rank)
        assert error(_halved(*shards, ring=ring, seed=ring.rank), ring.shard(exact)) < 1e-12
        with pytest.raises(ValueError, match="whether there are alibi_slopes"):
            attention(*shards, ring=ring, alibi_slopes=torch.ones(4) if ring.rank else None)

    run_threads(2, on_rank)


def _seeded(function, *args, **options):
    torch.manual_seed(9)
    return function(*args, **options)


def test_the_interfaces_pass_them_on():
    tensors, slopes = draw(1, N, **FP64), torch.linspace(0.1, 1, 4)
    dropped = _seeded(attention, *tensors, dropout=0.3)
    both = _seeded(attention, *tensors, dropout=0.3, alibi_slopes=slopes)
    heads_first, cuts = [x.transpose(1, 2) for x in tensors], torch.tensor([0, N])
    out = _seeded(scaled_dot_product_attention, *heads_first, dropout_p=0.3)
    assert torch.equal(out.transpose(1, 2), dropped)
    assert torch.equal(_seeded(flash_attn_func, *tensors, 0.3, alibi_slopes=slopes), both)
    packed = [*(x[0] for x in tensors), cuts, cuts, N, N]
    assert torch.equal(_seeded(flash_attn_varlen_func, *packed, 0.3, alibi_slopes=slopes), both[0])

    module = FlashAttention(heads_first=False, dropout=0.3, alibi_slopes=slopes)
    assert torch.equal(_seeded(module, *tensors), both)
    assert error(module.eval()(*tensors), dense(*tensors, alibi_slopes=slopes)[0]) < 1e-12
    assert module.to("meta").alibi_slopes.is_meta


def test_self_attention_drops_only_in_training():
    options, x = {"rotary_base": None, "alibi_slopes": torch.ones(2)}, torch.randn(1, N, 8)
    module = _seeded(SelfAttention, 8, 2, dropout=0.5, **options)
    plain = _seeded(SelfAttention, 8, 2, **options)
    assert error(module(x), plain(x)) > 0.1
    assert torch.equal(module.eval()(x), plain(x))
    assert error(plain(x), _seeded(SelfAttention, 8, 2, rotary_base=None)(x)) > 0.1
    assert SelfAttention(8, 2).state_dict().keys() == {"to_qkv.weight", "to_out.weight"}
    restored = SelfAttention(8, 2, **options).to("meta").to_empty(device="cpu")
    restored.load_state_dict(plain.state_dict())
    assert torch.equal(restored(x), plain(x))
