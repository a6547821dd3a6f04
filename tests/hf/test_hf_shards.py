"""Parts outside attention that would take a shard for the sequence: each is right or refused."""

import copy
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

from gradients import assert_same, gradients, mean_over_ranks
from ring_attention import hf
from ring_attention.checkpointing import keep_attention
from ring_attention.hf.model import attention as layers
from ring_attention.patching import source_of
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
    hf.enable(model)  # This must add no second hook.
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


def _refused_calls():
    model = make_model()
    expected = model.generate(tokens(1, 9), max_new_tokens=3, do_sample=False)
    hf.enable(model)
    shard = hf.shard_batch(plain())
    parameters = model.ring_setup.parameters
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


def test_padding_follows_a_layer_to_its_device():
    x = torch.empty(1, 2, 4, 8, device="meta")
    mask = layers.LayerMask(4, torch.ones(1, 4, dtype=torch.bool))
    with mock.patch.object(layers, "attention") as called:
        layers.attend(nn.Identity(), x, x, x, mask)
    assert called.call_args.kwargs["key_mask"].device == x.device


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


def test_a_version_without_a_hook_is_refused_by_name(monkeypatch):
    model = make_model("lfm2", **_LFM2)
    monkeypatch.delattr(source_of(model), "causal_conv1d_fn")
    with pytest.raises(ValueError, match=f"{transformers.__version__}, .* causal_conv1d_fn"):
        hf.enable(model)
