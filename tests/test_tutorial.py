"""The tutorial works as written: its files are saved and its commands run, in order, on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # torchrun reads its options from these too. Another test may have its default port.
    rendezvous = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    environment = os.environ | rendezvous | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_runs_and_prints_what_it_says(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as failure:
        pytest.skip(f"needs {MODEL} from the Hugging Face Hub: {failure}")

    paragraph, printed, compared = "", "", 0
    for token in MarkdownIt().parse(TUTORIAL.read_text(encoding="utf-8")):
        if token.type == "inline":
            paragraph = token.content
        elif token.type == "fence" and token.info == "sh":
            printed = _run(token.content, tmp_path)
        elif token.type == "fence" and token.info == "text":
            assert token.content in printed
            compared += 1
        elif token.type == "fence":
            (name,) = re.findall(r"Save \w+ as `(.+)`:$", paragraph)
            (tmp_path / name).write_text(token.content)
    assert compared == 2
