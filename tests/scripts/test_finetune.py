"""The fine-tuning example and the model benchmark, at a tiny size."""

import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("transformers")

import tokenizers
import transformers

from gradients import assert_same
from tiny_models import VOCABULARY, make_model

SCRIPTS = Path(__file__).parents[2] / "scripts"


def _run(script, *arguments, exit_code=0):
    main = runpy.run_path(str(SCRIPTS / script))["main"]
    result = CliRunner().invoke(
        main, [*map(str, arguments), "--device=cpu"], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result.output


def _finetune(folder, out, *more, exit_code=0):
    options = ["--seq-len=25", "--batch-size=2", "--lr=0.01", "--warmup=2", "--out", folder / out]
    paths = folder / "model", folder / "my texts"
    return _run("finetune.py", *paths, *options, *more, exit_code=exit_code)


def _weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def folder(tmp_path):
    """A model that knows the numbers below its vocabulary's size, and three texts of them."""
    vocabulary = {"<pad>": 0, "<end>": 1} | {str(i): i for i in range(2, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "model")
    make_model(tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    (tmp_path / "my texts").mkdir()
    for end, encoding in ((19, "utf-8-sig"), (31, "utf-16"), (50, "utf-8")):
        text = "\r\n".join(map(str, range(2, end)))
        (tmp_path / "my texts" / f"up to {end}.txt").write_bytes(text.encode(encoding))
    return tmp_path


def test_resuming_on_other_rings_follows_one_uninterrupted_process(ranks, folder):
    _finetune(folder, "straight", "--steps=4")
    ranks.run(2, _finetune, folder, "resumed", "--steps=2")
    outputs = ranks.run(4, _finetune, folder, "resumed", "--steps=3", "--ring-size=2")
    assert "3 rows of 25 tokens; 2 of 3 steps are done" in outputs[0]
    _finetune(folder, "resumed", "--steps=4")

    start = _weights(folder / "model")
    found, expected = (
        {name: x - start[name] for name, x in _weights(folder / out).items()}
        for out in ("resumed", "straight")
    )
    assert_same(found, expected, limit=1e-3)  # Adam magnifies the rounding of small gradients.


def test_packing_restarts_positions_in_each_row_and_document(folder):
    pack = runpy.run_path(str(SCRIPTS / "finetune.py"))["pack"]
    rows = pack(
        transformers.AutoTokenizer.from_pretrained(folder / "model"), ["2 3 4 5 6", "7 8"], 4
    )
    assert rows.tolist() == [[[2, 3, 4, 5], [0, 1, 2, 3]], [[6, 1, 7, 8], [0, 1, 0, 1]]]


def test_names_what_is_wrong(folder):
    assert "97 tokens" in _finetune(folder, "out", "--seq-len=100", "--steps=1", exit_code=1)
    assert "absent.txt" in _finetune(folder, "out", folder / "absent.txt", exit_code=1)
    _finetune(folder, "out", "--steps=1")
    assert "another --out" in _finetune(folder, "out", "--seq-len=20", exit_code=1)
    torch.save(print, folder / "out" / "checkpoint.pt")
    assert "was not loaded" in _finetune(folder, "out", exit_code=1)


def test_the_benchmark_compares_contenders():
    sizes = ["--tokens=64", "--layers=2", "--heads=2", "--vocabulary=50"]
    rows = ["--row=causal/sdpa", "--row=causal/ring", "--row=causal/ring+keep"]
    assert _run("bench_model.py", *sizes, *rows).count("its peer") == 2
