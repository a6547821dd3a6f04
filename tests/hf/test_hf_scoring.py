"""`hf.loss` and `hf.log_probs` against the whole logits of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import transformers

from gradients import assert_same, gradients, mean_over_ranks
from ring_attention import hf
from ring_attention.hf.features import head as deferred
from ring_attention.nn import TokenScores, log_probs
from tiny_models import make_model, packed, padded, plain, tokens
from token_scores import whole_scores

HEADS = {
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5}),
    "divided": ("granite", {"logits_scaling": 3.0}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "with a bias, after a transform": ("bert", {"is_decoder": True}),
    "with a router loss": ("gpt_oss", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
}


def _whole_log_probs(model, batch):
    logits = model(**{**batch, "labels": None}, use_cache=False).logits
    return F.pad(
        -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none"), (1, 0)
    )


def _backward(model, loss, **figures):
    loss.backward()
    found = {"loss": loss.detach(), **figures, **gradients(model)}
    model.zero_grad()  # Between the passes, that would miss the weights that FSDP2 keeps whole.
    return found


def _step(model, batch):
    return _backward(model, model(**{"use_cache": False, **batch}).loss)


def _preference(model, found):
    """A step on a loss that is no sum over tokens."""
    weights = torch.linspace(-1, 2, found.numel()).view_as(found)
    loss = F.logsigmoid((found * weights).mean(1)).square().sum()
    return _backward(model, loss, log_probs=found.detach().clone())


def _true(results):
    return {name: x for name, x in results.items() if "key.bias" not in name}  # Only rounding.


def _matches(model, batches, wrap=None):
    """Without `wrap`, which averages gradients itself, the results are averaged here."""
    reference = copy.deepcopy(model)
    hf.enable(model, require_ring=True)
    wrapped = model if wrap is None else wrap(model)
    for batch in batches:
        shard = hf.shard_batch(batch)
        found = _backward(model, hf.loss(wrapped, shard))
        mean_over_ranks(found if wrap is None else {"loss": found["loss"]})
        assert_same(_true(found), _true(_step(reference, batch)), 3e-5)
        found = _preference(model, hf.log_probs(wrapped, shard))
        expected = _preference(reference, _whole_log_probs(reference, batch))
        assert_same(_true(found if wrap else mean_over_ranks(found)), _true(expected), 3e-5)


def _one_label():
    """Only one rank has a label."""
    batch = plain()
    return {**batch, "labels": batch["labels"].masked_fill(torch.arange(23) != 9, -100)}


def _head(name):
    family, settings = HEADS[name]
    with mock.patch.object(deferred, "log_probs_by_chunks", side_effect=AssertionError("slow")):
        _matches(make_model(family, **settings).eval(), [padded()])


@pytest.mark.parametrize("name", HEADS)
def test_follows_each_models_own_head(ranks, name):
    ranks.run(3, _head, name)


def _kinds_of_batch():
    _matches(make_model(), [packed(), plain(2)])


@pytest.mark.parametrize("size", [1, 3])
def test_packed_rows_and_those_shorter_than_the_ring(ranks, size):
    ranks.run(size, _kinds_of_batch)


def _shard_units(units, model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    norm, head, embeddings = model.model.norm, model.lm_head, model.model.embed_tokens
    groups = {"root": [], "head": [head], "last": [[norm, head]], "tied": [[embeddings, head]]}
    for unit in (*model.model.layers, *groups[units], model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def _wrapped(units):
    model = make_model("gemma2", tie_word_embeddings=units in ("ddp", "root", "tied"))
    wrap = DistributedDataParallel if units == "ddp" else lambda m: _shard_units(units, m)
    _matches(model, [padded(), _one_label()], wrap)


@pytest.mark.parametrize("units", ["ddp", "root", "head", "last", "tied"])
def test_gradients_under_ddp_and_fsdp_need_no_correction(ranks, units):
    ranks.run(3, _wrapped, units)


def _with_entropy(model, scores):
    figures = {name: x.detach().float() for name, x in scores._asdict().items()}
    return _preference(model, scores.log_probs - 0.5 * scores.entropy) | figures


def _statistics(kind):
    model, batch = (
        make_model("gemma2", final_logit_softcapping=1.5, tie_word_embeddings=False),
        padded(),
    )
    if kind == "hooked":
        model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.sin() * 3)
    logits = model(**{**batch, "labels": None}, use_cache=False).logits.roll(1, 1)
    batch["labels"][:, 0] = -100
    batch["labels"][2, 5:9] = logits[2, 5:9].argmax(1)
    expected = _with_entropy(model, whole_scores(logits / 0.7, batch["labels"]))
    hf.enable(model)
    wrapped = _shard_units("head", model) if kind == "fsdp" else DistributedDataParallel(model)
    found = hf.log_probs(wrapped, hf.shard_batch(batch), temperature=0.7, statistics=True)
    assert_same(_with_entropy(model, found), expected, 3e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hooked"])
def test_a_temperature_the_entropy_and_the_other_statistics(ranks, kind):
    ranks.run(3, _statistics, kind)


def test_the_statistics_are_those_of_trls_fused_head():
    utils = pytest.importorskip("trl.trainer.utils")
    (stock, model), batch = (make_model("gemma2") for _ in range(2)), padded()
    utils.add_fused_lm_head(stock, temperature=0.7, outputs=TokenScores._fields)
    expected = stock(**batch, fused_lm_head=True)
    hf.enable(model)
    found = hf.log_probs(model, hf.shard_batch(batch), temperature=0.7, statistics=True)
    for name, x in found._asdict().items():
        torch.testing.assert_close(x[:, 1:], expected[name], atol=1e-4, rtol=1e-4)


def _rounded_outputs():
    model, shard = make_model(), hf.shard_batch(padded())
    hf.enable(model)
    expected = _preference(model, hf.log_probs(model, shard))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    with torch.profiler.profile() as profile:
        found = hf.log_probs(model, shard)
    calls = [event for event in profile.events() if event.name == "FSDP::pre_forward (lm_head)"]
    assert len(calls) == 1
    torch.testing.assert_close(found, expected["log_probs"])
    assert_same(_preference(model, found), mean_over_ranks(expected), 1e-2)


def test_an_fsdp_head_is_entered_once_and_its_output_dtype_rounds_nothing(ranks):
    ranks.run(3, _rounded_outputs)


def _with_lora(targets, kind):
    import peft

    def wrap(model):
        if kind == "ddp":
            return DistributedDataParallel(model)
        _shard_units("head", model.get_base_model())
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(make_model("gemma2", tie_word_embeddings=False), config)
    with mock.patch.object(log_probs, "_CHUNK_BYTES", 2000):  # The ranks have unequal numbers.
        _matches(model, [padded(), _one_label()], wrap)


@pytest.mark.parametrize(
    ("targets", "kind"),
    [(["q_proj"], "ddp"), (["q_proj", "lm_head"], "ddp"), (["q_proj", "lm_head"], "fsdp")],
)
def test_lora(ranks, targets, kind):
    pytest.importorskip("peft")
    ranks.run(3, _with_lora, targets, kind)


def _hooked():
    model = make_model()
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.sin() * 3)
    _matches(model, [padded()])


def test_a_hook_on_the_head_runs_on_each_chunk(ranks):
    ranks.run(3, _hooked)


def _masked_and_classified():
    by_token = tokens(2, 23).masked_fill(tokens(2, 23, seed=1) < 30, -100)
    for auto, labels in (("MaskedLM", by_token), ("SequenceClassification", torch.tensor([1, 0]))):
        model, batch = make_model("bert", auto).eval(), {**plain(), "labels": labels}
        expected = _step(model, batch)
        hf.enable(model)
        found = mean_over_ranks(_backward(model, hf.loss(model, hf.shard_batch(batch))))
        assert_same(_true(found), _true(expected), 1e-4)
        with pytest.raises(ValueError, match="does not predict the next token"):
            hf.log_probs(model, hf.shard_batch(batch))


def test_the_loss_of_other_heads(ranks):
    ranks.run(3, _masked_and_classified)


class _Unusual(transformers.LlamaForCausalLM):
    def forward(self, labels=None, **inputs):
        logits = self.finish(self.lm_head, self.model(**inputs).last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, 50, **inputs)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def _unusual(finish):
    model = make_model()
    model.__class__, model.finish = _Unusual, finish
    return model


def test_follows_a_scale_a_cap_and_a_trimmed_vocabulary():
    model = _unusual(lambda head, x: (2 * torch.tanh(head(x).float() * 0.4 / 3))[..., :50])
    model.lm_head = torch.nn.Linear(32, 64)
    expected = _step(model, padded())
    hf.enable(model)
    assert_same(_backward(model, hf.loss(model, hf.shard_batch(padded()))), expected)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda head, x: head(x).sigmoid(), "applies sigmoid"),
        (lambda head, x: head(x).tanh().tanh(), "applies tanh"),
        (lambda head, x: torch.clamp(head(x), max=1), "applies clamp"),
        (lambda head, x: head(x) + 1, "applies add"),
        (lambda head, x: torch.ones(50) * head(x), "applies mul"),
        (lambda head, x: head(x) / torch.ones(()), "applies truediv"),
        (lambda head, x: head(x)[:, :50], "applies getitem"),
        (lambda head, x: F.linear(x, head.weight), "without calling its get_output_embeddings"),
    ],
)
def test_refuses_by_name_what_it_cannot_follow(finish, message):
    model, shard = _unusual(finish), hf.shard_batch(plain())
    expected = _step(model, plain())
    hf.enable(model)
    for function in (hf.loss, hf.log_probs):
        with pytest.raises(ValueError, match=rf"_Unusual .*{message}.* Call model\(\*\*shard\)"):
            function(model, shard)
    assert_same(_step(model, shard), expected)


def _bad_calls():
    model, shard = make_model(), hf.shard_batch(plain())
    with pytest.raises(ValueError, match=r"Call hf.enable\(\)"):
        hf.loss(model, shard)
    hf.enable(model)
    with pytest.raises(TypeError, match="no ring"):
        hf.loss(model, plain())
    with pytest.raises(TypeError, match="holds 2 transformers models"):
        hf.loss(torch.nn.ModuleList([model, make_model()]), shard)
    with pytest.raises(ValueError, match="no labels"):
        hf.loss(model, shard | {"labels": None})
    with pytest.raises(ValueError, match="temperature is 0"):
        hf.log_probs(model, shard, temperature=dist.get_rank())
    with pytest.raises(ValueError, match="temperature or statistics"):
        hf.log_probs(model, shard, temperature=1 + dist.get_rank())
    model.loss_function = lambda logits, shift_labels, **_: logits.mean()
    with pytest.raises(ValueError, match="loss_function of its own"):
        hf.loss(model, shard)
    batch = plain()
    batch["labels"] = batch["labels"].index_fill(1, torch.tensor([9]), 50)  # On one rank alone.
    with pytest.raises((ValueError, RuntimeError), match="A label is 50"):
        hf.log_probs(model, hf.shard_batch(batch))


def test_bad_calls_raise_on_every_rank(ranks):
    ranks.run(3, _bad_calls)


def test_a_compiled_model_under_autocast():
    model, shard = make_model("gemma2"), hf.shard_batch(plain())
    hf.enable(model)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**shard).loss
        found = hf.loss(torch.compile(model, backend="eager"), shard)
    assert_same(_backward(model, found), _backward(model, expected), 3e-2)
