"""What `--rope` makes of each kind of configuration."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from ring_attention.cli.finetune_rope import choose
from tiny_models import make_model, tokens

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {ORIGINAL: 8, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 16, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, ORIGINAL: 8}


def _config(family="llama", rope=None, **changes):
    changes |= {"rope_parameters": dict(rope)} if rope else {}
    return make_model(family, max_position_embeddings=16, **changes).config


def test_only_rows_past_the_limit_need_a_choice():
    config = _config()
    assert choose(config, 16, None) == choose(config, 16, "keep") == (config, False, None)
    assert choose(config, 17, None, is_resumed=True) == (config, False, None)
    with pytest.raises(ValueError, match=r"limit is 16 .*--rope yarn.*10,000.*--rope keep"):
        choose(config, 17, None)
    with pytest.raises(ValueError, match="Remove --rope yarn"):
        choose(config, 16, "yarn")


@pytest.mark.parametrize(
    ("rope", "choice", "expected"),
    [
        (None, "yarn", YARN | {"factor": 4.0}),
        (None, 1e6, {"rope_type": "default", "rope_theta": 1e6}),
        (None, "keep", {"rope_type": "default", "rope_theta": 1e4}),
        (YARN, "yarn", YARN | {"factor": 4.0}),
        (LLAMA3, 1e6, LLAMA3 | {"rope_theta": 1e6}),
    ],
)
def test_the_settings_and_the_limit_are_saved(tmp_path, rope, choice, expected):
    config = _config(rope=rope)
    choose(config, 64, choice).config.save_pretrained(tmp_path)
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (saved.rope_parameters, saved.max_position_embeddings) == (expected, 64)
    assert config.to_dict() == _config(rope=rope).to_dict()


def test_yarn_that_was_added_to_a_configuration_counts():
    assert not choose(_config(rope=YARN), 32, None).is_changed


@pytest.mark.parametrize("rope", [LLAMA3, LONG, {"rope_type": "dynamic", "factor": 2.0}])
def test_other_scaling_is_not_replaced_and_keep_changes_no_result(rope):
    config = _config(rope=rope)
    with pytest.raises(ValueError, match=f"{rope['rope_type']}.*Pass a larger RoPE base"):
        choose(config, 64, "yarn")
    logits = []
    for each in (config, choose(config, 64, "keep").config):
        torch.manual_seed(0)
        logits.append(transformers.AutoModelForCausalLM.from_config(each)(tokens(1, 40)).logits)
    assert logits[0].equal(logits[1])


@pytest.mark.parametrize("choice", ["yarn", 1e7])
def test_layers_with_a_window_keep_their_settings(choice):
    text = _config("gemma3_text")
    config = transformers.Gemma3Config(text_config=text)
    before, after = text.rope_parameters, choose(config, 64, choice).config.text_config
    assert after.rope_parameters["sliding_attention"] == before["sliding_attention"]
    assert after.rope_parameters["full_attention"] != before["full_attention"]
    assert after.max_position_embeddings == 64


def test_a_model_that_would_not_load_with_yarn_is_refused():
    with pytest.raises(ValueError, match="'phi3' cannot take --rope yarn"):
        choose(_config("phi3"), 64, "yarn")


def test_a_model_without_rope_can_only_keep_its_positions():
    config = _config("gpt2")
    for choice in (None, "yarn", 1e6):
        with pytest.raises(ValueError, match="ass '--rope keep'"):
            choose(config, 64, choice)
    assert choose(config, 64, "keep") == (config, False, 16)
    jamba = transformers.JambaConfig(max_position_embeddings=16, num_hidden_layers=1)
    assert choose(jamba, 64, "keep").config.max_position_embeddings == 64
