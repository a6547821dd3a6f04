"""Code of the user's own, or of another library, around a model that runs shards."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

import transformers
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

import sweep_models
from gradients import assert_same, mean_over_ranks
from ring_attention import attention, hf
from ring_attention.hf.verify.tiny_models import tiny_model
from ring_attention.nn import cross_entropy
from ring_attention.patching import source_of
from tiny_models import make_model, plain, step


class _WithExtras(transformers.LlamaForCausalLM):
    """After the shard, it runs `extra` on itself and the shard's keywords."""

    def forward(self, input_ids, extra, **kwargs):
        return extra(self, super().forward(input_ids, **kwargs), input_ids, kwargs)


def _code_of_the_users_own_around_a_shard():
    stock, shard = make_model(), hf.shard_batch(plain())
    whole = stock(**plain())
    expected = {"loss": whole.loss.detach()}
    model = _WithExtras(copy.deepcopy(stock.config))
    model.load_state_dict(stock.state_dict())
    hf.enable(model)

    with pytest.raises(ValueError, match=r"other input_ids.*pass ring on"):
        model(extra=lambda self, _, ids, __: self.model(ids // 2), **shard)
    found = model(extra=lambda self, _, ids, kw: self.model(ids // 2, ring=kw["ring"]), **shard)
    true = stock.model(plain()["input_ids"] // 2).last_hidden_state
    assert_same({0: shard["ring"].unshard(found.last_hidden_state)}, {0: true})

    def without_odd(labels):
        return labels.masked_fill(labels % 2 == 1, -100)

    def masking(names):
        def extra(self, outputs, _, kwargs):
            changed = {name: without_odd(kwargs[name]) for name in names}
            return self.loss_function(outputs.logits, vocab_size=50, **kwargs | changed)

        return extra

    with pytest.raises(ValueError, match=r"other labels.*Change shift_labels too"):
        model(extra=masking(["labels"]), **shard)
    loss = model(extra=masking(["labels", "shift_labels"]), **shard).detach()
    targets = plain()["labels"][:, 1:]
    total = F.cross_entropy(whole.logits[:, :-1].mT, without_odd(targets), reduction="sum")
    assert_same(mean_over_ranks({"loss": loss}), {"loss": total.detach() / targets.numel()})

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


def _own_losses():
    """A model that takes its losses in its own way is refused, and the advice works."""
    model = make_model("gpt_oss", output_router_logits=True)
    expected = step(model, {**plain(), "output_router_logits": False})
    hf.enable(model)
    with mock.patch.object(
        source_of(model), "load_balancing_loss_func", return_value=torch.ones(())
    ):
        with pytest.raises(ValueError, match="Set output_router_logits=False"):
            model(**hf.shard_batch(plain()))
        model.config.output_router_logits = False
        assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), expected)

    model = tiny_model(sweep_models.default_config("qwen2_audio", "multimodal"))
    expected = {"loss": model(**plain()).loss.detach()}
    hf.enable(model)
    shard = hf.shard_batch(plain())
    with pytest.raises(ValueError, match="Remove labels"):
        model(**shard)
    del shard["labels"]
    loss = cross_entropy(model(**shard).logits, shard["shift_labels"]).detach()
    assert_same(mean_over_ranks({"loss": loss}), expected)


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
        elif kind is _Forwarding:
            with pytest.raises(ValueError, match=r"no input_ids.*by keyword"):
                call(shard["input_ids"])
            logits = call(input_ids=shard["input_ids"])
        else:
            logits = call(shard["input_ids"])
        torch.testing.assert_close(shard["ring"].unshard(logits), expected, atol=1e-4, rtol=1e-4)


def test_a_subclass_keeps_its_own_signature_and_result(ranks):
    ranks.run(3, _subclasses)


def _loss_functions_set_later():
    def shifting(logits, labels, **_):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    def as_advised(logits, shift_labels, num_items_in_batch, **_):
        return F.cross_entropy(logits.mT, shift_labels, reduction="sum") / num_items_in_batch

    model = make_model()
    expected = step(model, plain())
    hf.enable(model)
    model.loss_function = shifting
    assert_same(step(model, plain()), expected)
    with pytest.raises(ValueError, match="use its keyword shift_labels"):
        model(**hf.shard_batch(plain()))
    model.loss_function = as_advised
    assert_same(mean_over_ranks(step(model, hf.shard_batch(plain()))), expected)


def test_a_loss_function_that_is_set_later_serves_unless_it_shifts(ranks):
    ranks.run(3, _loss_functions_set_later)


def test_a_device_map_may_move_the_labels():
    hooks = pytest.importorskip("accelerate.hooks")

    def moved(_, *args, **kwargs):
        return args, kwargs | {"labels": kwargs["labels"].clone()}

    model = make_model()
    expected = step(model, plain())
    hooks.add_hook_to_module(model, hook := hooks.AlignDevicesHook())
    hook.pre_forward = moved  # On one CPU, it would pass on the same tensor.
    hf.enable(model)
    assert_same(step(model, hf.shard_batch(plain())), expected)
