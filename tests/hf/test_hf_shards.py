"""Parts outside attention that would take a shard for the sequence: each is right or refused."""

import copy
import functools
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

pytest.importorskip("transformers")

import transformers
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from gradients import assert_same, gradients, mean_over_ranks
from ring_attention import attention, hf
from ring_attention.checkpointing import keep_attention
from ring_attention.hf import forward, layers, private_hooks
from ring_attention.nn import cross_entropy
from tiny_models import make_model, packed, padded, plain, step, tokens, unpacked

_LONG = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 50,
    "hidden_size_per_layer_input": 8,
}
_LFM2 = {"layer_types": ["conv", "full_attention"]}
SETTINGS = {
    "dynamic RoPE": ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": 16}),
    "dynamic RoPE in some layers": (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": _DYNAMIC,
                "sliding_attention": {"rope_type": "default"},
            },
            "max_position_embeddings": 16,
        },
    ),
    "LongRoPE": (
        "llama",
        {
            "rope_parameters": _LONG
            | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
        },
    ),
    "PhiMoE's scale": (
        "phimoe",
        {
            "rope_parameters": _LONG
            | {"rope_type": "yarn", "short_mscale": 1.0, "long_mscale": 1.5},
            **_EXPERTS,
        },
    ),
    "router loss": ("gpt_oss", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "Llama 4's chunks and temperature": (
        "llama4_text",
        {
            "attention_chunk_size": 6,
            "no_rope_layers": [1, 0],
            "floor_scale": 4,
            "attn_scale": 0.5,
            "intermediate_size_mlp": 16,
            "num_local_experts": 2,
        },
    ),
    "shared K and V": ("gemma4_text", _GEMMA4),
    "a decoder that sees ahead": ("mistral", {"is_causal": False}),
}


def _matches(model, batches, **ring_options):
    reference = copy.deepcopy(model)
    hf.enable(model)
    for batch in batches:
        found = mean_over_ranks(step(model, hf.shard_batch(batch, **ring_options)))
        assert_same(found, step(reference, batch), 3e-5)


def _setting(name):
    family, settings = SETTINGS[name]
    # In a contiguous layout, only the last rank holds a position past 16.
    _matches(make_model(family, **settings).eval(), [plain(), padded()], layout="contiguous")


@pytest.mark.parametrize("name", SETTINGS)
def test_matches_one_process(ranks, name):
    ranks.run(3, _setting, name)


@pytest.mark.parametrize("name", list(SETTINGS)[-3:])
def test_runs_as_before_without_a_ring(name):
    family, settings = SETTINGS[name]
    before, model = (make_model(family, **settings) for _ in range(2))
    hf.enable(model)
    for batch in (plain(), padded(), packed()):
        assert_same(step(model, batch), step(before, batch), 3e-5)
        inputs = {**batch, "labels": None, "logits_to_keep": 2, "use_cache": False}
        torch.testing.assert_close(*(m(**inputs).logits[-1] for m in (model, before)))


def _positions_and_embeddings():
    positions = torch.cat([torch.arange(12), torch.arange(112, 124)]).expand(2, -1)
    jump = {**plain(24), "position_ids": positions, "attention_mask": torch.ones(2, 24)}
    embedded = {"inputs_embeds": tokens(2, 23 * 32).view(2, 23, 32) / 50, "labels": tokens(2, 23)}
    _matches(make_model(), [jump, embedded])


def test_a_jump_in_positions_and_embedded_inputs(ranks):
    ranks.run(3, _positions_and_embeddings)


def _heads(family, settings):
    mask = padded()["attention_mask"][1:]
    batch = {"input_ids": tokens(2, 23) * mask, "attention_mask": mask}
    by_token = (tokens(2, 23) % 3).masked_fill(mask == 0, -100)
    for auto, count, labels in (
        ("SequenceClassification", 3, torch.tensor([2, 0])),
        ("SequenceClassification", 1, torch.tensor([0.5, -1.0])),
        ("TokenClassification", 3, by_token),
    ):
        model = make_model(family, auto, num_labels=count, **settings).eval()
        expected = step(model, {**batch, "labels": labels})
        hf.enable(model)
        found = mean_over_ranks(step(model, hf.shard_batch({**batch, "labels": labels})))
        keys = [name for name in expected if "key.bias" not in name]  # It has no true gradient.
        assert_same(*({name: x[name] for name in keys} for x in (found, expected)), 1e-4)
        assert model(**hf.shard_batch(batch)).loss is None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("bert", {}),
        ("roberta", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("modernbert", {"classifier_pooling": "mean", "local_attention": 6}),
    ],
)
def test_heads_for_sequences_and_tokens(ranks, family, settings):
    ranks.run(3, _heads, family, settings)


