"""An id or a label past the model's tables lies on one rank, and must raise on all of them."""

import pytest
import torch

pytest.importorskip("transformers")

from torch.distributed.fsdp import fully_shard

import sweep_models
from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from ring_attention.hf.verify.tiny_models import tiny_model
from tiny_models import VOCABULARY, make_model, plain, step


def _with(batch, name, value):
    changed = batch[name].clone()
    changed[1, 9] = value
    return batch | {name: changed}


def _stray_ids():
    model, stock = make_model(), make_model()
    hf.enable(model)
    model.gradient_checkpointing_enable()  # This gives the embedding a hook for its output.
    for stray in (-100, -1, VOCABULARY):
        with pytest.raises(ValueError, match=f"^input_ids has the id {stray}, .*resize_token"):
            model(**hf.shard_batch(_with(plain(), "input_ids", stray)))

    batch = _with(plain(), "input_ids", VOCABULARY)
    for each in (model, stock):
        torch.manual_seed(0)
        each.resize_token_embeddings(VOCABULARY + 1)
    assert_same(mean_over_ranks(step(model, hf.shard_batch(batch))), step(stock, batch))


def _stray_labels():
    classes = {"input_ids": plain()["input_ids"], "labels": plain()["labels"] % 3}
    for model, batch, count in (
        (make_model(), plain(), VOCABULARY),
        (make_model("bert", "MaskedLM").eval(), plain(), VOCABULARY),
        (make_model("bert", "TokenClassification", num_labels=3).eval(), classes, 3),
        (make_model("llama", "TokenClassification", num_labels=3).eval(), classes, 3),
    ):
        skipped = _with(batch, "labels", -100)
        expected = model(**skipped).loss
        hf.enable(model)
        for stray in (-1, count):
            with pytest.raises(ValueError, match=f"^labels has {stray}, .* {count} classes.* -100"):
                model(**hf.shard_batch(_with(batch, "labels", stray)))
        found = mean_over_ranks({"loss": model(**hf.shard_batch(skipped)).loss.detach()})
        assert_same(found, {"loss": expected})


def _under_fsdp2():
    """A rank that went on alone would wait for the others to gather its first layer."""
    model = make_model()
    hf.enable(model)
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    with pytest.raises(ValueError, match=r"^input_ids has the id"):
        model(**hf.shard_batch(_with(plain(), "input_ids", VOCABULARY)))


def _numbers_with_a_meaning():
    gemma = tiny_model(sweep_models.default_config("gemma3", "causal")).eval()
    gemma.config.image_token_index = gemma.config.text_config.vocab_size
    hooked = make_model()
    hooked.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].abs())
    for model, batch, keywords in (
        (gemma, _with(plain(), "input_ids", gemma.config.image_token_index), {}),
        (hooked, _with(plain(), "input_ids", -3), {}),
        (make_model(), _with(plain(), "labels", -1), {"ignore_index": -1}),
    ):
        expected = model(**batch, **keywords).logits
        hf.enable(model)
        shard = hf.shard_batch(batch)
        if keywords:  # The last token has nothing to predict.
            shard["shift_labels"] = shard["shift_labels"].clamp(min=-1)
        found = shard["ring"].unshard(model(**shard, **keywords).logits)
        assert_same({"logits": found}, {"logits": expected})


def _ids_replaced_after_sharding():
    model, batch = make_model(), _with(plain(), "input_ids", -200)
    expected = step(model, batch | {"input_ids": batch["input_ids"].clamp(min=2)})
    hf.enable(model)
    shard = hf.shard_batch(batch)
    shard["input_ids"] = shard["input_ids"].clamp(min=2)
    assert_same(mean_over_ranks(step(model, shard)), expected)


@pytest.mark.parametrize("case", [_stray_ids, _stray_labels, _under_fsdp2])
def test_every_rank_raises_and_the_advice_works(ranks, case):
    ranks.run(3, case)


@pytest.mark.parametrize("case", [_numbers_with_a_meaning, _ids_replaced_after_sharding])
def test_what_the_model_can_take_is_not_refused(ranks, case):
    ranks.run(3, case)
