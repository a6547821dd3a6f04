"""Models with sparse attention, against their stock eager runs."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import transformers

import sweep_models
from gradients import assert_same, gradients
from oracle import error
from ring_attention import hf, masks
from ring_attention.cli import finetune_model
from ring_attention.hf.generation import decoder, keys
from ring_attention.hf.verify import compare as comparison
from ring_attention.hf.verify.tiny_models import random_model, shrunk, skeleton
from ring_attention.patching import checkpoint_layers, source_of
from ring_kernels import sparse_reference
from tiny_models import load_spread, packed, padded, plain, step, tokens

HAS_HOOKS = hasattr(transformers.masking_utils, "create_compression_mask")
needs_hooks = pytest.mark.skipif(not HAS_HOOKS, reason="needs transformers 5.27")

# A type for each way to select. `scripts/sweep_models.py` compares all.
TOKENS, GROUPS, ENTRIES, BLOCKS = "hy_v4", "qwen4_moe_text", "deepseek_v4", "minimax_m3_vl_text"
FAMILIES = [TOKENS, GROUPS, ENTRIES, BLOCKS]
OPTIONS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


def _config(name):
    return sweep_models.default_config(name, "causal")


@functools.cache
def _stock(name, **changes):
    config = _config(name)
    return random_model(type(config).from_dict(shrunk(config) | changes))


def _models(name, **changes):
    stock, model = (copy.deepcopy(_stock(name, **changes)).train() for _ in range(2))
    hf.enable(model)
    return stock, model


def _compare(name):
    return comparison.compare(_config(name))


@needs_hooks
@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, 3) for name in FAMILIES), ("mistral_large4", 2), ("glm5_next", 2)],
)
def test_matches_its_unsharded_run(ranks, name, size):
    for verdict in ranks.run(size, _compare, name):
        assert verdict.outcome == "matches", verdict


@needs_hooks
def test_a_copy_whose_budget_covers_its_tokens_is_no_evidence():
    with mock.patch.dict("ring_attention.hf.verify.tiny_models._CORRECTIONS") as corrections:
        corrections["deepseek_v32"] = {"index_topk": 23}
        verdict = _compare("deepseek_v32")
    assert (verdict.outcome, "Dense attention" in verdict.detail) == ("unbuilt", True)


@pytest.mark.skipif(HAS_HOOKS, reason="needs an older transformers")
@pytest.mark.parametrize(
    "name",
    ["axk2", "deepseek_v32", "glm5_next", "glm_moe_dsa", "qwen4_exp", *FAMILIES[::2], BLOCKS],
)
def test_an_older_transformers_is_refused_with_the_version_that_works(name):
    with pytest.raises(ValueError, match=r"Install transformers 5\.27"):
        hf.enable(skeleton(_config(name)))


def _logits_match(stock, model, batch, **options):
    shard, real = hf.shard_batch(batch, **options), batch["attention_mask"].bool()
    with torch.no_grad():
        found = shard["ring"].unshard(model(**shard, use_cache=False).logits)[:, : real.shape[1]]
        assert error(found[real], stock(**batch, use_cache=False).logits[real]) < 2e-5


def _odd_shards(name):
    stock, model = _models(name)
    for length, layout in ((2, "auto"), (4, "auto"), (23, "striped")):
        mask = torch.ones(2, length).long()
        mask[0, 0] = mask[1, 5:7] = 0
        batch = {"input_ids": tokens(2, length), "attention_mask": mask}
        _logits_match(stock, model, batch, layout=layout)


@needs_hooks
@pytest.mark.parametrize("name", FAMILIES)
def test_shards_of_one_token_stripes_and_padding_within_a_row(ranks, name):
    ranks.run(3, _odd_shards, name)


def _several_forced_blocks():
    stock, model = (x.eval() for x in _models(BLOCKS, index_local_blocks=2))
    ids, mask = tokens(1, 30), torch.ones(1, 30).long()
    mask[0, 14:17] = mask[0, 22:25] = 0
    _logits_match(stock, model, {"input_ids": ids, "attention_mask": mask})
    cache = _turn(stock, model, ids[:, :20], mask[:, :20], max_new_tokens=1).cache
    _turn(stock, model, ids, mask, cache, max_new_tokens=2)


@needs_hooks
def test_a_forced_block_counts_even_if_it_ends_in_padding(ranks):
    ranks.run(2, _several_forced_blocks)


def _ties():
    stock, model = _models("deepseek_v32", index_n_heads=1)
    source = source_of(stock)
    stable = functools.partial(source.select_topk_indices, deterministic=True)
    with mock.patch.object(source, "select_topk_indices", stable):
        _logits_match(stock, model, padded())


@needs_hooks
def test_the_earlier_key_wins_a_tie(ranks):
    ranks.run(2, _ties)


def _with_lora(model, **options):
    """The second target is a part of the indexer."""
    import peft

    torch.manual_seed(0)
    targets = ["kv_b_proj", "wq_b"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def _two_steps(name, wrapper, lora):
    stock, model = _models(name)
    hf.save_memory(model, offload=wrapper == "fsdp")
    if lora:  # It gives the indexer adapters, which `enable` has not frozen.
        stock, model = _with_lora(stock), _with_lora(model)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*model.get_decoder().layers, model):
            fully_shard(part, mesh=mesh)
    for batch in (plain(), padded()):
        model.zero_grad()
        loss = hf.loss(wrapped, hf.shard_batch(batch))
        loss.backward()
    expected, found = step(stock, batch), {"loss": loss.detach(), **gradients(model)}
    assert not any(found.pop(name).any() for name in list(found) if "indexer" in name)
    noise = "model.layers.0.attn_hc.scale"  # The first layer's streams are all equal.
    assert_same(*({x: each[x] for x in each if x != noise} for each in (found, expected)), 3e-4)


@needs_hooks
@pytest.mark.parametrize(
    ("name", "wrapper", "lora"),
    [(TOKENS, "ddp", True), (ENTRIES, "ddp", False), (GROUPS, "fsdp", False)],
)
def test_a_second_step_under_ddp_and_fsdp2(ranks, name, wrapper, lora):
    if lora:
        pytest.importorskip("peft")
    ranks.run(2, _two_steps, name, wrapper, lora)


def _enabling_within_ddp():
    stock, model = _models("deepseek_v32")
    with pytest.raises(ValueError, match="first, and then wrap"):
        hf.enable(DistributedDataParallel(stock))
    assert all(x.requires_grad for x in stock.parameters())
    hf.enable(DistributedDataParallel(model))


@needs_hooks
def test_ddp_must_not_wait_for_an_indexer_that_enable_freezes(ranks):
    ranks.run(2, _enabling_within_ddp)


def _tensor_parallel(folder):
    model, group = load_spread(folder, torch.float32, tp_size=2), dist.new_subgroups(1)[0]
    hf.enable(model)
    found = step(model, hf.shard_batch(plain(), group, loss_group=group))
    assert_same(found, step(_models("deepseek_v32")[0], plain()), 3e-4)


@needs_hooks
def test_latents_get_the_gradients_of_all_tensor_parallel_heads(ranks, tmp_path):
    _stock("deepseek_v32").save_pretrained(tmp_path)
    ranks.run(2, _tensor_parallel, tmp_path)


@needs_hooks
def test_the_adapters_of_finetune_all_get_a_gradient():
    pytest.importorskip("peft")
    model = finetune_model.with_lora(_models(ENTRIES)[1], rank=2)
    model(**hf.shard_batch(plain())).loss.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


@needs_hooks
@pytest.mark.parametrize(("keep_attention", "selections"), [(True, 1), (False, 2)])
def test_keep_attention_keeps_the_selection(keep_attention, selections):
    _, model = _models("deepseek_v32")
    hf.save_memory(model, offload=False, keep_attention=keep_attention)
    with mock.patch.object(sparse_reference, "select", wraps=sparse_reference.select) as select:
        model(**hf.shard_batch(plain())).loss.backward()
    assert select.call_count == selections * len(model.model.layers)


@needs_hooks
def test_tiles_cover_the_wide_norms_of_hyper_connections():
    stock, model = _models("qwen4_text")
    hf.save_memory(model, offload=False, mlp_tiles=4)
    norm = type(model.model.hyper_connection_mixer.hc_norm)
    with mock.patch.object(norm, "forward", autospec=True, side_effect=norm.forward) as forward:
        found = comparison.step_on_ring(model, plain(24))
    lengths = {x.shape[1] for (part, x), _ in forward.call_args_list if part.group_size}
    assert lengths == {6}
    errors = comparison.errors_of(found, comparison.step(stock, plain(24)))
    assert max(errors.values()) < comparison.LIMIT


@needs_hooks
def test_a_selection_reaches_only_the_layers_that_share_it():
    _, model = _models(TOKENS)
    given = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, __, kwargs: given.append(kwargs["prev_topk_indices"]), with_kwargs=True
        )
    model(**hf.shard_batch(plain()))
    assert [x is not None for x in given] == [x == "shared" for x in model.config.indexer_types]


@needs_hooks
@pytest.mark.parametrize("name", FAMILIES)
def test_one_device_with_and_without_a_shard(name):
    (stock, model), batch = _models(name), padded()
    _logits_match(stock, model, batch)
    checkpoint_layers(model)
    errors = comparison.errors_of(comparison.step(model, batch), comparison.step(stock, batch))
    assert max(errors.values()) < comparison.LIMIT
    ids, options = tokens(1, 14), {**OPTIONS, "max_new_tokens": 2}
    found, expected = (
        torch.stack(x.eval().generate(ids, **options).logits) for x in (model, stock)
    )
    assert error(found, expected) < 2e-5
    model.set_attn_implementation("eager")
    _logits_match(stock, model, plain() | {"attention_mask": torch.ones(2, 23).long()})


@needs_hooks
def test_refuses_what_it_would_get_wrong():
    _, model = _models("deepseek_v32")
    with pytest.raises(ValueError, match="cannot follow the ring's mask"):
        model(**hf.shard_batch(plain(), mask=masks.window(3, 0)))
    with pytest.raises(ValueError, match=r"hf\.generate"):
        model(**hf.shard_batch(plain()), use_cache=True)
    with pytest.raises(ValueError, match=r"attention_dropout=0\.0"):
        _models("deepseek_v32", attention_dropout=0.1)[1](**hf.shard_batch(plain()))
    for name in FAMILIES:
        with pytest.raises(ValueError, match="across packed documents"):
            _models(name)[1](**packed(), use_cache=False)
    with (
        mock.patch("torch.nn.functional.relu", torch.abs),
        pytest.raises(ValueError, match="no weighted sum"),
    ):
        model(**hf.shard_batch(plain()))


@needs_hooks
def test_refuses_an_adapter_that_is_no_matrix():
    pytest.importorskip("peft")
    model = _with_lora(_models("deepseek_v32")[1], lora_dropout=0.1)
    with pytest.raises(ValueError, match=r"lora_dropout=0\.0"):
        model(**hf.shard_batch(plain()))
    assert model.eval()(**hf.shard_batch(plain())).loss.isfinite()


def _turn(stock, model, ids, mask, cache=None, **options):
    options = {**OPTIONS, **options}
    expected = stock.generate(ids, attention_mask=mask, **options)
    found = hf.generate(model, ids, mask, cache=cache, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4
    return found


def _two_turns(name):
    stock, model = (x.eval() for x in _models(name))
    mask = (torch.arange(14) >= torch.tensor([[3], [0]])).long()
    with mock.patch.object(decoder, "CHUNK_TOKENS", 4), mock.patch.object(keys, "FIRST_ROOM", 1):
        first = _turn(stock, model, tokens(2, 14) * mask, mask, max_new_tokens=6)
        ids = torch.cat([first.sequences, tokens(2, 6, seed=1)], 1)
        mask = torch.nn.functional.pad(mask, (0, 12), value=1)
        mask[1, 20:22] = 0  # This row's question is the shorter.
        _turn(stock, model, ids, mask, first.cache, max_new_tokens=3)
        _turn(stock, model, tokens(1, 1), torch.ones(1, 1).long(), max_new_tokens=2)
    if first.cache.pools_tokens:
        mask[0, 18:22] = 0
        with pytest.raises(ValueError, match="pooled"):
            hf.generate(model, ids, mask, cache=first.cache, max_new_tokens=1)
    return [(len(layer.places), *layer.tensors[0].shape[2:]) for layer in first.cache.layers]


@needs_hooks
@pytest.mark.parametrize("name", FAMILIES)
def test_generates_stocks_tokens_over_two_turns(ranks, name):
    first, second = ranks.run(2, _two_turns, name)
    if name == TOKENS:  # An indexer's keys and a layer's latents, each spread over the ranks.
        assert {first[0][0], second[0][0]} == {9, 10}
        assert {sizes[1:] for sizes in first} == {(1, 16), (1, 24)}


def _rings_that_share_weights(name):
    stock, model = (x.eval() for x in _models(name))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    (group, _), ring = dist.new_subgroups(1), dist.get_rank()
    first = hf.generate(model, tokens(1, 14), group=group, max_new_tokens=2 + 2 * ring, **OPTIONS)
    ids, options = first.sequences, {**OPTIONS, "max_new_tokens": 2}
    found = hf.generate(model, ids, group=group, cache=first.cache, **options)
    assert error(*(torch.stack(x.logits) for x in (found, stock.generate(ids, **options)))) < 1e-4


@needs_hooks
def test_a_ring_that_waits_for_another_keeps_its_entries_right(ranks):
    ranks.run(2, _rings_that_share_weights, ENTRIES)


@needs_hooks
@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_on_a_gpu_is_as_accurate_as_stock(name):
    """Rounding tips some selections, so the median token is compared."""
    (stock, model), batch = _models(name), {key: x.cuda() for key, x in padded().items()}
    real = batch["attention_mask"].bool()
    exact = stock.cuda()(**batch, use_cache=False).logits[real]
    with torch.autocast("cuda", torch.bfloat16):
        outputs = model.cuda()(**hf.shard_batch(batch)), stock(**batch, use_cache=False)
    ours, usual = ((x.logits[real] - exact).norm(dim=1).median() for x in outputs)
    assert ours < 2 * usual
    outputs[0].loss.backward()
    assert all(x.isfinite().all() for x in gradients(model).values())
