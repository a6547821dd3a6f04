"""`ring-attention plan --model`."""

import shlex

import pytest
from click.testing import CliRunner

pytest.importorskip("transformers")

from transformers import AutoConfig

from ring_attention.cli import main
from support.model_steps import QWEN3_8B
from tiny_models import make_model, make_tokenizer


def _plan(folder, arguments=""):
    return CliRunner().invoke(main, ["plan", "--model", str(folder), *arguments.split()])


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    """A folder with nothing but the configuration."""
    folder, sizes = tmp_path_factory.mktemp("qwen3"), QWEN3_8B._asdict() | {"vocab_size": 4096}
    AutoConfig.for_model("qwen3", dtype="bfloat16", **sizes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("arguments", "launcher", "options"),
    [
        ("--seq-len 256k", "torchrun --nproc-per-node 8 -m", "262144 --rope yarn"),
        ("--seq-len 1M", "torchrun --nproc", "1048576 --rope yarn --save-memory"),
        ("--seq-len 8k --ranks 1", "ring-attention finetune", "8192 --lora-rank 16"),
        ("--seq-len 8k --ranks 16", "torchrun --nnodes 2 ", "8192 --ring-size 1"),
    ],
)
def test_it_takes_the_savings_that_a_run_needs(qwen3_8b, arguments, launcher, options):
    if "--lora-rank" in options:
        pytest.importorskip("peft")
    result = _plan(qwen3_8b, arguments)
    assert result.exit_code == 0, result.output
    command = result.output.splitlines()[-1]
    assert command.startswith(launcher)
    assert command.partition("--seq-len ")[2] == options


def test_it_fails_if_nothing_fits(qwen3_8b):
    pytest.importorskip("peft")
    result = _plan(qwen3_8b, "--seq-len 1k --ranks 1 --gpu-memory 24 --lora-rank 4")
    assert (result.exit_code, "Nothing fits" in result.output) == (1, True)
    assert "--lora-rank 4 --save-memory" in result.output


def test_the_command_that_it_prints_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(max_position_embeddings=16).save_pretrained("my model")
    make_tokenizer().save_pretrained("my model")
    (tmp_path / "DATA").write_text("2 3 4 " * 10)
    _, *arguments = shlex.split(_plan("my model", "--seq-len 32 --ranks 1").output.splitlines()[-1])
    result = CliRunner().invoke(main, [*arguments, "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert AutoConfig.from_pretrained("tuned").rope_parameters["rope_type"] == "yarn"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read the configuration"),
        ('{"model_type": "unheard_of"}', "Cannot read the configuration"),
        ('{"model_type": "llama", "quantization_config": {"bits": 4}}', "is quantized"),
        ('{"model_type": "qwen3_vl"}', "finetune cannot tune a qwen3_vl"),
        ('{"model_type": "deepseek_v32"}', "sparse attention is not modelled"),
        ('{"model_type": "bloom"}', "cannot run on a ring"),
    ],
)
def test_it_says_what_it_cannot_estimate(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    result = _plan(tmp_path)
    assert (result.exit_code, message in result.output) == (1, True), result.output
