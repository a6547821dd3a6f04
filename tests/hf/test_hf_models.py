"""Enabled transformers models against their own eager attention."""

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")

import transformers

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from ring_attention.checkpointing import keep_attention
from tiny_models import (
    FAMILIES,
    make_model,
    packed,
    padded,
    plain,
    step,
    unpacked,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _compare(model, batches):
    expected = [step(model, unpacked(batch)) for batch in batches]
    hf.enable(model, require_ring=True)
    for batch, reference in zip(batches, expected, strict=True):
        assert_same(mean_over_ranks(step(model, hf.shard_batch(batch))), reference)


def _family(family):
    _compare(make_model(family), [plain(), padded(), packed([(70, 1, 130), (101, 100)])])


def _short_sequences():
    batches = [plain(2), plain(3), packed([(1, 2)]), packed([(2, 2)]), packed([(2, 3, 2), (7,)])]
    _compare(make_model(), batches)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [2, 3])
def test_matches_unsharded_eager(ranks, size, family):
    ranks.run(size, _family, family)


def test_sequences_shorter_than_the_ring(ranks):
    ranks.run(3, _short_sequences)


def _pretrained():
    """In float64: in fp32, PyTorch's own attention is already about 1e-5 from eager here."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="right")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float64, attn_implementation="eager"
    )
    texts = ["Keys and values travel round the ring, and the queries stay at home.", "So they do."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    expected = step(model, {**batch, "labels": labels}) if dist.get_rank() == 0 else None
    hf.enable(model)
    found = mean_over_ranks(step(model, hf.shard_batch(batch)))
    if expected is not None:
        assert_same(found, expected)


def test_pretrained_weights(ranks):
    try:
        transformers.AutoTokenizer.from_pretrained(SMOL)
        transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"cannot fetch {SMOL}: {error}")
    ranks.run(2, _pretrained, deadline=300)


def _checkpointed():
    expected = step(make_model("gemma2"), packed())
    for options in (
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": keep_attention},
    ):
        model = make_model("gemma2")
        hf.enable(model)
        model.gradient_checkpointing_enable(options)
        assert_same(mean_over_ranks(step(model, hf.shard_batch(packed()))), expected)


def test_the_ring_survives_checkpointing(ranks):
    ranks.run(2, _checkpointed)


def _compiled():
    torch.compiler.reset()
    model = make_model("mistral", num_hidden_layers=1)
    batches = [packed([(7, 1, 16)]), packed([(12, 12)]), packed([(3, 4, 5, 12)])]
    expected = [step(model, unpacked(batch)) for batch in batches]
    hf.enable(model)
    model.compile(fullgraph=True, backend="aot_eager")
    # The second count of labels makes that number dynamic. Nothing recompiles after it.
    stances = ["default", "default", "fail_on_recompile"]
    for batch, reference, stance in zip(batches, expected, stances, strict=True):
        with torch.compiler.set_stance(stance):
            assert_same(mean_over_ranks(step(model, hf.shard_batch(batch))), reference)


def test_compiles_whole(ranks):
    ranks.run(2, _compiled)


@pytest.mark.parametrize("family", FAMILIES)
def test_runs_as_before_without_a_ring(family):
    before, model = make_model(family), make_model(family)
    hf.enable(model)
    for batch in (plain(), padded(), packed()):
        assert_same(step(model, batch), step(before, batch))
    assert before.config._attn_implementation == "eager"


def test_cu_seq_lens_mark_documents_without_a_ring():
    model, batch = make_model(), packed([(7, 1, 15)])
    expected = step(model, batch)
    hf.enable(model)
    del batch["position_ids"]
    assert_same(step(model, {**batch, "cu_seq_lens_q": torch.tensor([0, 7, 8, 23])}), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_generates_as_before(family, cache):
    def logits(model):
        results = []
        for length in (3, 9):  # Within the window, and past it.
            batch = padded(length)
            out = model.generate(
                **{name: batch[name][::2] for name in ("input_ids", "attention_mask")},
                max_new_tokens=5,
                cache_implementation=cache,
                output_logits=True,
                return_dict_in_generate=True,
            )
            results += out.logits
        return dict(enumerate(results))

    model = make_model(family).eval()
    expected = logits(model)
    hf.enable(model)
    assert_same(logits(model), expected)


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({}, {"attention_mask": torch.zeros(2, 1, 23, 23)}, "ready-made"),
        ({}, {"output_attentions": True}, "output_attentions"),
    ],
)
def test_refuses_calls_that_it_cannot_honour(settings, keywords, message):
    model = make_model(**settings)
    hf.enable(model)
    with pytest.raises(ValueError, match=message):
        model(**plain(), **keywords)


def _with_dropout():
    def seeded(model, batch):
        torch.manual_seed(3)
        return step(model, batch)

    model = make_model(attention_dropout=0.4)
    without = step(model.eval(), plain())
    hf.enable(model)
    assert_same(step(model, plain()), without)
    alone = seeded(model.train(), plain())
    assert abs(alone["loss"] - without["loss"]) > 1e-3
    model.gradient_checkpointing_enable()
    assert_same(mean_over_ranks(seeded(model, hf.shard_batch(plain()))), alone)


def test_attention_dropout_is_the_same_in_a_ring_and_off_in_evaluation(ranks):
    ranks.run(2, _with_dropout)


def test_require_ring_binds_one_model_alone():
    strict, lenient = make_model(), make_model()
    hf.enable(strict, require_ring=True)
    hf.enable(lenient)
    with pytest.raises(ValueError, match="shard_batch"):
        strict(**plain())
    assert_same(step(strict, hf.shard_batch(plain())), step(lenient, plain()))
