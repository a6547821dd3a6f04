"""`hf.generate` with each kind of layer, and going on from the cache that it returned."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("transformers")

import transformers

from oracle import error
from ring_attention import hf
from ring_attention.hf.generation import decoder, keys
from ring_attention.hf.verify.tiny_models import tiny_model
from tiny_models import FAMILIES, make_model, tokens

OPTIONS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
KINDS = {
    "windows and sinks": "gpt_oss",
    "Gated DeltaNet": "qwen3_5_text",
    "Gated DeltaNet and experts": "qwen3_next",
    "a convolution": "lfm2",
    "Mamba-2 and attention": "bamba",
    "Mamba-2 alone": "mamba2",
    "Mamba-1 and attention": "jamba",
    "latents": "deepseek_v3",
    "KDA and latents": "kimi_linear",
}


def _models(family, device="cpu", **changes):
    if family in FAMILIES or changes:
        stock = make_model(family, **changes)
    else:
        stock = tiny_model(transformers.AutoConfig.for_model(family))
    model = copy.deepcopy(stock.to(device).eval())
    hf.enable(model, require_ring=True)
    return stock, model


def _turn(stock, model, ids, mask, cache=None, new=4, group=None, **options):
    """Stock reads the whole text again, since its own Mamba-1 cannot go on from a cache."""
    options = {**OPTIONS, "max_new_tokens": new, **options}
    ids, mask = ids.to(stock.device), mask.to(stock.device)
    torch.manual_seed(0)
    expected = stock.generate(ids, attention_mask=mask, **options)
    torch.manual_seed(0)
    found = hf.generate(model, ids, mask, past_key_values=cache, group=group, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4
    assert found.past_key_values.get_seq_length() == found.sequences.shape[1] - 1
    return found


def _then(sequences, mask, count, seed=1):
    """The text and its mask, with `count` more tokens."""
    ids = torch.cat([sequences.cpu(), tokens(len(sequences), count, seed)], 1)
    return ids, torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)


def _left_padded(length=13):
    mask = (torch.arange(length) >= torch.tensor([[length // 3], [0]])).long()
    return tokens(2, length) * mask, mask


def _two_turns(family, device="cpu", **changes):
    (stock, model), (ids, mask) = _models(family, device, **changes), _left_padded()
    with mock.patch.object(decoder, "CHUNK_TOKENS", 4), mock.patch.object(keys, "FIRST_ROOM", 1):
        first = _turn(stock, model, ids, mask, new=7)
        # Each goes on from the same cache: with two chunks, and with the last token alone.
        for count in (6, 0):
            _turn(stock, model, *_then(first.sequences, mask, count), first.past_key_values)
        _turn(stock, model, tokens(1, 2), torch.ones(1, 2).long())  # It may leave a rank no token.
    return first.past_key_values


def _kind(name):
    _two_turns(KINDS[name])


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("size", [2, 3])
def test_each_kind_of_layer_gives_stocks_tokens_over_two_turns(ranks, size, name):
    if KINDS[name] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {KINDS[name]}")
    ranks.run(size, _kind, name)


def _fewer_heads_than_ranks():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    _two_turns("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **heads, **sizes)


def test_a_rank_without_heads_gets_the_states_too(ranks):
    ranks.run(3, _fewer_heads_than_ranks)


def _latent_sizes(rank):
    sizes = {"kv_lora_rank": rank, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    return {**sizes, "v_head_dim": 12, "num_key_value_heads": 4, "first_k_dense_replace": 2}


def _latents(rank, device="cpu"):
    cache = _two_turns("deepseek_v3", device, **_latent_sizes(rank))
    assert {x.shape[2:] for layer in cache.layers for x in layer.tensors} == {(1, rank + 8)}
    assert {len(layer.tensors) for layer in cache.layers} == {1}
    return len(cache.layers[0].places)


@pytest.mark.parametrize("rank", [16, 512])
def test_latents_stay_compressed_and_sharded(ranks, rank):
    assert sorted(ranks.run(2, _latents, rank)) == [9, 10]


def test_latents_follow_an_adapter_with_a_bias():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_bias=True)
    with pytest.warns(match="bias"):
        stock = peft.get_peft_model(make_model("deepseek_v3", **_latent_sizes(16)), config).eval()
    hf.enable(model := copy.deepcopy(stock))
    cache = _turn(stock.get_base_model(), model, *_left_padded()).past_key_values
    assert len(cache.layers[0].tensors) == 1


def test_a_layer_with_latents_still_compiles_whole_for_training():
    stock, model = _models("deepseek_v3", **_latent_sizes(16))
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    found = model(**hf.shard_batch({"input_ids": tokens(1, 9)})).logits
    assert error(found, stock(tokens(1, 9)).logits) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "jamba", "deepseek_v3"])
def test_under_autocast_a_second_turn_is_as_accurate_as_stock(family):
    """A tie may fall either way, so the tokens are given."""
    (stock, model), (ids, mask) = _models(family), _left_padded()
    text, text_mask = _then(ids, mask, 5)
    options = {**OPTIONS, "attention_mask": text_mask, "max_new_tokens": 4}
    exact = stock.generate(text, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, x: [int(exact.sequences[row, len(x)])]
    with torch.autocast("cpu"):
        cache = hf.generate(model, ids, mask, max_new_tokens=1, **OPTIONS).past_key_values
        results = hf.generate(model, text, cache=cache, **options), stock.generate(text, **options)
    ours, usual = (error(torch.stack(x.logits), torch.stack(exact.logits)) for x in results)
    assert ours < 1.5 * usual


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", "bamba"])
def test_two_turns_on_two_nccl_ranks(nccl_ranks, family):
    nccl_ranks.run(2, _two_turns_on_a_gpu, family)


def _two_turns_on_a_gpu(family):
    _two_turns(family, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [56, 512])
def test_latents_on_two_nccl_ranks(nccl_ranks, rank):
    assert sorted(nccl_ranks.run(2, _latents, rank, "cuda")) == [9, 10]


def _questions(family):
    (stock, model), seen = _models(family), []
    document, mask = tokens(1, 20), torch.ones(1, 20).long()
    cache = _turn(stock, model, document, mask, new=1).past_key_values
    before = copy.deepcopy(cache)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].shape))
    _turn(stock, model, *_then(document, mask, 5), cache, 2, do_sample=True, num_return_sequences=3)
    answers = _turn(stock, model, *_then(document.expand(2, -1), mask.expand(2, -1), 3), cache, 2)
    assert seen == [(1, 5), (3, 1), (2, 3), (2, 1)]
    _turn(stock, model, *_then(answers.sequences, mask.expand(2, -1), 2), answers.past_key_values)
    torch.testing.assert_close(
        *([*x.states, *(layer[:3] for layer in x.layers)] for x in (cache, before)), rtol=0, atol=0
    )


@pytest.mark.parametrize("family", ["gemma2", "bamba"])
def test_a_document_is_read_once_for_many_questions_and_none_changes_its_cache(ranks, family):
    ranks.run(2, _questions, family)


def _padding_between_turns(family):
    """One row ends early, and its question is the shorter. Stock goes on from its own cache."""
    (stock, model), (ids, mask) = _models(family), _left_padded()
    options = {**OPTIONS, "max_new_tokens": 5, "pad_token_id": 0}
    options["eos_token_id"] = int(stock.generate(ids, attention_mask=mask, **options)[0][0, 14])
    expected = stock.generate(ids, attention_mask=mask, **options)
    found = hf.generate(model, ids, mask, **options)
    assert expected.sequences[0, 15:].tolist() == [0, 0, 0]
    ids, mask = _then(expected.sequences, mask, 5)
    mask[0, 15:20], options["eos_token_id"] = 0, None
    expected = stock.generate(
        ids, attention_mask=mask, past_key_values=expected.past_key_values, **options
    )
    found = hf.generate(model, ids, mask, cache=found.past_key_values, **options)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_second_turn_may_hide_the_padding_after_an_end(ranks, family):
    ranks.run(2, _padding_between_turns, family)


def _rings_that_share_weights():
    stock, model = _models("qwen3_5_text")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    (group, _), ring, (ids, mask) = dist.new_subgroups(1), dist.get_rank(), _left_padded()
    first = _turn(stock, model, ids, mask, new=1 + 3 * ring, group=group)
    text, cache = _then(first.sequences, mask, 2 + 6 * ring), first.past_key_values
    with mock.patch.object(decoder, "CHUNK_TOKENS", 4):
        _turn(stock, model, *text, cache, group=group)
    with pytest.raises(ValueError, match="whether they pass a cache"):
        _turn(stock, model, *text, cache if ring else None, group=group)


def test_a_ring_that_waits_for_another_under_fsdp2_keeps_its_cache_right(ranks):
    ranks.run(2, _rings_that_share_weights)


def _other_caches():
    (stock, model), (ids, mask) = _models("llama"), _left_padded()
    first = _turn(stock, model, ids, mask)
    (ids, mask), cache = _then(first.sequences, mask, 3), first.past_key_values
    longer = _turn(stock, model, ids[:, :16], mask[:, :16], new=1).past_key_values
    alone = hf.generate(
        model, ids, mask, group=dist.new_subgroups(1)[0], **OPTIONS, max_new_tokens=1
    )
    good = {"model": model, "input_ids": ids, "attention_mask": mask, "cache": cache}
    for message, changes in [
        ("token 5 of row 0", {"input_ids": ids.index_fill(1, torch.tensor(5), 1)}),
        ("token 0 of row 0", {"attention_mask": torch.ones_like(mask)}),
        ("token 9 of row 0", {"attention_mask": mask.index_fill(1, torch.tensor(9), 0)}),
        ("Pass the whole text", {"input_ids": ids[:, -4:], "attention_mask": mask[:, -4:]}),
        ("has 2 rows", {"input_ids": ids[:1], "attention_mask": mask[:1]}),
        ("another model's", {"model": copy.deepcopy(model)}),
        ("the group that it was made on", {"cache": alone.past_key_values}),
        ("the cache's lengths", {"cache": longer}),
        ("whether they pass a cache", {"cache": None}),
        ("both cache and past_key_values", {"past_key_values": cache}),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.generate(**good | (changes if dist.get_rank() else {}), max_new_tokens=2)
    _turn(stock, model, ids, mask, copy.deepcopy(cache))


def test_one_ranks_cache_that_does_not_fit_raises_on_all(ranks):
    ranks.run(2, _other_caches)


def test_a_cache_from_before_longropes_switch_is_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
    rope = {"rope_type": "longrope", **factors}
    stock, model = _models("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    first = _turn(stock, model, tokens(1, 4), mask := torch.ones(1, 4).long(), new=2)
    with pytest.raises(ValueError, match="outdates the cache"):
        _turn(stock, model, *_then(first.sequences, mask, 5), first.past_key_values)