def _a_head_that_drops_positions():
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.FalconConfig(**sizes, initializer_range=0.2)
    torch.manual_seed(0)
    model = transformers.FalconForTokenClassification(config).eval()
    _matches(model, [{"input_ids": tokens(2, 23), "labels": tokens(2, 23) % 2}])


def test_a_backbone_gets_the_positions_that_its_head_drops(ranks):
    ranks.run(3, _a_head_that_drops_positions)


def test_heads_that_pool_in_their_own_way_are_refused():
    rope = {"rope_parameters": {"full_attention": None}, "pooling": "mean"}
    for model in (
        transformers.GPT2DoubleHeadsModel(make_model("gpt2").config),
        make_model("cohere_compass_text", "SequenceClassification", **rope),
    ):
        with pytest.raises(ValueError, match="its head would read one shard"):
            hf.enable(model)


def _accumulated_rewards():
    model = make_model(auto="SequenceClassification", num_labels=1)
    batch = {"input_ids": tokens(3, 23), "labels": torch.tensor([0.5, -1.0, 2.0])}
    expected = model(**batch).loss
    hf.enable(model)
    parts = [{name: x[rows] for name, x in batch.items()} for rows in (slice(1), slice(1, 3))]
    torch.testing.assert_close(sum(model(**s).loss for s in hf.shard_batches(parts)), expected)
    with pytest.raises(ValueError, match="a row of its own"):
        model(**hf.shard_batch({**packed(), "labels": None}))


def test_a_classifiers_micro_batches_add_up(ranks):
    ranks.run(3, _accumulated_rewards)


def _recomputed():
    """Two passes are pending at once, so each recomputation must find its own ring."""
    batches = [packed([(7, 1, 15)]), padded(), padded(3)]
    reference = make_model("lfm2", **_LFM2)
    sum(reference(**unpacked(batch), use_cache=False).loss for batch in batches).backward()
    for way in ("outside", "reentrant", "selective"):
        model = make_model("lfm2", **_LFM2)
        hf.enable(model)
        for layer in model.model.layers:
            for part in layer.children():
                part.register_forward_pre_hook(_drop_ring, with_kwargs=True)
        if way == "outside":
            apply_activation_checkpointing(model, check_fn=set(model.model.layers).__contains__)
        elif way == "reentrant":
            model.gradient_checkpointing_enable({"use_reentrant": True})
        else:
            model.gradient_checkpointing_enable(
                {"use_reentrant": False, "context_fn": keep_attention}
            )
        sum(model(**hf.shard_batch(batch)).loss for batch in batches).backward()
        found = mean_over_ranks(gradients(model)).values()
        assert_same(dict(enumerate(found)), dict(enumerate(gradients(reference).values())))


def _drop_ring(_, args, kwargs):
    return args, {name: x for name, x in kwargs.items() if name != "ring"}


def test_layers_that_drop_the_keyword_get_their_ring_when_recomputed(ranks):
    ranks.run(3, _recomputed)


def _several_models():
    models = nn.ModuleDict({"policy": make_model(), "reference": make_model("qwen3")})
    expected = [step(model, plain()) for model in models.values()]
    hf.enable(models["policy"])
    with pytest.raises(ValueError, match=r"Qwen3ForCausalLM with its stock attention.*hf.enable"):
        models["reference"](**hf.shard_batch(plain()))
    hf.enable(models)
    for model, reference in zip(copy.deepcopy(models).values(), expected, strict=True):
        assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), reference)
    loaded = pickle.loads(pickle.dumps(models["policy"]))
    assert_same(mean_over_ranks(step(loaded, hf.shard_batch(plain()))), expected[0])
    hf.enable(loaded)
    assert_same(mean_over_ranks(step(loaded, hf.shard_batch(plain()))), expected[0])
    models["policy"].set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="stock attention"):
        models["policy"](**hf.shard_batch(plain()))


def test_every_model_in_a_wrapper_is_enabled_and_no_other_takes_a_shard(ranks):
    ranks.run(3, _several_models)


def _copies_without_wrappers():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    small = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    for config, options in [
        (transformers.LlamaConfig(**small, rope_parameters=dynamic), {}),
        (transformers.NemotronConfig(**small), {}),
        (transformers.MixtralConfig(**small), {"output_router_logits": True}),
        (transformers.MixtralConfig(**small, output_router_logits=True), {}),
    ]:
        model = transformers.AutoModelForCausalLM.from_config(config)
        hf.enable(model)
        rebuilt, batch = type(model)(model.config), {"input_ids": torch.arange(12)[None]}
        with pytest.raises(ValueError, match=r"Call hf.enable\(\)"):
            rebuilt(**hf.shard_batch(batch), **options)
        hf.enable(rebuilt)
        assert rebuilt(**hf.shard_batch(batch), **options).logits.shape[1] == 4


