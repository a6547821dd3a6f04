"""A program written against the release keeps working: its names, signatures, flags and paths."""

import importlib
import json
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch

from ring_attention.cli import main
from ring_attention.launch import launch
from ring_attention.masks import band, make_mask
from surface import MODULES, flags, parameters

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((Path(__file__).parent / "data/surface.json").read_text())
NAMES = [name for name in RELEASED if ":" in name]
COMMANDS = [name for name in RELEASED if ":" not in name]
PATHS = [
    *(f"scripts/assert{name}.py" for name in ("", "_attn", "_flash", "_tree_attn", "_zig_zag")),
    *(f"scripts/bench_{name}.py" for name in ("check", "decode", "kernels", "model")),
    *(f"scripts/bench_{name}.py" for name in ("overhead", "ring")),
    *(f"scripts/{name}" for name in ("finetune.py", "fuzz.py", "speed_chart.py", "slow_link.sh")),
    "tests/triton_targets.py",
]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def breaks(released, current):
    """How a call that suited the `released` parameters could fail on the `current` ones."""
    by_name = {parameter["name"]: parameter for parameter in current}
    for index, before in enumerate(released):
        if by_name.pop(before["name"], None) != before:
            yield f"{before['name']} is gone, or has another kind or default"
        elif before["kind"] in POSITIONAL and current.index(before) != index:
            yield f"{before['name']} has moved"
    for name, added in by_name.items():
        if added["default"] is None and not added["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize("name", NAMES)
def test_a_name_takes_the_calls_that_it_took(name):
    value = pkgutil.resolve_name(name)
    if RELEASED[name] is not None:
        assert not list(breaks(RELEASED[name], parameters(value)))


@pytest.mark.parametrize(
    ("changed", "count"),
    [
        (lambda a, b=1, c=2, *, d=3: None, 0),
        (lambda a, b=1, *, d=3, e=4: None, 0),
        (lambda a, c=2, b=1, *, d=3: None, 1),
        (lambda a, b=2, *, d=3: None, 1),
        (lambda a, *, b=1, d=3: None, 1),
        (lambda a, b=1: None, 1),
        (lambda a, b=1, *, d=3, e: None, 1),
    ],
)
def test_the_comparison_tells_additions_from_breaks(changed, count):
    released = parameters(lambda a, b=1, *, d=3: None)
    assert len(list(breaks(released, parameters(changed)))) == count


@pytest.mark.parametrize("name", [name for name, names in MODULES.items() if names is None])
def test_a_star_import_gives_what_it_gave(name):
    module = importlib.import_module(name)
    released = {n.partition(":")[2].partition(".")[0] for n in NAMES if n.startswith(f"{name}:")}
    assert released <= set(getattr(module, "__all__", vars(module)))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_the_flags_that_it_took(name):
    if name.startswith("scripts/"):
        command = runpy.run_path(str(ROOT / name))["main"]
    else:
        command = main.commands[name.split()[1]]
    assert set(RELEASED[name]) <= set(flags(command))


@pytest.mark.parametrize("path", PATHS)
def test_a_documented_script_keeps_its_path(path):
    assert (ROOT / path).is_file()


def test_results_have_the_attributes_that_the_docs_used():
    with launch("cpu") as world:
        assert (world.device.type, world.rank, world.size, world.mesh()) == ("cpu", 0, 1, None)
    intervals = make_mask(4, 4, True, (None, None), None, None).intervals(torch.tensor([1, 3]))
    assert band(intervals, torch.tensor([0, 2])).ranges.tolist() == [[[0, 0], [1, 2]]]
