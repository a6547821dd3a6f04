"""Which models and copies of them take shards, and what `enable` leaves as it was."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

import transformers

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from tiny_models import make_model, plain, step, tokens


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
    for call in (loaded, loaded.forward):
        with pytest.raises(ValueError, match=r"Call hf.enable\(\).* unpickled"):
            call(**hf.shard_batch(plain()))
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
        (transformers.LlamaConfig(**small), {}),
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


def test_a_rebuilt_model_is_refused_until_it_is_enabled(ranks):
    ranks.run(3, _copies_without_wrappers)


def test_a_refusal_changes_no_model():
    models = nn.ModuleList([make_model(), make_model("doge")])
    with pytest.raises(ValueError, match=r"DogeForCausalLM .* masks of its own"):
        hf.enable(models)
    assert [model.config._attn_implementation for model in models] == ["eager", "eager"]
    with pytest.raises(TypeError, match="transformers model"):
        hf.enable(nn.Linear(1, 1))


def _unpickled(model):
    return pickle.loads(pickle.dumps(model))


def _copies_that_require_a_ring():
    model = make_model()
    expected = step(model, plain())
    hf.enable(model, require_ring=True)
    by_name = make_model()
    by_name.set_attn_implementation("ring_attention_required")
    for other in (_unpickled(model), by_name):
        with pytest.raises(ValueError, match="require_ring=True"):
            other(**plain())
        hf.enable(other, require_ring=True)
        assert_same(mean_over_ranks(step(other, hf.shard_batch(plain()))), expected)
        hf.enable(other)
        assert_same(step(other, plain()), expected)


def test_require_ring_survives_pickling_and_has_a_name(ranks):
    ranks.run(3, _copies_that_require_a_ring)


def test_require_ring_holds_for_a_model_without_attention():
    model = make_model("mamba")
    hf.enable(model, require_ring=True)
    with pytest.raises(ValueError, match="require_ring=True"):
        model(**plain())
    assert model(**hf.shard_batch(plain())).loss > 0


def _beside_another_librarys_patch():
    model, seen = make_model(), []

    def theirs(self, *args, **kwargs):
        seen.append(self)
        return nn.Module.__call__(self, *args, **kwargs)

    with mock.patch.object(transformers.PreTrainedModel, "__call__", theirs):
        shard = hf.shard_batch(plain())
        with pytest.raises(ValueError, match="stock attention"):
            model(**shard)
        hf.enable(model)
        model(**shard)
    assert seen == [model, model.model]


def test_the_guard_runs_beside_another_librarys_patch_of_the_same_call(ranks):
    ranks.run(2, _beside_another_librarys_patch)


def _copies_of_classifiers():
    for family, auto, labels in (
        ("llama", "SequenceClassification", torch.tensor([1, 0])),
        ("llama", "TokenClassification", tokens(2, 23) % 2),
        ("modernbert", "MaskedLM", tokens(2, 23)),
    ):
        model, batch = make_model(family, auto).eval(), {**plain(), "labels": labels}
        expected = step(model, batch)
        hf.enable(model)
        for other in (_unpickled(model), type(model)(model.config)):
            with pytest.raises(ValueError, match=r"Call hf.enable\(\)"):
                other(**hf.shard_batch(batch))
        other = _unpickled(model)
        hf.enable(other)
        assert_same(mean_over_ranks(step(other, hf.shard_batch(batch))), expected, 1e-4)


def test_a_copy_of_a_classifier_is_refused_until_it_is_enabled(ranks):
    ranks.run(3, _copies_of_classifiers)


def _replica(module):
    """What `nn.DataParallel` runs on each GPU: copies of the modules, here with doubled weights."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, _replica(child))
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else 2 * weight)
    return replica


def test_a_data_parallel_replica_runs_its_own_weights():
    stock, model = make_model(), make_model()
    hf.enable(model)
    hf.save_memory(model, offload=False, mlp_tiles=2)
    hf.loss(model, hf.shard_batch(plain()))  # This wraps the head too.
    expected = _replica(stock)(**plain()).loss
    assert not torch.isclose(expected, stock(**plain()).loss)
    torch.testing.assert_close(_replica(model)(**plain()).loss, expected)


def test_a_refusal_does_not_deny_rotary_positions_that_a_model_has():
    model = make_model("esm", "MaskedLM", position_embedding_type="rotary")
    with pytest.raises(ValueError, match="it has no rope_parameters"):
        hf.enable(model)
