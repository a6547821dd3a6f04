"""`ring-attention finetune` as a command. `tests/scripts/test_finetune.py` tests its runs."""

import runpy
import subprocess
import sys
from pathlib import Path

from ring_attention.cli import main

WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
from ring_attention.cli import main
main(["finetune", "model", "text.txt", "--out", sys.argv[1]])
"""


def test_the_script_is_the_command():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/finetune.py"))
    assert script["main"] is main.commands["finetune"]


def test_without_transformers_it_says_what_to_install(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "Error: finetune needs transformers. Run: pip install" in result.stderr
    assert not (tmp_path / "out").exists()
