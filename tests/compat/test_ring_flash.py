"""ring-flash-attention's functions against float64, on shards that are cut as it cuts them."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from gradients import assert_same, gradients, mean_over_ranks
from oracle import dense, draw, error, expectations, upstream_gradients
from ring_attention.compat import ring_flash
from ring_attention.runtime import preparation
from support.stand_ins import run_threads

TOKENS, CUTS = 48, [0, 12, 12, 36, 48]  # Each document divides among 2 and 3 zigzag ranks.
UNEVEN_CUTS = [0, 5, 16, 41, 48]
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.02])
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    (
        {"window_size": (7, 2), "alibi_slopes": SLOPES, "dropout_p": 0.25},
        {"window": (7, 2), "alibi_slopes": SLOPES, "dropout": 0.25},
    ),
]


def _cut(tokens, kind, rank, size):
    if kind == "stripe":
        return tokens[rank::size]
    if kind == "zigzag_ring":
        chunks = tokens.view(2 * size, -1)
        return torch.cat([chunks[rank], chunks[-1 - rank]])
    return tokens.view(size, -1)[rank]


def _shard(name, rank, size):
    """The positions of a rank, the arguments that follow its tensors, and the row's documents."""
    kind, tokens = name.partition("_flash")[0], torch.arange(TOKENS)
    if kind == "llama3":
        *prepared, keys = ring_flash.llama3_flash_attn_prepare_cu_seqlens(
            torch.tensor(UNEVEN_CUTS).int(), True, rank, size
        )
        arguments = *prepared, 1, pickle.loads(pickle.dumps(keys))
        return _cut(tokens, kind, rank, size), arguments, UNEVEN_CUTS
    if "varlen" in name:
        own = [_cut(tokens[a:b], kind, rank, size) for a, b in pairwise(CUTS) if b > a]
        return torch.cat(own), (torch.tensor(CUTS).int() // size, 24 // size), CUTS
    return _cut(tokens, kind, rank, size), (), None


def _call(name, q, k, v, *arguments, **options):
    packed = "qkv" if "qkvpacked" in name else "kv" if "kvpacked" in name else ""
    tensors = [q, k, v][: 3 - len(packed)]
    tensors += [torch.stack([q, k, v][-len(packed) :], -3)] if packed else []
    return getattr(ring_flash, name)(*tensors, *arguments, **options)


def _every_function_matches():
    rank, size = dist.get_rank(), dist.get_world_size()
    names = [name for name in ring_flash.__all__ if name.endswith("_func")]
    assert len(names) == 18
    for name in names:
        assert getattr(ring_flash, name).__name__ == name
        own, arguments, cuts = _shard(name, rank, size)
        kv_heads = 4 if "qkvpacked" in name else 2
        whole = draw(1 if cuts else 2, TOKENS, kv_heads=kv_heads, dtype=torch.float64)
        for given, meant in OPTIONS[-1:] if "packed" in name else OPTIONS:
            torch.manual_seed(0)
            seed = int(torch.randint(2**62, (1,)))  # The one that the call will draw.
            true = expectations(*whole, cu_seqlens=cuts, seed=seed, **meant)
            leaves = [x[:, own].requires_grad_() for x in whole]
            torch.manual_seed(0)
            out, lse, probabilities = _call(
                name,
                *(x[0] if cuts else x for x in leaves),
                *arguments,
                return_attn_probs=True,
                **given,
            )
            out, lse = (out[None], lse[None]) if cuts else (out, lse)
            dout, dlse = upstream_gradients(true["out"][0], true["lse"][0])
            grads = torch.autograd.grad((out, lse), leaves, (dout[:, own], dlse[..., own]))
            assert probabilities is None
            assert error(lse, true["lse"][0][..., own]) < 1e-12, (name, given)
            for x, key in zip((out, *grads), ("out", "dq", "dk", "dv"), strict=True):
                assert error(x, true[key][0][:, own]) < 1e-12, (name, given, key)


@pytest.mark.parametrize("size", [2, 3])
def test_every_function_matches_float64(ranks, size):
    ranks.run(size, _every_function_matches)


def test_keys_may_have_another_length():
    q, k, v = draw(n=6, m=12, dtype=torch.float64)

    def run(group):
        shards = (x.chunk(3, 1)[group.rank] for x in (q, k, v))
        return ring_flash.ring_flash_attn_func(*shards, group=group)

    assert error(torch.cat(run_threads(3, run), 1), dense(q, k, v)[0]) < 1e-12


@pytest.mark.parametrize(
    ("causal", "expected"),
    [
        (True, [([0, 5, 8], [0, 5, 8], 5, 5, 0, 8), ([0, 8], [0, 11], 8, 11, 5, 16)]),
        (False, [([0, 5, 8], [0, 5, 16], 5, 11, 0, 16), ([0, 8], [0, 11], 8, 11, 5, 16)]),
    ],
)
def test_the_llama3_preparation_returns_the_known_values(causal, expected):
    for rank, values in enumerate(expected):
        cuts = torch.tensor([0, 5, 16]).int()
        q, k, *longest, keys = ring_flash.llama3_flash_attn_prepare_cu_seqlens(
            cuts, causal, rank, 2
        )
        assert (q.tolist(), k.tolist(), *longest, keys.start, keys.stop) == values
        assert q.dtype == k.dtype == torch.int32


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["zigzag_ring_flash_attn_varlen", "llama3_flash_attn_varlen"])
def test_calls_reuse_their_plans(monkeypatch, kind, size):
    name = "plan_rank" if size > 1 else "plan_device"
    plans, plan = [], getattr(preparation, name)
    monkeypatch.setattr(preparation, name, lambda *a, **k: plans.append(1) or plan(*a, **k))

    def run(group):
        for _ in range(3):
            own, arguments, _ = _shard(kind, group.rank, size)
            tensors = (x[0, own] for x in draw(1, TOKENS, d=5))
            _call(f"{kind}_func", *tensors, *arguments, group=group if size > 1 else None)

    run_threads(size, run)
    assert len(plans) == size


