"""Heads that classify a sequence or its tokens, and those that a ring refuses."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers.models.falcon import modeling_falcon

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from tiny_models import make_model, packed, padded, step, tokens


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
    batch = {"input_ids": tokens(2, 23), "labels": tokens(2, 23) % 2}
    if not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # As in transformers 5.17.
        with pytest.raises(ValueError, match="does not let its attention be replaced"):
            hf.enable(model)
        return
    expected = step(model, batch)
    hf.enable(model)
    assert_same(mean_over_ranks(step(model, hf.shard_batch(batch))), expected, 3e-5)


def test_a_backbone_gets_the_positions_that_its_head_drops(ranks):
    ranks.run(3, _a_head_that_drops_positions)


def test_heads_that_pool_in_their_own_way_are_refused():
    rope = {"rope_parameters": {"full_attention": None}, "pooling": "mean"}
    with pytest.raises(ValueError, match="its head would read one shard"):
        hf.enable(make_model("cohere_compass_text", "SequenceClassification", **rope))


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
