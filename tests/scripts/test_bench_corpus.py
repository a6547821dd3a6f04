"""The benchmark of reading runs on every kind of file, at a tiny size."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("transformers")

import tokenizers

import bench_corpus
from tiny_models import make_tokenizer


def test_it_reads_ten_times_the_tokens(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.model = tokenizers.models.WordLevel({"?": 0, "<end>": 1}, "?")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    options = [f"--tokenizer={tmp_path}", "--shrink=500", f"--json={tmp_path / 'report.json'}"]
    # This process may have a fork server already, which would lack the benchmark's slow imports.
    subprocess.run([sys.executable, bench_corpus.__file__, *options], check=False)
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    growth = {name: rows["10x"]["tokens"] / rows["1x"]["tokens"] for name, rows in cases.items()}
    assert growth.pop("blanks") == 1  # This tokenizer drops them.
    assert list(growth.values()) == pytest.approx([10] * 5, rel=0.01)