def _bad_input_raises_on_every_rank():
    rank, (q, k, v) = dist.get_rank(), draw(1, 8, dtype=torch.float64)
    packed = [x[0] for x in (q, k, v)]
    prepare = ring_flash.llama3_flash_attn_prepare_cu_seqlens
    *prepared, keys = prepare(torch.tensor([0, 16]), True, rank, 2)
    first_keys = prepare(torch.tensor([0, 16]), True, 0, 2)[-1]
    calls = {
        "odd number of tokens": lambda: ring_flash.zigzag_ring_flash_attn_varlen_func(
            *packed, [0, 4 - rank, 8], 8
        ),
        "seq_len": lambda: ring_flash.ring_flash_attn_func(*(x[:, rank:] for x in (q, k, v))),
        "qkv has shape": lambda: ring_flash.stripe_flash_attn_qkvpacked_func(
            torch.stack([q, k, v][rank:], 2)
        ),
        "Pass the very one": lambda: ring_flash.llama3_flash_attn_varlen_func(
            *packed, *prepared, 1, slice(0, 16) if rank else keys
        ),
        r"prepared for .* \(0, 2\)": lambda: ring_flash.llama3_flash_attn_varlen_func(
            *packed, *prepared, 1, first_keys
        ),
        "Pad the row by 1": lambda: ring_flash.update_ring_flash_attn_params([0, 15], None),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    twice = [x.repeat(1, 2, 1, 1) for x in (k, v)]
    assert error(ring_flash.ring_flash_attn_func(q, k, v), dense(q, *twice)[0]) < 1e-12


def test_bad_input_raises_on_every_rank(ranks):
    ranks.run(2, _bad_input_raises_on_every_rank)


def _train_as_openrlhf_does():
    import transformers

    rank, size = dist.get_rank(), dist.get_world_size()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 30}
    config = transformers.MistralConfig(
        num_hidden_layers=2, num_key_value_heads=1, sliding_window=9, **sizes
    )
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ring_flash.substitute_hf_flash_attn(dist.group.WORLD, 1)
    model = copy.deepcopy(stock)
    model.set_attn_implementation("ring")
    model.gradient_checkpointing_enable()
    ids, weights = torch.randint(30, (1, TOKENS)), torch.randn(1, TOKENS, 30)
    own, loss = torch.arange(TOKENS).view(size, -1)[rank], 0
    # Both batches are recomputed after the second was announced.
    for cuts in (UNEVEN_CUTS, [0, 30, TOKENS]):
        true = torch.cat([stock(ids[:, a:b]).logits for a, b in pairwise(cuts)], 1)
        (true * weights).sum().backward()
        positions = torch.cat([torch.arange(b - a) for a, b in pairwise(cuts)])[None]
        ring_flash.update_ring_flash_attn_params(torch.tensor(cuts).int(), dist.group.WORLD)
        logits = model(ids[:, own], position_ids=positions[:, own], use_cache=False).logits
        assert error(logits, true[:, own]) < 1e-5
        loss += size * (logits * weights[:, own]).sum()
        model.config._attn_implementation = "flash_attention_2"  # As if that were installed.
    loss.backward()
    assert_same(mean_over_ranks(gradients(model)), gradients(stock))

    hybrid = transformers.Lfm2Config(
        num_hidden_layers=2, num_key_value_heads=1, full_attn_idxs=[1], **sizes
    )
    hybrid = transformers.AutoModelForCausalLM.from_config(hybrid, attn_implementation="ring")
    with pytest.raises(ValueError, match=r"lfm2 model reads.*hf\.enable"):
        hybrid(ids[:, own])
    ring_flash.update_ring_flash_attn_params([0, TOKENS], None)
    with pytest.warns(UserWarning, match="No model ran the last batch"):
        ring_flash.update_ring_flash_attn_params([0, TOKENS], None)
    stock(ids, use_cache=False)  # A whole sequence may run on any attention.
    with pytest.raises(ValueError, match=r"got the announced batch's shard.*='ring'"):
        stock(ids[:, own], use_cache=False)
    model(ids[:, own], use_cache=False)


@pytest.mark.parametrize("size", [2, 3])
def test_the_two_calls_of_openrlhf(ranks, size):
    pytest.importorskip("transformers")
    ranks.run(size, _train_as_openrlhf_does)