def test_a_rebuilt_model_that_needs_more_than_attention_is_refused(ranks):
    ranks.run(3, _copies_without_wrappers)


class _WithExtras(transformers.LlamaForCausalLM):
    """Beside the shard, it runs other tokens of the same length, and takes a loss on them."""

    def forward(self, input_ids, other, **kwargs):
        outputs = super().forward(input_ids, **kwargs)
        logits = self.lm_head(self.model(other).last_hidden_state)
        return outputs.loss, self.loss_function(logits, other, self.config.vocab_size)


def _code_of_the_users_own_around_a_shard():
    stock, shard = make_model(), hf.shard_batch(plain())
    other = (shard["input_ids"] + 1) % stock.config.vocab_size
    expected = {"loss": stock(**plain()).loss.detach()}
    model = _WithExtras(copy.deepcopy(stock.config))
    model.load_state_dict(stock.state_dict())
    hf.enable(model)
    loss, other_loss = model(other=other, **shard)
    assert_same(mean_over_ranks({"loss": loss.detach()}), expected)
    torch.testing.assert_close(other_loss, stock(other, labels=other).loss)

    hf.enable(stock)
    stock.loss_function = transformers.loss.loss_utils.ForCausalLMLoss
    assert_same(mean_over_ranks({"loss": stock(**shard).loss.detach()}), expected)

    experts = make_model("gpt_oss", output_router_logits=True)
    hf.enable(experts)
    with pytest.raises(ValueError, match=r"router loss would cover one shard.*Call model"):
        type(experts).forward(experts, **shard)
    assert experts(**shard).aux_loss > 0


def test_code_of_the_users_own_around_a_shard(ranks):
    ranks.run(3, _code_of_the_users_own_around_a_shard)


def _attention_of_the_users_own():
    def attend(_, q, k, v, mask, ring, **__):
        return attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, ring=ring), None

    model = make_model()
    expected = step(model, plain())
    transformers.AttentionInterface.register("the_users_own", attend)
    model.set_attn_implementation("the_users_own")
    assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), expected)


def test_an_attention_function_of_the_users_own_needs_no_enable(ranks):
    ranks.run(3, _attention_of_the_users_own)


def _refused_calls():
    model = make_model()
    expected = model.generate(tokens(1, 9), max_new_tokens=3, do_sample=False)
    hf.enable(model)
    shard = hf.shard_batch(plain())
    parameters = model.ring_traits.parameters
    cache = {"cache" if "cache" in parameters else "past_key_values": transformers.DynamicCache()}
    prompted = torch.zeros(2, shard["input_ids"].shape[1] + 4, 32)
    for changes, message in (
        ({"use_cache": True}, "whole prompt without shard_batch"),
        (cache, "prefix tuning"),
        ({"input_ids": None, "inputs_embeds": prompted}, "prompt tuning"),
        ({"logits_to_keep": 1}, "logits_to_keep"),
        ({"position_ids": None}, "no position_ids"),
        ({"shift_labels": None}, "no shift_labels"),
    ):
        with pytest.raises(ValueError, match=message):
            model(**shard | changes)
    assert model.generate(tokens(1, 9), max_new_tokens=3, do_sample=False).equal(expected)

    model.peft_config = {"later": SimpleNamespace(alora_invocation_tokens=[5])}
    with pytest.raises(ValueError, match="alora_invocation_tokens"):
        model(**shard)


def test_refuses_caches_and_added_tokens(ranks):
    ranks.run(3, _refused_calls)


def _own_losses():
    """A model that takes its losses in its own way is refused, and the advice works."""
    model = make_model("gpt_oss", output_router_logits=True)
    expected = step(model, {**plain(), "output_router_logits": False})
    hf.enable(model)
    with mock.patch.object(
        private_hooks.source_of(model), "load_balancing_loss_func", return_value=torch.ones(())
    ):
        with pytest.raises(ValueError, match="Set output_router_logits=False"):
            model(**hf.shard_batch(plain()))
        model.config.output_router_logits = False
        assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), expected)

    shard = hf.shard_batch(plain())
    with (
        mock.patch.object(type(model), "loss_function", mock.Mock(return_value=torch.ones(()))),
        mock.patch.object(forward, "take_loss_on_shards"),
        pytest.raises(ValueError, match="Remove labels"),
    ):
        model(**shard)
    del shard["labels"]
    loss = cross_entropy(model(**shard).logits, shard["shift_labels"]).detach()
    assert_same(mean_over_ranks({"loss": loss}), {"loss": expected["loss"]})


def test_refuses_losses_that_it_does_not_know(ranks):
    ranks.run(3, _own_losses)


