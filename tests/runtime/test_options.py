"""An option is declared once, and all that lies between it and the backends follows."""

import ast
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
from ring_kernels import reference
from ring_kernels.contract import Settings

ROOT = Path(__file__).parents[2]


def _declare(field):
    return lambda record: record.body.extend(ast.parse(field).body)


def _pass_gain_on(function):
    function.args.kwonlyargs.append(ast.arg("gain"))
    function.args.kw_defaults.append(ast.Constant(None))
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    (reading,) = (call for call in calls if ast.unparse(call.func) == "read_options")
    reading.keywords.append(ast.keyword("gain", ast.Name("gain", ast.Load())))


def _apply_gain(function):
    function.body[:0] = ast.parse(
        "settings = settings._replace(scale=(settings.gain or 1) / 4)"
    ).body


# All that a new option `gain`, which multiplies the scores, changes in the library.
NEW_OPTION = {
    Options: _declare("gain: Annotated[float | None, OptionRule(_number)] = None"),
    attention: _pass_gain_on,
    Settings: _declare("gain: float | None = None"),
    reference.forward: _apply_gain,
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
    for definition, change in NEW_OPTION.items():
        copy = tmp_path / Path(inspect.getfile(definition)).relative_to(ROOT)
        module = ast.parse(copy.read_text())
        named = [x for x in module.body if getattr(x, "name", None) == definition.__name__]
        change(named[-1])  # Any before it are overloads.
        copy.write_text(ast.unparse(module))
    path = [tmp_path, tmp_path / "kernels", ROOT / "tests", ROOT / "scripts"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, check=True)


def test_every_keyword_is_declared_and_reaches_the_operator():
    keywords = set(inspect.signature(attention).parameters) - {"window", "return_lse", "selected"}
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
