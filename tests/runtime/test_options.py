"""An option is declared once, and all that lies between it and the backends follows."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

from ring_attention import attention, functional
from ring_attention.runtime import operators
from ring_attention.runtime.call import Handles, Tensors
from ring_attention.runtime.options import Options, compared_options

ROOT = Path(__file__).parents[2]

# All that a new option `gain`, which multiplies the scores, changes: each line and its successor.
NEW_OPTION = {
    "ring_attention/runtime/options.py": {
        "    causal: Annotated[": "    gain: Annotated[float | None, OptionRule(_number)] = None"
    },
    "ring_attention/functional.py": {
        "    causal: bool = False,": "    gain: float | None = None,",
        "            causal=causal,": "            gain=gain,",
    },
    "kernels/ring_kernels/contract.py": {"    bucket_size: int": "    gain: float | None = None"},
    "kernels/ring_kernels/reference.py": {
        "def forward(": "    settings = settings._replace(scale=(settings.gain or 1) / 4)"
    },
}
USE = """
import pytest, torch
from oracle import dense, draw, error
from ring_attention import Ring, attention
from support.stand_ins import run_threads
from torch.utils.flop_counter import FlopCounterMode

tensors = draw(n=8)
for gain in (None, 2, 3):  # The job of one value does not serve the next.
    exact, _ = dense(*tensors, scale=0.25 * (gain or 1))
    assert error(attention(*tensors, gain=gain), exact) < 1e-5
    with FlopCounterMode(display=False):  # A dispatch mode sends the call through the operator.
        assert error(attention(*tensors, gain=gain), exact) < 1e-5
with pytest.raises(TypeError, match="gain is 'high'"):
    attention(*tensors, gain="high")

def on_rank(transport):
    ring = Ring(8, transport)
    with pytest.raises(ValueError, match=r"gain .1.0 on rank 0; 2.0 on rank 1"):
        attention(*map(ring.shard, tensors), ring=ring, gain=1 + ring.rank)

run_threads(2, on_rank)
"""


def test_a_new_option_touches_its_declaration_the_signature_and_the_backends(tmp_path):
    for package in ("ring_attention", "kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for name, additions in NEW_OPTION.items():
        lines = (tmp_path / name).read_text().splitlines()
        for start, addition in additions.items():
            (index,) = (i for i, line in enumerate(lines) if line.startswith(start))
            lines.insert(index + 1, addition)
        (tmp_path / name).write_text("\n".join(lines))
    path = [tmp_path, tmp_path / "kernels", ROOT / "tests", ROOT / "scripts"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, check=True)


def test_every_keyword_is_declared_and_reaches_the_operator():
    keywords = set(inspect.signature(attention).parameters) - {"window", "return_lse"}
    declared = [*Tensors._fields, *Handles._fields, *Options._fields]
    assert keywords == set(declared) - {"window_left", "window_right", "needs_grad"}
    assert [argument.name for argument in operators.forward._schema.arguments] == declared


def test_type_checkers_are_told_the_real_signature():
    hints = inspect.get_annotations(attention)
    others = ("q", "k", "v", "return_lse", "return")
    assert get_type_hints(functional._Keywords) == {
        n: x for n, x in hints.items() if n not in others
    }


def test_only_these_options_may_differ_between_ranks():
    compared = compared_options(Options._make(Options._fields)).values()
    assert set(Options._fields) - set(compared) == {"backend", "bucket_size", "deterministic"}