def _with_a_forward_like_trls():
    """It takes the loss itself, and Mixtral's router loss whatever the model is."""
    model = make_model("gpt_oss", output_router_logits=True, router_aux_loss_coef=0.5)
    expected = step(model, plain())

    @functools.wraps(model.forward)
    def own_forward(labels, shift_labels, num_items_in_batch, **inputs):
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        outputs = model.model(**inputs, output_router_logits=True)
        loss = cross_entropy(model.lm_head(outputs.last_hidden_state), shift_labels)
        aux_loss = load_balancing_loss_func(outputs.router_logits, 4, 2, None)
        return MoeCausalLMOutputWithPast(loss=loss + 0.5 * aux_loss, aux_loss=aux_loss)

    model.forward = own_forward
    hf.enable(model)
    assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), expected)


def test_another_librarys_forward_takes_its_own_loss(ranks):
    ranks.run(3, _with_a_forward_like_trls)


class _Forwarding(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).logits


class _Fixed(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids, ring):
        return super().forward(input_ids, position_ids=position_ids, ring=ring).logits


class _Tupled(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return (super().forward(input_ids, **kwargs)[0],)


def _subclasses():
    for kind in (_Forwarding, _Fixed, _Tupled):
        model, batch = make_model("llama"), plain()
        expected = model(batch["input_ids"]).logits
        model.__class__ = kind
        hf.enable(model, require_ring=True)
        shard = hf.shard_batch(batch)
        call = functools.partial(model, position_ids=shard["position_ids"], ring=shard["ring"])
        if kind is _Tupled:
            (logits,) = call(shard["input_ids"], return_dict=False)
        else:
            logits = call(shard["input_ids"])
        torch.testing.assert_close(shard["ring"].unshard(logits), expected, atol=1e-4, rtol=1e-4)


def test_a_subclass_keeps_its_own_signature_and_result(ranks):
    ranks.run(3, _subclasses)


def test_padding_follows_a_layer_to_its_device():
    x = torch.empty(1, 2, 4, 8, device="meta")
    mask = layers.LayerMask(4, torch.ones(1, 4, dtype=torch.bool))
    with mock.patch.object(layers, "attention") as called:
        layers.attend(nn.Identity(), x, x, x, mask)
    assert called.call_args.kwargs["key_mask"].device == x.device


def _another_head():
    with pytest.raises(ValueError, match=r"AutoModel, and .*unshard"):
        hf.enable(make_model(auto="QuestionAnswering"))
    model = make_model("bert", None).eval()
    expected = model(tokens(2, 23))
    hf.enable(model)
    shard = hf.shard_batch({"input_ids": tokens(2, 23)})
    found = model(**shard)
    found.last_hidden_state = shard["ring"].unshard(found.last_hidden_state)
    assert_same(dict(found), dict(expected))


def test_any_other_head_goes_on_the_backbone(ranks):
    ranks.run(3, _another_head)


def _with_peft():
    import peft

    task = {"task_type": "CAUSAL_LM"}
    lora = {"target_modules": ["q_proj"], "init_lora_weights": False, **task}
    for config, message in (
        (peft.LoraConfig(alora_invocation_tokens=[5], **lora), "alora_invocation_tokens"),
        (peft.PromptTuningConfig(num_virtual_tokens=3, **task), "PromptTuningConfig"),
        (peft.PrefixTuningConfig(num_virtual_tokens=3, **task), "PrefixTuningConfig"),
    ):
        with pytest.raises(ValueError, match=message):
            hf.enable(peft.get_peft_model(make_model(), config))
    _matches(peft.get_peft_model(make_model("lfm2", **_LFM2), peft.LoraConfig(**lora)), [padded()])


def test_peft(ranks):
    pytest.importorskip("peft")
    ranks.run(3, _with_peft)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_prompt_learning": True}, "virtual tokens"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
    ],
)
def test_refuses_adapters_that_read_or_add_tokens(settings, message):
    wrapper = nn.Sequential(make_model())
    wrapper.peft_config = {"default": SimpleNamespace(**settings)}
    with pytest.raises(ValueError, match=message):
        hf.enable(wrapper)


def test_a_refusal_changes_no_model():
    models = nn.ModuleList([make_model(), make_model("doge")])
    with pytest.raises(ValueError, match=r"DogeForCausalLM .* masks of its own"):
        hf.enable(models)
    assert [model.config._attn_implementation for model in models] == ["eager", "eager"]
    with pytest.raises(TypeError, match="transformers model"):
        hf.enable(nn.Linear(1, 1))


def test_a_version_without_a_hook_is_refused_by_name(monkeypatch):
    model = make_model("lfm2", **_LFM2)
    monkeypatch.delattr(private_hooks.source_of(model), "causal_conv1d_fn")
    with pytest.raises(ValueError, match=f"{transformers.__version__}, .* causal_conv1d_fn"):
        hf.enable(model)
