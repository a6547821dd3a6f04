"""Code of the user's own, or of another library, around a model that runs shards."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from tiny_models import make_model, plain, step


def _kept_logits():
    model = make_model()
    expected = model(**plain()).logits
    hf.enable(model)
    shard = hf.shard_batch(plain())
    own = shard["ring"].shard(expected)
    for kept, places in ((2, slice(-2, None)), (torch.tensor([3, 0]), [3, 0])):
        with pytest.raises(ValueError, match="Pass labels=None"):
            model(**shard, logits_to_keep=kept)
        found = model(**shard | {"labels": None}, logits_to_keep=kept).logits
        torch.testing.assert_close(found, own[:, places], atol=1e-4, rtol=1e-4)
        targets = shard["shift_labels"][:, places].contiguous()
        loss = model(**shard | {"shift_labels": targets}, logits_to_keep=kept).loss
        total = F.cross_entropy(own[:, places].mT, targets, reduction="sum")
        torch.testing.assert_close(loss, total / shard["num_items_in_batch"])


def test_logits_to_keep_counts_within_the_shard(ranks):
    ranks.run(3, _kept_logits)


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
