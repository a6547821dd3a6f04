"""Refusals of models and of their settings: each is provoked, and then its advice is followed."""

import copy
import sys
from types import MethodType
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

pytest.importorskip("transformers")

import transformers
from transformers.masking_utils import create_causal_mask

import sweep_models
from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from ring_attention.hf.verify.tiny_models import tiny_model
from tiny_models import make_model, packed, padded, plain, step, tokens, unpacked


def _small(name):
    return tiny_model(sweep_models.default_config(name, "causal"))


def _on_ring(model, batch):
    return mean_over_ranks(step(model, hf.shard_batch(batch)))


def _works(model):
    expected = model(**padded(), use_cache=False).loss.detach()
    hf.enable(model)
    torch.testing.assert_close(_on_ring(model, padded())["loss"], expected)


def _loaded(name, **settings):
    """Changing the configuration of a model that is built already does not change the model."""
    small = _small(name).config
    small.update(settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small).train()
    model.config.update(dict.fromkeys(settings, 0.0))
    return model


def _layerdrop():
    model = _loaded("opt", layerdrop=0.5)
    hf.enable(model)
    with pytest.raises(ValueError, match=r"with layerdrop=0\.0"):
        _on_ring(model, plain())
    _works(_loaded("opt", layerdrop=0.0))


def _z_loss():
    with pytest.raises(ValueError, match=r"with z_loss_coefficient=0\.0"):
        hf.enable(_loaded("bamba", z_loss_coefficient=0.1))
    _works(_loaded("bamba", z_loss_coefficient=0.0))


def _rotary_module_of_the_users_own():
    def with_rope(kind):
        model = make_model(rope_parameters={"rope_type": kind, "factor": 2.0, "rope_theta": 1e4})
        del model.model.rotary_emb.original_max_seq_len
        return model

    with pytest.raises(ValueError, match="fixed rope_type, such as 'yarn'"):
        hf.enable(with_rope("dynamic"))
    _works(with_rope("yarn"))


def _checkpoints_that_lose_the_ring():
    model = make_model("lfm2", layer_types=["conv", "full_attention"]).train()
    expected = step(model, plain())
    hf.enable(model)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "ring": None}), with_kwargs=True
    )
    wrapped = copy.deepcopy(model)
    apply_activation_checkpointing(wrapped, check_fn=set(wrapped.model.layers[:1]).__contains__)
    with pytest.raises(ValueError, match=r"being recomputed.*save_memory"):
        _on_ring(wrapped, plain())
    hf.save_memory(model, offload=False)
    assert_same(_on_ring(model, plain()), expected)


def _ready_made_mask():
    model = make_model()
    expected = step(model, unpacked(packed()))
    hf.enable(model)
    with pytest.raises(ValueError, match="mark packed documents by position_ids"):
        step(model, {**plain(), "attention_mask": torch.zeros(2, 1, 23, 23)})
    assert_same(_on_ring(model, packed()), expected)


def _mask_function_of_the_users_own():
    def every_other_key(**options):
        return create_causal_mask(**options, and_mask_function=lambda b, h, q, k: (q - k) % 2 == 0)

    model = make_model()
    with mock.patch(f"{type(model).__module__}.create_causal_mask", every_other_key):
        expected = step(model, plain())
        hf.enable(model)
        with pytest.raises(ValueError, match="Run it without shard_batch"):
            _on_ring(model, plain())
        assert_same(step(model, plain()), expected)


def _documents_in_an_encoder():
    model = make_model("modernbert", None, local_attention=6).eval()
    ids = tokens(1, 23)
    expected = torch.cat([model(x).last_hidden_state for x in ids.split([9, 14], 1)], 1)
    batch = {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 9, 23])}
    hf.enable(model)
    with pytest.raises(ValueError, match="even on one device"):
        model(**batch)
    shard = hf.shard_batch(batch)
    assert_same({0: shard["ring"].unshard(model(**shard).last_hidden_state)}, {0: expected})


def _two_heads():
    """One device can run this model, as it always could."""
    model = transformers.GPT2DoubleHeadsModel(make_model("gpt2").config).eval()
    ids = tokens(2, 23)
    expected = model(ids, output_hidden_states=True)
    hf.enable(model)
    assert_same({0: model(ids).mc_logits}, {0: expected.mc_logits})
    shard = hf.shard_batch({"input_ids": ids})
    with pytest.raises(ValueError, match=r"its head would read one shard.*AutoModel"):
        model(**shard)
    hidden = shard["ring"].unshard(model.base_model(**shard).last_hidden_state)
    assert_same({0: hidden}, {0: expected.hidden_states[-1]})


def _mixer_that_a_kernel_replaced():
    """`use_kernels=True` gives a module the `forward` of a kernel from the Hub."""

    def fused(mixer, hidden_states, **_):
        tokens = mixer.conv(hidden_states.mT)[..., : hidden_states.shape[1]]
        return mixer.out_proj(tokens.mT)

    layers = {"layer_types": ["conv", "full_attention"]}
    model = make_model("lfm2", **layers)
    mixer = model.model.layers[0].conv
    mixer.forward = MethodType(fused, mixer)
    hf.enable(model)
    with pytest.raises(ValueError, match=r"Lfm2ShortConv has mixed tokens.*use_kernels=False"):
        _on_ring(model, plain())
    _works(make_model("lfm2", **layers))


def _transformers_without_a_hook():
    model = make_model("lfm2", layer_types=["conv", "full_attention"])
    source = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(source):
        del source["causal_conv1d_fn"]
        with pytest.raises(
            ValueError, match=r"does not call causal_conv1d_fn.*Install transformers"
        ):
            hf.enable(model)
    _works(model)


@pytest.mark.parametrize(
    "case",
    [
        _layerdrop,
        _z_loss,
        _rotary_module_of_the_users_own,
        _checkpoints_that_lose_the_ring,
        _ready_made_mask,
        _mask_function_of_the_users_own,
        _documents_in_an_encoder,
        _two_heads,
        _mixer_that_a_kernel_replaced,
        _transformers_without_a_hook,
    ],
)
def test_the_advice_works(ranks, case):
    ranks.run(3, case)


def _from_a_checkpoint(folder):
    """The whole multimodal checkpoint is enabled as it is, so no weight is drawn anew."""
    saved = _small("gemma3")
    expected = step(saved, plain())["loss"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    hf.enable(model)
    torch.testing.assert_close(_on_ring(model, plain())["loss"], expected)


def test_a_multimodal_gemma_keeps_its_weights(ranks, tmp_path):
    _small("gemma3").save_pretrained(tmp_path)
    ranks.run(3, _from_a_checkpoint, tmp_path)


def _gpt2_with_its_attention_dropout():
    model = make_model("gpt2", attn_pdrop=0.4, embd_pdrop=0.0, resid_pdrop=0.0).eval()
    _works(model)
    without, dropped = (_on_ring(model.train(mode), plain())["loss"] for mode in (False, True))
    assert 1e-3 < abs(dropped - without) < 0.5


def test_gpt2_needs_no_advice_about_dropout(ranks):
    ranks.run(3, _gpt2_with_its_attention_dropout)
