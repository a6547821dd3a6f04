"""One architecture of each kind, compared as `scripts/sweep_models.py` compares them all."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("transformers")

import sweep_models
from ring_attention import hf
from ring_attention.cli import main
from ring_attention.hf.features import hybrids
from ring_attention.hf.features.compared_types import COMPARED
from ring_attention.hf.verify import compare as comparison
from tiny_models import make_model, packed, plain

KINDS = {
    "Gated DeltaNet, in a multimodal model": ("qwen3_5", "causal"),
    "KDA and latent attention": ("kimi_linear", "causal"),
    "Mamba 2 with groups": ("nemotron_h", "causal"),
    "Mamba 1 without attention": ("mamba", "causal"),
    "learned positions": ("opt", "causal"),
    "dropped keywords": ("nemotron", "causal"),
    "an encoder": ("roberta", "masked"),
    "an encoder with windows": ("modernbert", "masked"),
}


def _compare(name, kind="causal"):
    return comparison.compare(sweep_models.default_config(name, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_matches_its_unsharded_run(ranks, kind):
    for verdict in ranks.run(3, _compare, *KINDS[kind]):
        assert verdict.outcome == "matches", verdict
        assert 0 < verdict.error < 3e-5


def _striped():
    with mock.patch.object(comparison, "shard_batch", partial(hf.shard_batch, layout="striped")):
        return _compare("qwen3_5_text")


def test_the_delta_rule_also_matches_where_it_trades_heads(ranks):
    assert {verdict.outcome for verdict in ranks.run(3, _striped)} == {"matches"}


def _compare_on_a_gpu(name, kind):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return comparison.compare(sweep_models.default_config(name, kind), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_matches_on_two_nccl_ranks(nccl_ranks, kind):
    for verdict in nccl_ranks.run(2, _compare_on_a_gpu, *KINDS[kind]):
        assert verdict.outcome == "matches", verdict


def _without_a_halo():
    with mock.patch.object(hybrids, "with_halo", lambda function, x, *_: function(x)):
        return _compare("lfm2")


def test_the_comparison_finds_a_layer_that_sees_one_shard(ranks):
    assert {verdict.outcome for verdict in ranks.run(3, _without_a_halo)} == {"wrong"}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("minimax", "'linear_attention'"),
        ("zaya", "layers of type"),
        ("kyutai_speech_to_text", "not text"),
        ("bloom", "AttentionInterface"),
        ("mobilebert", "may count"),
    ],
)
def test_refuses_by_name(name, reason):
    verdict = _compare(name, "masked")
    assert verdict.outcome == "refused"
    assert re.search(reason, verdict.detail)


def test_names_the_type_of_layer_that_runs_in_no_model():
    model = make_model()
    model.config.layer_types = ["linear_attention", "sparse_attention"]
    with pytest.raises(ValueError, match="layers of type 'sparse_attention'"):
        hf.enable(model)


def test_refuses_settings_that_a_listed_type_cannot_have():
    with pytest.raises(ValueError, match="alibi"):
        hf.enable(comparison.tiny_model(sweep_models.transformers.FalconConfig(alibi=True)))


def test_the_convolutions_of_an_encoder_of_sound_mix_no_tokens():
    model = comparison.skeleton(sweep_models.default_config("phi4_multimodal", "causal"))
    assert any(isinstance(module, torch.nn.Conv1d) for module in model.model.modules())
    hf.enable(model)
    assert not hybrids.mixers_in(model.model)


def test_a_mixer_that_avoids_the_shared_functions_is_refused():
    model = make_model("lfm2", layer_types=["conv", "full_attention"])
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states
    hf.enable(model)
    with pytest.raises(ValueError, match=r"Lfm2ShortConv .* within one shard"):
        model(**hf.shard_batch(plain()))


def _logits_with_a_cache(model, batch):
    """Those of the batch, and of one more token, which reads the cache."""
    first = model(**batch, use_cache=True)
    later = model(batch["input_ids"][:, :1], past_key_values=first.past_key_values)
    return torch.cat([first.logits, later.logits], 1)


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("qwen3_5_text", "ring_attention"),
        ("qwen3_5_text", "eager"),
        ("nemotron_h", "ring_attention"),
        ("jamba", "eager"),
        ("qwen4_text", "eager"),
    ],
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_hybrid_fills_transformers_cache_on_a_ring_of_one(name, attention):
    if name not in sweep_models.transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers with {name}")
    model = comparison.tiny_model(sweep_models.default_config(name, "causal")).eval()
    expected = _logits_with_a_cache(model, plain())
    hf.enable(model)
    model.set_attn_implementation(attention)
    torch.testing.assert_close(_logits_with_a_cache(model, hf.shard_batch(plain())), expected)


@pytest.mark.parametrize("attention", ["ring_attention", "eager"])
@torch.no_grad()
def test_a_hybrid_takes_packed_documents_only_without_a_cache(attention):
    model = comparison.tiny_model(sweep_models.default_config("qwen3_5_text", "causal")).eval()
    batch = packed([(7, 9)])
    expected = torch.cat([model(ids).logits for ids in batch["input_ids"].split([7, 9], 1)], 1)
    hf.enable(model)
    model.set_attn_implementation(attention)
    torch.testing.assert_close(model(**hf.shard_batch(batch)).logits, expected)
    with pytest.raises(ValueError, match=r"packed documents and a cache.*use_cache=False"):
        model(**hf.shard_batch(batch), use_cache=True)


def test_the_table_groups_types_by_reason():
    refused = "{}ForCausalLM cannot run on a ring: it is odd. Use another."
    verdicts = {name: comparison.Verdict("refused", refused.format(name)) for name in "BA"}
    rows = sweep_models.table(verdicts | {"c": comparison.Verdict("matches", "")}).splitlines()
    assert rows[4:6] == ["| Match | 1 | c |", "| Refused: it is odd | 2 | A, B |"]


def test_only_the_types_that_the_page_says_match_are_spared_a_trial():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| Match \| \d+ \| (.*) \|$", page, re.MULTILINE)
    assert {name for row in rows for name in row.split(", ")} == COMPARED


def test_the_command_checks_a_folder(tmp_path):
    def check():
        return CliRunner().invoke(main, ["check", "--model", str(tmp_path)])

    result = check()
    assert (result.exit_code, "Cannot read the configuration" in result.output) == (1, True)
    make_model("qwen3").config.save_pretrained(tmp_path)
    result = check()
    assert (result.exit_code, "It matches" in result.output) == (0, True), result.output
